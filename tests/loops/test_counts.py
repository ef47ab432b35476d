"""Only the user sets a head's counts, and no step changes its state."""

import copy

import pytest
import torch

from student_ext import StudentLoss, student_loss
from tests import cases
from tests.loops.heads import head_of


@pytest.mark.parametrize("options", [{}, {"negatives": 12}], ids=str)
def test_a_step_changes_no_state(engine, options):
    case = cases.make_case().to(engine.device)
    head = head_of(case, engine, counts=torch.arange(21), **options)
    before = copy.deepcopy(head.state_dict())
    head(case.features, case.target).backward()
    torch.testing.assert_close(head.state_dict(), before, rtol=0, atol=0)
    assert engine.calls


def test_the_loss_uses_the_counts_that_were_given_last(engine):
    case, counts = cases.make_case(30).to(engine.device), torch.arange(21) ** 3
    head, losses = head_of(case, engine, counts=counts), []
    for given in (counts, counts.flip(0), None):
        if given is not counts:
            head.counts = given
        losses.append(head(case.features, case.target))
        tensors = case.features, head.means, head.dof, case.target
        want = student_loss(*tensors, counts=cases.move(given, engine.device), backend="eager")
        assert cases.error(losses[-1], want) < 1e-5
    assert cases.error(losses[0], losses[2]) > 1e-2 and not head.counts.any()


@pytest.mark.parametrize("options", [{}, {"negatives": 4}], ids=str)
def test_a_new_head_passes_gradcheck(engine, options):
    case = cases.make_case(2, 9, 8).cast(torch.float64).to(engine.device)
    head = head_of(case, engine, **options)
    head.reset_parameters()

    def loss(features, means, raw_dof):
        torch.manual_seed(0)  # as for dropout
        parameters = {"means": means, "raw_dof": raw_dof}
        return torch.func.functional_call(head, parameters, (features, case.target))

    leaves = case.but(means=head.means, dof=head.raw_dof).leaves()
    assert torch.autograd.gradcheck(loss, leaves, fast_mode=engine.backend == "triton")
    assert engine.calls


def fit(head, x, y, optimizer, steps=150):
    for rows in torch.randint(len(y), (steps, 64)):
        optimizer.zero_grad()
        head(x[rows], y[rows]).backward()
        optimizer.step()


def recall(head, x, y):
    return (head.topk(x)[1][:, 0] == y).float().mean()


def test_the_high_default_robustness_keeps_rare_classes_without_counts():
    torch.manual_seed(0)
    y = torch.multinomial(torch.tensor([9.0] + [1] * 9), 6000, True)
    x = 3 * torch.eye(10, 16)[y] * (y > 0)[:, None] + torch.randn(6000, 16)

    def rare_recall(**options):
        torch.manual_seed(0)
        body = torch.nn.Sequential(
            torch.nn.Linear(16, 64), torch.nn.ReLU(), torch.nn.Linear(64, 64)
        )
        head = StudentLoss(10, 64, **options)
        optimizer = torch.optim.Adam([*body.parameters(), *head.parameters()], 2e-3, fused=True)
        for rows in torch.randint(4000, (500, 64)):
            optimizer.zero_grad()
            head(body(x[rows]), y[rows]).backward()
            optimizer.step()
        right = head.topk(body(x[4000:]))[1][:, 0] == y[4000:]
        return right[y[4000:] > 0].float().mean()

    assert rare_recall() > 0.65 and rare_recall(center_weight=0) < 0.5


def test_given_counts_keep_rare_classes_under_sgd():
    sizes, centers = torch.tensor([400] * 4 + [8] * 4), torch.randn(8, 16)
    y = torch.arange(8).repeat_interleave(sizes)
    x, rare = centers[y] + torch.randn(len(y), 16), torch.arange(4, 8).repeat(200)
    heads = StudentLoss(8, 16, counts=sizes), StudentLoss(8, 16, form="bounded")
    for head in heads:
        fit(head, x, y, torch.optim.SGD(head.parameters(), 0.01, momentum=0.9))
    counted, bounded = (recall(head, centers[rare] + torch.randn(800, 16), rare) for head in heads)
    assert counted > 0.8 > 0.5 > bounded


def test_without_counts_a_background_class_is_predicted_by_its_share():
    y = torch.multinomial(torch.tensor([57.0, 1, 1, 1]), 4000, replacement=True)
    x = 3 * torch.eye(4, 16)[y] * (y > 0)[:, None] + torch.randn(4000, 16)
    model = torch.nn.Sequential(torch.nn.Linear(16, 16), StudentLoss(4, 16))
    body, head = model
    fit(lambda x, y: head(body(x), y), x, y, torch.optim.Adam(model.parameters(), 0.01), 300)
    assert recall(head, body(x), y) > (y == 0).float().mean() + 0.005


def test_a_trained_head_goes_on_with_other_class_shares():
    centers, even = torch.randn(20, 16), torch.arange(20).repeat(100)
    head = StudentLoss(20, 16)
    for y in (even % 10, even):
        x = centers[y] + 0.5 * torch.randn(len(y), 16)
        fit(head, x, y, torch.optim.Adam(head.parameters(), 0.01))
    assert recall(head, x[y < 10], y[y < 10]) > 0.9 and recall(head, x[y >= 10], y[y >= 10]) > 0.9


def test_a_fine_tunes_small_steps_turn_a_new_head():
    centers, y = torch.randn(30, 64), torch.arange(30).repeat(20)
    x, head = centers[y] + torch.randn(600, 64), StudentLoss(30, 64)
    fit(head, x, y, torch.optim.AdamW(head.parameters(), 5e-5), 30)
    assert recall(head, x, y) > 0.95


def test_the_default_robustness_follows_the_size_and_can_be_assigned():
    heads = [StudentLoss(*size, device="meta") for size in [(10, 128), (10, 768), (10**6, 128)]]
    assert [round(head.robustness, 2) for head in heads] == [0.95, 0.35, 0.15]
    heads[0].robustness = 0
    assert (heads[0].robustness, heads[0].center_weight, heads[0].margin) == (0, 0, 0)
    with pytest.raises(ValueError, match=r"robustness must lie in \[0, 1\]"):
        heads[0].robustness = 1.5
    with pytest.raises(ValueError, match="robustness is for the tempered form"):
        StudentLoss(10, 8, form="paper", robustness=0.5)


def test_classes_can_be_added_to_a_trained_head():
    """The recipe of docs/integration.md."""
    case = cases.make_case()
    old = head_of(case)

    head = StudentLoss(23, 24, form=old.form)
    with torch.no_grad():
        head.means[:21], head.raw_dof[:21] = old.means, old.raw_dof
    features, labels = torch.randn(2, 24), torch.tensor([21, 22])
    head.init_from_features(features, labels)

    torch.testing.assert_close(head.logits(case.features)[:, :21], old.logits(case.features))
    assert torch.equal(head.topk(features)[1][:, 0], labels)
