"""The robustness that a run sets for itself, and the class prior that it predicts with."""

from unittest import mock

import numpy as np
import pandas as pd
import pytest
import torch

from student_ext import StudentLoss
from student_ext.data import Split, noise
from student_ext.data import load as load_data
from student_ext.train import load
from student_ext.train.defaults import resolve
from student_ext.train.inputs.feed import Feed
from student_ext.train.inputs.preprocessing import Preprocessing
from student_ext.train.loop import pretrained
from student_ext.train.loop.selection import Selection
from student_ext.train.loop.trainer import Trainer
from student_ext.train.settings import Settings
from student_ext.train.world import World

QUICK = "--epochs 4 -b 256 --lr 0.01"


def clusters(path, spread, shares=(0.1,) * 10, size=3000, dim=16):
    """Training vectors, and 1,000 to test on, around one centre for each class."""
    rng = np.random.default_rng(1)  # not the seed of --noise
    y = rng.choice(len(shares), size + 1000, p=shares)
    x = rng.normal(size=(len(shares), dim))[y] + spread * rng.normal(size=(len(y), dim))
    np.savez(path, x_train=x[:size], y_train=y[:size], x_test=x[size:], y_test=y[size:])
    return path


def robustness(run):
    return pd.read_csv(run / "epochs.csv").robustness.tolist()


def test_wrong_labels_raise_the_robustness_and_a_hard_task_lowers_it(train, tmp_path):
    """The two models agree with about as many of their labels."""
    noisy = train(clusters(tmp_path / "easy.npz", 0.3), QUICK, "--noise symmetric:0.5")
    hard = train(clusters(tmp_path / "hard.npz", 2.7, size=20_000), QUICK, name="hard")
    assert noisy["train_accuracy"] == pytest.approx(hard["train_accuracy"], abs=10)
    assert hard["robustness"] < 0.5 and noisy["robustness"] > 0.8
    # The first epoch's robustness was far higher, and with it the logits' scale.
    assert hard["calibration_error"]["as_saved"] < 15


def test_the_last_fitted_temperature_stays_while_the_robustness_does(train, tmp_path):
    temperatures = []

    def observed(self, on_step, epoch=Trainer.epoch):
        figures = epoch(self, on_step)
        temperatures.append(self.network.head.temperature.item())
        return figures

    with mock.patch.object(Trainer, "epoch", observed):
        metrics = train(clusters(tmp_path / "easy.npz", 1), QUICK, "--noise symmetric:0.3")
    assert robustness(tmp_path / "run")[1:] == [0.9] * 3
    assert temperatures[0] != temperatures[1] == temperatures[3] == metrics["temperature"]


def test_few_samples_get_the_highest_robustness_from_the_start(train, blobs, tmp_path):
    train(blobs, "--epochs 2")
    assert robustness(tmp_path / "run") == [0.9, 0.9]


def test_a_frozen_run_on_few_samples_gains_from_its_softer_loss(tmp_path):
    clean = load_data(clusters(tmp_path / "few.npz", 3, (0.2,) * 5, size=400, dim=128))
    noisy, world = noise.apply("symmetric:0.5", clean, 0), World(torch.device("cpu"))
    feed, test = Feed(noisy.train, Preprocessing((128,)), world.device), clean.tests["test"]

    def accuracy(**given):
        settings = resolve(Settings(encoder="any", amp=False, **given), noisy)
        trainer = pretrained.rehearse(settings, feed, 5, np.zeros(400, bool), world, float)
        with torch.no_grad():
            features = trainer.network.eval().features(torch.from_numpy(test.array))
        return 100 * np.mean(trainer.network.head.topk(features)[1][:, 0].numpy() == test.labels)

    soft, sharp = accuracy(), max(accuracy(robustness=q) for q in (0.6, 0.9))
    assert soft > sharp + 2


def test_a_background_class_is_not_traded_for_the_rare_ones(train, tmp_path):
    data = clusters(tmp_path / "skewed.npz", 2.5, (0.94, 0.02, 0.02, 0.02), size=1500)
    ours, high = train(data, QUICK), train(data, QUICK, "--robustness 0.9", name="high")
    assert ours["test_accuracy"] > max(92, high["test_accuracy"] + 3)


def test_a_given_robustness_stays(train, tmp_path):
    train(clusters(tmp_path / "easy.npz", 0.3), QUICK, "--robustness 0.2 --paper-epochs 0.5")
    assert robustness(tmp_path / "run") == [0.2] * 4


def test_the_dials_samples_are_trained_on_in_the_second_half_alone(train, tmp_path):
    trained, batches = [], Feed.batches

    def observed(self, parts, *seed):
        if seed:  # a look passes none
            trained.append(len(np.unique(np.concatenate(parts))))
        return batches(self, parts, *seed)

    with mock.patch.object(Feed, "batches", observed):
        train(clusters(tmp_path / "easy.npz", 0.3), QUICK)
    assert trained == pytest.approx([2700, 2700, 3000, 3000], abs=10)


def test_the_dial_resumes_exactly_and_sees_no_test_label(cli, train, tmp_path):
    def interrupted(self, on_step, epoch=Trainer.epoch):
        if len(self.history) == 2:
            raise KeyboardInterrupt
        return epoch(self, on_step)

    data = clusters(tmp_path / "hard.npz", 3, size=8000)
    arrays = dict(np.load(data))
    np.savez(other := tmp_path / "other.npz", **arrays | {"y_test": (arrays["y_test"] + 1) % 10})
    with mock.patch.object(Trainer, "epoch", interrupted):
        cli("train", other, "--output", tmp_path / "again", "--device cpu", QUICK, fails=True)
    train(other, "--resume", name="again")
    train(data, QUICK)
    assert robustness(tmp_path / "again") == robustness(tmp_path / "run")
    assert len(set(robustness(tmp_path / "run"))) == 4
    resumed, unbroken = (load(tmp_path / name).state_dict() for name in ("again", "run"))
    torch.testing.assert_close(resumed, unbroken, rtol=0, atol=0)


def test_the_prior_gains_accuracy_and_balanced_gains_recall(cli, train, tmp_path):
    data = clusters(tmp_path / "skewed.npz", 2.5, (0.91, 0.03, 0.03, 0.03))
    usual, balanced = train(data, QUICK), train(data, QUICK, "--balanced", name="balanced")
    assert usual["test_accuracy"] > max(89, balanced["test_accuracy"] + 5)
    assert balanced["mean_class_accuracy"] > usual["mean_class_accuracy"] + 5
    counts = np.bincount(np.load(data)["y_train"])
    assert load(tmp_path / "run").network.head.counts.tolist() == counts.tolist()
    printed = cli("train", data, "--output", tmp_path / "run", "--resume")
    assert f"mean recall {usual['mean_class_accuracy']:.2f}%" in printed


def test_selection_drops_neither_a_rare_class_nor_the_common_one_for_the_prior():
    labels = np.arange(40) % 2
    options = Settings(select_after=1, select_interval=1, epochs=3, select=True)
    selection = Selection(options, Split(np.arange(40), labels), 2, np.zeros(40, bool))
    head = StudentLoss(2, 2, counts=torch.tensor([1000, 10]), use_prior=True)
    head.init_from_linear(torch.eye(2))
    # Half the samples lie just on the rare class's side, where the prior overrules the density.
    features = torch.eye(2)[labels]
    features[:20] = torch.tensor([1, 1.1])
    selection.observe(head, np.arange(40), features)
    assert selection.filter.end_epoch().all() and head.use_prior
