"""A transformers classifier between `swap` and `restore`, and the stock model that it ends as."""

import copy
import pickle
import subprocess
import sys

import pytest
import torch
from torch import nn

from student_ext import StudentLoss, hf
from tests import cases

transformers = pytest.importorskip("transformers")
pytest.importorskip("accelerate")

CLASSES, WIDTH = 3, 16
TEXT = {
    "vocab_size": 12,
    "hidden_size": WIDTH,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "intermediate_size": WIDTH,
    "pad_token_id": 0,
    "initializer_range": 0.2,
    "hidden_dropout_prob": 0.0,
    "attention_probs_dropout_prob": 0.0,
}
# The last layer is a plain attribute, nested, applied before pooling, or inside a Sequential.
MODELS = {
    "bert": ("BertForSequenceClassification", TEXT),
    "tagger": ("BertForTokenClassification", TEXT),
    "roberta": ("RobertaForSequenceClassification", TEXT),
    "llama": ("LlamaForSequenceClassification", TEXT),
    "vit": ("ViTForImageClassification", TEXT | {"image_size": 8, "patch_size": 4}),
    "resnet": (
        "ResNetForImageClassification",
        {"embedding_size": 8, "hidden_sizes": [WIDTH], "depths": [1]},
    ),
}


def stock(kind="bert", **changes):
    name, settings = MODELS[kind]
    model_class = getattr(transformers, name)
    torch.manual_seed(0)
    return model_class(model_class.config_class(**{"num_labels": CLASSES} | settings | changes))


def batch(kind="bert", rows=24):
    """Texts of unequal lengths whose words give the label away, or pictures whose colour does."""
    generator = torch.Generator().manual_seed(rows)
    labels = torch.arange(rows) % CLASSES
    if kind in ("vit", "resnet"):
        noise = torch.randn(rows, 3, 8, 8, generator=generator) / 3
        return {"pixel_values": torch.eye(3)[labels, :, None, None] + noise, "labels": labels}
    mask = torch.arange(6) < torch.randint(1, 7, (rows, 1), generator=generator)
    ids = 3 * torch.randint(1, 4, (rows, 6), generator=generator) + labels[:, None]
    if kind == "tagger":
        labels = (ids % CLASSES).where(mask, -100)
    return {"input_ids": ids * mask, "attention_mask": mask.long(), "labels": labels}


def trainer(model, folder, kind="bert", **changes):
    rows = [{key: value[row] for key, value in batch(kind).items()} for row in range(24)]
    settings = {
        "max_steps": 12,
        "learning_rate": 0.01,
        "per_device_train_batch_size": 8,
        "save_steps": 6,
        "use_cpu": True,
        "report_to": "none",
        "disable_tqdm": True,
    }
    arguments = transformers.TrainingArguments(folder, **settings | changes)
    return transformers.Trainer(model, arguments, train_dataset=rows, eval_dataset=rows)


@torch.no_grad()
def answers(model, kind="bert"):
    inputs = batch(kind)
    return model.eval()(**inputs).logits.argmax(-1)[inputs["labels"] >= 0]


def truth(kind="bert"):
    labels = batch(kind)["labels"]
    return labels[labels >= 0]


def with_lora(model):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(task_type="SEQ_CLS", target_modules="all-linear", r=4)
    return peft.get_peft_model(model, config)


@pytest.mark.parametrize("kind", MODELS)
def test_from_swap_to_a_stock_folder(tmp_path, kind):
    model = stock(kind)
    model_class, keys = type(model), list(model.state_dict())
    hf.swap(model, robustness=0.2)
    run = trainer(model, tmp_path, kind, bf16=kind == "bert", max_steps=24, save_steps=24)
    run.train()
    assert torch.equal(answers(model, kind), truth(kind))
    unrestored = model_class.from_pretrained(tmp_path / "checkpoint-24")
    assert torch.equal(answers(unrestored, kind), truth(kind))

    hf.restore(model.train(), run.get_eval_dataloader())
    assert type(model) is model_class and list(model.state_dict()) == keys and model.training
    assert not any("student_ext" in type(module).__module__ for module in model.modules())
    model.save_pretrained(tmp_path / "stock")
    loaded, report = model_class.from_pretrained(tmp_path / "stock", output_loading_info=True)
    assert not any(report.values()) and torch.equal(answers(loaded, kind), truth(kind))
    inputs = batch(kind)
    torch.testing.assert_close(model.eval()(**inputs).loss, loaded(**inputs).loss)


def test_a_pipeline_gives_the_heads_answers(tmp_path):
    model = hf.swap(stock(), robustness=0.2)
    words = ["[PAD]", "[CLS]", "[SEP]", *"abcdefghi", "[UNK]", "[MASK]"]
    (tmp_path / "vocab.txt").write_text("\n".join(words))
    tokenizer = transformers.BertTokenizer.from_pretrained(tmp_path)
    texts = [" ".join(pair) for pair in zip("abcdefghi", "defghiabc", strict=True)]
    inputs = tokenizer(texts, return_tensors="pt")
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    for _ in range(20):
        model(**inputs, labels=torch.arange(9) % 3).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    want = model.eval()(**inputs).logits.softmax(1).max(1)
    hf.restore(model, [inputs]).save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    got = transformers.pipeline("text-classification", str(tmp_path), device="cpu")(texts)
    assert [answer["label"] for answer in got] == [f"LABEL_{k}" for k in want.indices]
    assert [answer["score"] for answer in got] == pytest.approx(want.values.tolist(), abs=0.05)
    assert want.indices.unique().numel() == CLASSES


@pytest.mark.parametrize("kind", ["bert", "tagger", "llama"])
def test_the_loss_and_the_logits_are_the_heads(kind):
    model, inputs = hf.swap(stock(kind), trained=True, robustness=0.3), batch(kind)
    hf.head(model).temperature.fill_(0.5)
    plain = StudentLoss(CLASSES, WIDTH, robustness=0.3)
    plain.load_state_dict(hf.head(model).state_dict())
    body = model.base_model(inputs["input_ids"], inputs["attention_mask"])
    features = body.pooler_output if kind == "bert" else body.last_hidden_state
    if kind == "llama":
        features = features[torch.arange(24), inputs["attention_mask"].sum(1) - 1]
    output = model(**inputs, output_hidden_states=True)
    torch.testing.assert_close(output.loss, plain(features, inputs["labels"]))
    torch.testing.assert_close(output.logits.softmax(-1), plain.probabilities(features))
    assert len(output.hidden_states) == 2
    loss, logits, *_ = model(inputs.pop("input_ids"), **inputs, return_dict=False)
    assert loss == output.loss and torch.equal(logits, output.logits)


@pytest.mark.parametrize("kind", ["bert", "tagger"])
def test_accumulation_and_checkpointing_give_the_whole_batchs_step(tmp_path, kind):
    def step(**changes):
        model = hf.swap(stock(kind), trained=True)
        before = nn.utils.parameters_to_vector(model.parameters())
        trainer(model, tmp_path, kind, max_steps=1, optim="sgd", max_grad_norm=0, **changes).train()
        return nn.utils.parameters_to_vector(model.parameters()) - before

    parts = {"gradient_accumulation_steps": 3, "gradient_checkpointing": True}
    assert cases.error(step(**parts), step(per_device_train_batch_size=24)) < 1e-3


@pytest.mark.parametrize("wrap", [lambda model: model, with_lora], ids=["whole", "lora"])
def test_resuming_and_the_best_model(tmp_path, wrap):
    def run(folder, checkpoint=None, **changes):
        model = wrap(hf.swap(stock("roberta"), counts=torch.tensor([5, 6, 7])))
        trainer(model, tmp_path / folder, **changes).train(checkpoint)
        return model

    unbroken = run("first")
    resumed = run("second", str(tmp_path / "first/checkpoint-6"))
    torch.testing.assert_close(resumed.state_dict(), unbroken.state_dict())

    # The larger loss counts as better, so that the best model is not the last.
    choice = {"metric_for_best_model": "loss", "greater_is_better": True, "eval_steps": 6}
    best = run("third", load_best_model_at_end=True, eval_strategy="steps", **choice)
    files = pytest.importorskip("safetensors.torch")
    saved = files.load_file(next((tmp_path / "third/checkpoint-6").glob("*model.safetensors")))
    (means,) = (value for key, value in saved.items() if key.endswith("student.means"))
    assert torch.equal(hf.head(best).means, means)
    assert not torch.equal(hf.head(unbroken).means, means)


@pytest.mark.parametrize("kind", ["bert", "roberta", "llama"])
def test_lora_ends_as_a_stock_adapter_or_a_merged_model(tmp_path, kind):
    peft = pytest.importorskip("peft")
    model = with_lora(hf.swap(stock(kind), robustness=0.2))
    trainer(model, tmp_path, kind, max_steps=24, save_steps=24).train()
    assert torch.equal(answers(model), truth())
    merged = hf.restore(copy.deepcopy(model).merge_and_unload(), [batch()])
    assert type(merged) is type(stock(kind)) and torch.equal(answers(merged), truth())
    hf.restore(model, [batch()]).save_pretrained(tmp_path / "restored")
    assert torch.equal(answers(model), truth())
    for folder in ("checkpoint-24", "restored"):
        loaded = peft.PeftModel.from_pretrained(stock(kind), tmp_path / folder)
        assert torch.equal(answers(loaded), truth())


@pytest.mark.parametrize("kind", ["bert", "llama", "resnet"])
def test_only_a_trained_classifier_starts_the_means(tmp_path, kind):
    def length(model, **options):
        return hf.head(hf.swap(model, **options)).means.norm(dim=1).max()

    model = stock(kind)
    load = type(model).from_pretrained
    trainer(model, tmp_path, kind, max_steps=24, save_steps=24).train()
    model.save_pretrained(tmp_path / "whole")
    model.base_model.save_pretrained(tmp_path / "body")
    want = answers(model, kind)
    told = {} if kind == "bert" else {"trained": True}  # the others' biases show nothing
    for trained, options in [(load(tmp_path / "whole"), {}), (model, told)]:
        assert length(trained, **options) > 0.01 and torch.equal(answers(trained, kind), want)
    assert length(hf.restore(model)) > 0.01
    assert length(stock(kind)) < 1e-3
    assert length(load(tmp_path / "body")) < 1e-3
    assert length(load(tmp_path / "whole", num_labels=5, ignore_mismatched_sizes=True)) < 1e-3
    assert length(load(tmp_path / "whole"), trained=False) < 1e-3


def test_a_half_precision_model_keeps_its_dtype():
    model = hf.swap(stock().bfloat16(), trained=True)
    model(**batch()).loss.backward()
    assert hf.head(model).means.grad.dtype == torch.float32
    assert {p.dtype for p in hf.restore(model, [batch()]).parameters()} == {torch.bfloat16}


def test_a_swapped_model_pickles():
    model = hf.swap(stock(), trained=True)
    assert pickle.loads(pickle.dumps(model))(**batch()).loss == model(**batch()).loss


def test_a_model_with_a_device_map():
    from accelerate import dispatch_model

    model = dispatch_model(stock(), {"": "cpu"}, force_hooks=True)
    want = hf.swap(stock(), trained=True)(**batch()).loss
    assert hf.swap(model, trained=True)(**batch()).loss == want
    assert hf.restore(model)(**batch()).logits.shape == (24, CLASSES)


def test_restore_carries_the_prior_and_leaves_padding_out():
    model = hf.swap(
        stock("tagger"), trained=True, counts=torch.tensor([90, 9, 1]), use_prior=True
    ).eval()
    inputs = batch("tagger")
    labels, head = inputs.pop("labels"), hf.head(model)
    features = model.bert(**inputs).last_hidden_state[labels >= 0]
    for given, extra in [((), {}), ((labels[labels >= 0],), {"labels": labels})]:
        got = hf.restore(copy.deepcopy(model), [inputs | extra]).classifier
        torch.testing.assert_close(got.state_dict(), head.to_linear(features, *given).state_dict())
        assert got.bias[0] > got.bias[1] > got.bias[2]


@pytest.mark.parametrize("batches", [[], batch(), [{"input_ids": torch.tensor([[99]])}]])
def test_a_failed_restore_changes_nothing(batches):
    model = hf.swap(stock())
    before = model(**batch()).loss
    with pytest.raises((ValueError, TypeError, IndexError), match="batches|index"):
        hf.restore(model, batches)
    assert model.training and model(**batch()).loss == before


@pytest.mark.parametrize(
    "make, message",
    [
        (lambda: stock(problem_type="multi_label_classification"), "Bert.* multi_label"),
        (lambda: stock(problem_type="regression"), "Bert.* regression"),
        (lambda: stock(num_labels=1), "Bert.* regression"),
        (lambda: transformers.BertForMaskedLM(stock().config), "not a BertForMaskedLM"),
        (lambda: hf.swap(stock()), "already"),
        (lambda: with_lora(stock()), "before you add them"),
    ],
)
def test_models_that_are_refused(make, message):
    model = make()
    with pytest.raises((ValueError, TypeError), match=message):
        hf.swap(model)


def test_uses_that_are_refused(tmp_path):
    with pytest.raises(ValueError, match="needs a bias"):
        hf.swap(stock("llama"), use_prior=True)
    with pytest.raises(ValueError, match="no Student head"):
        hf.restore(stock())
    model = hf.swap(stock())
    with pytest.raises(ValueError, match="multi-label"):
        model(**batch() | {"labels": torch.ones(24, CLASSES)})
    with pytest.raises(ValueError, match="label smoothing to swap"):
        trainer(model, tmp_path, label_smoothing_factor=0.1).train()


def test_transformers_is_not_imported():
    code = "import sys; from student_ext import hf; sys.exit('transformers' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


def own_model(classes=5, **options):
    """A model that holds a head itself, and has no `_init_weights` for it."""

    class Model(transformers.BertPreTrainedModel):
        def __init__(self, config):
            super().__init__(config)
            self.bert = transformers.BertModel(config)
            self.head = StudentLoss(classes, WIDTH, **options)
            self.post_init()

    return Model


@pytest.mark.parametrize("form", ["tempered", "bounded"])
def test_from_pretrained_starts_a_head_that_the_checkpoint_lacks(tmp_path, monkeypatch, form):
    stock().bert.save_pretrained(tmp_path / "body")
    own_model(7, form=form)(stock().config).save_pretrained(tmp_path / "larger")
    monkeypatch.setattr(torch, "empty_like", lambda *a, **k: torch.ones_like(*a, **k) * 77)
    fresh = StudentLoss(5, WIDTH, form=form)
    for folder in ("body", "larger"):
        load = own_model(form=form).from_pretrained
        head = load(tmp_path / folder, ignore_mismatched_sizes=True).head
        assert (head.form, head.temperature) == (form, 1) and not head.tally.any()
        assert 0.5 < head.means.norm() / fresh.means.norm() < 2 and head.raw_dof.abs().max() <= 1


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("form", ["tempered", "bounded"])
def test_from_pretrained_loads_the_stored_head(tmp_path, form, dtype):
    saved = own_model(counts=torch.arange(5) * 1001, use_prior=True)(stock().config)
    saved.save_pretrained(tmp_path)
    head = own_model(form=form).from_pretrained(tmp_path, dtype=dtype).head
    assert (head.form, head.use_prior) == ("tempered", True)
    assert torch.equal(head.counts, saved.head.counts)
    assert torch.equal(head.means, saved.head.means.to(dtype))
