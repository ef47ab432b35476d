"""A call is checked and planned once for each signature, and never runs another call's plan."""

import gc
import weakref

import pytest
import torch

from student_ext import StudentLoss, bases, regularizers, student_loss
from student_ext.backends import choice
from student_ext.head import call
from tests.cases import TARGETS, error, make_case

native_cpu = pytest.mark.parametrize("engine", ["native-cpu"], indirect=True)


@pytest.fixture
def checks(monkeypatch):
    """One entry for each time that a call has been checked."""
    seen, checked = [], call.checked
    monkeypatch.setattr(call, "checked", lambda *given: seen.append(1) or checked(*given))
    return seen


@pytest.mark.parametrize("target", TARGETS)
def test_other_values_take_the_same_plan(engine, checks, target):
    head, twin = (
        StudentLoss(21, 24, backend=b, device=engine.device) for b in (engine.backend, "eager")
    )
    cases = [make_case(target=target, seed=seed).to(engine.device) for seed in range(3)]
    losses = []
    for case in cases:
        head.means.data = case.means
        losses.append(head(case.features, case.target))
    assert len(checks) == 1 and len(engine.calls) == 3
    for case, loss in zip(cases, losses, strict=True):
        twin.means.data = case.means
        assert error(loss, twin(case.features, case.target)) < 1e-4


@native_cpu
def test_each_mode_has_its_own_plan(engine, monkeypatch):
    native, specs = choice.kernels("native"), []
    forward = native.forward
    monkeypatch.setattr(native, "forward", lambda *a: specs.append(a[1]) or forward(*a))
    case, head = make_case(), StudentLoss(21, 24)
    for _ in range(2):
        for mode in (torch.enable_grad(), torch.no_grad(), torch.autocast("cpu")):
            with mode:
                head(case.features, case.target)
        head.requires_grad_(False)(case.features, case.target)
        head.requires_grad_(True)
    assert [(spec.keep, spec.half) for spec in specs] == [(1, 0), (0, 0), (1, 1), (0, 0)] * 2


@pytest.mark.parametrize(
    ("name", "spoil"),
    [
        ("features", lambda x: x.long()),
        ("features", lambda x: x.tolist()),
        ("target", lambda y: y[1:]),
        ("target", lambda y: y.to("meta")),
        ("dof", lambda n: n[1:]),
        ("dof", lambda n: -n),
        ("weight", lambda w: w[1:]),
    ],
)
def test_bad_input_is_refused_after_a_good_call(name, spoil):
    good = vars(make_case()) | {"weight": torch.ones(21)}
    student_loss(**good)
    for _ in range(2):
        with pytest.raises((TypeError, ValueError), match=name):
            student_loss(**good | {name: spoil(good[name])})


@pytest.mark.parametrize("regularizer", [None, regularizers.Confidence()], ids=str)
def test_a_plan_keeps_no_tensor_alive(engine, regularizer):
    case = make_case().to(engine.device)
    student_loss(**vars(case), backend=engine.backend, regularizer=regularizer)
    tensors = [weakref.ref(tensor) for tensor in vars(case).values()]
    del case
    gc.collect()
    assert len(call._PLANS) == 1 and [tensor() for tensor in tensors] == [None] * 4


def test_a_schedule_does_not_fill_the_memory(monkeypatch):
    monkeypatch.setattr(call, "_MOST_PLANS", 4)
    case, losses = make_case(), set()
    for step in range(10):
        losses.add(student_loss(**vars(case), margin=step / 10).item())
    assert len(losses) == 10 and len(call._PLANS) <= 4


def test_a_users_base_loss_is_neither_mistaken_for_an_equal_one_nor_kept():
    class Scaled(bases.CE):  # it inherits an `==` that sees no factor
        def __init__(self, factor):
            vars(self)["factor"] = factor

        def loss(self, log_p, t):
            return -self.factor * log_p

    case, losses = make_case(), [Scaled(1), Scaled(2)]
    one, two = (student_loss(**vars(case), base=base, center_weight=0) for base in losses)
    assert error(two, 2 * one) < 1e-6
    last = weakref.ref(losses.pop())
    gc.collect()
    assert last() is None


@native_cpu
def test_the_regularizer_of_a_custom_base_loss_is_eager_too(engine):
    options = {"base": torch.neg, "regularizer": regularizers.Confidence()}
    assert student_loss(**vars(make_case()), **options).isfinite() and not engine.calls
