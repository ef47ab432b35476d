"""Tagging tokens under Hugging Face's Trainer: features [B, T, D], labels padded with -100."""

import tempfile

import torch
from torch.nn.utils.rnn import pad_sequence
from transformers import BertConfig, BertModel, BertPreTrainedModel, Trainer, TrainingArguments

from student_ext import StudentLoss


class Tagger(BertPreTrainedModel):
    accepts_loss_kwargs = True  # the Trainer then counts the labels of a whole optimiser step

    def __init__(self, config):
        super().__init__(config)
        self.bert = BertModel(config, add_pooling_layer=False)
        self.head = StudentLoss(config.num_labels, config.hidden_size, reduction="sum")
        self.post_init()

    def _init_weights(self, module):
        # from_pretrained leaves a new head uninitialised otherwise.
        if isinstance(module, StudentLoss):
            module.reset_parameters()
        else:
            super()._init_weights(module)

    def forward(self, input_ids, attention_mask=None, labels=None, num_items_in_batch=None):
        features = self.bert(input_ids, attention_mask).last_hidden_state
        output = {}
        if labels is not None:
            count = (labels != -100).sum() if num_items_in_batch is None else num_items_in_batch
            output["loss"] = self.head(features, labels) / count.clamp(min=1)
        if not self.training:
            output["logits"] = self.head.logits(features)
        return output


def collate(sentences):
    ids = pad_sequence(sentences, batch_first=True)
    return {"input_ids": ids, "attention_mask": ids > 0, "labels": (ids % 5).where(ids > 0, -100)}


torch.manual_seed(0)
sentences = [torch.randint(1, 30, (length,)) for length in torch.randint(3, 12, (400,))]
config = BertConfig(
    vocab_size=30,
    hidden_size=32,
    num_hidden_layers=1,
    num_attention_heads=2,
    intermediate_size=32,
    num_labels=5,
)
model = Tagger(config)
model.head.form = "paper"

with tempfile.TemporaryDirectory() as folder:
    arguments = TrainingArguments(
        folder,
        num_train_epochs=2,
        learning_rate=0.02,
        gradient_accumulation_steps=2,
        remove_unused_columns=False,
        report_to="none",
    )
    trainer = Trainer(model, arguments, collate, train_dataset=sentences[:320])
    trainer.train()
    trainer.save_model(folder)
    loaded = Tagger.from_pretrained(folder)
    logits, labels, _ = Trainer(loaded, arguments, collate).predict(sentences[320:])

accuracy = (logits.argmax(-1) == labels)[labels != -100].mean()
print(f"form {loaded.head.form!r}, accuracy {accuracy:.0%}")
