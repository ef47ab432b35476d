import numpy as np
import pytest
import torch
from sklearn import metrics
from sklearn.datasets import load_digits
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from student_ext.audit import find_label_issues


@pytest.mark.parametrize(
    ("name", "f1", "precision", "auroc"),
    [
        pytest.param("cifar10n", 0.86, 0.935, 0.948, marks=pytest.mark.long),
        pytest.param("cifar100n", 0.78, 0.867, 0.9, marks=pytest.mark.long),
        ("agnews", 0.50, 0.635, 0.82),
        ("trec", 0.43, 0.696, 0.6),
    ],
)
def test_real_noise(shared_data, name, f1, precision, auroc):
    data = np.load(shared_data(f"{name}_features.npz"))
    wrong = data["y_train"] != data["y_train_clean"]
    issues = find_label_issues(data["x_train"], data["y_train"])
    assert metrics.average_precision_score(wrong, -issues.label_quality) >= precision
    assert metrics.roc_auc_score(wrong, -issues.label_quality) >= auroc
    assert metrics.f1_score(wrong, issues.is_label_issue) >= f1
    low, high = np.quantile(issues.label_quality, [0.01, 0.99])
    assert low < 0.15 and high > 0.95


@pytest.mark.parametrize(
    ("name", "cleanlab"),
    [
        pytest.param("cifar10n", 0.049, marks=pytest.mark.long),
        pytest.param("cifar100n", 0.110, marks=pytest.mark.long),
        pytest.param("agnews", 0.057, marks=pytest.mark.long),
        pytest.param("banking77", 0.022, marks=pytest.mark.long),
        ("trec", 0.101),
    ],
)
def test_clean_labels_get_no_more_flags_than_cleanlab_gives(shared_data, name, cleanlab):
    data = np.load(shared_data(f"{name}_features.npz"))
    issues = find_label_issues(data["x_train"], data["y_train_clean"])
    assert issues.is_label_issue.mean() <= cleanlab < np.mean(issues.label_quality < 0.5)


def test_the_models_own_mistakes_are_mostly_not_flagged(shared_data):
    data = np.load(shared_data("cifar10n_features.npz"))
    issues = find_label_issues(data["x_train"][:4000], data["y_train_clean"][:4000])
    assert np.mean(issues.predicted_label != issues.given_label) > 0.1
    assert issues.is_label_issue.mean() < 0.03


@pytest.mark.parametrize("rate", [0, 0.1, 0.6])
def test_one_default_for_any_noise_rate(rate):
    x, true = load_digits(return_X_y=True)
    rng = np.random.default_rng(0)
    wrong = rng.random(len(true)) < rate
    issues = find_label_issues(x, (true + wrong * rng.integers(1, 10, len(true))) % 10)
    flags = issues.is_label_issue
    if rate:
        assert metrics.f1_score(wrong, flags) > 0.9
        assert np.mean(issues.predicted_label[flags] == true[flags]) > 0.85
    else:
        assert flags.mean() < 0.005


@pytest.mark.parametrize(
    "shape",
    [
        {"sizes": [100] * 4, "dim": 768, "spread": 4},  # wide enough to be learnt by heart
        {"sizes": [8] * 150, "dim": 128, "spread": 1},
        {"sizes": [100, 100], "dim": 1, "spread": 0.01},
    ],
    ids=["wide", "small-classes", "one-dimension"],
)
def test_shapes_of_data(clusters, shape):
    x, given, true = clusters(**shape)
    assert metrics.f1_score(given != true, find_label_issues(x, given).is_label_issue) > 0.93


def test_a_rare_class_is_not_taken_for_noise(clusters):
    x, given, true = clusters([1900, 100], dim=64, spread=3, noise=0.05)
    flags = find_label_issues(x, given).is_label_issue
    assert flags[(true == 1) & (given == 1)].mean() < 0.1
    assert np.mean((given != true)[flags]) > 0.9


def test_classes_with_one_sample(clusters):
    x, given, _ = clusters([50, 1, 30, 1, 1, 2], dim=32, noise=0)
    given[0] = 2
    assert np.flatnonzero(find_label_issues(x, given).is_label_issue).tolist() == [0]


@pytest.mark.parametrize("x", [np.eye(2), np.eye(5)])
def test_next_to_no_data(x):
    issues = find_label_issues(x, np.arange(len(x)), epochs=2)
    assert np.isfinite(issues.label_quality).all()
    assert not issues.is_label_issue.any()


def test_scale_offset_and_type_do_not_matter(clusters):
    x, given, true = clusters()
    names = [("b", "c", "a")[label] for label in given]
    half = torch.from_numpy(x).bfloat16().requires_grad_()
    for features in (x * 1e30, x * 1e-30, x + 1000, (20 * x).astype(np.int8), half):
        issues = find_label_issues(features, names, epochs=2)
        assert np.array_equal(issues.is_label_issue, given != true)
    assert [issues.classes[label] for label in issues.given_label] == names


def test_columns_in_different_units(clusters):
    x, given, true = clusters()
    x = np.c_[x * np.logspace(-3, 3, 16), np.random.default_rng(0).normal(5e6, 1e6, len(x))]
    issues = find_label_issues(x, given)
    assert np.array_equal(issues.is_label_issue, given != true)
    assert not issues.is_near_duplicate_issue.any() and not issues.is_outlier_issue.any()


def test_unlabelled_rows_get_a_suggestion_and_keep_their_place(clusters):
    x, given, true = clusters()
    given[::4] = -1
    issues = find_label_issues(x, given)
    assert np.array_equal(issues.given_label, given) and np.array_equal(
        issues.predicted_label, true
    )
    assert np.array_equal(issues.is_label_issue, (given != true) & (given >= 0))
    assert np.array_equal(np.isnan(issues.label_quality), given < 0)


@pytest.mark.parametrize("exact", [8192, 1000], ids=["every-pair", "cells"])
def test_duplicates_are_grouped_with_conflicts_first(clusters, monkeypatch, exact):
    monkeypatch.setattr("student_ext.audit.neighbours._EXACT", exact)
    monkeypatch.setattr("student_ext.audit.neighbours._CELL", 32)
    x, given, _ = clusters([300] * 4, dim=48, spread=1, noise=0)
    x[100:120] = x[:20] + 0.1 * np.random.default_rng(1).normal(size=(20, 48))
    x[200:230], x[900] = x[50], x[60]
    groups = find_label_issues(x, given, epochs=1).near_duplicate_group
    found = [np.flatnonzero(groups == n).tolist() for n in range(groups.max() + 1)]
    assert found == [[60, 900], *([n, n + 100] for n in range(20)), [50, *range(200, 230)]]


def test_chance_neighbours_in_few_dimensions_are_no_duplicates(clusters):
    x, given, _ = clusters([300] * 3, dim=2, noise=0)
    assert find_label_issues(x, given, epochs=1).is_near_duplicate_issue.mean() < 0.01


def test_a_tight_class_is_no_group_of_duplicates(clusters):
    x, given, _ = clusters([200, 200, 100], dim=48, spread=1, noise=0)
    x[400:] = x[400] + 0.1 * (x[400:] - x[400])
    x[401] = x[402]
    flags = find_label_issues(x, given, epochs=1).is_near_duplicate_issue
    assert np.flatnonzero(flags).tolist() == [401, 402]


def test_the_fringe_of_a_wide_class_is_not_strays(shared_data):
    data = np.load(shared_data("agnews_features.npz"))
    issues = find_label_issues(data["x_train"][:600], data["y_train"][:600], epochs=1)
    assert issues.is_outlier_issue.sum() <= 1


def test_strays_of_one_kind_are_outliers_and_a_rare_class_is_not(clusters):
    x, given, true = clusters([200, 200, 200, 200, 6, 24], dim=128, spread=0.8, noise=0)
    given[true == 5] = np.arange(24) % 4
    assert np.array_equal(find_label_issues(x, given, epochs=1).is_outlier_issue, true == 5)


def test_seeded_and_leaves_the_callers_state_alone(clusters):
    x, given, _ = clusters()
    copy, state = x.copy(), torch.get_rng_state()
    first = find_label_issues(x, given, epochs=2)
    assert torch.equal(torch.get_rng_state(), state) and np.array_equal(x, copy)
    torch.rand(1)
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            again = find_label_issues(x, given, epochs=2)
        assert np.array_equal(first.label_quality, again.label_quality)


def test_no_samples_by_classes_array(clusters, monkeypatch):
    class Largest(TorchDispatchMode):
        size = 0

        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            result = func(*args, **kwargs or {})
            sizes = [t.nbytes for t in tree_leaves(result) if isinstance(t, torch.Tensor)]
            self.size = max([self.size, *sizes])
            return result

    monkeypatch.setattr("student_ext.audit.rows.WORKSPACE", 4 << 20)
    x, given, _ = clusters([3] * 2500)
    with Largest() as largest:
        find_label_issues(x, given, epochs=1)
    assert len(x) < largest.size / torch.float32.itemsize < len(x) * 2500 / 10
