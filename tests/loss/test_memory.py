"""Beyond inputs, gradients, a copy of the means and O(B + K) vectors: the workspace, no more."""

import pytest
import torch

from bench.measure import footprint
from student_ext import StudentLoss, regularizers
from tests.cases import make_case


@pytest.mark.parametrize(
    ("target", "options"),
    [
        ("plain", {}),
        ("mixed", {"base": "jnpl", "label_smoothing": 0.1}),
        ("plain", {"regularizer": regularizers.Confidence()}),
        ("plain", {"regularizer": regularizers.WarmupConfidence()}),
    ],
    ids=["plain", "two sweeps", "confidence", "warm-up"],
)
def test_the_workspace_is_a_limit(fused, target, options):
    if fused.interpreted:
        pytest.skip("too large for the interpreter; tests/triton_backend counts the allocations")
    rows, classes, dim, workspace = 512, 16_000, 8, 8 << 20  # [B, K] would take 31 MiB
    case = make_case(rows, classes, dim, target).to(fused.device)
    head = StudentLoss(classes, dim, backend=fused.backend, workspace=workspace, **options)
    head.to(fused.device)
    leaves = [case.features.requires_grad_(), *head.parameters()]

    def step():
        torch.autograd.grad(head(case.features, case.target), leaves)

    step()  # a GPU's libraries keep what they allocate at first use
    peak = footprint(step, fused.device)
    passes = 2 if "regularizer" in options else 1
    vectors = passes * ((2 * dim + 8) * 4 * classes + (4 * dim + 200) * 4 * rows)
    assert peak < workspace + vectors
    assert fused.calls
