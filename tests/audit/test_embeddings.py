import numpy as np
import pytest
import torch
from sklearn import metrics
from sklearn.datasets import load_digits
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from student_ext.audit import embeddings, find_label_issues


def test_cifar10n_human_noise(shared_data):
    data = np.load(shared_data("cifar10n_features.npz"))
    wrong = data["y_train"] != data["y_train_clean"]
    issues = find_label_issues(data["x_train"], data["y_train"])
    assert metrics.roc_auc_score(wrong, -issues.label_quality) >= 0.948
    assert metrics.average_precision_score(wrong, -issues.label_quality) >= 0.93
    assert metrics.f1_score(wrong, issues.is_label_issue) >= 0.86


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


@pytest.mark.parametrize("x", [np.eye(2), np.eye(5), np.zeros((4, 3))])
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
            sizes = [t.numel() for t in tree_leaves(result) if isinstance(t, torch.Tensor)]
            self.size = max([self.size, *sizes])
            return result

    monkeypatch.setattr(embeddings, "_WORKSPACE", 4 << 20)
    x, given, _ = clusters([3] * 2500)
    with Largest() as largest:
        find_label_issues(x, given, epochs=1)
    assert len(x) < largest.size < len(x) * 2500 / 10
