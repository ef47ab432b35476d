"""torch.compile(fullgraph=True) gives eager's results, without a new graph for each value."""

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

from student_ext import MixedTarget, StudentLoss, regularizers, student_loss
from tests.cases import error, make_case


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def agree(compiled, head, case):
    results = []
    for function in (compiled, head):
        features = case.features.detach().requires_grad_()
        torch.manual_seed(1)
        loss = function(features, case.target)
        results.append((loss, *torch.autograd.grad(loss, [features, *head.parameters()])))
    assert max(map(error, *results)) < 1e-4


def test_a_changing_batch_size(engine):
    # Inductor would spend minutes on C++ for the eager backend's graph.
    slow = (engine.backend, engine.device) == ("eager", "cpu")
    counter = CompileCounterWithBackend("aot_eager" if slow else "inductor")
    head = StudentLoss(21, 24, backend=engine.backend, device=engine.device)
    compiled = torch.compile(head, fullgraph=True, backend=counter)
    for rows in (5, 9, 12, 70):
        agree(compiled, head, make_case(rows=rows, ignored=1).to(engine.device))
    assert counter.frame_count == 2  # the first size, then any size
    assert engine.calls


def test_a_changing_number_of_labels(fused):
    counter, case = CompileCounterWithBackend("aot_eager"), make_case().to(fused.device)
    head = StudentLoss(21, 24, backend=fused.backend, device=fused.device)
    compiled = torch.compile(head, fullgraph=True, backend=counter)
    for count in (2, 3, 4):
        target = MixedTarget(torch.randint(21, (9, count)), torch.rand(9, count))
        agree(compiled, head, case.but(target=target).to(fused.device))
    assert counter.frame_count == 2


@pytest.mark.parametrize("option", ["margin", "robustness"])
def test_a_changing_option(fused, option):
    counter = CompileCounterWithBackend("aot_eager")
    head = StudentLoss(21, 24, backend=fused.backend, device=fused.device)
    compiled = torch.compile(head, fullgraph=True, backend=counter)
    for value in (0.1, 0.2, 0.0, 0.3, 0.7, 0.9):
        setattr(head, option, value)
        agree(compiled, head, make_case().to(fused.device))
    assert len(counter.graphs) <= 3  # the first value, a restart, then any value


@pytest.mark.parametrize(
    ("target", "options"),
    [
        ("mixed", {"base": "jnpl", "form": "paper", "regularizer": regularizers.Confidence()}),
        ("dense", {"base": "apl", "regularizer": regularizers.WarmupConfidence()}),
    ],
    ids=["mixed", "dense"],
)
def test_other_options_with_dynamic_shapes(fused, target, options):
    head = StudentLoss(21, 24, backend=fused.backend, weight=torch.rand(21), **options)
    compiled = torch.compile(
        head.to(fused.device), fullgraph=True, dynamic=True, backend="aot_eager"
    )
    agree(compiled, head, make_case(target=target).to(fused.device))


@pytest.mark.parametrize("dynamic", [False, True])
def test_the_function_compiles(fused, dynamic):
    case = make_case().to(fused.device)
    options = {"backend": fused.backend, "base": "gce", "margin": 0.2}
    compiled = torch.compile(student_loss, fullgraph=True, backend="aot_eager", dynamic=dynamic)
    assert error(compiled(**vars(case), **options), student_loss(**vars(case), **options)) < 1e-6
    assert len(fused.calls) == 2
