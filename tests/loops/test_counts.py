"""The tempered head counts the labels that it trains on."""

import pytest
import torch

from student_ext import MixedTarget, StudentLoss, regularizers, student_loss
from tests import cases, oracle
from tests.loops.heads import head_of


@pytest.mark.parametrize(
    ("target", "options"),
    [
        ("plain", {}),
        ("plain", {"reduction": "none"}),
        ("plain", {"regularizer": regularizers.Confidence()}),
        ("plain", {"negatives": 12}),
        ("mixed", {}),
        ("dense", {}),
    ],
    ids=str,
)
def test_a_step_counts_each_strongest_label_once(engine, target, options):
    case = cases.make_case(target=target, ignored=2)
    t, counted = oracle.dense(case.target, 21, -100)
    want, case = t.argmax(1)[counted].bincount(minlength=21), case.to(engine.device)
    head = head_of(case, engine, **options)
    loss = head(case.features, case.target).sum()
    assert not head.tally.any()
    loss /= 2
    first = torch.autograd.grad(loss, head.means, retain_graph=True)[0]
    assert torch.equal(torch.autograd.grad(loss, head.means)[0], first)
    assert head.tally.tolist() == [*want.tolist(), want.sum()] and engine.calls


@pytest.mark.parametrize("dense", [False, True])
def test_ties_repeats_and_zero_weights_are_counted_alike(engine, dense):
    torch.manual_seed(0)
    labels, weights = torch.randint(-1, 5, (200, 3)), torch.randint(3, (200, 3)) / 4
    t, counted = oracle.dense(MixedTarget(labels, weights), 5, -1)
    want = t.argmax(1)[slice(None) if dense else counted].bincount(minlength=5)
    labels, weights, t = (part.to(engine.device) for part in (labels, weights, t.float()))
    head = StudentLoss(5, 4, ignore_index=-1, backend=engine.backend, device=engine.device)
    features = torch.randn(200, 4, device=engine.device)
    head(features, t if dense else MixedTarget(labels, weights)).backward()
    assert head.tally.tolist() == [*want.tolist(), want.sum()] and engine.calls


def test_the_loss_uses_the_counts_so_far(engine):
    case = cases.make_case(30).to(engine.device)
    head, counts = head_of(case, engine), torch.zeros(21, device=engine.device)
    for _ in range(3):
        got = head(case.features, case.target)
        given = (case.features, head.means, head.dof, case.target)
        assert cases.error(got, student_loss(*given, counts=counts, backend="eager")) < 1e-5
        got.backward()
        counts += case.target.bincount(minlength=21)
    assert cases.error(got, student_loss(*given, backend="eager")) > 1e-2


def test_nothing_is_counted_in_eval_or_in_another_form(engine):
    case = cases.make_case().to(engine.device)
    for head in (head_of(case, engine).eval(), head_of(case, engine, form="bounded")):
        head(case.features, case.target).backward()
        assert not head.tally.any()
    assert list(head.state_dict()) == ["means", "raw_dof", "temperature", "_extra_state"]


@pytest.mark.parametrize("options", [{}, {"negatives": 4}], ids=str)
def test_a_training_head_passes_gradcheck(engine, options):
    case = cases.make_case(2, 9, 3).cast(torch.float64).to(engine.device)
    head = head_of(case, engine, **options)

    def loss(features, means, raw_dof):
        parameters = {"means": means, "raw_dof": raw_dof}
        return torch.func.functional_call(head, parameters, (features, case.target))

    assert torch.autograd.gradcheck(loss, case.leaves(), fast_mode=engine.backend == "triton")
    assert engine.calls


def test_rare_classes_are_learnt_under_sgd():
    sizes, centers = torch.tensor([400] * 4 + [8] * 4), torch.randn(8, 16)
    y = torch.arange(8).repeat_interleave(sizes)
    x, y_test = centers[y] + torch.randn(len(y), 16), torch.arange(4, 8).repeat(200)
    x_test, recalls = centers[y_test] + torch.randn(800, 16), {}
    for form in ("tempered", "bounded"):
        head = StudentLoss(8, 16, form=form)
        optimizer = torch.optim.SGD(head.parameters(), 0.01, momentum=0.9)
        for rows in torch.randint(len(y), (150, 64)):
            optimizer.zero_grad()
            head(x[rows], y[rows]).backward()
            optimizer.step()
        recalls[form] = (head.topk(x_test)[1][:, 0] == y_test).float().mean()
    assert recalls["tempered"] > 0.8 > 0.5 > recalls["bounded"]


def test_classes_can_be_added_to_a_trained_head():
    """The recipe of docs/integration.md."""
    case = cases.make_case()
    old = head_of(case)
    old(case.features, case.target).backward()

    head = StudentLoss(23, 24, form=old.form)
    with torch.no_grad():
        head.means[:21], head.raw_dof[:21] = old.means, old.raw_dof
    head.counts = torch.cat([old.counts, old.counts.median().repeat(2)])
    features, labels = torch.randn(2, 24), torch.tensor([21, 22])
    head.init_from_features(features, labels)

    torch.testing.assert_close(head.logits(case.features)[:, :21], old.logits(case.features))
    assert torch.equal(head.topk(features)[1][:, 0], labels) and head.tally[-1] == head.counts.sum()
