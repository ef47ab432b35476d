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
HALF = torch.bfloat16


def differentiate(case, backend, order, prior, options):
    """The classes are some of a million. The eager loss keeps its digits as P approaches 1."""
    leaves = features, means, dof = case.leaves()
    classes = Classes(means, dof, False, None, 10**6, prior.to(dof.dtype))
    with mock.patch.object(tempered, "order", lambda *_: order):
        # The order is no option, so this number stands for it in the cache of specs.
        options = Options(backend=backend, ignore_index=-round(order), **options)
        passes = Passes(features, classes, options, backend == "native")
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
@on_cuda
def test_a_class_that_is_close_but_not_the_nearest(engine, dim):
    case = make_case(8, 200, dim, spread=0.3, wrong=1.0).but(dof=torch.full((200,), 0.5))
    twins = oracle.unit(case.means[:100]) + 0.3 * torch.randn(100, dim) / dim**0.5
    check_against_eager(case.but(means=torch.cat([case.means[:100], twins])), 11.0)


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


@on_cuda
def test_the_tests_would_notice_a_missing_second_sweep(engine):
    case = make_case(6, 140, DIMS["kept"], spread=0.02, wrong=1.0)
    no_highest = device.sabotaged(r"(atom|red)\.global\.max\.u32[^;]*;")
    with no_highest, pytest.raises(AssertionError, match="loss"):
        check_against_eager(case.but(dof=torch.full((140,), 0.01)), 16.0, robustness=0.0)
