import csv
import shlex
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner

from student_ext.audit import LabelIssues
from student_ext.audit.samples import pooled
from student_ext.audit.source import source_arguments
from student_ext.cli import main
from student_ext.data import load


@pytest.fixture(autouse=True)
def in_scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("STUDENT_EXT_CACHE", str(tmp_path / "cache"))


@pytest.fixture
def run():
    """Runs a command line and returns its output. It must succeed, or fail with `error`."""

    def invoke(line, error=None):
        result = CliRunner().invoke(main, shlex.split(line), catch_exceptions=False)
        assert bool(result.exit_code) == bool(error), result.output
        assert (error or "") in result.output
        return result.output

    return invoke


@pytest.fixture
def table():
    def read(path="issues.csv"):
        with open(path, encoding="utf-8-sig", newline="") as file:
            return list(csv.DictReader(file))

    return read


@pytest.fixture
def audit():
    """Saves an audit of a source without a model, so that a test sets the findings.

    `wrong` and each of `groups` hold ids. Each wrong label's suggestion is the next class, and a
    group's first member has its best label.
    """

    def save(source, wrong=None, groups=(), name="issues.csv", **options):
        data = load(source, **options)
        samples, count = pooled(data), len(data.classes)
        rows = {str(id): row for row, id in enumerate(samples.ids)}
        flagged = np.zeros(len(samples), bool)
        flagged[slice(None) if wrong is None else [rows[str(id)] for id in wrong]] = True
        quality = np.where(flagged, 0.1, 0.7) + np.arange(len(samples)) * 1e-6
        group = np.full(len(samples), -1)
        for n, members in enumerate(groups):
            group[members := [rows[str(id)] for id in members]] = n
            quality[members[0]] += 0.2
        suggested = np.where(flagged, (samples.labels + 1) % count, samples.labels)
        found = LabelIssues(
            samples.ids, flagged, quality, samples.labels, suggested, data.classes, group
        )
        arguments = source_arguments([source], options)
        return found.save_with(samples, data.tests, Path(name), arguments, overwrite=True)

    return save


@pytest.fixture
def clusters():
    """Builds (features, given labels, true labels) for classes of the given sizes."""

    def build(sizes=(40, 40, 40), dim=16, spread=0.4, noise=0.1):
        rng = np.random.default_rng(0)
        true = np.repeat(np.arange(len(sizes)), sizes)
        x = rng.normal(size=(len(sizes), dim))[true] + spread * rng.normal(size=(len(true), dim))
        given = true.copy()
        rows = rng.permutation(len(true))[: round(noise * len(true))]
        given[rows] = (true[rows] + rng.integers(1, len(sizes), len(rows))) % len(sizes)
        return x.astype(np.float32), given, true

    return build


@pytest.fixture
def bert():
    """The folder of a tiny BERT that takes 64 tokens, and knows the words a0 to c5."""
    pytest.importorskip("sentence_transformers")
    from transformers import BertConfig, BertModel, BertTokenizer

    words = [f"{topic}{n}" for topic in "abc" for n in range(6)] + ["a"]
    vocabulary = {word: n for n, word in enumerate(["[PAD]", "[UNK]", "[CLS]", "[SEP]", *words])}
    sizes = {"hidden_size": 48, "num_hidden_layers": 1, "intermediate_size": 8}
    BertModel(BertConfig(vocab_size=len(vocabulary), **sizes)).save_pretrained("bert")
    BertTokenizer(vocabulary, model_max_length=64).save_pretrained("bert")
    return "bert"


@pytest.fixture
def vit():
    """The folder of a tiny vision transformer with random weights."""
    import timm

    timm.models.save_for_hf(timm.create_model("test_vit"), "vit", safe_serialization=True)
    return "vit"
