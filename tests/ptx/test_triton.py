"""The Triton backend's compiled code, through Triton's own launcher, against float64."""

import itertools
from unittest import mock

import pytest
import torch

from student_ext import StudentLoss
from tests import cases
from tests.cases import make_case
from tests.ptx import device, triton_gpu
from tests.ptx.worker import ARCHITECTURES, on_mock_gpu
from tests.triton_backend import sparse_cases

BF16, FP16 = torch.bfloat16, torch.float16


def large(dim=264):
    return make_case(150, 300, dim, ignored=1).cast(BF16)


def extreme_dof(dim, least):
    """Three blocks of classes, of which only the first may take the lean code.

    At 64 dimensions the product has one step, so the sweep's innermost loop is that over the tiles.
    """
    case = make_case(70, 600, dim, ignored=1)
    case.dof[:256], case.dof[256:512], case.dof[512:], case.dof[-1] = 0.5, 3000, 40, least
    return case.cast(BF16)


def next_to_means():
    """The means' product takes both pieces of its operand."""
    case = make_case(70, 200, 264, "mixed", spread=0.05, wrong=1, ignored=1)
    return case.but(dof=case.dof + 0.4).cast(FP16)


def one_large_class():
    """More slots than `close` sorts, and more runs of one class than `finish` takes at once."""
    case = make_case(5300, 5, 8, ignored=3)
    case.target[700:] = 3
    return case


# The GPU's processors (with few, small inputs take the large tiles), the inputs, and the options.
CASES = {
    "stored": (1, large, {}),
    "stored, small": (132, next_to_means, {"reduction": "none"}),
    "stored, in chunks": (2, large, {"workspace": 100_000}),
    "stored, extreme dof": (1, lambda: extreme_dof(264, 1e-4), {}),
    "flash": (2, lambda: large(128), {}),
    "flash, extreme dof": (2, lambda: extreme_dof(136, 1e-3), {"reduction": "none"}),
    "flash, in splits": (132, lambda: make_case(4200, 5, 128).cast(BF16), {}),
    "general, small": (132, lambda: large(136), {"form": "paper"}),
    "general, extreme dof": (
        1,
        lambda: extreme_dof(64, 1e-3),
        {"form": "paper", "workspace": 200_000},
    ),
    "one large class": (132, one_large_class, {"reduction": "none"}),
    "bounded jnpl": (
        1,
        lambda: make_case(150, 300, 72, "mixed", ignored=1).cast(FP16),
        {"base": "jnpl", "form": "bounded", "workspace": 1},
    ),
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


QUICK = [("stored", 90), ("flash", 90)]
# What these add to the others is the same code on every architecture.
ON_ONE_GPU = ["stored, in chunks", "stored, extreme dof", "flash, in splits", "one large class"]


def no_dispatch():
    return mock.patch("triton.JITFunction.run", side_effect=AssertionError("dispatched"))


@pytest.mark.parametrize(
    ("name", "arch"),
    [
        pytest.param(*pair, marks=[] if pair in QUICK else [pytest.mark.long])
        for pair in itertools.product(CASES, ARCHITECTURES)
        if pair[1] == 90 or pair[0] not in ON_ONE_GPU
    ],
)
@on_mock_gpu
def test_the_loss_and_its_gradients(name, arch):
    processors, make, options = CASES[name]
    engine = triton_gpu.engine()
    with device.using(processors=processors):
        first = cases.check(engine, make(), **options)
        with device.using(reverse=True), no_dispatch():
            second = cases.run(engine, make(), **options)
    assert all(map(torch.equal, first, second))


@pytest.mark.long
@pytest.mark.parametrize("arch", ARCHITECTURES)
@pytest.mark.parametrize("shape", [(1, 2), (33, 33), (700, 40), (129, 129)], ids=str)
@on_mock_gpu
def test_sizes_at_the_edges_of_tiles(shape, arch):
    with device.using(processors=1 if shape == (129, 129) else 132):
        cases.check(triton_gpu.engine(), make_case(*shape, 128).cast(BF16))
        cases.check(triton_gpu.engine(), make_case(*shape, 264).cast(BF16))


@pytest.mark.parametrize("arch", [pytest.param(80, marks=pytest.mark.long), 90])
@pytest.mark.parametrize(("rows", "classes"), [(6, 4500), (2200, 70)])
@on_mock_gpu
def test_flash_loops_with_more_steps_than_marks(rows, classes, arch):
    """Rows lie next to a mean that is not their label's, so references rise late in the loop.

    Few rows have a label in the last block of classes, or a negative upstream gradient.
    """
    case = make_case(rows, classes, 128, spread=2.0, wrong=1, ignored=1)
    case.target[1:] %= classes - 6
    case.target[[-1, rows // 2]] = classes - 1
    case.features[-2] = case.means[-2] + 0.5 * case.means[0]
    case.features[-1] = case.means[-1] + 0.5 * case.means[-3]
    case, upstream = case.but(dof=case.dof + 0.5).cast(BF16), torch.ones(rows)
    upstream[[2, -2]] = -1
    with device.using(processors=1), mock.patch.object(cases, "upstream_for", upstream.to):
        got = cases.check(triton_gpu.engine(), case, reduction="none")
        want = cases.expect(case, reduction="none")
    assert max(map(cases.error, got.means[-6:], want.means[-6:])) < 1e-2


@pytest.mark.long
@pytest.mark.parametrize("arch", ARCHITECTURES)
@on_mock_gpu
def test_a_head_with_counts_predicts(arch):
    case, launches = make_case(300, 200, 136, ignored=2).cast(BF16), triton_gpu.engine().calls
    heads = [StudentLoss(200, 136, backend=name, use_prior=True) for name in ("triton", "eager")]
    found = []
    for head in heads:
        head.means.data, head.raw_dof.data = case.means, case.dof
        head.counts = torch.arange(200)
        found.append((head(case.features, case.target), *head.topk(case.features[:70], 5)))
    assert cases.error(found[0][0], found[1][0]) < 1e-2
    assert cases.error(found[0][1], found[1][1]) < 1e-4
    assert torch.equal(found[0][2], found[1][2])
    with no_dispatch(), device.using(reverse=True):
        assert all(map(torch.equal, heads[0].topk(case.features[:70], 5), found[0][1:]))
    assert launches[-1].name == "find_best_kernel"


@pytest.mark.long
@pytest.mark.parametrize("wide", [torch.float32, torch.float64], ids=str)
@on_mock_gpu
def test_the_draw_and_the_update_of_rows(wide):
    sparse_cases.check_draw(triton_gpu.backend(), "cpu", wide)
    for shape in [(90,), (90, 5), (9, 3000)]:
        sparse_cases.check_adam(triton_gpu.backend(), "cpu", wide, shape)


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
