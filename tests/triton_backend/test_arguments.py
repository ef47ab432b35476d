"""The backend checks each tensor itself, since its kernels get only addresses."""

import pytest
import torch

pytest.importorskip("triton")

from student_ext import StudentLoss
from student_ext.backends import ops
from student_ext.backends.passes import Passes
from student_ext.loss.classes import Classes
from student_ext.loss.options import Options
from student_ext.loss.targets import Target
from student_ext.triton_kernels import backend
from student_ext.triton_kernels.plan import Plan
from tests.cases import describe, make_case

pytestmark = pytest.mark.parametrize(
    "engine", ["triton-cuda" if torch.cuda.is_available() else "triton-cpu"], indirect=True
)

FAULTS = {
    "short": lambda tensor: tensor[1:],
    "dtype": lambda tensor: tensor.short(),
    "device": lambda tensor: tensor.to("meta"),
    "axes": lambda tensor: tensor[..., None],
}


@pytest.fixture
def no_launch(monkeypatch):
    monkeypatch.setattr(Plan, "launch", lambda *_, **__: pytest.fail("it got to a launch"))


def described(engine, target="mixed"):
    case = make_case(target=target).to(engine.device)
    tally = torch.ones(22, dtype=torch.float64, device=engine.device)
    classes = Classes(case.means, case.dof, False, torch.ones_like(case.dof), 21, None, tally)
    passes = Passes(case.features, classes, Options(base="jnpl", reduction="none"), False)
    return describe(passes, Target.parse(case.target, case.features, 21))


@pytest.mark.parametrize("target", ["plain", "mixed", "dense"])
def test_a_bad_input_is_refused(engine, no_launch, target):
    inputs, spec = described(engine, target)
    for field, tensor in inputs._asdict().items():
        for spoil in FAULTS.values() if tensor is not None else ():
            with pytest.raises(ValueError):
                backend.forward(inputs._replace(**{field: spoil(tensor)}), spec, None)
    for absent in ({"uniforms": None}, {"labels": None, "weights": None}):
        with pytest.raises(ValueError, match="is missing"):
            backend.forward(inputs._replace(**absent), spec, None)


@pytest.mark.parametrize("fault", FAULTS)
def test_a_bad_argument_of_the_backward_pass_is_refused(engine, no_launch, fault):
    inputs, spec = described(engine, "plain")
    given = backend.allocate(inputs, spec._replace(keep=1))
    for index, tensor in enumerate(given):
        grad, *saved = *given[:index], FAULTS[fault](tensor), *given[index + 1 :]
        with pytest.raises(ValueError, match="but the other tensors need"):
            backend.backward(grad, inputs, saved, spec._replace(keep=1), (True, True, True), None)


def test_a_traced_op_refuses_other_sizes(engine, no_launch):
    inputs, spec = described(engine)
    with pytest.raises(ValueError, match="labels"):
        ops.run("triton", spec, inputs._replace(labels=inputs.labels[:4]))


def test_a_head_whose_tensors_are_freed(engine):
    case = make_case().to(engine.device)
    head = StudentLoss(21, 24, backend="triton", device=engine.device)
    loss = head(case.features, case.target)
    head.means.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="freed"):
        loss.backward()
