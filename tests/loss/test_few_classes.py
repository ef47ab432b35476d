"""The CPU kernels where the work for each row dominates, and rows go through them in turns."""

import pytest
import torch

from student_ext import MixedTarget, bases
from tests.cases import FORMS, check, make_case, run

pytestmark = pytest.mark.parametrize("engine", ["native-cpu"], indirect=True)


def with_gaps(case):
    """Ignored rows that stand alone, and a run of them that is longer than a turn."""
    case.target[::3] = case.target[40:75] = -100
    return case


@pytest.mark.parametrize("classes", [2, 3, 5, 10, 17, 35])
@pytest.mark.parametrize("dim", [15, 16, 33, 48, 250, 2100])
def test_every_block_of_the_products(engine, classes, dim):
    check(engine, make_case(rows=37, classes=classes, dim=dim))


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("base", bases.NAMES)
@pytest.mark.parametrize("smoothing", [0.0, 0.1])
def test_turns_skip_ignored_rows(engine, form, base, smoothing):
    case = with_gaps(make_case(rows=100, classes=4, dim=40))
    check(engine, case, form=form, base=base, label_smoothing=smoothing, reduction="none")


@pytest.mark.parametrize("form", FORMS)
def test_rows_whose_labels_leave_no_rest(engine, form):
    case = make_case(rows=20, classes=2)
    labels = torch.stack([case.target, 1 - case.target], 1)
    labels[::2, 1] = -100
    check(engine, case.but(target=MixedTarget(labels, torch.rand(20, 2))), form=form)


def test_half_precision_means_in_several_blocks(engine):
    case = make_case(rows=300, classes=11, dim=2100)
    check(engine, case.cast(torch.float16, torch.float16), reduction="sum")


@pytest.mark.parametrize("form", FORMS)
def test_a_rows_loss_does_not_depend_on_its_place(engine, form):
    case = make_case(rows=50, classes=5, dim=100)
    later = case.but(features=case.features[3:], target=case.target[3:])
    whole, part = (run(engine, c, form=form, reduction="none").loss for c in (case, later))
    assert torch.equal(whole[3:], part)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("shape", [(5001, 2, 130), (3001, 13, 32), (333, 10, 777)])
def test_results_do_not_depend_on_the_threads(engine, form, shape):
    case, before, results = with_gaps(make_case(*shape)), torch.get_num_threads(), []
    try:
        for threads in (1, 2, 3):
            torch.set_num_threads(threads)
            results.append(run(engine, case, form=form))
    finally:
        torch.set_num_threads(before)
    assert all(all(map(torch.equal, results[0], other)) for other in results[1:])
