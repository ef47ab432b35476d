import json
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from bench.audit import parts
from student_ext import StudentLoss
from student_ext.audit import LabelScores
from student_ext.audit.flags import flag
from student_ext.audit.model_faults import has_learnt
from student_ext.data import load

TOO_LITTLE = "learnt too little to judge"


@settings(max_examples=60)
@given(st.lists(st.tuples(st.floats(-2, 2), st.floats(0, 2), st.integers(0, 5))))
def test_flags_are_the_worst_disputes_between_two_classes(samples):
    margin, lead, predicted = np.array(samples).reshape(-1, 3).T
    predicted = predicted.astype(int)
    flags = flag(margin, lead, np.where(margin < 0, 6, predicted), predicted)
    assert (margin[flags] < 0).all()
    for own in predicted == np.arange(6)[:, None]:
        assert margin[own & flags].max(initial=-2) <= margin[own & ~flags].min(initial=2) + 1e-9


def test_one_sided_disputes_are_noise_and_even_ones_are_not():
    margin = np.r_[np.tile([-0.1, -0.1, 0.1, 0.1, 0.1, 0.1], 50), np.ones(1200)]
    given = np.arange(1500) % 2
    for labels, flagged in ((given, 0), (np.where(margin < 0, 0, given), 100)):
        predicted = np.where(margin < 0, 1 - labels, labels)
        assert flag(margin, np.abs(margin), labels, predicted).sum() == flagged


def test_disputes_that_run_the_common_way_are_flagged_first():
    margin = np.r_[np.full(20, -0.5), np.full(5, -0.6), np.full(75, 0.1), np.ones(900)]
    predicted = np.r_[np.zeros(20, int), np.ones(5, int), np.arange(975) % 2]
    lead = np.where(np.arange(1000) < 8, 2, np.abs(margin))
    flags = flag(margin, lead, np.where(margin < 0, 1 - predicted, predicted), predicted)
    assert flags[:20].any() and not flags[20:].any()


@pytest.mark.parametrize("noise", [0, 0.05])
def test_a_head_that_gives_a_rare_class_too_much_room(noise):
    rng = np.random.default_rng(0)
    true = (np.arange(4000) < 400).astype(int)
    wrong = rng.random(4000) < noise
    x = torch.tensor(np.c_[rng.normal(5 * true - 1.2), np.full(4000, 8)]).float()
    head, scores = StudentLoss(2, 2), LabelScores(true ^ wrong)
    head.init_from_linear(torch.tensor([[-1.0, 0], [1, 0]]))
    for _ in range(3):
        scores.update(torch.arange(4000), x, head)
        scores.end_epoch()
    issues = scores.issues("ab")
    assert np.mean(issues.predicted_label != true) > 0.09 and issues.has_learnt
    assert issues.is_label_issue[~wrong].mean() < 0.02
    assert issues.is_label_issue[wrong].sum() >= 0.7 * wrong.sum()


def test_a_model_must_beat_chance_and_use_its_classes():
    rng = np.random.default_rng(0)
    true, draw = np.arange(1000) % 10, rng.random(1000)
    assert not has_learnt(true, rng.permutation(true), 10)
    assert not has_learnt((true == 0).astype(int), np.zeros_like(true), 10)
    assert not has_learnt(true, np.where(draw < 0.6, true % 2, true), 1)
    assert has_learnt(np.where(draw < 0.7, rng.permutation(true), true), true, 1)
    long_tail = np.where(true < 8, 0, np.arange(1000) // 10)
    assert has_learnt(np.where(draw < 0.6, rng.integers(0, 100, 1000), long_tail), long_tail, 8)


def trained(run, x, y, flags=""):
    np.savez("data.npz", x_train=x, y_train=y)
    said = run(f"train data.npz --output run --device cpu -j 0 --no-plots {flags}")
    return said, json.loads(Path("run/metrics.json").read_text())["label_issues"]


def test_train_says_when_it_has_learnt_too_little(shared_data, run):
    data = np.load(shared_data("mnist.npz"))
    x, y = data["x_train"][:400], data["y_train"][:400]
    said, flagged = trained(run, x, y, "--epochs 1 --lr 1e-6")
    assert TOO_LITTLE in said and not flagged


def test_train_flags_few_clean_labels_of_unequal_classes(shared_data, run):
    data = np.load(shared_data("agnews_features.npz"))
    true = data["y_train_clean"]
    rows = np.r_[np.flatnonzero(true == 2)[:1800], np.flatnonzero(true == 3)[:200]]
    said, flagged = trained(run, data["x_train"][rows], true[rows])
    assert TOO_LITTLE not in said and flagged < 40


def test_small_parts_with_crowd_labels_are_level_with_cleanlab(shared_data):
    rows = list(parts(load(shared_data("agnews_features.npz")), 1000, 3, 0))
    ours, theirs = (
        np.mean([[row["f1"], row["on true labels"]] for row in rows if row["tool"] == tool], 0)
        for tool in ("student-ext", "cleanlab")
    )
    assert ours[0] > theirs[0] and ours[1] < theirs[1]
