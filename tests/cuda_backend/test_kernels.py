"""What is particular to the CUDA kernels: their sizes, their paths and their launches."""

import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from student_ext import StudentLoss, backends, bases, regularizers, student_loss
from student_ext.backends import fused
from student_ext.backends.interface import Inputs
from student_ext.loss.options import Options
from student_ext.loss.targets import Target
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
    upstream_for,
)
from tests.cuda_backend.machine import DeviceError

both_forms = pytest.mark.parametrize("form", FORMS)
SINGLE, HALF = torch.float32, torch.float16


@pytest.mark.parametrize(
    ("rows", "classes", "dim", "dtype"),
    [
        (7, 255, 7, SINGLE),  # a block's rows, a strip, a pack
        (9, 257, 9, SINGLE),
        (5, 127, 513, torch.float64),  # a strip and a wide team of doubles
        (3, 6, 1023, SINGLE),  # a wide team
        (3, 6, 1025, HALF),
        (2, 3, 2056, HALF),  # its second turn
        (63, 65, 120, HALF),  # the product's square and depth
        (129, 63, 136, HALF),
        (15, 129, 72, HALF),
    ],
    ids=str,
)
def test_sizes_around_every_tile(engine, rows, classes, dim, dtype):
    check(engine, make_case(rows, classes, dim).cast(dtype), base="apl", form=FORMS[rows % 3 == 0])


@pytest.mark.parametrize("dtype", [HALF, torch.float64], ids=str)
def test_misaligned_rows_of_every_width(engine, dtype):
    case = make_case(dim=32, target="dense").cast(dtype, dtype)
    case = case.but(target=case.target.to(dtype))
    moved = {
        name: torch.cat([value.new_zeros(1), value.flatten()])[1:].view(value.shape)
        for name, value in vars(case).items()
    }
    check(engine, case.but(**moved))


@pytest.mark.parametrize(
    ("target", "base", "form", "dtype", "workspace"),
    [
        ("plain", "ce", "bounded", torch.bfloat16, 1 << 28),
        ("mixed", "jnpl", "paper", SINGLE, 1 << 28),
        ("dense", "apl", "paper", HALF, 200_000),
    ],
    ids=str,
)
def test_a_row_in_several_parts(engine, target, base, form, dtype, workspace):
    case = make_case(rows=3, classes=2100, dim=8, target=target).cast(dtype)
    check(engine, case, base=base, form=form, workspace=workspace)


@pytest.mark.parametrize(("target", "base"), [("mixed", "jnpl"), ("dense", "apl")])
def test_chunks_kept_and_computed_again(engine, machine, target, base):
    check(engine, make_case(classes=150, target=target), base=base, workspace=12_000)
    chunks = machine.work[1].launches // 2
    assert 2 * chunks < machine.work[1].library_products < 3 * chunks


def test_a_first_chunk_that_is_narrower_than_the_others(engine):
    # Room for chunks of 32 classes, and to keep the cosines of 16.
    check(engine, make_case(rows=16, classes=96, dim=40), workspace=19_000)


@both_forms
def test_a_leading_class_in_any_lane_or_chunk(engine, form):
    """JNPL's positive term needs the top class and the runner-up from all over the row."""
    case = make_case(rows=12, classes=40, dim=256, spread=0.2, wrong=1.0)
    case = case.but(dof=torch.full((40,), 0.1))
    for workspace in (1, 1 << 28):
        check(engine, case, base=bases.JNPL(1.0), form=form, workspace=workspace)


@both_forms
def test_classes_that_tie(engine, form):
    case = make_case(classes=40, wrong=1.0)
    check(engine, case.but(means=case.means[:5].repeat(8, 1), dof=torch.ones(40)), form=form)


def test_crowded_classes_in_half_precision(engine, machine):
    """More slots than two runs, hundreds to a class, and gradients that are rounded once."""
    case = make_case(rows=700, classes=3, dim=8, target="mixed", ignored=5)
    case = case.cast(torch.bfloat16, torch.bfloat16)
    got = check(engine, case, reduction="none")
    assert error(got.means, expect(case, reduction="none").means) < 2**-8
    assert machine.work[1].launches == 7  # with the peak, two merges and the segments


def test_a_small_batch_in_two_classes(engine, machine):
    check(engine, make_case(rows=70, classes=2, dim=9))
    assert machine.work[1].launches == 3  # with the segments


def test_the_loss_is_summed_across_blocks(engine):
    case = make_case(rows=260, classes=17, dim=4, target="mixed").but(dof=torch.ones(17))
    check(engine, case, workspace=1)


def test_a_float64_target_beside_float32_features(engine):
    case = make_case(target="dense")
    target = case.target.double() * (1 + 1e-9)
    target[0, :3] = torch.tensor([0, 1e-300, -0.01], dtype=torch.float64)
    wide, narrow = (run(engine, case.but(target=t)) for t in (target, target.float()))
    assert all(map(torch.equal, wide, narrow))
    for value in (torch.nan, torch.inf):
        target[1, 1] = value
        assert not run(engine, case.but(target=target)).loss.isfinite()


@both_forms
def test_upstream_gradients_far_apart_in_half_precision(engine, form):
    case = make_case(rows=6, classes=40, dim=32).cast(torch.bfloat16)
    options = {"form": form, "reduction": "none"}
    upstream = torch.tensor([65536, 1e3, 0, -65536, 300, 1e4])
    leaves, wide = case.leaves(), case.cast(torch.float64).leaves()
    got = student_loss(*leaves, case.target, backend="native", **options)
    want = oracle.loss(*wide, case.target, **options)
    got = Result(got, *torch.autograd.grad(got, leaves, upstream))
    want = Result(want, *torch.autograd.grad(want, wide, upstream.double()))
    assert max(errors(got, want, case).values()) < 1e-2


def test_the_fp16_tile_saturates(engine):
    # At d = 0 the density's slope is of the order of 1 / n, far beyond fp16.
    means = torch.eye(8)
    case = make_case(rows=2, classes=8, dim=8).but(features=means[:2].half(), means=means)
    case = case.but(dof=torch.full((8,), 1e-7), target=torch.tensor([2, 3]))
    assert all(value.isfinite().all() for value in run(engine, case, form="paper"))


@pytest.mark.parametrize("workspace", [1, 1 << 28])
def test_rank_and_confidence(engine, workspace):
    case = make_case(classes=40, wrong=0.7, spread=0.4)
    check(engine, case, regularizer=regularizers.Confidence(0.3, 5.0), workspace=workspace)
    head = StudentLoss(40, 24, backend="native", workspace=workspace)
    head.means.data = case.means
    z = oracle.logits(case.features, head.means, head.dof)
    want = (z > z.gather(1, case.target[:, None])).sum(1)
    assert want.any()
    assert torch.equal(head.label_rank(case.features, case.target), want)
    assert len(engine.calls) == 3


def run_ranks(case, bounds, options):
    """Each rank in a thread. They take turns on the machine and meet in `gather`."""
    native, ranks, total = backends.kernels("native"), len(bounds) - 1, bounds[-1]
    turn, meeting, messages = threading.Lock(), threading.Barrier(ranks, timeout=60), {}
    torch.manual_seed(7)
    classes = fused.Classes(case.means, case.dof, False, None)
    target = Target.parse(case.target, case.features, total)
    whole, spec = fused.describe(case.features, classes, target, Options(**options), total)

    def run_rank(rank):
        def gather(message):
            messages[rank] = message.clone()
            turn.release()
            try:
                meeting.wait()
                gathered = torch.stack([messages[other] for other in range(ranks)])
                meeting.wait()
            finally:
                turn.acquire()
            return gathered

        held = slice(*bounds[rank : rank + 2])
        shard = SimpleNamespace(offset=held.start, total=total, gather=gather)
        inputs = whole._replace(means=whole.means[held], dof=whole.dof[held])
        with turn:
            loss, *saved = outputs = native.allocate(inputs, spec)
            native.forward(inputs, outputs, spec, shard)
            grads = native.backward(upstream_for(loss), inputs, saved, spec, (True,) * 3, shard)
        return loss, *grads

    with ThreadPoolExecutor(ranks) as pool:
        losses, features, means, dof = zip(*pool.map(run_rank, range(ranks)), strict=True)
    assert all(torch.equal(losses[0], loss) for loss in losses)
    return Result(losses[0], sum(features), torch.cat(means), torch.cat(dof))


@pytest.mark.parametrize(
    ("bounds", "dtype", "options"),
    [
        ((0, 11, 21), SINGLE, {"base": "apl", "form": "paper", "label_smoothing": 0.1}),
        ((0, 1, 2, 3), SINGLE, {"base": bases.JNPL(1.0), "reduction": "none"}),
        ((0, 2000, 2100), HALF, {}),
    ],
)
def test_classes_sharded_over_ranks(engine, bounds, dtype, options):
    case = make_case(classes=bounds[-1], dim=8, target="mixed", ignored=1).cast(dtype)
    found = errors(run_ranks(case, bounds, options), expect(case, **options), case)
    assert max(found.values()) <= TOLERANCE[dtype], found


@pytest.mark.parametrize("label", [-1, 21, 1 << 40])
def test_a_bad_label_is_an_assertion_and_no_wild_read(engine, label):
    case = make_case()
    case.target[4] = label
    with pytest.raises(DeviceError, match="target holds a label outside") as caught:
        run(engine, case)
    assert "ERROR: AddressSanitizer" not in str(caught.value)


def test_a_failed_launch_throws(engine, monkeypatch):
    monkeypatch.setattr(torch._C, "_cuda_getCurrentRawStream", lambda _: 0)
    with pytest.raises(DeviceError, match="CUDA error: invalid launch"):
        run(engine, make_case())


def count_work(machine, case, needs="111", **options):
    machine.runs = False
    leaves = [leaf.requires_grad_(n == "1") for leaf, n in zip(case.leaves(), needs, strict=True)]
    student_loss(*leaves, case.target, backend="native", **options).backward()
    return machine.work[-1]._make(map(sum, zip(*machine.work, strict=True)))


@pytest.mark.parametrize(
    ("shape", "target", "base"),
    [
        ((256, 1000, 2048), "plain", "ce"),
        ((32, 50, 1536), "plain", "ce"),
        ((32, 50, 1536), "mixed", "jnpl"),
        ((32, 50, 1536), "dense", "apl"),
    ],
)
def test_a_small_head_takes_six_launches(engine, machine, shape, target, base):
    work = count_work(machine, make_case(*shape, target).cast(torch.bfloat16), base=base)
    assert (work.launches, work.library_products) == (6, 0)


@pytest.mark.parametrize(("needs", "products"), [("111", 3), ("100", 2), ("010", 2), ("001", 1)])
def test_no_product_for_an_unneeded_gradient(engine, machine, needs, products):
    work = count_work(machine, make_case(), needs)
    assert (work.launches, work.library_products) == (4, products)


def test_fp16_accumulation_means_float32_operands(engine, monkeypatch):
    monkeypatch.setattr(
        torch.backends.cuda, "matmul", SimpleNamespace(allow_fp16_accumulation=True)
    )
    case = make_case().cast(HALF)
    assert errors(run(engine, case), expect(case), case)["unlabelled means"] < 1e-5


def test_scratch_does_not_grow_with_the_tile(engine, machine):
    rows, classes, workspace = 512, 40_000, 4 << 20
    count_work(machine, make_case(rows, classes, 8).cast(HALF), workspace=workspace)
    vectors = 128 * rows + 4 * classes + (1 << 20)
    assert max(work.scratch_bytes for work in machine.work) <= workspace // 2 + vectors


@pytest.mark.parametrize(
    ("target", "options"), [("plain", {}), ("mixed", {"base": "jnpl", "label_smoothing": 0.1})]
)
def test_the_workspace_is_a_limit(engine, machine, target, options):
    """The shape and the bound of tests/loss/test_memory.py, which needs a GPU to see them."""
    rows, classes, dim, workspace = 512, 16_000, 8, 8 << 20
    case, machine.runs = make_case(rows, classes, dim, target), False
    leaves = case.leaves()
    loss = student_loss(*leaves, case.target, backend="native", workspace=workspace, **options)
    buffers = loss.grad_fn.saved_tensors[len(Inputs._fields) :]
    held = sum(tensor.nbytes for tensor in (*buffers, *torch.autograd.grad(loss, leaves)))
    vectors = (2 * dim + 8) * 4 * classes + (4 * dim + 200) * 4 * rows
    assert held + max(work.scratch_bytes for work in machine.work) < workspace + vectors


def test_random_problems(engine):
    @settings(max_examples=10)
    @given(
        case=st.builds(
            make_case,
            rows=st.integers(1, 12),
            classes=st.integers(2, 50),
            dim=st.integers(3, 40),
            target=st.sampled_from(TARGETS),
            ignored=st.integers(0, 2),
            seed=st.integers(0, 1000),
        ),
        base=st.sampled_from(bases.NAMES),
        form=st.sampled_from(FORMS),
        margin=st.floats(0, 2),
        label_smoothing=st.sampled_from([0.0, 0.1]),
        reduction=st.sampled_from(["none", "sum", "mean"]),
        workspace=st.sampled_from([1, 8000, 1 << 28]),
    )
    def agrees(case, **options):
        check(engine, case.cast(torch.float64), **options)

    agrees()
