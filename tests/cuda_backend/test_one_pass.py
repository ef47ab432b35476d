"""The kernels that make their own cosines, with wgmma (90) and with mma.sync (80)."""

import pytest
import torch

from student_ext import bases, student_loss
from tests.cases import FORMS, check, error, errors, expect, make_case, run, upstream_for
from tests.cuda_backend.mock import kernels, on_cuda, products_by_torch, run_twice
from tests.loss.test_accuracy import LEAST_DOF
from tests.ptx import device
from tests.ptx.worker import ARCHITECTURES

pytestmark = pytest.mark.long
both_gpus = pytest.mark.parametrize("arch", ARCHITECTURES)
every_form = pytest.mark.parametrize("form", FORMS)
HALF = torch.float16


def check_fused(engine, case, **options):
    launches = device.Launches()
    got = check(engine, case, **options)
    assert {"fused_sweep", "fused_tile"} <= set(kernels(launches))
    return got


def skewed(classes):
    return (1000 * torch.rand(classes) ** 6).long()


@both_gpus
@pytest.mark.parametrize(
    ("rows", "classes", "dim", "processors"),
    [
        (1, 2, 3, 1),
        (127, 129, 63, 1),  # around a square's side and a panel's depth
        (129, 127, 65, 1),
        (128, 128, 128, 1),
        (17, 520, 200, 1),  # the ring goes round, within a square and across them
        (390, 15, 130, 1),
        (260, 270, 9, 132),  # each band in three parts
    ],
    ids=str,
)
@on_cuda
def test_sizes_around_a_square(engine, arch, rows, classes, dim, processors):
    case = make_case(rows, classes, dim, "mixed", ignored=rows // 9).cast(torch.bfloat16)
    options = {"counts": skewed(classes), "reduction": "none"}
    with device.using(processors=processors):
        run_twice(lambda: check_fused(engine, case, **options))


@pytest.mark.parametrize("base", bases.NAMES)
@every_form
@on_cuda
def test_every_base_and_form(engine, base, form):
    options = {"base": base, "form": form, "weight": torch.rand(300) + 0.5, "margin": 0.5}
    with device.using(processors=1):
        check_fused(engine, make_case(9, 300, 64).cast(HALF), **options)
    check_fused(engine, make_case(9, 300, 64, "mixed", ignored=1).cast(HALF), **options)


@every_form
@pytest.mark.parametrize("n", [0.01, 15.9, 64.0, 10000.0, "some large"])
@on_cuda
def test_small_and_large_dof(engine, form, n):
    case = make_case(9, 300, 128).cast(HALF)
    dof = case.dof.index_fill(0, torch.arange(140, 300, 25), 5000) if n == "some large" else None
    check_fused(engine, case.but(dof=n * (1 - case.dof / 4) if dof is None else dof), form=form)


@every_form
@pytest.mark.parametrize("wrong", [0.0, 1.0], ids=["own mean", "another mean"])
@on_cuda
def test_features_next_to_a_mean(engine, form, wrong):
    case = make_case(4, 140, 512, spread=0.05, wrong=wrong).cast(torch.bfloat16)
    check_fused(engine, case.but(dof=torch.full((140,), LEAST_DOF[form])), form=form)


@every_form
@pytest.mark.parametrize("processors", [1, 132])
@on_cuda
def test_ties_and_leaders_in_any_lane_or_part(engine, form, processors):
    """JNPL's positive term needs the top class and the runner-up from all over the row."""
    options = {"base": bases.JNPL(1.0), "form": form}
    with device.using(processors=processors):
        case = make_case(20, 1200, 64, spread=0.2, wrong=1.0).cast(HALF)
        check_fused(engine, case.but(dof=torch.full((1200,), 0.1)), **options)
        tied = case.but(means=case.means[:5].repeat(240, 1), dof=torch.ones(1200))
        check_fused(engine, tied, form=form)
    assert ("fold" in kernels(engine.calls)) == (processors > 1)


@every_form
@on_cuda
def test_a_top_class_that_does_not_lead(engine, form):
    """It gets JNPL's positive term as a boost."""
    case = make_case(40, 3, 24, spread=0.5, wrong=1.0).but(dof=torch.full((3,), 3.0)).cast(HALF)
    check_fused(engine, case, base=bases.JNPL(1.0), form=form)


@both_gpus
@on_cuda
def test_chunks(engine, arch):
    case = make_case(21, 333, 20, "mixed").cast(HALF, torch.bfloat16)
    check_fused(engine, case, workspace=40_000)
    assert kernels(engine.calls).count("fused_sweep") == 1
    assert kernels(engine.calls).count("fused_collect") == 3


@on_cuda
def test_many_rows_leave_their_products_to_the_library(engine):
    with device.using(processors=8), products_by_torch() as products:
        check_fused(engine, make_case(4101, 5, 8).cast(HALF))
    assert products == [[[4104, 8], [8, 8]], [[8, 4101], [4101, 8]]]
    assert {"merge", "segments", "collect"} <= set(kernels(engine.calls))


@pytest.mark.parametrize("options", [{}, {"label_smoothing": 0.1}], ids=str)
@on_cuda
def test_the_library_gets_whole_packs_of_classes(engine, options):
    with products_by_torch() as products:
        check(engine, make_case(8, 4099, 8).cast(HALF), **options)
    assert {side for a, b in products for side in (*a, *b)} == {8, 4104}


@on_cuda
def test_crowded_classes_are_rounded_once(engine):
    """More slots than two runs, and hundreds to a class."""
    case = make_case(700, 3, 8, "mixed", ignored=5).cast(torch.bfloat16, torch.bfloat16)
    got = check_fused(engine, case, reduction="none")
    assert error(got.means, expect(case, reduction="none").means) < 2**-8
    backward = "peak fused_tile merge merge segments product fused_collect"
    assert kernels(engine.calls)[3:] == backward.split()


@pytest.mark.parametrize("only", range(3), ids=["features", "means", "dof"])
@on_cuda
def test_frozen_inputs(engine, only):
    case = make_case().cast(HALF)
    leaves = [leaf.requires_grad_(i == only) for i, leaf in enumerate(case.leaves())]
    loss = student_loss(*leaves, case.target, backend="native")
    want = run(engine, case)[1 + only]
    launches = device.Launches()
    loss.backward(upstream_for(loss))
    assert torch.equal(leaves[only].grad, want)
    after_the_tile = [["product", "collect"], ["fused_collect"], ["collect"]][only]
    assert kernels(launches) == ["fused_tile", *after_the_tile]


@every_form
@pytest.mark.parametrize("where", ["features", "means", "dof"])
@on_cuda
def test_nan_reaches_the_loss_and_the_gradients(engine, form, where):
    case = make_case(3, 150, 16).cast(HALF)
    getattr(case, where)[1 if where == "features" else 149] = torch.nan
    assert all(value.isnan().any() for value in run(engine, case, form=form))


@every_form
@on_cuda
def test_zero_rows_and_rows_that_are_all_slots(engine, form):
    case = make_case(12, 3, 8, "mixed", ignored=1).cast(HALF)
    case.target.labels[1] = torch.arange(3)
    case.features[0], case.features[2] = torch.nan, 0  # the first is ignored
    got = run(engine, case, form=form)
    case.features[0] = 1
    assert max(errors(got, expect(case, form=form), case).values()) < 1e-2


@pytest.mark.parametrize("rows", [0, 4])
@pytest.mark.parametrize("reduction", ["mean", "none"])
@on_cuda
def test_nothing_to_learn_from(engine, rows, reduction):
    got = run(engine, make_case(rows, ignored=rows).cast(HALF), reduction=reduction)
    assert not any(value.any() for value in got)


@both_gpus
@pytest.mark.parametrize("shape", [(256, 1000, 2048), (32, 50, 1536)], ids=str)
@on_cuda
def test_a_small_head_takes_six_launches(engine, arch, shape):
    case = make_case(*shape).cast(torch.bfloat16)
    with device.using(processors=132, execute=False), products_by_torch() as products:
        run(engine, case)
    expected = "prepare fused_sweep close fused_tile product fused_collect"
    assert (kernels(engine.calls), products) == (expected.split(), [])


@both_gpus
@on_cuda
def test_two_blocks_fit_a_processor_and_one_fits_any_card(engine, arch):
    for form in FORMS:
        with device.using(execute=False):
            run(engine, make_case().cast(HALF), form=form)
    most = max(launch.shared for launch in engine.calls)
    assert 64 << 10 < most <= {80: 81, 90: 113}[arch] << 10


@pytest.mark.parametrize("card", [86, 90, 100, 120])
@pytest.mark.parametrize("arch", [80])
@on_cuda
def test_amperes_code_on_later_cards(engine, arch, card):
    """They differ in shared memory, and the host cannot tell which code the driver took."""
    with device.using(arch=card, processors=2):
        for form in ("tempered", "bounded"):
            check_fused(engine, make_case(20, 300, 136).cast(HALF), form=form)


@pytest.mark.parametrize(
    ("arch", "pattern", "fault"),
    [
        (80, r"cp\.async\.wait_group \d;", "in flight"),
        (90, r"fence\.proxy\.async\S*;", "fence.proxy.async"),
        (90, r"wgmma\.wait_group\S* 0;", "in flight"),
    ],
)
@on_cuda
def test_the_mock_would_notice_a_missing_wait(engine, arch, pattern, fault):
    with device.sabotaged(pattern), pytest.raises(RuntimeError, match=fault):
        run(engine, make_case().cast(HALF))
