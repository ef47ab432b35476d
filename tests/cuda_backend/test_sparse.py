"""The draw and RowAdam's update on the mock GPU, against the same in plain torch."""

import pytest
import torch

from student_ext import row_adam
from student_ext.backends.interface import Adam, Rows
from student_ext.loss import sampling, tempered
from tests.cases import error
from tests.cuda_backend.mock import kernels, on_cuda, run_twice
from tests.ptx import native_gpu

pytestmark = pytest.mark.long
ADAM = Adam(0.9, 0.999, 1e-8, 0.1)


@pytest.mark.parametrize(
    ("shape", "count", "first", "held", "wide"),
    [
        ((0,), 5, 0, 3000, torch.float32),
        ((9,), 10, 0, 3000, torch.float32),
        ((300, 3), 1100, 0, 3000, torch.float32),  # each thread lists several labels
        ((257,), 700, 1000, 701, torch.float64),  # a shard, which leaves out a single class
    ],
    ids=str,
)
@on_cuda
def test_the_draw_is_the_references(engine, shape, count, first, held, wide):
    labels, tally = torch.randint(3000, shape), tempered.tally(torch.randint(500, (3000,)))
    labels[1::7], labels[2::5] = -100, 1500
    given = (
        labels,
        sampling.new_key("cpu"),
        tally,
        sampling.Draw(count, first, held, 3000, -100, wide),
    )
    rows, prior, places = run_twice(lambda: native_gpu.backend().draw(*given))
    want = sampling.draw(*given)
    assert torch.equal(rows, want.rows) and torch.equal(places, want.labels)
    assert (prior / want.prior - 1).abs().max() < 1e-6
    assert kernels(engine.calls) == 2 * ["own_classes", "draw"]


def rows_of(shape, index, dtype):
    parameter, exp_avg, exp_avg_sq = (torch.rand(shape, dtype=dtype) for _ in range(3))
    step, values = (
        torch.randint(3, shape[:1]).float(),
        torch.randn(len(index), *shape[1:]).to(dtype),
    )
    lr = torch.tensor(0.01, dtype=dtype)
    return Rows(parameter, exp_avg, exp_avg_sq, step, values, *index.int().sort(stable=True), lr)


@pytest.mark.parametrize("shape", [(400,), (400, 9), (400, 64), (40, 3, 100)], ids=str)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@on_cuda
def test_adam_is_the_references(engine, shape, dtype):
    before = rows_of(shape, torch.randint(shape[0], (shape[0] * 3 // 4,)), dtype)

    def after(update):
        rows = Rows(*map(torch.clone, before))
        update(rows, ADAM)
        return rows[:4]

    got = run_twice(lambda: after(native_gpu.backend().adam))
    for old, new, want in zip(before[:4], got, after(row_adam.update), strict=True):
        assert error(new - old, want - old) < (1e-4 if dtype == torch.float32 else 1e-10)
    assert kernels(engine.calls) == 2 * ["adam"]


@pytest.mark.parametrize("row", [-1, 20, 2**31 - 1])
@on_cuda
def test_a_bad_row_is_an_assertion_and_no_wild_write(engine, row):
    with pytest.raises(RuntimeError, match="CUDA error: assert"):
        native_gpu.backend().adam(rows_of((20, 8), torch.tensor([3, row]), torch.float32), ADAM)
