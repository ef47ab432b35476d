"""What the mock GPU cannot show of a launch: its device, its stream, and a changing margin."""

import contextlib
from types import SimpleNamespace

import pytest
import torch

pytest.importorskip("triton")

from student_ext import StudentLoss
from student_ext.triton_kernels import launch
from student_ext.triton_kernels.arena import Layout
from tests.cases import error, make_case


class Gpus:
    """Stands for Triton's driver, torch's device guard, and a kernel with its C launcher."""

    fn = function = packed_metadata = "kernel"

    def __init__(self, scratch):
        self.current, self.streams, self.seen = 0, {0: 10, 1: 11}, []
        self.run = Run(lambda *given: self.seen.append((self.current, given[3])), scratch)

    def get_current_device(self):
        return self.current

    def get_current_stream(self, index):
        return self.streams[index]

    @contextlib.contextmanager
    def guard(self, device):
        before, self.current = self.current, device.index
        yield
        self.current = before

    def __getitem__(self, grid):
        return lambda *_, **__: self.seen.append((self.current, "dispatch")) or self


class Run:
    def __init__(self, start, scratch):
        self.launch, self.global_scratch_size, self.profile_scratch_size = start, scratch, 0

    def __call__(self, *given):
        self.launch(*given)


@pytest.fixture
def on_gpu_1(monkeypatch):
    def make(scratch=0):
        gpus, kind = Gpus(scratch), (lambda *fields: fields, Layout.of((4, torch.float32)))
        monkeypatch.setattr(launch, "REMEMBERS", True)
        monkeypatch.setattr(launch, "INTERPRETED", SimpleNamespace(value=False))
        monkeypatch.setattr(launch, "driver", SimpleNamespace(active=gpus))
        monkeypatch.setattr(torch.cuda, "device", gpus.guard)
        work = launch.Pass([launch.Launch(gpus, 1, (0,))], {}, torch.device("cuda", 1), kind)

        def step():
            (start,), *given = work.begin(((), torch.empty(256, dtype=torch.uint8), ()))
            start(*given)
            return gpus.seen.pop()

        return gpus, step

    return make


def test_a_launch_takes_its_tensors_device_and_the_stream_of_the_moment(on_gpu_1):
    gpus, step = on_gpu_1()
    assert (step(), step(), gpus.current) == ((1, "dispatch"), (1, 11), 0)
    gpus.current, gpus.streams[1] = 1, 12  # as while a CUDA graph is captured
    assert step() == (1, 12)


def test_a_profiler_sees_every_launch(on_gpu_1, monkeypatch):
    _, step = on_gpu_1()
    assert [step(), step()] == [(1, "dispatch"), (1, 11)]
    monkeypatch.setattr(launch.knobs.runtime, "launch_enter_hook", print)
    assert step() == (1, "dispatch")


def test_a_kernel_that_needs_scratch_is_always_dispatched(on_gpu_1):
    _, step = on_gpu_1(scratch=128)
    assert [step(), step()] == [(1, "dispatch")] * 2


@pytest.mark.parametrize(
    "engine", ["triton-cuda" if torch.cuda.is_available() else "triton-cpu"], indirect=True
)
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
