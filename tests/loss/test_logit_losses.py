"""The base losses and the regularisers on a linear head's logits."""

import pytest
import torch
import torch.nn.functional as F

from student_ext import base_loss, bases, regularizers
from tests import oracle
from tests.cases import error, make_case


@pytest.mark.parametrize("target", ["plain", "dense"])
@pytest.mark.parametrize("reduction", ["none", "sum", "mean"])
def test_ce_is_torchs(target, reduction):
    logits, labels = 3 * torch.randn(9, 21), make_case(target=target, ignored=2).target
    options = {"weight": torch.rand(21), "label_smoothing": 0.2, "reduction": reduction}
    want = F.cross_entropy(logits, labels, **options)
    assert error(base_loss(logits, labels, **options), want) < 1e-6


@pytest.mark.parametrize("name", [name for name in bases.NAMES if name != "jnpl"])
def test_each_base(name):
    logits, labels = (3 * torch.randn(9, 21)).requires_grad_(), make_case().target
    base = bases.default(name, 21, "linear")
    want = oracle.FORMULAS[type(base)](base, logits.double().softmax(1))[range(9), labels].mean()
    got = base_loss(logits, labels, name)
    assert error(got, want) < 1e-5
    assert error(*(torch.autograd.grad(loss, logits)[0] for loss in (got, want))) < 1e-5


@pytest.mark.parametrize("name", bases.NAMES)
def test_saturated_logits_stay_finite(name):
    logits = torch.tensor([[500.0, 0, 0], [0, 500, 0], [0, 0, 500]], requires_grad=True)
    loss = base_loss(logits, torch.zeros(3, dtype=torch.int64), name)
    loss.backward()
    assert loss.isfinite()
    assert logits.grad.isfinite().all()


@pytest.mark.parametrize(
    "regularizer", [regularizers.Confidence(), regularizers.WarmupConfidence()]
)
def test_regularizers(regularizer):
    logits, labels = (3 * torch.randn(9, 21)).requires_grad_(), make_case().target
    got = regularizer(logits, labels)
    want = oracle.regularize(regularizer, logits.double().softmax(1), labels)
    assert error(got, want) < 1e-5
    assert error(*(torch.autograd.grad(loss.sum(), logits)[0] for loss in (got, want))) < 1e-5
