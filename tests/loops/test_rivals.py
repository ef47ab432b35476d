"""The look-alike classes that a sampled step scores beside its labels."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch.utils.flop_counter import FlopCounterMode

from student_ext import MixedTarget, StudentLoss
from student_ext.loss import rivals


def head_of_families(classes, negatives, dim=16, **options):
    """Classes that are equal modulo a quarter of their number look alike."""
    head, families = StudentLoss(classes, dim, negatives=negatives, **options), classes // 4
    means = torch.randn(families, dim).repeat(4, 1) + 0.01 * torch.randn(classes, dim)
    head.means.data.copy_(means * (torch.rand(classes, 1) + 0.5))
    return head


def scored(head, target, rows):
    head.zero_grad()
    head(torch.randn(rows, head.dim).to(head.means), target).backward()
    return head.means.grad.to_dense().any(1).cpu()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_step_scores_the_look_alikes_of_its_labels(engine, dtype):
    options = {"backend": engine.backend, "device": engine.device, "dtype": dtype}
    head = head_of_families(400, 40, sparse=True, **options)
    labels = torch.tensor([7, 333, -100, 7], device=engine.device)
    mixed = MixedTarget(labels.view(2, 2), torch.ones(2, 2, device=engine.device))
    assert not scored(head, labels, 4).view(4, 100)[:, [7, 33]].all()
    head.find_rivals()
    for taken in (scored(head, labels, 4), scored(head, mixed, 2)):
        assert taken.view(4, 100)[:, [7, 33]].all() and taken.sum() == 40


def test_with_rivals_it_is_the_exact_loss_where_the_other_classes_are_all_alike(engine):
    options = {"backend": engine.backend, "device": engine.device, "dtype": torch.float64}
    head, labels = head_of_families(400, 40, **options), torch.tensor([7, 333, -100])
    others = ~torch.isin(torch.arange(400) % 100, labels[:2] % 100)
    head.means.data[others] = head.means.data[0].clone()
    features = head.means.detach()[[107, 5, 33]]
    exact = head.eval()(features, labels := labels.to(engine.device))
    assert (head.train()(features, labels) / exact - 1).abs() > 1e-3
    head.find_rivals()
    torch.testing.assert_close(head(features, labels), exact, rtol=1e-9, atol=0)


@pytest.mark.parametrize(("size", "rows"), [(0, 4), (7, 4), (10, 3), (15, 2), (16, 1), (39, 1)])
def test_rivals_leave_a_quarter_of_the_sample_to_chance(size, rows):
    table = torch.arange(300, dtype=torch.int32).view(100, 3)
    got = rivals.with_rivals(torch.arange(size), table, 40)
    assert torch.equal(got, torch.cat([torch.arange(size)[None], table[:size].T])[:rows])


def test_the_search_is_exact_within_a_leaf():
    queries, means = torch.randn(50, 8), torch.randn(200, 8)
    want = (queries @ F.normalize(means).T).topk(4).indices
    assert torch.equal(rivals.nearest(queries, means, 200, 5000), want.int())


def test_the_search_finds_most_look_alikes_without_comparing_all_pairs():
    head, state = head_of_families(16_000, 100), torch.get_rng_state()
    with FlopCounterMode(display=False) as counter:
        head.find_rivals()
    assert counter.get_total_flops() < 2 * 16_000**2 * 16 / 10
    offsets = head._rivals - torch.arange(16_000)[:, None]
    assert ((offsets != 0) & (offsets % 4000 == 0)).float().mean() > 0.9
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize("value", [0.0, 1.0, torch.nan])
def test_means_that_cannot_be_told_apart_get_rivals_in_range(value):
    head = StudentLoss(3000, 8, negatives=30)
    head.means.data.fill_(value)
    head.find_rivals()
    assert head._rivals.min() >= 0 and head._rivals.max() < 3000


def test_rivals_are_renewed_in_place_and_copied_but_not_stored():
    head = head_of_families(400, 40)
    names = list(head.state_dict()), list(dict(head.named_buffers()))
    with torch.inference_mode():
        head.find_rivals()
    table, before = head._rivals, copy.deepcopy(head)._rivals
    head.means.data.normal_()
    head.find_rivals()
    assert head.double()._rivals is table and not torch.equal(table, before)
    assert (list(head.state_dict()), list(dict(head.named_buffers()))) == names
    assert head.to("meta").to_empty(device="cpu")._rivals is None


@pytest.mark.parametrize("negatives", [None, 400])
def test_a_head_that_scores_all_classes_does_not_search(negatives):
    head = head_of_families(400, negatives)
    head.find_rivals()
    assert head._rivals is None
