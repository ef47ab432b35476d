"""gradcheck and opcheck, for every backend, form and base."""

import pytest
import torch

from student_ext import bases, regularizers, student_loss
from student_ext.backends import choice, ops
from student_ext.backends.interface import INTEGERS
from student_ext.backends.passes import Passes
from student_ext.loss.classes import Classes
from student_ext.loss.options import Options
from student_ext.loss.targets import Target
from tests.cases import FORMS, TARGETS, describe, error, make_case, run, upstream_for

SMOOTH = [name for name in bases.NAMES if name != "jnpl"]  # JNPL stops gradients


def small_case(device, target):
    return make_case(rows=3, classes=5, dim=4, target=target).cast(torch.float64).to(device)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("base", SMOOTH)
def test_gradcheck(engine, base, form):
    # The interpreter is slow: there each base takes one kind of target, in turn.
    for target in [TARGETS[SMOOTH.index(base) % 3]] if engine.interpreted else TARGETS:
        case = small_case(engine.device, target)
        options = {"base": base, "form": form, "backend": engine.backend, "reduction": "none"}
        if form == "tempered":
            options["counts"] = torch.tensor([90, 0, 7, 30, 2], device=engine.device)
        assert torch.autograd.gradcheck(
            lambda *leaves, t=case.target, options=options: student_loss(*leaves, t, **options),
            case.leaves(),
            atol=1e-7,
            rtol=1e-5,
            fast_mode=engine.backend != "native",
            check_undefined_grad=not engine.interpreted,
            nondet_tol=1e-12 if engine.backend == "eager" else 0.0,
        )
    assert engine.calls


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(
    "options",
    [
        {"base": "jnpl"},
        {"regularizer": regularizers.Confidence(0.9, 1.0)},
        {"regularizer": regularizers.WarmupConfidence(0.9, 1.0)},
    ],
    ids=["jnpl", "confidence", "warm-up"],
)
def test_terms_with_a_stop_gradient_match_eager(fused, form, options):
    case = make_case(rows=12, classes=4).cast(torch.float64)
    got = run(fused, case, form=form, **options)
    leaves = case.to(fused.device).leaves()
    torch.manual_seed(7)
    loss = student_loss(
        *leaves, case.to(fused.device).target, backend="eager", form=form, **options
    )
    want = (loss, *torch.autograd.grad(loss, leaves, upstream_for(loss)))
    assert max(map(error, got, want)) < 1e-9


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("base", SMOOTH)
def test_eager_is_twice_differentiable(base, form):
    case = small_case("cpu", "mixed")
    assert torch.autograd.gradgradcheck(
        lambda *leaves: student_loss(*leaves, case.target, base=base, form=form, backend="eager"),
        case.leaves(),
        fast_mode=True,
    )


def test_a_fused_backend_refuses_a_second_derivative(fused):
    case = small_case(fused.device, "plain")
    leaves = case.leaves()
    loss = student_loss(*leaves, case.target, backend=fused.backend)
    with pytest.raises(RuntimeError, match="first derivatives only"):
        torch.autograd.grad(loss, leaves, create_graph=True)


@pytest.fixture
def same_padding(fused, monkeypatch):
    """opcheck compares every output, and the saved buffers have padding that nothing writes.

    Python's buffers get zeros. The extension's cannot, so each pass returns the first one's.
    """
    new_empty, forward, first = torch.Tensor.new_empty, choice.kernels(fused.backend).forward, []

    def with_the_first_buffers(*call):
        loss, *saved = forward(*call)
        first[:] = first or saved
        return [loss, *(buffer.clone() for buffer in first)]

    monkeypatch.setattr(torch.Tensor, "new_empty", lambda *a, **k: new_empty(*a, **k).zero_())
    if fused.backend == "native":
        monkeypatch.setattr(choice.kernels("native"), "forward", with_the_first_buffers)


def arguments(engine, base, form, target):
    case = make_case(rows=3, classes=5, dim=4, target=target).to(engine.device)
    features, means, dof = case.leaves()
    classes = Classes(means, dof, False, None, 5)
    parsed = Target.parse(case.target, features, 5)
    inputs, spec = describe(Passes(features, classes, Options(base=base, form=form), False), parsed)
    return *inputs, None, engine.backend, [*spec[:INTEGERS]], [*spec[INTEGERS:]]


@pytest.mark.parametrize("base", bases.NAMES)
def test_opcheck(fused, same_padding, base):
    form = FORMS[bases.NAMES.index(base) // 3]
    target = TARGETS[bases.NAMES.index(base) % 3]
    torch.library.opcheck(ops.forward, arguments(fused, base, form, target))
    assert fused.calls


@pytest.mark.parametrize("needs", [[True, True, True], [False, True, False]], ids=str)
def test_opcheck_of_the_backward_op(fused, needs):
    *inputs, margin, backend, integers, reals = arguments(fused, "ce", "tempered", "mixed")
    inputs = [None if tensor is None else tensor.detach() for tensor in inputs]
    loss, *saved = ops.forward(*inputs, margin, backend, integers, reals)
    call = (torch.ones_like(loss), inputs, saved, needs, margin, backend, integers, reals)
    torch.library.opcheck(ops.backward, call)
    assert fused.calls
