"""What only a GPU can show: streams, graphs, devices, asserts and offsets past 2^31."""

import subprocess
import sys

import pytest
import torch

from student_ext import student_loss
from tests.cases import TARGETS, error, make_case

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
ON_GPU = ["native-cuda", "triton-cuda"]
fused_on_gpu = pytest.mark.parametrize("engine", ON_GPU, indirect=True)


def step(engine, case, **options):
    leaves = case.leaves()
    loss = student_loss(*leaves, case.target, backend=engine.backend, **options)
    return loss.detach(), *torch.autograd.grad(loss, leaves)


@fused_on_gpu
@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("base", ["ce", "jnpl"])
def test_no_host_sync(engine, target, base):
    case = make_case(target=target).to("cuda")
    step(engine, case, base=base)
    torch.cuda.set_sync_debug_mode("error")
    try:
        loss = step(engine, case, base=base)[0]
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert loss.isfinite()


@fused_on_gpu
def test_a_side_stream(engine):
    case = make_case().to("cuda")
    want = step(engine, case)
    late = case.but(features=torch.zeros_like(case.features))
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(100_000_000)  # a kernel on another stream would still see the zeros
        late.features.copy_(case.features)
        got = step(engine, late)
    torch.cuda.synchronize()
    assert all(map(torch.equal, got, want))


@fused_on_gpu
def test_a_cuda_graph(engine):
    static, other = make_case(seed=1).to("cuda"), make_case(seed=2).to("cuda")
    want = step(engine, other)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        got = step(engine, static)
    for name, value in vars(other).items():
        getattr(static, name).copy_(value)
    for _ in range(2):
        graph.replay()
        assert max(map(error, got, want)) < 1e-6


@fused_on_gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_a_device_that_is_not_the_current_one(engine):
    case = make_case()
    assert max(map(error, step(engine, case.to("cuda:1")), step(engine, case.to("cuda:0")))) < 1e-6
    assert torch.cuda.current_device() == 0


@pytest.mark.parametrize("engine", ["eager-cuda", *ON_GPU], indirect=True)
def test_a_bad_label_is_a_device_side_assert(engine):
    program = f"""
import torch, student_ext
head = student_ext.StudentLoss(5, 8, backend={engine.backend!r}).cuda()
head(torch.randn(2, 8).cuda(), torch.tensor([0, 2**40]).cuda()).item()
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.returncode != 0
    assert "device-side assert" in done.stderr or "Assertion" in done.stderr


@fused_on_gpu
@pytest.mark.parametrize(("rows", "classes", "dim"), [(4200, 520_000, 16), (8, 4_300_000, 512)])
def test_offsets_past_two_to_the_31(engine, rows, classes, dim):
    if torch.cuda.mem_get_info()[0] < 60 << 30:
        pytest.skip("needs 60 GiB of GPU memory")
    # The loss does not depend on the order of the classes or rows; a wrapped offset does.
    case = make_case(rows=rows, dim=dim).to("cuda")
    means, dof = torch.randn(classes, dim, device="cuda"), torch.rand(classes, device="cuda") + 0.1
    case = case.but(means=means, dof=dof).cast(torch.bfloat16, torch.bfloat16)
    del means
    flipped = case.but(
        features=case.features.flip(0),
        means=case.means.flip(0),
        dof=case.dof.flip(0),
        target=classes - 1 - case.target.flip(0),
    )
    got, want = (step(engine, c, workspace=24 << 30) for c in (flipped, case))
    assert error(got[0], want[0]) < 1e-4
    assert error(got[1].flip(0), want[1]) < 1e-2
    assert error(got[2][:1000].flip(0), want[2][-1000:]) < 1e-2
    assert error(got[2][-1000:].flip(0), want[2][:1000]) < 1e-2
