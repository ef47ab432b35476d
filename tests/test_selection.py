import io
from itertools import combinations
from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import DataLoader

from student_ext import StudentLoss
from student_ext.selection import SelfFilter, rank_of_label

fast = settings(max_examples=60, deadline=None, derandomize=True)


def unguarded(labels, classes, **options):
    """A filter that also selects in tiny classes."""
    return SelfFilter(labels, classes, quorum=0, **options)


def feed(selector, *epochs):
    """Each epoch holds every sample's rank."""
    for ranks in epochs:
        selector.update_ranks(np.arange(len(ranks)), ranks)
        selector.end_epoch()
    return selector.kept.tolist()


@fast
@given(st.lists(st.booleans(), min_size=1, max_size=12), st.integers(1, 8))
def test_a_sample_is_kept_if_it_agrees_now_and_has_not_fluctuated(agrees, window):
    selector = unguarded([0, 0], 10, warmup=0, window=window)
    kept = feed(selector, *([0, int(not agree)] for agree in agrees))  # sample 0 fills the floor
    fluctuated = any(early and not late for early, late in combinations(agrees[-window:], 2))
    assert kept == [True, agrees[-1] and not fluctuated]


def test_nothing_is_dropped_during_the_warm_up_and_dropped_samples_return():
    selector = unguarded([0, 0], 10, warmup=2)
    assert feed(selector, [0, 5]) == [True, True]
    assert feed(selector, [0, 5]) == [True, False]
    assert feed(selector, [0, 0]) == [True, True]


def test_agreement_widens_with_the_number_of_classes():
    assert feed(unguarded([0] * 3, 100, warmup=0), [0, 4, 5]) == [True, True, False]
    assert feed(unguarded([0] * 3, 100, warmup=0, top=1), [0, 4, 5]) == [True, False, False]


def test_a_sample_without_a_prediction_keeps_its_state():
    selector = unguarded([0] * 3, 10, warmup=0)
    feed(selector, [0, 0, 3])
    assert feed(selector, [0]) == [True, True, False]


@fast
@given(
    st.lists(st.tuples(st.integers(0, 4), st.integers(0, 3)), min_size=1, max_size=60),
    st.sampled_from([0, 0.1, 0.5, 1]),
)
def test_each_class_keeps_its_floor_of_best_ranked_samples_and_no_more(samples, floor):
    labels, ranks = np.array(samples).T
    kept = np.array(feed(unguarded(labels, 5, warmup=0, floor=floor), ranks))
    for label in set(labels):
        mine = labels == label
        assert kept[mine].sum() == max(1, int(floor * mine.sum()), (ranks[mine] == 0).sum())
        assert ranks[mine & kept].max() <= ranks[mine & ~kept].min(initial=9)


def test_a_class_is_kept_whole_until_it_is_learnt():
    selector = SelfFilter([0] * 8 + [1] * 8, 10, warmup=0)
    four, five = [0] * 4 + [3] * 4, [0] * 5 + [3] * 3
    passing = [rank == 0 for rank in five]
    assert feed(selector, five + four) == passing + [True] * 8
    assert feed(selector, five + five) == passing + passing


@pytest.mark.parametrize("kind", ["scores", "array", "best three", "student ranks"])
def test_every_kind_of_prediction_gives_the_same_selection(kind):
    torch.manual_seed(0)
    head, features, labels = StudentLoss(8, 4), torch.randn(200, 4), torch.randint(8, (200,))
    scores, ids = head.logits(features), torch.arange(200)
    selector = unguarded(labels, 8, warmup=0, top=2, floor=0)
    if kind == "student ranks":
        selector.update_ranks(ids, head.label_rank(features, labels))
    else:
        forms = {"array": scores.detach().numpy(), "best three": scores.topk(3).indices}
        selector.update(ids, forms.get(kind, scores))
    wanted = (scores.topk(2).indices == labels[:, None]).any(1)
    assert selector.end_epoch().tolist() == wanted.tolist()


def test_predicted_classes_serve_where_only_the_best_one_counts():
    selector = unguarded([0, 0, 1], 10, warmup=0)
    selector.update([2, 1, 0], [1, 7, 0])
    assert selector.end_epoch().tolist() == [True, False, True]


def test_nan_scores_do_not_count_as_agreement():
    assert rank_of_label(torch.full((1, 4), torch.nan), torch.tensor([2])).item() == 4


def test_samplers_share_the_kept_samples_equally_and_follow_the_selection():
    selector = SelfFilter([0] * 30, 10, warmup=0)
    samplers = [selector.sampler(rank=rank, world_size=3) for rank in range(3)]
    before = list(samplers[0])
    feed(selector, [0] * 20 + [1] * 10)
    shares = [torch.cat(list(DataLoader(range(30), 4, sampler=s))).tolist() for s in samplers]
    assert [len(before), *map(len, shares), *map(len, samplers)] == [10] + [7] * 6
    assert set().union(*shares) == set(range(20))
    feed(selector, [0] * 20 + [1] * 10)
    assert list(samplers[0]) != shares[0]


def test_a_filter_saved_in_the_middle_of_an_epoch_goes_on_like_the_original():
    rng = np.random.default_rng(0)
    labels, ranks = rng.integers(4, size=1000), rng.integers(2, size=(4, 1000))
    first, second = (SelfFilter(labels, 4, warmup=3) for _ in range(2))
    feed(first, *ranks[:2])
    first.update_ranks(np.arange(500), ranks[2, :500])
    torch.save(first.state_dict(), file := io.BytesIO())
    assert file.tell() < 7 * 1000  # a few bytes a sample
    second.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    for selector in (first, second):
        selector.update_ranks(np.arange(500, 1000), ranks[2, 500:])
        selector.end_epoch()
    assert 0 < first.kept.sum() < 1000
    assert list(first.sampler()) == list(second.sampler())
    assert feed(first, ranks[3]) == feed(second, ranks[3])


@pytest.mark.parametrize("config, device", [("cuda:nccl", "cuda"), ("cpu:gloo,cuda:nccl", "cpu")])
def test_the_ranks_merge_on_a_device_that_their_group_serves(config, device):
    selector, moves, to = unguarded([0, 0], 2, warmup=0), [], torch.Tensor.to

    def move(tensor, device, dtype):
        moves.append(device)
        return to(tensor, dtype)

    group = {"is_initialized": lambda: True, "get_backend_config": lambda _: config}
    group["all_reduce"] = lambda *_: moves.append("reduce")
    with mock.patch.multiple(torch.distributed, **group), mock.patch("torch.Tensor.to", move):
        assert feed(selector, [0, 1]) == [True, False]
    assert moves == [device, "reduce", "cpu"]


@pytest.mark.parametrize(
    "misuse, message",
    [
        (lambda f: SelfFilter([0, 40], 40), r"labels must be in \[0, 40\), got 40"),
        (lambda f: SelfFilter([0.5], 2), "labels must be integers"),
        (lambda f: SelfFilter([0], 2, window=9), "window .* got 9"),
        (lambda f: SelfFilter([0], 2, quorum=-1), "quorum .* got -1"),
        (lambda f: f.update_ranks([-1], [0]), "ids .* got -1"),
        (lambda f: f.update_ranks([0, 1], [0]), "2 ids and 1 ranks"),
        (lambda f: f.update([0], torch.zeros(1, 3)), r"scores must be \[1, 40\]"),
        (lambda f: f.update([0], [3]), "top=2"),
        (lambda f: f.sampler(rank=2, world_size=2), "rank .* got 2"),
        (lambda f: f.load_state_dict({"format": 9}), "format 9"),
        (lambda f: f.load_state_dict(SelfFilter([0], 2).state_dict()), "1 samples, not 2"),
    ],
)
def test_bad_input_is_named(misuse, message):
    with pytest.raises(ValueError, match=message):
        misuse(SelfFilter([0, 1], 40))
