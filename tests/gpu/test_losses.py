"""The other losses and targets on the large tiles. Each costs Triton a set of kernels."""

import pytest
import torch

from student_ext import bases
from tests.cases import check, make_case

pytestmark = pytest.mark.long

OPTIONS = [{"base": name} for name in bases.NAMES[1:]] + [{"form": "bounded"}, {"form": "paper"}]


@pytest.mark.parametrize("options", [*OPTIONS, {"label_smoothing": 0.1}], ids=str)
def test_plain_labels(fused, large, options):
    check(fused, make_case(*large).cast(torch.bfloat16), **options)


def test_a_dense_target(fused, large):
    check(fused, make_case(*large, "dense").cast(torch.bfloat16))
