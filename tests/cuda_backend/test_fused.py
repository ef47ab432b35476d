"""The kept and the flash design, with wgmma (90) and with mma.sync (80)."""

import re

import pytest
import torch

from bench.measure import footprint
from student_ext import MixedTarget, bases, student_loss
from tests.cases import check, error, errors, expect, make_case, run, upstream_for
from tests.cuda_backend.mock import (
    DIMS,
    assert_fused,
    kernels,
    on_cuda,
    products_by_torch,
    run_twice,
)
from tests.ptx import device
from tests.ptx.worker import ARCHITECTURES

pytestmark = pytest.mark.long
both_gpus = pytest.mark.parametrize("arch", ARCHITECTURES)
both_designs = pytest.mark.parametrize("dim", DIMS.values(), ids=DIMS)
HALF, KEPT = torch.float16, DIMS["kept"]


def check_fused(engine, case, **options):
    launches = device.Launches()
    got = check(engine, case, **options)
    assert_fused(launches, case.means.shape[1])
    return got


def skewed(classes):
    return (1000 * torch.rand(classes) ** 6).long()


@both_gpus
@pytest.mark.parametrize(
    ("rows", "classes", "dim", "processors"),
    [
        (1, 2, 3, 1),
        (127, 129, 63, 1),  # around a band and a panel
        (129, 63, 129, 1),
        (65, 200, 256, 1),
        (9, 700, 72, 2),  # a block takes several bands of classes
        (260, 270, 9, 132),  # each band in parts
        (1, 2, 257, 1),
        (129, 127, 319, 1),
        (17, 300, 321, 1),  # wide tiles, whose slabs are out of phase
        (70, 600, 580, 2),  # with phases of two and three steps, and blocks that start inside a run
        (270, 140, 257, 132),  # narrow tiles
        (520, 5, 260, 132),  # groups of rows
        (9, 130, 1030, 132),  # a block to a row
        (9, 130, 1030, 2),  # and a warp, as there are more rows than the card has room for
    ],
    ids=str,
)
@on_cuda
def test_sizes_around_a_tile(engine, arch, rows, classes, dim, processors):
    case = make_case(rows, classes, dim, "mixed", ignored=rows // 9).cast(torch.bfloat16)
    options = {"counts": skewed(classes), "reduction": "none"}
    with device.using(processors=processors):
        run_twice(lambda: check_fused(engine, case, **options))


@both_designs
@pytest.mark.parametrize("base", [name for name in bases.NAMES if name != "jnpl"])
@on_cuda
def test_every_base(engine, dim, base):
    options = {"base": base, "weight": torch.rand(70) + 0.5, "margin": 0.5, "center_weight": 0.1}
    check_fused(engine, make_case(9, 70, dim, "mixed", ignored=1).cast(HALF), **options)
    if base != "apl":  # which has a second sum in the paper's form
        check_fused(engine, make_case(9, 70, dim).cast(HALF), form="paper", **options)


@both_designs
@on_cuda
def test_negative_weights(engine, dim):
    check_fused(engine, make_case(20, 70, dim).cast(HALF), weight=torch.randn(70), reduction="sum")


@pytest.mark.parametrize("least", [-1, 0])
@on_cuda
def test_row_factors_that_have_no_logarithm(engine, least):
    """The rows fill a panel, so only their factors can ask for the careful column sums."""
    case, weight = make_case(64, 70, KEPT, ignored=2).cast(HALF), torch.randn(70).clamp(min=least)
    check_fused(engine, case, weight=weight, reduction="none")


@both_gpus
@pytest.mark.parametrize(("workspace", "sweeps"), [(1, 5), (220_000, 3), (1 << 28, 2)])
@on_cuda
def test_what_is_not_kept_is_computed_again(engine, arch, workspace, sweeps):
    case = make_case(36, 333, KEPT, "mixed", spread=0.3, wrong=0.7).cast(HALF, torch.bfloat16)
    check_fused(engine, case, workspace=workspace)
    assert kernels(engine.calls).count("fused_sweep") == sweeps


@on_cuda
def test_half_precision_means_are_finished_chunk_by_chunk(engine):
    check_fused(engine, make_case(21, 333, 21, "mixed").cast(HALF, torch.bfloat16), workspace=1)
    assert kernels(engine.calls).count("flash_classes") == 3


@both_designs
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("workspace", [1, 1 << 28])
@on_cuda
def test_classes_without_slots_go_straight_to_the_gradient(engine, dim, dtype, workspace):
    case = make_case(20, 333, dim, "mixed").cast(HALF, dtype)
    check_fused(engine, case, workspace=workspace, reduction="sum")
    collected = [
        x for x, name in zip(engine.calls, kernels(engine.calls), strict=True) if name == "collect"
    ]
    assert sum(launch.written for launch in collected) < case.means.nbytes


@pytest.mark.parametrize(("dim", "count"), [(256, 4), (512, 3)])
@on_cuda
def test_the_products_of_a_step(engine, dim, count):
    """Each wgmma that runs is counted. A sweep starts and ends with slabs that are not used, so
    this takes what 256 more classes add. The second sweep's blocks must exit before their first."""

    def volume(classes):
        launches = device.Launches()
        with device.using(processors=1, profile=True), products_by_torch() as products:
            run(engine, make_case(128, classes, dim).cast(HALF))
        assert not products
        return sum(
            runs * 16 * 16 * int(found[1])
            for launch in launches
            for runs, line in zip(launch.counts[1:], launch.ptx.splitlines(), strict=False)
            if (found := re.search(r"wgmma\.mma_async\S*m64n(\d+)", line))
        )

    assert volume(640) - volume(384) == count * 128 * 256 * dim


@on_cuda
def test_the_flash_design_has_no_tensor_of_all_rows_and_classes(engine):
    rows, classes, dim = 2048, 20_000, 16
    case = make_case(rows, classes, dim).cast(HALF)
    with device.using(processors=132, execute=False):
        assert footprint(lambda: run(engine, case), "cpu") < rows * classes // 4
    assert kernels(engine.calls).count("flash_classes") == 1


@pytest.mark.parametrize(("dim", "labels"), [(258, 1), (KEPT, 1), (KEPT, 100), (62, 1)])
@on_cuda
def test_a_step_keeps_to_its_workspace(engine, dim, labels):
    rows, classes, workspace = 256, 60_000, 8 << 20
    plain = make_case(rows, classes, dim).cast(HALF, HALF)
    target = MixedTarget(torch.randint(classes, (rows, labels)), torch.rand(rows, labels))
    with device.using(processors=132, execute=False):
        least = footprint(lambda: run(engine, plain, workspace=1), "cpu")
        peak = footprint(lambda: run(engine, plain.but(target=target), workspace=workspace), "cpu")
    assert workspace // 4 < peak - least <= workspace + 200 * rows * labels


@on_cuda
def test_many_rows_on_few_classes(engine):
    with device.using(processors=32):
        check_fused(engine, make_case(2101, 5, 257).cast(HALF))
    assert {"close", "merge", "segments"} <= set(kernels(engine.calls))


@on_cuda
def test_the_library_gets_whole_packs_of_classes(engine):
    with device.using(execute=False), products_by_torch() as products:
        run(engine, make_case(8, 4099, KEPT).cast(HALF), label_smoothing=0.1)
    assert {side for a, b in products for side in (*a, *b)} == {8, KEPT, 4104}


@both_designs
@on_cuda
def test_crowded_classes_are_rounded_once(engine, dim):
    """More slots than two runs, and hundreds to a class."""
    case = make_case(1030, 3, dim, "mixed", ignored=5).cast(torch.bfloat16, torch.bfloat16)
    got = check_fused(engine, case, reduction="none")
    assert error(got.means, expect(case, reduction="none").means) < 2**-8
    assert kernels(engine.calls).count("merge") == 2


@both_designs
@pytest.mark.parametrize("only", range(3), ids=["features", "means", "dof"])
@on_cuda
def test_frozen_inputs_and_a_second_backward_pass(engine, dim, only):
    case = make_case(dim=dim).cast(HALF)
    leaves = [leaf.requires_grad_(i == only) for i, leaf in enumerate(case.leaves())]
    loss = student_loss(*leaves, case.target, backend="native")
    want = run(engine, case)[1 + only]
    for _ in range(2):
        launches = device.Launches()
        (got,) = torch.autograd.grad(loss, leaves[only], upstream_for(loss), retain_graph=True)
        assert torch.equal(got, want)
    kept = ["products collect", "factors products collect", "factors products collect"]
    flash = ["collect", "levels flash_classes collect", "levels flash_classes collect"]
    assert kernels(launches) == (kept if dim == KEPT else flash)[only].split()


@on_cuda
def test_saved_tensors_that_a_hook_has_misaligned_are_refused(engine):
    def moved(saved):
        return torch.cat([saved.new_zeros(1), saved.flatten()])[1:].view(saved.shape)

    hooks = torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, moved)
    with hooks, pytest.raises(ValueError, match="aligned to 16 bytes"):
        run(engine, make_case().cast(HALF))


@both_designs
@on_cuda
def test_without_gradients_nothing_is_kept(engine, dim):
    case = make_case(64, 500, dim, spread=0.3).cast(HALF)
    with device.using(processors=2):
        loss = student_loss(case.features, case.means, case.dof, case.target, backend="native")
    assert error(loss, expect(case).loss) < 1e-3
    assert kernels(engine.calls) == ["prepare", "fused_sweep", "fused_sweep", "fold"]
    assert engine.calls[1].written < 64 * 500 // 4


@both_designs
@pytest.mark.parametrize("where", ["features", "means", "dof"])
@on_cuda
def test_nan_reaches_the_loss_and_the_gradients(engine, dim, where):
    case = make_case(3, 150, dim).cast(HALF)
    getattr(case, where)[1 if where == "features" else 149] = torch.nan
    assert all(value.isnan().any() for value in run(engine, case))


@both_designs
@on_cuda
def test_zero_rows_and_rows_that_are_all_slots(engine, dim):
    case = make_case(12, 3, dim, "mixed").cast(HALF)
    case.target.labels[0], case.target.labels[1] = torch.arange(3), -100
    case.features[1], case.features[2] = torch.nan, 0
    got = run(engine, case)
    case.features[1] = 1
    assert max(errors(got, expect(case), case).values()) < 1e-2


@both_designs
@pytest.mark.parametrize("rows", [0, 4])
@pytest.mark.parametrize("reduction", ["mean", "none"])
@on_cuda
def test_nothing_to_learn_from(engine, dim, rows, reduction):
    got = run(engine, make_case(rows, dim=dim, ignored=rows).cast(HALF), reduction=reduction)
    assert not any(value.any() for value in got)


@both_gpus
@pytest.mark.parametrize("shape", [(256, 1000, 2048), (32, 50, 1536), (128, 10, 128)], ids=str)
@on_cuda
def test_the_launches_of_a_small_head(engine, arch, shape):
    case = make_case(*shape).cast(torch.bfloat16)
    with device.using(processors=132, execute=False), products_by_torch() as products:
        run(engine, case)
    kept = "prepare fused_sweep fused_sweep fold factors products collect"
    flash = "prepare flash_rows fold levels flash_classes collect"
    assert (kernels(engine.calls), products) == ((kept if shape[2] > 256 else flash).split(), [])


@pytest.mark.parametrize("card", [86, 90, 100, 120])
@pytest.mark.parametrize("arch", [80])
@on_cuda
def test_amperes_code_on_later_cards(engine, arch, card):
    """They differ in shared memory, and an H100 must notice that this code is not its own."""
    with device.using(arch=card, processors=2):
        for dim in (128, 136, KEPT):
            launches = device.Launches()
            check(engine, make_case(20, 300, dim).cast(HALF))
            assert kernels(launches)[1] == ("flash_rows" if dim <= 128 else "fused_sweep")


@both_designs
@pytest.mark.parametrize(
    ("arch", "pattern", "replacement", "fault"),
    [
        (80, r"mbarrier\.test_wait[^;]*;[^}]*", "", "in flight|race|unset"),
        (90, r"mbarrier\.try_wait[^;]*;[^}]*", "", "in flight|race|unset"),
        (90, r"mbarrier\.arrive\.shared[^;]*;", "", "deadlock"),
        (90, r"(mbarrier\.arrive\.expect_tx[^;]*), \S+;", r"\1, 8192;", "deadlock"),
        (90, r"(mbarrier\.init[^;]*), \S+;", r"\1, 1;", "in flight|race|deadlock"),
        (90, r"wgmma\.wait_group\S* 0;", "", "in flight"),
    ],
)
@on_cuda
def test_the_mock_would_notice_a_broken_ring(engine, dim, arch, pattern, replacement, fault):
    with device.sabotaged(pattern, replacement), pytest.raises(RuntimeError, match=fault):
        run(engine, make_case(dim=dim).cast(HALF))
