import csv

import numpy as np
import pytest
from click.testing import CliRunner

from student_ext.cli import main


@pytest.fixture(autouse=True)
def in_scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("STUDENT_EXT_CACHE", str(tmp_path / "cache"))


@pytest.fixture
def run():
    """Runs a command line and returns its output. It must succeed, or fail with `error`."""

    def invoke(line, error=None):
        result = CliRunner().invoke(main, line.split(), catch_exceptions=False)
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
