"""What only a GPU can show: streams, graphs, devices, asserts and offsets past 2^31."""

import subprocess
import sys

import pytest
import torch
from filelock import FileLock

from student_ext import student_loss
from tests.cases import TARGETS, check, error, make_case

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
ON_GPU = ["native-cuda", "triton-cuda"]
fused_on_gpu = pytest.mark.parametrize("engine", ON_GPU, indirect=True)


def step(engine, case, **options):
    leaves = case.leaves()
    loss = student_loss(*leaves, case.target, backend=engine.backend, **options)
    return loss.detach(), *torch.autograd.grad(loss, leaves)


@pytest.mark.parametrize("engine", ["native-cuda"], indirect=True)
@pytest.mark.parametrize(
    ("shape", "target", "dtype", "options"),
    [
        ((3, 6, 2056), "plain", torch.float16, {}),  # a block to a row
        ((5, 127, 513), "plain", torch.float64, {}),
        ((129, 63, 136), "mixed", torch.float16, {}),  # the edges of the small product
        ((700, 3, 8), "mixed", torch.bfloat16, {"reduction": "none"}),  # peak, merge, segments
        ((2100, 17, 4), "plain", torch.float32, {}),  # the ticket in close
        ((3, 2100, 8), "dense", torch.float16, {"workspace": 200_000}),  # a row in parts
        ((1, 33, 9), "plain", torch.float16, {"workspace": 1}),  # torch.mm with sides of 1
        ((300, 9001, 44), "plain", torch.bfloat16, {"workspace": 8 << 20}),  # and with a pitch
    ],
    ids=str,
)
def test_every_kernel(engine, shape, target, dtype, options):
    check(engine, make_case(*shape, target).cast(dtype), **options)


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
@pytest.mark.parametrize("workspace", [1, 1 << 28])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_cuda_graph(engine, dtype, workspace):
    static, *others = (make_case(seed=seed).cast(dtype).to("cuda") for seed in range(3))
    wanted = [step(engine, other, workspace=workspace) for other in others]
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        got = step(engine, static, workspace=workspace)
    for other, want in zip(others, wanted, strict=True):  # so that a stale result cannot pass
        for name, value in vars(other).items():
            getattr(static, name).copy_(value)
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


@pytest.fixture
def most_of_the_gpu(tmp_path_factory):
    """For one worker at a time, which hands the memory back."""
    with FileLock(tmp_path_factory.getbasetemp().parent / "gpu.lock"):
        torch.cuda.empty_cache()
        if torch.cuda.mem_get_info()[0] < 48 << 30:
            pytest.skip("needs 48 GiB of GPU memory")
        yield
        torch.cuda.empty_cache()


@fused_on_gpu
@pytest.mark.parametrize(("rows", "classes", "dim"), [(4200, 520_000, 16), (8, 4_300_000, 512)])
def test_offsets_past_two_to_the_31(engine, most_of_the_gpu, rows, classes, dim):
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
    # Room for one chunk: in two, no offset within a chunk would reach 2^31.
    got, want = (step(engine, c, workspace=40 << 30) for c in (flipped, case))
    assert error(got[0], want[0]) < 1e-4
    assert error(got[1].flip(0), want[1]) < 1e-2
    assert error(got[2][:1000].flip(0), want[2][-1000:]) < 1e-2
    assert error(got[2][-1000:].flip(0), want[2][:1000]) < 1e-2
