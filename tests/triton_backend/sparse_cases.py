"""The draw and RowAdam's update against their references, at sizes that take several blocks."""

import torch

from student_ext import row_adam
from student_ext.backends.interface import Adam, Rows
from student_ext.loss import sampling, tempered
from tests.cases import TOLERANCE, error


def check_draw(backend, device, wide):
    tally = tempered.tally(torch.randint(50, (9000,), device=device))
    for shape, count, first, held in [((400, 3), 1300, 2000, 5000), ((0,), 7, 0, 9000)]:
        labels, key = torch.randint(9000, shape, device=device), sampling.new_key(device)
        labels[::7] = 2500
        plan = sampling.Draw(count, first, held, 9000, 2500, wide)
        got, want = (owner.draw(labels, key, tally, plan) for owner in (backend, sampling))
        assert torch.equal(got.rows, want.rows) and torch.equal(got.labels, want.labels)
        assert error(got.prior, want.prior) < TOLERANCE[wide] / 100


def check_adam(backend, device, wide, shape):
    state = [torch.rand(shape, dtype=wide, device=device) for _ in range(3)]
    state.append(torch.randint(5, shape[:1], device=device).float())
    index = torch.randint(shape[0] - 2, (2 * shape[0],), device=device).int().sort(stable=True)
    values = torch.randn(2 * shape[0], *shape[1:], dtype=wide, device=device)
    found = []
    for update in (backend.adam, row_adam.update):
        own = [tensor.clone() for tensor in state]
        update(Rows(*own, values, *index, values.new_tensor(0.5)), Adam(0.9, 0.999, 1e-8, 0.1))
        found.append(own)
    assert max(map(error, *found)) < TOLERANCE[wide] / 100
