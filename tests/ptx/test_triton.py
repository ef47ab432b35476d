"""The Triton backend's compiled code, through Triton's launcher and our cache, against float64."""

import itertools

import pytest
import torch

from tests import cases
from tests.cases import make_case
from tests.ptx import device, triton_gpu
from tests.ptx.worker import ARCHITECTURES, on_mock_gpu

BF16, FP16 = torch.bfloat16, torch.float16


def large():
    return make_case(150, 300, 136, ignored=1).cast(BF16)


# The GPU's processors (with few, small inputs take the large tiles), the inputs, and the options.
CASES = {
    "small tiles": (132, lambda: make_case(70, 200, 136, ignored=1).cast(BF16), {}),
    "large tiles": (1, large, {}),
    "chunks": (2, lambda: make_case(150, 700, 136, ignored=1).cast(BF16), {"workspace": 100_000}),
    "fp32": (132, lambda: make_case(70, 150, 72), {}),
    "fp64 mixed": (
        132,
        lambda: make_case(40, 70, 24, "mixed", ignored=1).cast(torch.float64),
        {"base": "jnpl", "label_smoothing": 0.1},
    ),
    "fp16 dense": (
        1,
        lambda: make_case(150, 300, 75, "dense").cast(FP16),
        {"base": "apl", "reduction": "none", "form": "paper"},
    ),
}


@pytest.mark.parametrize(
    ("name", "arch"),
    [
        pytest.param(*pair, marks=[] if pair == ("large tiles", 90) else [pytest.mark.long])
        for pair in itertools.product(CASES, ARCHITECTURES)
    ],
)
@on_mock_gpu
def test_the_loss_and_its_gradients(name, arch):
    processors, make, options = CASES[name]
    engine = triton_gpu.engine()
    with device.using(processors=processors):
        first = cases.check(engine, make(), **options)
        with device.using(reverse=True):  # and now through the cache of launches
            second = cases.run(engine, make(), **options)
    assert all(map(torch.equal, first, second))


@pytest.mark.long
@pytest.mark.parametrize("arch", ARCHITECTURES)
@pytest.mark.parametrize("shape", [(1, 2), (33, 33), (700, 40), (129, 129)], ids=str)
@on_mock_gpu
def test_sizes_at_the_edges_of_tiles(shape, arch):
    with device.using(processors=1 if shape == (129, 129) else 132):
        cases.check(triton_gpu.engine(), make_case(*shape, 136).cast(BF16))


@on_mock_gpu
def test_a_label_out_of_range_asserts():
    case = large()
    case.target[3] = 2**40
    with device.using(processors=1), pytest.raises(RuntimeError, match="assert: .*label"):
        cases.run(triton_gpu.engine(), case)


@pytest.mark.parametrize("arch", [pytest.param(80, marks=pytest.mark.long), 90])
@pytest.mark.parametrize(
    ("pattern", "replacement", "fault"),
    [
        (
            r"(cp\.async\.wait_group\s+[1-9];(\s+\.loc.*)*)\s+bar\.sync\s+0;",
            r"\1",
            "race|in flight",
        ),
        (r"cp\.async\.wait_group\s+\d;", "", "in flight"),
        (r"setp\.lt\.s64", "setp.le.s64", "bounds"),
    ],
    ids=["no barrier after a wait", "no wait for a copy", "bounds off by one"],
)
@on_mock_gpu
def test_a_broken_kernel_faults(pattern, replacement, fault, arch):
    with (
        device.using(processors=1),
        device.sabotaged(pattern, replacement),
        pytest.raises(RuntimeError, match=rf": ({fault}): "),
    ):
        cases.run(triton_gpu.engine(), large())
