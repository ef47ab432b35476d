"""Faults that users of other fused losses have reported, on every backend."""

import pytest
import torch

from student_ext import MixedTarget, StudentLoss, student_loss
from tests.cases import FORMS, TARGETS, check, error, expect, make_case, run, upstream_for


def transposed(tensor):
    return tensor.t().contiguous().t()


def sliced(tensor):
    return tensor.repeat_interleave(2, -1)[..., ::2]


def misaligned(tensor):
    return torch.cat([tensor.new_zeros(1), tensor.flatten()])[1:].view(tensor.shape)


@pytest.mark.parametrize("layout", [transposed, sliced, misaligned])
@pytest.mark.parametrize("target", TARGETS)
def test_any_memory_layout(engine, layout, target):
    case = make_case(dim=32, target=target).to(engine.device)
    odd = case.but(
        features=layout(case.features),
        means=layout(case.means),
        dof=layout(case.dof),
        target=MixedTarget(*map(layout, case.target)) if target == "mixed" else layout(case.target),
    )
    check(engine, odd, weight=layout(torch.rand(21, device=engine.device) + 0.5))


def test_a_stride_zero_upstream_gradient(engine):
    case = make_case().to(engine.device)
    leaves = case.leaves()
    losses = student_loss(*leaves, case.target, reduction="none", backend=engine.backend)
    total = student_loss(*leaves, case.target, reduction="sum", backend=engine.backend)
    got, want = torch.autograd.grad(losses.sum(), leaves), torch.autograd.grad(total, leaves)
    assert max(map(error, got, want)) < 1e-6


@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.parametrize(
    ("rows", "target"), [(4, "plain"), (4, "mixed"), (0, "plain"), (0, "mixed"), (0, "dense")]
)
def test_nothing_to_learn_from(engine, rows, target, reduction):
    case = make_case(rows=rows, ignored=rows, target=target)
    got = run(engine, case, reduction=reduction, label_smoothing=0.1, base="jnpl")
    assert got.loss.shape == (() if reduction == "mean" else (rows,))
    assert not any(value.any() for value in got)


def test_ignore_index_may_be_a_class(engine):
    case = make_case(rows=20, classes=4)
    check(engine, case, ignore_index=2)


@pytest.mark.parametrize("off", [-1, 1])
@pytest.mark.parametrize("size", [16, 32, 64, 128, 256])
def test_sizes_around_a_tile(engine, size, off):
    n = size + off
    check(
        engine,
        make_case(rows=n, classes=n, dim=n),
        base="apl",
        form=FORMS[size % 3 if size < 128 else 2 * (off > 0)],
    )


@pytest.mark.parametrize("dim", [1, 2])
def test_the_narrowest_features(engine, dim):
    case = make_case(dim=dim).cast(torch.float64)
    got, want = run(engine, case), expect(case)
    torch.testing.assert_close([value.cpu() for value in got], list(want))


@pytest.mark.parametrize("target", ["plain", "mixed"])
def test_zero_rows_have_cosine_zero_and_no_gradient(engine, target):
    case = make_case(target=target)
    labels = case.target if target == "plain" else case.target.labels[:, 0]
    unlabelled = next(k for k in range(21) if k not in labels)
    case.features[:2] = case.means[labels[1:3]] = case.means[unlabelled] = 0
    for form in ("bounded", "tempered"):
        got = check(engine, case, form=form)
        assert not got.features[:2].any()
        assert got.means[labels[1:3]].any() == (form == "tempered")  # there it counts as short


@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.parametrize("scale", [65536.0, 1e-6])
def test_a_scaled_loss_in_half_precision(engine, scale, reduction):
    case = make_case(rows=64, classes=300, dim=32)
    want = expect(case, reduction="sum")
    leaves = case.to(engine.device).leaves()
    with torch.autocast(engine.device, torch.float16):
        target = case.target.to(engine.device)
        loss = student_loss(*leaves, target, backend=engine.backend, reduction=reduction).mean()
    got = torch.autograd.grad(loss * scale, leaves)
    factor = 64 * upstream_for(want.loss)
    unlabelled = torch.bincount(case.target, minlength=300) == 0
    got = [value.cpu().double() * factor / scale for value in got]
    assert max(map(error, got, want[1:])) < 1e-2
    assert error(got[1][unlabelled], want.means[unlabelled]) < 1e-2


def test_trains_under_a_grad_scaler(engine):
    case = make_case(rows=32, classes=5, dim=16, wrong=0).to(engine.device)
    body = torch.nn.Linear(16, 16, device=engine.device)
    head = StudentLoss(5, 16, backend=engine.backend, device=engine.device)
    optimizer = torch.optim.Adam([*body.parameters(), *head.parameters()], 0.05)
    scaler, losses = torch.amp.GradScaler(engine.device, init_scale=65536), []
    for _ in range(6):
        with torch.autocast(engine.device, torch.float16):
            loss = head(body(case.features), case.target)
        optimizer.zero_grad()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        losses.append(loss.item())
    assert scaler.get_scale() == 65536
    assert losses[-1] < losses[0] - 0.2


@pytest.mark.parametrize(
    ("features", "means"),
    [
        (torch.float16, torch.bfloat16),
        (torch.float32, torch.float16),
        (torch.float32, torch.float64),
    ],
    ids=str,
)
def test_any_mix_of_dtypes_under_autocast(engine, features, means):
    case = make_case(dim=64, target="dense").cast(features, means)
    with torch.autocast(engine.device, torch.bfloat16):
        check(engine, case.but(target=case.target.bfloat16()), 1e-2)


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
@pytest.mark.parametrize("where", ["features", "means", "dof"])
@pytest.mark.parametrize(
    ("form", "dtype"),
    [("bounded", torch.float16), ("paper", torch.float32), ("tempered", torch.float32)],
)
def test_nan_and_inf_reach_the_loss(engine, where, value, form, dtype):
    case = make_case(rows=3).cast(dtype)
    index = 1 if where == "features" else next(k for k in range(21) if k not in case.target)
    getattr(case, where)[index] = value
    got = run(engine, case, form=form, base="focal")
    assert not got.loss.isfinite()
    assert not got.features.isfinite().all()


@pytest.mark.parametrize("target", ["mixed", "dense"])
def test_backward_twice_and_bit_identical_runs(fused, target):
    case = make_case(rows=70, classes=40, target=target).to(fused.device)
    leaves = case.leaves()
    before = [leaf.detach().clone() for leaf in leaves]
    results = []
    for _ in range(2):
        loss = student_loss(*leaves, case.target, backend=fused.backend)
        results.append((loss, *torch.autograd.grad(loss, leaves, retain_graph=True)))
    results.append((loss, *torch.autograd.grad(loss, leaves)))
    assert all(all(map(torch.equal, results[0], other)) for other in results[1:])
    assert all(map(torch.equal, leaves, before))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_without_gradients(engine, mode):
    case = make_case(target="dense").to(engine.device)
    with mode():
        loss = student_loss(*case.leaves(), case.target, backend=engine.backend)
    assert not loss.requires_grad
    assert error(loss, run(engine, case).loss) < 1e-6


@pytest.mark.parametrize("only", range(3), ids=["features", "means", "dof"])
def test_frozen_inputs(engine, only):
    case = make_case().to(engine.device)
    leaves = [leaf.requires_grad_(i == only) for i, leaf in enumerate(case.leaves())]
    student_loss(*leaves, case.target, backend=engine.backend).backward()
    every = case.leaves()
    student_loss(*every, case.target, backend=engine.backend).backward()
    assert error(leaves[only].grad, every[only].grad) < 1e-6


@pytest.mark.parametrize("engine", ["native-cpu"], indirect=True)
@pytest.mark.parametrize(("needs", "products"), [("111", 3), ("100", 2), ("010", 2), ("001", 1)])
def test_native_spends_no_product_on_an_unneeded_gradient(engine, needs, products):
    """In float64 torch does every product, so that its profiler can count them."""
    case = make_case(rows=128, classes=256, dim=256).cast(torch.float64)
    leaves = [leaf.requires_grad_(n == "1") for leaf, n in zip(case.leaves(), needs, strict=True)]
    with torch.profiler.profile() as trace:
        student_loss(*leaves, case.target, backend="native").backward()
    assert sum(event.name == "aten::mm" for event in trace.events()) == products


@pytest.mark.parametrize("dtype", [torch.int32, torch.int16, torch.uint8], ids=str)
def test_narrow_labels(engine, dtype):
    case = make_case(classes=200)
    case.target[0] = 156  # -100, were it compared as a byte
    got = run(engine, case.but(target=case.target.to(dtype)))
    assert max(map(error, got, expect(case))) < 1e-4


def test_leading_dimensions(engine):
    case = make_case(rows=12, ignored=2).to(engine.device)
    losses = student_loss(
        case.features.view(3, 4, -1),
        case.means,
        case.dof,
        case.target.view(3, 4),
        reduction="none",
        backend=engine.backend,
    )
    assert error(losses, expect(case, reduction="none").loss.view(3, 4)) < 1e-4


@pytest.mark.parametrize("form", FORMS)
def test_the_head_differentiates_its_raw_dof(engine, form):
    case = make_case().to(engine.device)
    head = StudentLoss(21, 24, form=form, backend=engine.backend, device=engine.device)
    head.raw_dof.data[0] = 0
    got = head(case.features, case.target)
    r = head.raw_dof
    n = r.abs() + 0.1 if form == "paper" else r**2 + (0.5 if form == "tempered" else 0.1)
    want = student_loss(case.features, head.means, n, case.target, form=form, backend="eager")
    assert torch.equal(head.dof, n)
    assert error(got, want) < 1e-5
    assert error(torch.autograd.grad(got, r)[0], torch.autograd.grad(want, r)[0]) < 1e-4


def test_a_repeated_call_gives_the_same_bits_and_notices_any_change(fused):
    case = make_case(target="mixed").to(fused.device)
    first, again = (run(fused, case, base="jnpl") for _ in range(2))
    assert all(map(torch.equal, first, again))
    for changed in (
        case.but(features=transposed(case.features)),
        case.but(target=case.target._replace(labels=case.target.labels.int())),
        case.cast(torch.float64),
    ):
        for _ in range(2):
            check(fused, changed, base="jnpl")
    with pytest.raises(ValueError, match="features must have shape"):
        run(fused, case.but(features=case.features[:, 1:].contiguous()), base="jnpl")


@pytest.mark.parametrize("engine", ["native-cpu"], indirect=True)
@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("base", ["ce", "jnpl"])
# The sizes end inside a block of the products, and some take several panels of them.
@pytest.mark.parametrize("shape", [(100, 10, 12), (301, 10, 203), (300, 1000, 12), (135, 299, 70)])
def test_cpu_results_do_not_depend_on_the_threads(engine, shape, base, target):
    case = make_case(*shape, target=target, ignored=3)
    options = {"base": base, "weight": torch.rand(shape[1])}
    before, results = torch.get_num_threads(), []
    try:
        for threads in (1, 3):
            torch.set_num_threads(threads)
            results.append(check(engine, case, **options))
    finally:
        torch.set_num_threads(before)
    assert all(map(torch.equal, *results))
