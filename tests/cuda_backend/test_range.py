"""The fused kernels where half precision runs short of digits, or a float runs short of range."""

from unittest import mock

import pytest
import torch

from student_ext.backends.passes import Passes
from student_ext.loss import tempered
from student_ext.loss.classes import Classes
from student_ext.loss.options import Options
from student_ext.loss.targets import Target
from tests import oracle
from tests.cases import TOLERANCE, Result, error, errors, make_case
from tests.cuda_backend.mock import DIMS, assert_fused, on_cuda
from tests.ptx import device

pytestmark = pytest.mark.long
both_designs = pytest.mark.parametrize("dim", DIMS.values(), ids=DIMS)
HALF, PANEL = torch.bfloat16, 64


def differentiate(case, backend, order, prior, options):
    """The classes are some of a million. The eager loss keeps its digits as P approaches 1."""
    leaves = features, means, dof = case.leaves()
    classes = Classes(means, dof, False, None, 10**6, prior.to(dof.dtype))
    with mock.patch.object(tempered, "order", lambda *_: order):
        passes = Passes(features, classes, Options(backend=backend, **options), backend == "native")
        loss = passes.loss(Target(case.target, None))
    return Result(loss.detach(), *torch.autograd.grad(loss, leaves))


def check_against_eager(case, order, prior=None, **options):
    case, launches = case.cast(HALF), device.Launches()
    prior = torch.full_like(case.dof, 1e-6) if prior is None else prior
    got = differentiate(case, "native", order, prior, options)
    want = differentiate(case.cast(torch.float64), "eager", order, prior, options)
    found = errors(got, want, case)
    assert max(found.values()) <= TOLERANCE[HALF], found
    assert_fused(launches, case.means.shape[1])
    return got, want


def with_twins(means, distance):
    """Fresh noise would repeat the means, which have the same seed."""
    return torch.cat([means, oracle.unit(means) + distance * oracle.unit(means.roll(1, 0))])


@both_designs
@pytest.mark.parametrize("order", [3.0, 16.0])
@pytest.mark.parametrize("n", [0.002, 0.01, 0.5, 15.9, 64.0, 10000.0, "some large"])
@on_cuda
def test_small_and_large_dof(engine, dim, order, n):
    case = make_case(9, 200, dim, wrong=0.7)
    dof = case.dof.index_fill(0, torch.arange(140, 200, 25), 5000) if n == "some large" else None
    case = case.but(dof=n * (1 - case.dof / 4) if dof is None else dof)
    with device.using(processors=1):
        check_against_eager(case, order, robustness=0.1)


@both_designs
@pytest.mark.parametrize("processors", [1, 132])
@pytest.mark.parametrize("n", [0.01, 0.5, 1000.0])
@on_cuda
def test_features_next_to_another_mean(engine, dim, processors, n):
    """At n = 0.01, that class's f is 2^300 times the others', whichever part it lies in."""
    case = make_case(6, 300, dim, spread=0.02, wrong=1.0).but(dof=torch.full((300,), n))
    with device.using(processors=processors):
        check_against_eager(case, 16.0, robustness=0.0, workspace=1 << 28 if processors > 1 else 1)


@both_designs
@on_cuda
def test_features_next_to_their_own_mean(engine, dim):
    case = make_case(6, 140, dim, spread=0.02, wrong=0.0).but(dof=torch.full((140,), 0.5))
    check_against_eager(case, 8.0)


@both_designs
@pytest.mark.parametrize("distance", [0.0, 0.3])
@on_cuda
def test_a_class_that_is_close_but_not_the_nearest(engine, dim, distance):
    case = make_case(8, 200, dim, spread=0.3, wrong=1.0).but(dof=torch.full((200,), 0.5))
    check_against_eager(case.but(means=with_twins(case.means[:100], distance)), 11.0)


@both_designs
@pytest.mark.parametrize("order", [5.0, 16.0])
@on_cuda
def test_every_rare_or_far_class_keeps_its_digits(engine, dim, order):
    case = make_case(16, 100, dim, spread=0.6, wrong=0.5)
    prior = torch.logspace(-9, -2, 100)[torch.randperm(100)]
    got, want = check_against_eager(case.but(dof=case.dof + 0.4), order, prior)
    sizes = want.means.norm(dim=1)
    assert sizes.min() < 1e-6 * sizes.max()
    assert max(map(error, got.means, want.means)) < TOLERANCE[HALF]


def whole_panel(classes=200, **options):
    """With fewer rows, the kept design never takes its quick column sums."""
    return make_case(PANEL, classes, DIMS["kept"], **options)


@pytest.mark.parametrize(("order", "n"), [(1.0, 0.1), (4.0, 0.1), (4.0, 15.9), (0.01, 0.5)])
@on_cuda
def test_the_gradient_of_n_in_a_whole_panel(engine, order, n):
    """At the lowest order, the least E would count almost as much as any other."""
    case = whole_panel(wrong=0.7, spread=0.5)
    got, want = check_against_eager(case.but(dof=n * (1 - case.dof / 10)), order)
    unlabelled = case.target.bincount(minlength=200) == 0
    assert error(got.dof[unlabelled], want.dof[unlabelled]) < TOLERANCE[HALF]


@pytest.mark.parametrize("prior", [1e-24, 1e-37])
@on_cuda
def test_rows_far_below_the_guess(engine, prior):
    """The quick curves reach the first of these, but do not know the rows' own shifts."""
    case = whole_panel(spread=3.0).but(dof=torch.full((200,), 0.5))
    check_against_eager(case, 4.0, torch.full((200,), prior), robustness=0.0)


@pytest.mark.parametrize("workspace", [1, 1 << 28])
@on_cuda
def test_classes_whose_e_underflows(engine, workspace):
    """Their slabs have no slot and no nearest class, so nothing else asks for care."""
    case = whole_panel(spread=3.0)
    case = case.but(dof=torch.full((200,), 0.1), target=case.target % PANEL)
    prior = torch.full((200,), 1e-6).index_fill(0, torch.arange(100, 200, 30), 1e-37)
    check_against_eager(case, 8.0, prior, robustness=0.0, workspace=workspace)


@on_cuda
def test_a_class_whose_e_overflows_but_is_not_the_nearest(engine):
    case = make_case(4, PANEL, DIMS["kept"], spread=0.02, wrong=1.0)
    case = case.but(means=with_twins(case.means, 0.2), dof=torch.full((2 * PANEL,), 0.1))
    with device.using(processors=1):
        check_against_eager(case, 24.0, robustness=0.0)


@on_cuda
def test_the_tests_would_notice_a_missing_second_sweep(engine):
    case = make_case(6, 140, DIMS["kept"], spread=0.02, wrong=1.0)
    no_highest = device.sabotaged(r"(atom|red)\.global\.max\.u32[^;]*;")
    with no_highest, pytest.raises(AssertionError, match="loss"):
        check_against_eager(case.but(dof=torch.full((140,), 0.01)), 16.0, robustness=0.0)
