"""The kernels whose cosines pass through memory, and what all the CUDA kernels share."""

import sys
from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from bench.measure import footprint
from student_ext import StudentLoss, bases, regularizers, student_loss
from tests import oracle
from tests.cases import (
    FORMS,
    TARGETS,
    TOLERANCE,
    Result,
    check,
    error,
    errors,
    expect,
    make_case,
    run,
)
from tests.cuda_backend.mock import DIMS, kernels, on_cuda, products_by_torch, run_ranks, run_twice
from tests.loss.footprints import check_footprints
from tests.ptx import device, native_gpu

pytestmark = pytest.mark.long
every_form = pytest.mark.parametrize("form", FORMS)
SINGLE, HALF = torch.float32, torch.float16


@pytest.mark.parametrize(
    ("rows", "classes", "dim", "dtype", "arch"),
    [
        (7, 255, 7, SINGLE, 90),  # a block's rows, a strip, a pack
        (9, 257, 9, SINGLE, 90),
        (5, 127, 513, torch.float64, 90),  # a strip and a wide team of doubles
        (3, 6, 1023, SINGLE, 90),  # a wide team
        (3, 6, 1025, HALF, 90),
        (2, 3, 2056, HALF, 90),  # its second turn
        (129, 131, 133, HALF, 90),
    ],
    ids=str,
)
@on_cuda
def test_sizes_around_every_tile(engine, rows, classes, dim, dtype, arch):
    case = make_case(rows, classes, dim).cast(dtype)
    options = {"base": "apl", "form": FORMS[rows % 3], "label_smoothing": 0.1 * (dtype == HALF)}
    run_twice(lambda: check(engine, case, **options))
    assert "tile" in kernels(engine.calls)


@pytest.mark.parametrize("target", ["plain", "dense"])
@pytest.mark.parametrize("dtype", [HALF, torch.float64], ids=str)
@on_cuda
def test_misaligned_rows_of_every_width(engine, dtype, target):
    case = make_case(dim=32, target=target).cast(dtype, dtype)
    case = case.but(target=case.target.to(dtype)) if target == "dense" else case
    moved = {
        name: torch.cat([value.new_zeros(1), value.flatten()])[1:].view(value.shape)
        for name, value in vars(case).items()
    }
    check(engine, case.but(**moved))


@pytest.mark.parametrize(
    ("target", "base", "form", "dtype", "workspace"),
    [
        ("plain", "ce", "tempered", SINGLE, 1 << 28),
        ("mixed", "jnpl", "paper", SINGLE, 1 << 28),
        ("dense", "apl", "bounded", HALF, 200_000),
    ],
    ids=str,
)
@on_cuda
def test_a_row_in_several_parts(engine, target, base, form, dtype, workspace):
    case = make_case(rows=3, classes=2100, dim=8, target=target).cast(dtype)
    check(engine, case, base=base, form=form, workspace=workspace)


@pytest.mark.parametrize(("target", "base"), [("mixed", "jnpl"), ("dense", "gce")])
@on_cuda
def test_chunks_kept_and_computed_again(engine, target, base):
    case, counts = make_case(classes=150, target=target).cast(torch.float64), torch.arange(150) ** 2
    with products_by_torch() as products:
        check(engine, case, base=base, workspace=24_000, counts=counts)
    chunks = kernels(engine.calls).count("tile")
    passes = 3 if target == "dense" else 2
    assert 3 * chunks < len(products) < (2 + passes) * chunks


@on_cuda
def test_a_first_chunk_that_is_narrower_than_the_others(engine):
    # Room for chunks of 32 classes, and to keep the cosines of 16.
    check(engine, make_case(rows=16, classes=96, dim=40), workspace=19_000)


@every_form
@on_cuda
def test_ties_and_leaders_in_any_lane_or_chunk(engine, form):
    """JNPL's positive term needs the top class and the runner-up from all over the row."""
    case = make_case(rows=12, classes=40, dim=256, spread=0.2, wrong=1.0)
    case = case.but(dof=torch.full((40,), 0.1))
    for workspace in (1, 1 << 28):
        check(engine, case, base=bases.JNPL(1.0), form=form, workspace=workspace)
    check(engine, case.but(means=case.means[:5].repeat(8, 1), dof=torch.ones(40)), form=form)


@on_cuda
def test_a_small_batch_in_two_classes(engine):
    check(engine, make_case(rows=70, classes=2, dim=9))
    assert "segments" in kernels(engine.calls)


@on_cuda
def test_the_loss_is_summed_across_blocks(engine):
    case = make_case(rows=260, classes=17, dim=4, target="mixed").but(dof=torch.ones(17))
    run_twice(lambda: check(engine, case, workspace=1))


@on_cuda
def test_a_float64_target_beside_float32_features(engine):
    case = make_case(target="dense")
    target = case.target.double() * (1 + 1e-9)
    target[0, :3] = torch.tensor([0, 1e-300, -0.01], dtype=torch.float64)
    wide, narrow = (run(engine, case.but(target=t)) for t in (target, target.float()))
    assert all(map(torch.equal, wide, narrow))
    for value in (torch.nan, torch.inf):
        target[1, 1] = value
        assert not run(engine, case.but(target=target)).loss.isfinite()


@every_form
@pytest.mark.parametrize("target", ["plain", "dense"])
@on_cuda
def test_upstream_gradients_far_apart_in_half_precision(engine, form, target):
    case = make_case(rows=6, classes=40, dim=32, target=target).cast(torch.bfloat16)
    options = {"form": form, "reduction": "none"}
    upstream = torch.tensor([65536, 1e3, 0, -65536, 300, 1e4])
    leaves, wide = case.leaves(), case.cast(torch.float64).leaves()
    got = student_loss(*leaves, case.target, backend="native", **options)
    want = oracle.loss(*wide, case.target, **options)
    got = Result(got, *torch.autograd.grad(got, leaves, upstream))
    want = Result(want, *torch.autograd.grad(want, wide, upstream.double()))
    assert max(errors(got, want, case).values()) < 1e-2


@pytest.mark.parametrize(("smoothing", "dim"), [(0.1, 8), (0.0, 8), (0.0, DIMS["kept"])])
@on_cuda
def test_a_tiny_n_on_a_mean_stays_finite(engine, smoothing, dim):
    # At d = 0 the density's slope is of the order of 1 / n, far beyond fp16.
    means = torch.eye(8, dim)
    case = make_case(rows=2, classes=8, dim=dim).but(features=means[:2].half(), means=means)
    case = case.but(dof=torch.full((8,), 1e-7), target=torch.tensor([2, 3]))
    got = run(engine, case, form="paper", label_smoothing=smoothing)
    assert all(value.isfinite().all() for value in got)


@pytest.mark.parametrize(("target", "base"), [("plain", "jnpl"), ("dense", "ce")])
@on_cuda
def test_an_infinite_weight_on_an_absent_class(engine, target, base):
    case = make_case(rows=20, classes=3, target=target)
    case.target[..., 2] = 0
    case = case if target == "dense" else case.but(target=case.target % 2)
    finite = run(engine, case, base=base, weight=torch.tensor([1, 2, 3.0]))
    infinite = run(engine, case, base=base, weight=torch.tensor([1, 2, torch.inf]))
    assert all(map(torch.equal, finite, infinite))


@pytest.mark.parametrize("length", [1e19, 1e-25])
@pytest.mark.parametrize("dim", [24, 1100])
@on_cuda
def test_rows_of_any_length(engine, length, dim):
    case = make_case(3, 5, dim)
    check(engine, case.but(features=case.features * length, means=case.means * length))


@pytest.mark.parametrize("workspace", [1, 1 << 28])
@on_cuda
def test_rank_and_confidence(engine, workspace):
    case = make_case(classes=40, wrong=0.7, spread=0.4)
    check(engine, case, regularizer=regularizers.Confidence(0.3, 5.0), workspace=workspace)
    head = StudentLoss(40, 24, backend="native", workspace=workspace)
    head.means.data = case.means
    z = oracle.logits(case.features, head.means, head.dof)
    want, launches = (z > z.gather(1, case.target[:, None])).sum(1), device.Launches()
    assert want.any()
    assert torch.equal(head.label_rank(case.features, case.target), want)
    assert len(launches) > 0


@pytest.mark.parametrize(
    ("classes", "k", "dtype", "workspace"),
    [
        (9, 9, HALF, 1 << 28),
        (2500, 32, SINGLE, 1 << 28),
        (300, 2, torch.float64, 1 << 28),
        (100, 9, SINGLE, 20_000),
    ],
    ids=str,
)
@on_cuda
def test_topk(engine, classes, k, dtype, workspace):
    rows = 40 if workspace < 1 << 28 else 3  # enough that a run of classes takes several chunks
    case = make_case(rows, classes, 4).cast(dtype)
    head = StudentLoss(classes, 4, backend="native", workspace=workspace).to(case.means.dtype)
    head.means.data = case.means
    want = oracle.logits(case.features, head.means, head.dof).softmax(1).topk(k)
    got, top = run_twice(lambda: head.topk(case.features, k))
    assert torch.equal(top, want.indices)
    assert error(got, want.values) < 1e-4
    assert "best" in kernels(engine.calls)


@on_cuda
def test_topk_of_equal_and_of_nan_logits(engine):
    head = StudentLoss(600, 4, backend="native")
    head.raw_dof.data.fill_(0.5)
    p, top = head.topk(torch.tensor([[0.0] * 4, [torch.nan] * 4]), 9)
    assert top.tolist() == [[*range(9)]] * 2
    assert error(p[0], torch.full((9,), 1 / 600)) < 1e-4
    assert p[1].isnan().all()


@pytest.mark.parametrize(
    ("bounds", "dtype", "dim", "options"),
    [
        ((0, 11, 21), SINGLE, 8, {"base": "apl", "form": "paper", "label_smoothing": 0.1}),
        ((0, 11, 21), SINGLE, 8, {"counts": list(range(21)), "label_smoothing": 0.1}),
        ((0, 1, 2, 3), SINGLE, 8, {"base": bases.JNPL(1.0), "reduction": "none"}),
        ((0, 1, 2, 3), HALF, 8, {"base": bases.JNPL(1.0), "form": "bounded"}),
        ((0, 2000, 2101), HALF, 8, {"counts": list(range(2101))}),
        ((0, 1, 2, 3), HALF, DIMS["flash"], {"reduction": "none"}),
        ((0, 1, 130, 140), HALF, DIMS["kept"], {"counts": list(range(140))}),
    ],
    ids=lambda value: str(value)[:20],
)
@on_cuda
def test_classes_sharded_over_ranks(engine, bounds, dtype, dim, options):
    if "counts" in options:
        options["counts"] = torch.tensor(options["counts"])
    case = make_case(classes=bounds[-1], dim=dim, target="mixed", ignored=1).cast(dtype)
    found = errors(run_ranks(case, bounds, **options), expect(case, **options), case)
    assert max(found.values()) <= TOLERANCE[dtype], found
    assert ("fold" in kernels(engine.calls)) == (dtype == HALF and "base" not in options)


@pytest.mark.parametrize("label", [-1, 21, 1 << 40])
@on_cuda
def test_a_bad_label_is_an_assertion_and_no_wild_read(engine, label):
    case = make_case()
    case.target[4] = label
    with pytest.raises(Exception, match="target") as caught:
        run(engine, case)
    assert "CUDA error: assert" in str(caught.value.__context__ or caught.value)


@on_cuda
def test_the_launches_of_a_small_head_with_a_dense_target(engine):
    case = make_case(32, 50, 1536, "dense").cast(torch.bfloat16)
    with device.using(execute=False), products_by_torch() as products:
        run(engine, case)
    assert (len(engine.calls), len(products)) == (4, 3)


@pytest.mark.parametrize(
    ("dtype", "target", "dim"),
    [(HALF, "mixed", 8), (HALF, "mixed", DIMS["kept"]), (SINGLE, "dense", 8)],
    ids=str,
)
@on_cuda
def test_every_launch_is_on_the_current_stream(engine, dtype, target, dim):
    """Else a CUDA graph would miss it. The mock's runtime has no call that waits or allocates."""
    case, stream = make_case(2100, 3000, dim, target).cast(dtype), 0x7F12_3456_7890
    with (
        mock.patch.object(torch._C, "_cuda_getCurrentRawStream", lambda index: stream),
        device.using(processors=132, execute=False),
    ):
        run(engine, case, reduction="none", workspace=4 << 20)
    assert len(set(kernels(engine.calls))) >= 8
    assert {launch.stream for launch in engine.calls} == {stream}


@on_cuda
def test_the_compiler_is_told_the_sizes(engine):
    with device.using(execute=False):
        check_footprints(native_gpu.backend())
    assert engine.calls


@pytest.mark.parametrize(("needs", "count"), [("111", 3), ("100", 2), ("010", 2), ("001", 1)])
@on_cuda
def test_no_product_for_an_unneeded_gradient(engine, needs, count):
    case = make_case().cast(torch.float64)
    leaves = [leaf.requires_grad_(n == "1") for leaf, n in zip(case.leaves(), needs, strict=True)]
    with products_by_torch() as products:
        student_loss(*leaves, case.target, backend="native").backward()
    assert (len(engine.calls), len(products)) == (5, count)


@pytest.mark.parametrize("arch", [75])
@on_cuda
def test_turing_takes_the_staged_kernels(engine, arch):
    with products_by_torch() as products:
        check(engine, make_case(9, 29, 21, "mixed").cast(HALF))
    assert kernels(engine.calls) == ["prepare", "whole_rows", "tile", "collect"]
    assert len(products) == 3


@on_cuda
def test_a_card_that_no_build_can_serve(engine):
    why = sys.modules["student_ext._native"].why_cuda_is_unusable
    assert why() == ""
    with device.using(arch=61):
        assert "GPU 0 has 6.1; hide it with CUDA_VISIBLE_DEVICES" in why()


@on_cuda
def test_fp16_accumulation_means_float32_operands(engine):
    case = make_case().cast(HALF)
    with mock.patch.object(torch.backends.cuda, "matmul", mock.Mock(allow_fp16_accumulation=True)):
        assert errors(run(engine, case), expect(case), case)["unlabelled means"] < 1e-5


@pytest.mark.parametrize(
    ("dtype", "smoothing", "dim"),
    [(SINGLE, 0.0, 8), (SINGLE, 0.1, 8), (HALF, 0.1, 8), (HALF, 0.0, DIMS["kept"])],
    ids=str,
)
@on_cuda
def test_the_workspace_is_a_limit(engine, dtype, smoothing, dim):
    """The shape and the bound of tests/loss/test_memory.py, which needs a GPU to see them."""
    rows, classes, workspace = 512, 16_000, 8 << 20
    case = make_case(rows, classes, dim).cast(dtype)
    with device.using(processors=132, execute=False):
        peak = footprint(
            lambda: run(engine, case, workspace=workspace, label_smoothing=smoothing), "cpu"
        )
    per_class = (4 + (4 if dim == 8 else 2)) * dim + 32  # a gradient, a copy and the terms
    vectors = per_class * classes + (4 * dim + 200) * 4 * rows
    assert workspace // 4 + vectors < peak < workspace + vectors


@pytest.mark.parametrize("dtype", [torch.float64, HALF], ids=str)
@on_cuda
def test_random_problems(engine, dtype):
    @settings(max_examples=15, derandomize=True, deadline=None, database=None)  # no conftest here
    @given(
        case=st.builds(
            make_case,
            rows=st.integers(4, 40),
            classes=st.integers(4, 200),
            dim=st.integers(16, 80),
            target=st.sampled_from(TARGETS),
            ignored=st.integers(0, 2),
            seed=st.integers(0, 1000),
        ),
        base=st.sampled_from(bases.NAMES),
        form=st.sampled_from(FORMS),
        margin=st.floats(0, 2),
        label_smoothing=st.sampled_from([0.0, 0.0, 0.1]),
        reduction=st.sampled_from(["none", "sum", "mean"]),
        workspace=st.sampled_from([30_000, 1 << 28]),
    )
    def agrees(case, **options):
        check(engine, case.cast(dtype), **options)

    agrees()
