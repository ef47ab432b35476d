import json

import numpy as np
import pytest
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
