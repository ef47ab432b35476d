"""The linear layer that a head turns into."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from student_ext import StudentLoss
from student_ext.calibration import calibration_error
from tests import cases
from tests.loops.test_predictions import peak_bytes

SHARES = 0.6 ** torch.arange(10.0)


def setting(length=1.0, **options):
    """A head at the centres of overlapping, unequal classes, whose features share an offset."""
    torch.manual_seed(0)
    centres, labels = torch.randn(10, 32), SHARES.multinomial(6000, True)
    features = length * (3 + centres[labels] + 2.5 * torch.randn(6000, 32))
    head = StudentLoss(10, 32, **options)
    head.init_from_linear(centres)
    return head, features, labels


def agreement(linear, head, features):
    return (linear(features).argmax(1) == head.logits(features).argmax(1)).float().mean()


def miscalibration(logits, labels):
    confidence, answers = logits.softmax(1).max(1)
    return calibration_error(confidence, answers == labels)


@pytest.mark.parametrize("form", cases.FORMS)
@pytest.mark.parametrize("length", [1e-3, 1e3])
def test_without_a_prior_the_answers_are_the_heads_at_any_length(form, length):
    head, features, labels = setting(length, form=form)
    for given in [(), (features,), (features, labels)]:
        linear = head.to_linear(*given)
        assert type(linear) is nn.Linear and agreement(linear, head, features) > 0.999


@pytest.mark.parametrize("length, given", [(0.22, 0), (1e-3, 1), (1e3, 2)])
def test_the_prior_is_carried_if_the_head_uses_it(length, given):
    head, features, labels = setting(length, counts=1000 * SHARES)
    arguments = (features[:2000], labels[:2000])[:given]
    even = head.to_linear(*arguments)
    assert agreement(even, head, features) > 0.999
    head.use_prior = True
    assert agreement(even, head, features) < 0.8
    assert agreement(head.to_linear(*arguments), head, features) > 0.94


def test_features_bring_in_unequal_degrees_of_freedom():
    head, features, _ = setting()
    head.raw_dof.data = torch.linspace(0, 1, 10)
    plain, fitted = (agreement(head.to_linear(*x), head, features) for x in [(), (features,)])
    assert 1 - fitted < (1 - plain) / 2


def test_features_give_the_heads_confidence_and_labels_calibrate():
    head, features, labels = setting(50, counts=1000 * SHARES, use_prior=True, workspace=1)
    head.temperature.fill_(3)
    want = head.probabilities(features)
    assert cases.error(head.to_linear(features)(features).softmax(1), want) < 0.1
    linear = head.to_linear(features[:3000].view(3, 1000, 32), labels[:3000].view(3, 1000))
    temperature = head.calibrate(features[:3000], labels[:3000])
    x, y = features[3000:], labels[3000:]
    calibrated = miscalibration(head.logits(x) / temperature, y)
    assert miscalibration(linear(x), y) < calibrated + 0.01 < miscalibration(want[3000:].log(), y)
    lower, best, higher = (
        F.cross_entropy(f * linear(features[:3000]), labels[:3000]) for f in (0.98, 1, 1.02)
    )
    assert lower > best < higher


def test_rows_without_a_mistake_do_not_make_it_certain():
    head, features, _ = setting()
    rows = head.means.detach().repeat(5, 1)
    labels = torch.cat([torch.arange(50) % 10, torch.full((9,), -100)])
    linear = head.to_linear(torch.cat([rows, features[:9]]), labels)
    assert 0.95 < linear(rows).softmax(1).amax(1).mean() < 0.995


def test_the_layer_is_a_trainable_copy_in_the_heads_dtype():
    head, features, labels = setting(dtype=torch.bfloat16)
    before = head.means.clone()
    with torch.autocast("cpu"):
        linear = head.to_linear(features, labels)
    assert linear.weight.dtype == linear.bias.dtype == torch.bfloat16
    assert linear.weight.requires_grad and torch.equal(head.means, before)
    assert agreement(linear, head, features.bfloat16()) > 0.97


@pytest.mark.parametrize("given", [1, 2])
def test_fitting_stays_within_the_workspace(given):
    head = StudentLoss(5000, 4, workspace=2 << 20)
    arguments = torch.randn(400, 4), torch.randint(5000, (400,))
    assert peak_bytes(lambda: head.to_linear(*arguments[:given]))[1] <= head.workspace


@pytest.mark.parametrize(
    "features, labels, message",
    [
        (None, torch.zeros(3).long(), "without their features"),
        (torch.full((3, 8), torch.nan), None, "finite"),
        (torch.ones(0, 8), None, "finite"),
        (torch.ones(3, 7), None, "shape"),
        (torch.randn(3, 8), torch.full((3,), -100), "has a label"),
    ],
)
def test_bad_input(features, labels, message):
    with pytest.raises(ValueError, match=message):
        StudentLoss(5, 8).to_linear(features, labels)
