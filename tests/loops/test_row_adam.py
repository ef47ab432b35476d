"""RowAdam against torch's AdamW, and inside the usual kinds of training step."""

import copy
import io
from unittest import mock

import pytest
import torch
from torch import nn

from student_ext import RowAdam, StudentLoss, backends, distributed
from tests import cases
from tests.loops.heads import Model

SETTINGS = {"lr": 0.05, "betas": (0.8, 0.99), "weight_decay": 0.3}
CASE = cases.make_case(8, 300, 8)


def sparse(rows, values, like):
    return torch.sparse_coo_tensor(rows[None], values, like.shape, check_invariants=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("shape", [(9,), (9, 70), (9, 2, 3)], ids=str)
def test_each_row_is_an_adamw_of_its_own(engine, dtype, shape):
    whole = nn.Parameter(torch.randn(shape, dtype=dtype, device=engine.device))
    rows = [nn.Parameter(row.clone()) for row in whole.detach()]
    ours, theirs = (
        RowAdam([whole], **SETTINGS, backend=engine.backend),
        torch.optim.AdamW(rows, **SETTINGS),
    )
    kernels = mock.Mock() if engine.backend == "eager" else backends.kernels(engine.backend)
    with mock.patch.object(kernels, "adam", wraps=kernels.adam) as adam:
        for count in (5, 0, 12, 5):
            index = torch.randint(8, (count,), device=engine.device)  # with repeats, in no order
            whole.grad = sparse(index, whole.new_empty(count, *shape[1:]).normal_(), whole)
            for k, row in enumerate(rows):
                row.grad = whole.grad.to_dense()[k] if k in index else None
            ours.step(), theirs.step()
    assert cases.error(whole, torch.stack(rows)) < (1e-6 if dtype == torch.float32 else 1e-12)
    assert adam.called == (engine.backend != "eager") and ours.state[whole]["step"][8] == 0


def test_dense_gradients_give_adamw_also_after_sparse_ones():
    ours = nn.Conv2d(3, 4, 2).to(memory_format=torch.channels_last)
    theirs = copy.deepcopy(ours)
    optimizers = (
        RowAdam(ours.parameters(), **SETTINGS),
        torch.optim.AdamW(theirs.parameters(), **SETTINGS),
    )
    for step in range(4):
        for mine, other in zip(ours.parameters(), theirs.parameters(), strict=True):
            other.grad = torch.randn(other.shape)
            mine.grad = other.grad.to_sparse(1) if step == 2 else other.grad
        for optimizer in optimizers:
            optimizer.step()
    assert max(map(cases.error, ours.parameters(), theirs.parameters())) < 1e-6


def model_and_optimizer(kind=RowAdam, sparse=True):
    torch.manual_seed(0)
    model = Model(StudentLoss(300, 8, negatives=30, sparse=sparse))
    return model, kind((model if kind is RowAdam else model.head).parameters(), 0.01)


def train(model, optimizer, seed):
    torch.manual_seed(seed)
    model.zero_grad()
    model(CASE.features, CASE.target).backward()
    optimizer.step()


def test_a_scheduler_a_scaler_accumulation_and_clipping():
    (model, optimizer), (twin, plain) = model_and_optimizer(), model_and_optimizer(sparse=False)
    scaler, before = torch.amp.GradScaler("cpu"), model.head.means.detach().clone()
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 0.5)
    for each, scale in ((model, scaler.scale), (twin, lambda loss: loss)):
        torch.manual_seed(1)
        for x, y in zip(CASE.features.chunk(2), CASE.target.chunk(2), strict=True):
            scale(each(x, y)).backward()
    scaler.unscale_(optimizer)
    norms = [
        distributed.clip_grad_norm_(model, 0.1),
        nn.utils.clip_grad_norm_(twin.parameters(), 0.1),
    ]
    plain.param_groups[0]["lr"] = 0.005
    scaler.step(optimizer), scaler.update(), schedule.step(), plain.step()
    assert norms[0] > 0.1 and cases.error(*norms) < 1e-5
    assert max(map(cases.error, model.parameters(), twin.parameters())) < 1e-4
    assert 30 < (model.head.means != before).any(1).sum() <= 60

    before = model.head.means.detach().clone()
    scaler.scale(model(CASE.features * torch.inf, CASE.target)).backward()
    scaler.step(optimizer)
    assert torch.equal(model.head.means, before)


def through_a_state_dict(source, target, _):
    file = io.BytesIO()
    torch.save([part.state_dict() for part in source], file)
    for part, state in zip(target, torch.load(io.BytesIO(file.getvalue())), strict=True):
        part.load_state_dict(state)


def through_a_checkpoint(source, target, folder):
    distributed.save(folder, *source)
    distributed.load(folder, *target)


@pytest.mark.parametrize("route", [through_a_state_dict, through_a_checkpoint])
def test_a_resumed_run_goes_on_exactly(tmp_path, route):
    first, resumed = model_and_optimizer(), model_and_optimizer()
    train(*first, 1), train(*first, 2)
    route(first, resumed, tmp_path)
    train(*first, 3), train(*resumed, 3)
    assert all(map(torch.equal, first[0].parameters(), resumed[0].parameters()))


@pytest.mark.parametrize("route", [through_a_state_dict, through_a_checkpoint])
def test_it_takes_over_from_sparse_adam(tmp_path, route):
    first, model = model_and_optimizer(torch.optim.SparseAdam), model_and_optimizer()[0]
    resumed = model, RowAdam(model.head.parameters())
    train(*first, 1), train(*first, 2)
    route(first, resumed, tmp_path)
    train(*first, 3), train(*resumed, 3)
    assert cases.error(model.head.means, first[0].head.means) < 1e-3


def test_the_state_of_a_smaller_parameter_is_refused(engine):
    small, large = (nn.Parameter(torch.ones(rows, 2, device=engine.device)) for rows in (4, 900))
    first, second = (RowAdam([parameter], backend=engine.backend) for parameter in (small, large))
    small.grad, large.grad = small.detach().to_sparse(1), large.detach().to_sparse(1)
    first.step()
    second.load_state_dict(first.state_dict())
    with pytest.raises(ValueError, match="Make a new optimiser"):
        second.step()


def test_half_precision_rows_run_in_torch_unless_a_backend_is_named():
    parameter = nn.Parameter(torch.ones(4, 2, dtype=torch.bfloat16))
    parameter.grad = sparse(torch.tensor([2]), parameter.new_ones(1, 2), parameter)
    RowAdam([parameter], 0.5).step()
    assert parameter[:, 0].tolist() == [1, 1, 0.5, 1]
    with pytest.raises(RuntimeError, match="float32 or float64"):
        RowAdam([parameter], backend="native").step()


@pytest.mark.parametrize("bad", [{"lr": -1}, {"betas": (0.9, 1)}, {"backend": "fast"}], ids=str)
def test_bad_settings_are_refused(bad):
    with pytest.raises(ValueError, match=next(iter(bad))):
        RowAdam([nn.Parameter(torch.ones(1))], **bad)
