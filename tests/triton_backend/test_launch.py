"""What the mock GPU cannot show of a launch: its device, and a changing margin."""

import contextlib

import pytest
import torch

pytest.importorskip("triton")

from student_ext import StudentLoss
from student_ext.triton_kernels import backend
from student_ext.triton_kernels.plan import Plan
from tests.cases import error, make_case

pytestmark = pytest.mark.parametrize(
    "engine", ["triton-cuda" if torch.cuda.is_available() else "triton-cpu"], indirect=True
)


def test_every_launch_happens_on_its_tensors_device(engine, monkeypatch):
    guards, seen = [], []

    @contextlib.contextmanager
    def guard(device):
        guards.append(device)
        yield
        guards.pop()

    monkeypatch.setattr(backend, "on_device", guard)
    monkeypatch.setattr(Plan, "launch", lambda *_, **__: seen.append(list(guards)))
    case = make_case().to(engine.device)
    head = StudentLoss(21, 24, backend="triton", device=engine.device)
    head(case.features, case.target).backward()
    head.topk(case.features, 2)
    assert seen == [[case.features.device]] * 8


def test_a_changed_margin_moves_to_the_op_that_cuda_graphs_leave_out(engine):
    case, graphs = make_case().to(engine.device), []
    head = StudentLoss(21, 24, backend="triton", device=engine.device).requires_grad_(False)
    torch.compiler.reset()
    compiled = torch.compile(head, backend=lambda graph, _: graphs.append(graph.code) or graph)
    for margin in (0.1, 0.5, 2.0):
        head.margin = margin
        assert error(compiled(case.features, case.target), head(case.features, case.target)) < 1e-6
    assert ["scheduled_forward" in code for code in graphs] == [False, True]
    assert torch.Tag.cudagraph_unsafe in torch.ops.student_ext.scheduled_forward.default.tags
