"""nvcc's PTX of the CUDA backend, launched by its own host code, against float64."""

import pytest
import torch

from tests import cases
from tests.cases import make_case
from tests.ptx import device, native_gpu
from tests.ptx.worker import on_mock_gpu

pytestmark = pytest.mark.long


@pytest.mark.parametrize(
    ("shape", "target", "dtype", "options"),
    [
        ((150, 300, 136), "plain", torch.bfloat16, {}),
        ((150, 700, 136), "mixed", torch.float16, {"workspace": 400_000}),
        ((70, 150, 75), "dense", torch.float32, {"reduction": "none"}),
        ((40, 70, 24), "mixed", torch.float64, {"base": "jnpl"}),
    ],
    ids=str,
)
@on_mock_gpu
def test_the_loss_and_its_gradients(shape, target, dtype, options):
    engine, case = native_gpu.engine(), make_case(*shape, target).cast(dtype)
    first = cases.check(engine, case, **options)
    with device.using(reverse=True):
        second = cases.run(engine, case, **options)
    assert all(map(torch.equal, first, second))
