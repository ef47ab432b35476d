"""`train` under torchrun: real processes, on gloo over loopback."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

from student_ext import RowAdam, StudentLoss, backends, distributed
from student_ext.train import load

SHARDS = not backends.why_missing("native", "cpu")
needs_native = pytest.mark.skipif(not SHARDS, reason="the sharded head needs a fused backend")
# On two ranks, commit 909f03e trained 2 of 4 epochs with --sharded --negatives 20 under SparseAdam.
STORED = Path(__file__).with_name("stored") / "v2/sharded"


def torchrun(ranks, *arguments):
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", str(ranks)]
    command += ["--rdzv-backend", "c10d", "--rdzv-endpoint", "127.0.0.1:0"]
    command += ["--local-addr", "127.0.0.1", Path(__file__).with_name("ranks.py"), *arguments]
    environment = os.environ | {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr


@pytest.fixture(scope="module")
def runs(tmp_path_factory, blobs):
    output = tmp_path_factory.mktemp("ranks")
    rng, y = np.random.default_rng(0), np.arange(600) % 100
    x = rng.normal(size=(100, 16))[y] + 0.1 * rng.normal(size=(600, 16))
    np.savez(output / "many.npz", x_train=x[:500], y_train=y[:500], x_test=x[500:], y_test=y[500:])
    y = np.arange(2400) % 10
    x = rng.normal(size=(10, 16))[y] + 2 * rng.normal(size=(2400, 16))
    np.savez(output / "hard.npz", x_train=x, y_train=y)
    shutil.copytree(STORED, output / "stored")
    shutil.copy(STORED.with_name("data.npz"), output / "stored.npz")
    torchrun(2, blobs, output, "ddp", *["memory", "sharded"] * SHARDS)
    return output


def network(directory):
    return load(directory).state_dict()


@pytest.mark.parametrize("name, rows", [("ddp", 4), pytest.param("sharded", 2, marks=needs_native)])
def test_the_ranks_stay_in_step_and_cover_all_samples(runs, name, rows):
    first, second = (torch.load(runs / f"{name}.{rank}.pt") for rank in range(2))
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    assert (first["rows"], first["plain"]) == (rows, name == "ddp")
    metrics = json.loads((runs / name / "metrics.json").read_text())
    assert metrics["test_accuracy"] > 95 and metrics["selection_f1"] > 90
    issues = pd.read_csv(runs / name / "label_issues.csv")
    assert (issues.predicted_label == issues.id % 4).mean() > 0.9


def test_the_ranks_agree_on_the_robustness(runs):
    first, second = (torch.load(runs / f"dial.{rank}.pt")["robustness"] for rank in range(2))
    assert 0 < first == second < 0.9


@pytest.mark.parametrize("name", ["ddp", pytest.param("sharded", marks=needs_native)])
def test_sampled_classes_learn_on_several_ranks(runs, name):
    first, second = (torch.load(runs / f"sampled-{name}.{rank}.pt") for rank in range(2))
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    assert json.loads((runs / f"sampled-{name}/metrics.json").read_text())["test_accuracy"] > 90
    if name == "sharded":
        resumed, unbroken = network(runs / "sampled-resumed"), network(runs / "sampled-sharded")
        torch.testing.assert_close(resumed, unbroken, rtol=0, atol=0)


def adam_state(run, kind):
    """What an optimiser of this kind holds for the means, once it has loaded the run's shards."""
    head = StudentLoss(24, 16)
    optimizer = kind(head.parameters())
    distributed.load(next(run.glob("head-*")), head, optimizer)
    return optimizer.state[head.means]


@needs_native
def test_a_stored_sharded_run_trains_on_from_the_state_of_its_sparse_adam(runs):
    stored, loaded = adam_state(STORED, torch.optim.SparseAdam), adam_state(STORED, RowAdam)
    assert stored["exp_avg_sq"].all() and loaded["step"] == stored["step"] == 2 * 18
    for moment in ("exp_avg", "exp_avg_sq"):
        assert torch.equal(loaded[moment], stored[moment])
    gained = adam_state(runs / "stored", RowAdam)["step"] - stored["step"]
    assert gained.min() > 0 and gained.sum() == 2 * 18 * 20  # epochs, steps, and classes a step
    last = pd.read_csv(runs / "stored/epochs.csv").iloc[-1]
    assert last.epoch == 4 and last.train_accuracy > 45  # its own release ends at 53


@needs_native
def test_the_sharded_head_takes_the_steps_of_the_replicated_one(runs):
    sharded, replicated = network(runs / "sgd-sharded"), network(runs / "sgd-ddp")
    torch.testing.assert_close(sharded, replicated, rtol=1e-3, atol=1e-4)


@needs_native
def test_a_sharded_run_resumes_exactly_and_predicts_in_one_process(cli, runs, blobs):
    torch.testing.assert_close(network(runs / "resumed"), network(runs / "sharded"), rtol=0, atol=0)
    assert len(list(runs.glob("resumed/head-*"))) == 1
    assert len(cli("predict", runs / "sharded", blobs).splitlines()) == 101


@needs_native
@pytest.mark.skipif(sys.platform != "linux", reason="ru_maxrss is in Linux's units")
def test_no_rank_has_room_for_all_the_means(runs):
    """Half of the means and of two moments make 1.5, and 2 with the gradient; all means, 2.5.

    Loading holds the moments twice, where all of them would make 3.5.
    """
    for rank in range(2):
        run, resumed = json.loads((runs / f"memory.{rank}").read_text())
        assert 1.5 < run < 2.4 and resumed < 3


@pytest.mark.long
@needs_native
@pytest.mark.skipif(sys.platform != "linux", reason="ru_maxrss is in Linux's units")
def test_twice_the_ranks_need_about_half_the_memory(blobs, tmp_path):
    """A quarter of the means and of two moments make 0.75; with all the means, 1.5."""
    torchrun(4, blobs, tmp_path, "memory", "sampled")
    for rank in range(4):
        assert 0.75 < max(json.loads((tmp_path / f"memory.{rank}").read_text())) < 1.5
