"""Checkpoints move between numbers of ranks, and between a sharded and a plain head."""

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.nn.parallel import DistributedDataParallel as DDP

from student_ext import RowAdam, ShardedStudentLoss, StudentLoss, distributed
from tests.distributed.harness import DIM, held


def adam(model):
    # A larger eps keeps rounding in a nearly zero gradient from deciding a whole step.
    return torch.optim.Adam(model.parameters(), 0.01, eps=1e-3)


def step(job, model, optimizer, seed, rows=slice(None), call=None):
    case = job.case(4, seed=seed)
    (call or model)(case.features[rows], case.target[rows]).backward()
    optimizer.step()
    optimizer.zero_grad()


def resume(job):
    fewer = dist.new_group(list(range(max(1, job.size - 1))))
    for classes, form in ((4, "paper"), (11, "tempered")):
        whole, model = job.models(ShardedStudentLoss, classes=classes, form=form)
        optimizers = adam(whole), adam(model)
        ddp = DDP(distributed.exclude_from_ddp(model))
        for seed in range(2):
            step(job, whole, optimizers[0], seed)
            step(job, model, optimizers[1], seed, job.rows(12), ddp)
        model.head.temperature.fill_(0.5)
        optimizers[0].param_groups[0]["lr"] = optimizers[1].param_groups[0]["lr"] = 0.02
        sharded, plain = job.folder / f"sharded{classes}", job.folder / f"plain{classes}"
        distributed.save(sharded, ddp, optimizers[1], {"epoch": 7})
        distributed.save(plain, whole, optimizers[0], {"epoch": 7})
        step(job, whole, optimizers[0], 2)

        routes = [(sharded, StudentLoss, {}), (sharded, ShardedStudentLoss, {})]
        routes.append((plain, ShardedStudentLoss, {}))
        if job.rank < max(1, job.size - 1):
            routes.append((sharded, ShardedStudentLoss, {"group": fewer}))
        for path, kind, options in routes:
            what = f"{path.name} into {kind.__name__} {list(options)}"
            resumed = job.model(kind, classes, seed=1, **options)
            optimizer = adam(resumed)
            job.holds(what, distributed.load(path, resumed, optimizer) == {"epoch": 7})
            job.holds(what, resumed.head.temperature == (0.5 if path == sharded else 1))
            step(job, resumed, optimizer, 2)  # each rank takes the whole batch, so needs no DDP
            job.same_parameters(what, resumed, whole)

    with job.raises(FileExistsError, "already holds a checkpoint"):
        distributed.save(sharded, model)
    factored = torch.optim.Adafactor(model.parameters())
    step(job, model, factored, 0)
    with job.raises(ValueError, "only elementwise state"):
        distributed.save(job.folder / "factored", model, factored)


def resume_with_row_adam(job):
    model = job.model(ShardedStudentLoss, 150, negatives=45, sparse=True)
    optimizer = RowAdam(model.parameters())
    for seed in range(2):
        step(job, model, optimizer, seed)
    distributed.save(job.folder / "rows", model, optimizer)
    for kind in (StudentLoss, ShardedStudentLoss):
        resumed = job.model(kind, 150, seed=1)
        other = RowAdam(resumed.parameters())
        distributed.load(job.folder / "rows", resumed, other)
        rows = held(model.head) if kind is StudentLoss else slice(None)
        for name, want in optimizer.state[model.head.means].items():
            job.holds(name, torch.equal(other.state[resumed.head.means][name][rows], want))


def torchs_own_calls(job):
    head = job.model(ShardedStudentLoss, form="paper").head
    dcp.save(head.state_dict(), checkpoint_id=job.folder / "head")
    for kind in (StudentLoss, ShardedStudentLoss):
        loaded = kind(11, DIM, form="bounded", device=job.device)
        state = loaded.state_dict()
        dcp.load(state, checkpoint_id=job.folder / "head")
        loaded.load_state_dict(state)
        job.holds("form", loaded.form == "paper")
        whole = loaded if kind is StudentLoss else loaded.gather()
        job.close("means", whole.means, head.gather().means)


def one_ranks_state_dict(job):
    head = job.model(ShardedStudentLoss, classes=12).head
    if job.rank == 0:
        torch.save(head.state_dict(), job.folder / "rank0.pt")
    dist.barrier()
    state = torch.load(job.folder / "rank0.pt")
    if job.rank == 0:
        job.holds("its own rows", not head.load_state_dict(state).missing_keys)
    else:
        with job.raises(ValueError, "another rank's classes"):
            head.load_state_dict(state)


CHECKS = [resume, resume_with_row_adam, torchs_own_calls, one_ranks_state_dict]
