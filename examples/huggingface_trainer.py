"""Train a transformers classifier under the Student head, and serve it as a stock model."""

import tempfile

import noisy_digits
import torch
from noisy_digits import CLASSES
from transformers import (
    AutoModelForImageClassification,
    ResNetConfig,
    Trainer,
    TrainingArguments,
)

from student_ext import hf

train, held_out, test = (
    [{"pixel_values": image, "labels": label} for image, label in part]
    for part in noisy_digits.load()
)


def accuracy_of(student, folder):
    # A model from `from_pretrained`, for texts, tokens or images, takes the same two calls.
    torch.manual_seed(0)
    config = ResNetConfig(
        num_channels=1, hidden_sizes=[64], depths=[1], layer_type="basic", num_labels=CLASSES
    )
    model = AutoModelForImageClassification.from_config(config)
    if student:
        hf.swap(model)

    arguments = TrainingArguments(
        folder,
        num_train_epochs=20,
        learning_rate=3e-3,
        per_device_train_batch_size=100,
        report_to="none",
    )
    trainer = Trainer(model, arguments, train_dataset=train, eval_dataset=held_out)
    trainer.train()

    if student:
        hf.restore(model, trainer.get_eval_dataloader())
    model.save_pretrained(folder)

    served = AutoModelForImageClassification.from_pretrained(folder)
    logits, labels, _ = Trainer(served, arguments).predict(test)
    return (logits.argmax(1) == labels).mean()


with tempfile.TemporaryDirectory() as folder:
    accuracy = {"linear": accuracy_of(False, folder), "student": accuracy_of(True, folder)}
print("accuracy: linear head {linear:.1%}, Student head {student:.1%}".format(**accuracy))
