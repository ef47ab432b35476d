"""Sampled classes and sparse gradients."""

import copy

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode

from student_ext import StudentLoss, distributed, regularizers
from student_ext.loss import sampling
from student_ext.loss.targets import Target
from tests import cases
from tests.loops.heads import head_of, take_gradients


@given(st.lists(st.integers(-1, 39), max_size=12), st.integers(13, 39), st.integers(0, 2**32))
def test_a_draw_has_the_batchs_classes_and_stands_for_all(labels, count, key):
    labels = torch.tensor(labels, dtype=torch.int64)
    chosen, stands_for, among = sampling.draw(
        Target(labels, None), 40, count, -1, torch.tensor(key)
    )
    assert len(chosen) == count and (chosen.diff() > 0).all() and chosen[0] >= 0 and chosen[-1] < 40
    columns = among.labels[labels >= 0]
    assert (
        torch.equal(chosen[columns], labels[labels >= 0]) and (among.labels[labels < 0] == -1).all()
    )
    assert (stands_for[columns] == 1).all() and stands_for.sum() == 40


def test_every_class_weighs_one_on_average():
    weights, target = torch.zeros(60), Target(torch.tensor([0, 7, 7, 8, 59]), None)
    for key in torch.randint(2**32, (2000,)):
        chosen, stands_for, _ = sampling.draw(target, 60, 14, -100, key)
        weights[chosen] += stands_for / 2000
    assert (weights - 1).abs().max() < 0.18  # 3.5 standard errors


@pytest.mark.parametrize("target", ["plain", "mixed"])
def test_it_is_the_exact_loss_where_the_drawn_classes_are_like_the_rest(engine, target):
    case = cases.make_case(4, 9, target=target, ignored=1).cast(torch.float64)
    wide = [torch.cat([t, t[-1:].expand(91, *t.shape[1:])]) for t in (case.means, case.dof)]
    case = case.but(means=wide[0], dof=wide[1]).to(engine.device)
    labels = case.target if target == "plain" else case.target.labels
    absent = torch.ones(100, dtype=torch.bool).index_fill(0, labels[labels >= 0].cpu(), False)
    case.means[absent], case.dof[absent] = case.means[-1].clone(), case.dof[-1].clone()
    results, weight = [], torch.rand(100) + 0.5
    for negatives in (None, 20):
        head = head_of(case, engine, negatives=negatives, weight=weight, base="gce")
        head.counts = torch.arange(100) * ~absent * 50
        features = case.features.clone().requires_grad_()
        loss = head(features, case.target)
        loss.backward()
        results.append((loss, features.grad, head.means.grad.sum(0), head.raw_dof.grad.sum()))
    assert max(map(cases.error, *results)) < 1e-9 and head.means.grad.any(1).sum() == 20


@pytest.mark.parametrize("sparse", [False, True])
def test_eval_and_enough_negatives_are_exact(engine, sparse):
    case = cases.make_case().to(engine.device)
    exact = head_of(case, engine)
    want = exact(case.features, case.target)
    want.backward()
    for negatives, training in [(21, True), (1000, True), (12, False)]:
        head = head_of(case, engine, negatives=negatives, sparse=sparse).train(training)
        got = head(case.features, case.target)
        got.backward()
        assert torch.equal(got, want) and head.means.grad.is_sparse == sparse
        assert torch.equal(head.means.grad.to_dense(), exact.means.grad)


OPTIMIZERS = [torch.optim.SparseAdam, torch.optim.SGD]


def train(head, optimizer, case, steps):
    for _ in range(steps):
        head(case.features, case.target).backward()
        optimizer.step()
        optimizer.zero_grad()


@pytest.mark.parametrize("kind", OPTIMIZERS)
def test_a_sparse_step_touches_nothing_of_the_size_of_k(kind):
    case, head = cases.make_case(8, 5000, 4), StudentLoss(5000, 4, negatives=50, sparse=True)
    optimizer = kind(head.parameters(), 0.01)
    train(head, optimizer, case, 1)
    before, large = head.means.detach().clone(), set()

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            dense = [a for a in (*args, result) if isinstance(a, torch.Tensor) and not a.is_sparse]
            by_sparse = any(isinstance(a, torch.Tensor) and a.is_sparse for a in args)
            if any(a.numel() >= 5000 and a.dtype != torch.uint8 for a in dense) and not by_sparse:
                large.add(function.__name__.split(".")[0])
            return result

    with Watch():
        train(head, optimizer, case, 1)
    assert large <= {"embedding", "gather", "index", "index_add_", "select", "slice", "detach"}
    assert "embedding" in large and (head.means != before).any(1).sum() == 50


@pytest.mark.parametrize("kind", OPTIMIZERS)
def test_a_resumed_run_draws_the_same_classes(tmp_path, kind):
    case, heads = cases.make_case(8, 300, 4), []
    for seed in range(3):
        torch.manual_seed(seed)
        head = StudentLoss(300, 4, negatives=30, sparse=True)
        heads.append((head, kind(head.parameters(), 0.01)))
    train(*heads[0], case, 2)
    distributed.save(tmp_path, *heads[0])
    distributed.load(tmp_path, *heads[1])
    heads[2][0].counts, drawn = heads[0][0].counts, []
    for head, optimizer in heads:
        before = head.means.detach().clone()
        train(head, optimizer, case, 2)
        drawn.append((head.means != before).any(1))
    assert torch.equal(heads[0][0].means, heads[1][0].means)
    assert drawn[0].sum() > 45 and not torch.equal(drawn[0], drawn[2])


@pytest.mark.parametrize("sparse", [False, True])
def test_a_sampled_step_compiles(sparse):
    torch.compiler.reset()
    case = cases.make_case()
    head = head_of(case, negatives=12, sparse=sparse)
    other = copy.deepcopy(head)
    compiled = torch.compile(other, fullgraph=not sparse, backend="aot_eager")
    for _ in range(2):
        head(case.features, case.target).backward()
        compiled(case.features, case.target).backward()
        for got, want in zip(take_gradients(other), take_gradients(head), strict=True):
            assert cases.error(got.to_dense(), want.to_dense()) < 1e-5


def test_a_sampled_step_reads_no_value():
    head = StudentLoss(1000, 8, negatives=50, device="meta")
    head(torch.ones(4, 8, device="meta"), torch.ones(4, device="meta").long()).backward()
    assert head.means.grad.shape == (1000, 8)


@pytest.mark.parametrize(
    ("target", "options", "words"),
    [
        ("dense", {}, "dense target"),
        ("plain", {"form": "bounded"}, "form='bounded'"),
        ("plain", {"label_smoothing": 0.1}, "label_smoothing"),
        ("plain", {"regularizer": regularizers.Confidence()}, "regularizer"),
        ("plain", {"negatives": 1}, "at least 2"),
    ],
)
def test_what_a_sample_cannot_estimate_is_refused(target, options, words):
    case = cases.make_case(target=target)
    with pytest.raises(ValueError, match=f"negatives .*{words}"):
        head_of(case, **{"negatives": 12, **options})(case.features, case.target)
