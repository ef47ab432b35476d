"""Every error names the argument and its value."""

import functools

import pytest
import torch

from student_ext import MixedTarget, StudentLoss, bases, student_loss
from student_ext.backends import choice
from tests.cases import make_case

LABELS = torch.zeros(9, 2, dtype=torch.int64)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"features": torch.ones(9, 25)}, r"features .*24.* \(9, 25\)"),
        ({"features": torch.ones(24)}, r"features .* \(24,\)"),
        ({"features": torch.ones(9, 24).long()}, "features .*int64"),
        ({"features": [1.0]}, "features .*list"),
        ({"features": torch.ones(9, 24, device="meta")}, "features is on meta"),
        ({"means": torch.ones(1, 24)}, r"means .*2 classes.* \(1, 24\)"),
        ({"dof": torch.ones(21, 1)}, r"dof .* \(21, 1\)"),
        ({"dof": -torch.ones(21)}, "dof must be positive.* -1"),
        ({"target": torch.zeros(8).long()}, r"target .*\[9\].* \(8,\)"),
        ({"target": torch.zeros(9)}, r"float32 target .* \(9,\); labels must be integers"),
        ({"target": torch.zeros(9).bool()}, "target .*bool"),
        ({"target": torch.zeros(9, device="meta").long()}, "target is on meta"),
        ({"target": MixedTarget(LABELS, torch.ones(9, 3))}, r"target.labels.* \(9, 3\)"),
        ({"target": MixedTarget(LABELS, LABELS)}, "target.weights .*int64"),
        ({"weight": torch.ones(20)}, r"weight .* \(20,\)"),
        ({"counts": torch.ones(20)}, r"counts .* \(20,\)"),
        ({"counts": -torch.ones(21)}, "counts .*at least 0"),
        ({"counts": torch.ones(21), "form": "paper"}, "counts .*'paper'"),
        ({"margin": -0.1}, "margin .*-0.1"),
        ({"margin": torch.nan}, "margin .*nan"),
        ({"margin": "0.1"}, "margin .*'0.1'"),
        ({"center_weight": -1}, "center_weight .*-1"),
        ({"label_smoothing": 1.5}, "label_smoothing .*1.5"),
        ({"ignore_index": 0.5}, "ignore_index .*0.5"),
        ({"base": "hinge"}, "base must be one of ce, gce.*'hinge'"),
        ({"base": bases.GCE}, "base .*the class GCE"),
        ({"base": lambda log_p: log_p.sum(1)}, r"base .*shape \(9,\)"),
        ({"form": "printed"}, "form .*'printed'"),
        ({"reduction": "avg"}, "reduction .*'avg'"),
        ({"backend": "cuda"}, "backend .*'cuda'"),
        ({"workspace": 0}, "workspace .*0"),
        ({"regularizer": "confidence"}, "regularizer .*'confidence'"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_arguments(change, message):
    with pytest.raises((TypeError, ValueError), match=message):
        student_loss(**{**vars(make_case()), **change})


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: StudentLoss(1, 8), "num_classes .*2.* 1"),
        (lambda: StudentLoss(4, 0), "dim .* 0"),
        (lambda: StudentLoss(4, 8, margin=-1), "margin .*-1"),
        (lambda: setattr(StudentLoss(4, 8), "form", "printed"), "form .*'printed'"),
        (lambda: bases.GCE(0), r"q must lie in \(0, 1\], but is 0"),
        (lambda: bases.JS(1), r"pi must lie in \(0, 1\), but is 1"),
        (lambda: bases.SCE(1, -2), "beta .*-2"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_constructors(make, message):
    with pytest.raises(ValueError, match=message):
        make()


def test_an_option_is_not_taken_for_an_equal_one_of_another_type():
    student_loss(**vars(make_case()), ignore_index=1)
    for equal in (1.0, True):
        with pytest.raises(TypeError, match="ignore_index"):
            student_loss(**vars(make_case()), ignore_index=equal)


@pytest.mark.parametrize("label", [21, -1, 2**40])
@pytest.mark.parametrize("target", ["plain", "mixed"])
def test_a_label_out_of_range(engine, target, label):
    if engine.device == "cuda":
        pytest.skip("a device-side assert ends the process: see test_gpu.py")
    case = make_case(target=target)
    (case.target if target == "plain" else case.target.labels[:, 1])[4] = label
    with pytest.raises(ValueError, match=rf"target holds the label {label}, .*\[0, 21\)"):
        student_loss(**vars(case), backend=engine.backend)


@pytest.mark.parametrize("n", [0.0, -2.5])
def test_an_n_that_is_not_positive(engine, n):
    case = make_case().to(engine.device)
    case.dof[5] = n
    if engine.device == "cuda" or engine.backend == "triton":  # the GPU kernels cannot raise
        assert student_loss(**vars(case), backend=engine.backend).isnan()
    else:
        with pytest.raises(ValueError, match=f"dof must be positive, but holds {n:g}"):
            student_loss(**vars(case), backend=engine.backend)


def test_only_auto_falls_back(monkeypatch):
    case = make_case()
    monkeypatch.setattr(choice, "why_missing", lambda backend, device: "it was left out")
    monkeypatch.setattr(choice, "fastest", functools.cache(choice.fastest.__wrapped__))
    assert StudentLoss(21, 24).backend_for(case.features) == "eager"
    assert student_loss(**vars(case)).isfinite()
    for backend in ("native", "triton"):
        with pytest.raises(RuntimeError, match=f"'{backend}' cannot run on cpu: it was left out"):
            student_loss(**vars(case), backend=backend)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    with pytest.warns(UserWarning, match="eager backend on the GPU.*triton: it was") as said:
        assert [choice.fastest("cuda") for _ in range(2)] == ["eager"] * 2
    assert len(said) == 1


@pytest.mark.parametrize("engine", ["native-cpu"], indirect=True)
def test_auto_takes_the_fused_backend_where_it_can(engine):
    case = make_case()
    want = student_loss(**vars(case))
    assert len(engine.calls) == 1

    torch.testing.assert_close(student_loss(**vars(case), base=torch.neg), want)
    gradient = torch.func.grad(student_loss)(*vars(case).values())
    assert gradient.shape == case.features.shape
    assert len(engine.calls) == 1
    with pytest.raises(RuntimeError, match="a custom base loss has no kernel"):
        student_loss(**vars(case), base=torch.neg, backend="native")
