"""The CUDA kernels at random sizes, which are too large for the mock GPU."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.cases import check, make_case, run

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.mark.parametrize("engine", ["native-cuda"], indirect=True)
@pytest.mark.parametrize("dims", [(8, 128), (129, 256), (257, 600), (601, 1400)], ids=str)
@settings(max_examples=25)
@given(data=st.data())
def test_any_size_is_right_and_repeats(engine, dims, data):
    rows = data.draw(st.integers(1, 300) | st.integers(300, 3000))
    classes = data.draw(st.integers(2, 4_000_000 // max(rows, 200)))
    dim = data.draw(st.integers(*dims))
    dim = data.draw(st.sampled_from([dim, dim // 8 * 8]))
    target = data.draw(st.sampled_from(["plain", "mixed"]))
    means = data.draw(st.sampled_from([torch.float32, torch.bfloat16]))
    options = {
        "workspace": data.draw(st.sampled_from([None, 1, 3 << 20])),
        "reduction": data.draw(st.sampled_from(["sum", "none"])),
    }
    case = make_case(rows, classes, dim, target, ignored=rows // 9).cast(torch.bfloat16, means)
    first = check(engine, case, **options)
    assert all(map(torch.equal, first, run(engine, case, **options)))
