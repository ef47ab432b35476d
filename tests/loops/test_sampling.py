"""Sampled classes and sparse gradients."""

import copy

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode

from student_ext import RowAdam, StudentLoss, backends, regularizers
from student_ext.loss import sampling
from tests import cases
from tests.loops.heads import head_of, take_gradients


def draw(labels, count, key, first=0, held=40, total=40, by=sampling):
    tally = torch.zeros(total + 1, dtype=torch.float64, device=labels.device)
    plan = sampling.Draw(count, first, held, total, -1, torch.float64)
    return by.draw(labels, torch.tensor(key, device=labels.device), tally, plan)


@given(st.lists(st.integers(-1, 59), max_size=12), st.integers(13, 39), st.integers(0, 2**32))
def test_a_draw_has_the_batchs_classes_and_stands_for_all(labels, count, key):
    labels = torch.tensor(labels, dtype=torch.int64)
    rows, prior, places = draw(labels, count, key, first=10, total=60)
    assert len(rows.unique()) == count and rows.min() >= 0 and rows.max() < 40
    held = (labels >= 10) & (labels < 50)
    assert torch.equal(rows[places[held] - 10] + 10, labels[held])
    assert torch.equal(places[~held], labels.masked_fill(labels < 0, sampling.IGNORED)[~held])
    stands_for = (60 * prior).round()
    assert (stands_for[places[held] - 10] == 1).all() and stands_for.sum() == 40


@pytest.mark.parametrize("shape", [(0,), (7,), (150, 2)], ids=str)
def test_every_backend_draws_the_same(fused, shape):
    labels = torch.randint(-1, 3000, shape, device=fused.device)
    given = labels, 400, 2**32 - 5, 100, 2000, 3000
    got, want = draw(*given, by=backends.kernels(fused.backend)), draw(*given)
    torch.testing.assert_close(got, want, rtol=1e-12, atol=0)


def test_every_class_weighs_one_on_average():
    weights, labels = torch.zeros(60).double(), torch.tensor([0, 7, 7, 8, 59])
    for key in torch.randint(2**32, (2000,)).tolist():
        rows, prior, _ = draw(labels, 14, key, held=60, total=60)
        weights[rows] += 60 * prior / 2000
    assert (weights - 1).abs().max() < 0.18  # 3.5 standard errors


def test_a_bad_label_is_named_among_all_classes(engine):
    if engine.device != "cpu":
        pytest.skip("there it is a device-side assert")
    head = StudentLoss(300, 8, negatives=30, backend=engine.backend)
    head.find_rivals()
    with pytest.raises(ValueError, match=r"label 300, which is outside \[0, 300\)"):
        head(torch.randn(2, 8), torch.tensor([5, 300]))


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


OPTIMIZERS = [RowAdam, torch.optim.SparseAdam, torch.optim.SGD]


def train(head, optimizer, case, steps):
    for _ in range(steps):
        head(case.features, case.target).backward()
        optimizer.step()
        optimizer.zero_grad()


@pytest.mark.parametrize("kind", OPTIMIZERS)
def test_a_sparse_step_touches_nothing_of_the_size_of_k(kind):
    case, head = cases.make_case(8, 5000, 4), StudentLoss(5000, 4, negatives=50, sparse=True)
    optimizer = kind(head.parameters(), 0.01)
    head.find_rivals()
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
    assert large <= {"index_select", "draw", "adam", "detach"}
    assert "index_select" in large and (head.means != before).any(1).sum() == 50


@pytest.mark.parametrize("engine", ["native-cpu"], indirect=True)
def test_a_whole_step_takes_few_operators_and_reads_no_value(engine):
    case, head = cases.make_case(8, 5000, 8), StudentLoss(5000, 8, negatives=50, sparse=True)
    optimizer, names = RowAdam(head.parameters()), []
    head.find_rivals()
    train(head, optimizer, case, 1)

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            if function.namespace != "profiler" and not function.is_view:
                names.append(function.__name__.split(".")[0])
            return function(*args, **kwargs or {})

    with Watch():
        train(head, optimizer, case.but(features=case.features.requires_grad_()), 1)
    assert len(names) <= 25 and {"draw", "forward", "backward", "adam"} <= set(names), names
    assert not {"_local_scalar_dense", "_coalesce", "nonzero"} & set(names)


@pytest.mark.parametrize("way", ["plain", "create_graph", "func"])
def test_the_draw_follows_torchs_generator(way):
    case, head = cases.make_case(8, 3000, 8), StudentLoss(3000, 8, negatives=100)

    def loss(means):
        return torch.func.functional_call(head, {"means": means}, (case.features, case.target))

    def scored():
        if way == "func":
            return torch.func.grad(loss)(head.means).any(1)
        graph = way == "create_graph"
        return torch.autograd.grad(loss(head.means), head.means, create_graph=graph)[0].any(1)

    state, first, second = torch.get_rng_state(), scored(), scored()
    torch.set_rng_state(state)
    assert torch.equal(scored(), first) and first.sum() == 100 and (first & second).sum() < 30


@pytest.mark.parametrize("sparse", [False, True])
def test_a_sampled_step_compiles(sparse):
    torch.compiler.reset()
    case = cases.make_case(4)
    head = head_of(case, negatives=12, sparse=sparse)
    other = copy.deepcopy(head)
    compiled = torch.compile(other, fullgraph=not sparse, backend="aot_eager")
    for seed in range(2):
        for function in (head, compiled):
            torch.manual_seed(seed)
            function(case.features, case.target).backward()
        for got, want in zip(take_gradients(other), take_gradients(head), strict=True):
            assert cases.error(got.to_dense(), want.to_dense()) < 1e-5
        head.find_rivals()
        other.find_rivals()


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
