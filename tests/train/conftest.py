import json

import numpy as np
import pytest
import torch
from click.testing import CliRunner

from student_ext.cli import main


@pytest.fixture
def cli():
    """Runs `student-ext`; returns its standard output, or with `fails` its error."""

    def invoke(*arguments, fails=False):
        words = [w for a in arguments for w in (a.split() if isinstance(a, str) else [str(a)])]
        result = CliRunner().invoke(main, words, catch_exceptions=False)
        assert result.exit_code == 0 if not fails else result.exit_code != 0, result.output
        return result.stderr if fails else result.stdout

    return invoke


@pytest.fixture
def train(cli, tmp_path):
    """Trains into tmp_path / name on the CPU, and returns the run's metrics."""

    def run(data, *flags, name="run"):
        cli("train", data, "--output", tmp_path / name, "--device cpu -j 0 --no-plots", *flags)
        return json.loads((tmp_path / name / "metrics.json").read_text())

    return run


@pytest.fixture(scope="session")
def blobs(tmp_path_factory):
    """An .npz of vectors in four well separated classes."""
    rng = np.random.default_rng(0)
    centers, y = 2 * rng.normal(size=(4, 16)), np.arange(360) % 4
    x = centers[y] + rng.normal(size=(360, 16))
    path = tmp_path_factory.mktemp("data") / "blobs.npz"
    np.savez(path, x_train=x[:260], y_train=y[:260], x_test=x[260:], y_test=y[260:])
    return path


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("STUDENT_EXT_CACHE", str(tmp_path / "cache"))


@pytest.fixture
def encoder(tmp_path):
    """A folder with a tiny timm model, whose random weights stand in for published ones."""
    import timm

    config = {"pretrained_cfg": {"crop_pct": 0.9, "interpolation": "bicubic"}}
    model = timm.create_model("test_resnet")
    timm.models.save_for_hf(model, tmp_path / "weights", config, safe_serialization=True)
    return tmp_path / "weights"


@pytest.fixture
def text_encoder(tmp_path):
    """The same for texts: a BERT of one layer that knows a few words."""
    pytest.importorskip("sentence_transformers")
    from transformers import BertConfig, BertModel, BertTokenizer

    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "a", "the", "purr", "bark", "tweet"]
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = BertConfig(vocab_size=len(words), intermediate_size=16, **sizes)
    model = BertModel(config)
    model.embeddings.word_embeddings.weight.data[-3:] = torch.eye(3, 16)
    model.embeddings.word_embeddings.weight.data[:-3] = 0
    model.embeddings.position_embeddings.weight.data /= 100
    model.save_pretrained(tmp_path / "bert")
    vocabulary = {word: index for index, word in enumerate(words)}
    BertTokenizer(vocabulary, model_max_length=12).save_pretrained(tmp_path / "bert")
    return tmp_path / "bert"


@pytest.fixture
def texts(tmp_path):
    """A table of texts in three classes, and a row without a label."""
    sounds = {"007": "purr", "dog": "bark", "bird": "tweet"}
    starts = ["", "a ", "the ", "a the "] * 3
    rows = [f"{start}{sound},{label}" for label, sound in sounds.items() for start in starts]
    (tmp_path / "texts.csv").write_text("\n".join(["text,label", *rows, "the a,"]))
    return tmp_path / "texts.csv"
