"""DDP and FSDP2 against one process on the joined batch, with a plain and a sharded head."""

import torch
import torch.distributed as dist
from torch.distributed.checkpoint import state_dict as states
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.checkpoint import checkpoint

from student_ext import ShardedStudentLoss, StudentLoss, distributed
from tests.distributed.harness import DIM, Model, gradient


def average(value):
    value = value.detach().clone()
    dist.all_reduce(value)
    return value / dist.get_world_size()


def fsdp(job, model, head_alone):
    mesh = init_device_mesh(job.device.type, (job.size,))
    if head_alone:
        fully_shard(model.head, mesh=mesh)
    return fully_shard(model, mesh=mesh, reshard_after_forward=True)


class Recomputed(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, x, y):
        return checkpoint(self.model.head, self.model.backbone(x), y, use_reentrant=True)


def equal_denominators(job):
    case, rows = job.case(11), job.rows(12, "even")
    wrappers = {
        "DDP": DDP,
        "compiled DDP": lambda model: torch.compile(DDP(model), backend="aot_eager"),
        "DDP around a checkpoint": lambda model: DDP(Recomputed(model)),
        "FSDP2": lambda model: fsdp(job, model, False),
        "FSDP2 around the head": lambda model: fsdp(job, model, True),
    }
    for what, wrap in wrappers.items():
        whole, model = job.models(StudentLoss)
        want = whole(case.features, case.target)
        wrapped = wrap(model)
        got = wrapped(case.features[rows], case.target[rows])
        want.backward()
        got.backward()
        job.holds(f"{what} ran eagerly", model.head.backend_for(case.features) != "eager")
        job.close(f"{what}, loss", average(got), want)
        job.same_parameters(what, model, whole, gradient)


def uneven_accumulation(job):
    """Rank r takes its rows in r + 1 parts, and DDP looks for unused parameters."""
    case, rows = job.case(11), job.rows(12, "even")
    whole, model = job.models(StudentLoss, reduction="sum")
    (whole(case.features, case.target) / job.size).backward()
    ddp = DDP(model, find_unused_parameters=True)
    *early, last = torch.arange(12)[rows].tensor_split(job.rank + 1)
    with ddp.no_sync():
        for some in early:
            ddp(case.features[some], case.target[some]).backward()
    ddp(case.features[last], case.target[last]).backward()
    job.same_parameters("accumulated", model, whole, gradient)


def sparse_gradients(job):
    case, rows = job.case(150), job.rows(12, "even")
    for wrap in (DDP, lambda model: DDP(Recomputed(model))):
        sparse, dense = (job.model(StudentLoss, 150, negatives=20, sparse=s) for s in (True, False))
        for ddp in (wrap(sparse), wrap(dense)):
            torch.manual_seed(job.rank)
            for _ in range(2):
                ddp(case.features[rows], case.target[rows]).backward()
        torch.optim.SparseAdam(sparse.head.parameters()).step()
        job.holds("they are sparse", all(p.grad.is_sparse for p in sparse.head.parameters()))
        job.same_parameters("sparse", sparse, dense, lambda parameter: parameter.grad.to_dense())


def unequal_denominators(job):
    """The recipe of docs/distributed.md."""
    case, rows = job.case(11, ignored=3), job.rows(12)
    whole, model = job.models(StudentLoss, weight=torch.linspace(0.5, 2, 11))
    want = whole(case.features, case.target)
    want.backward()

    model.head.reduction, labels = "sum", case.target[rows]
    count = model.head.weight[labels[labels != -100]].sum()
    dist.all_reduce(count)
    ddp = DDP(model)
    loss = ddp(case.features[rows], labels) * dist.get_world_size() / count.clamp(min=1e-12)
    loss.backward()
    job.close("loss", average(loss), want)
    job.same_parameters("recipe", model, whole, gradient)


def predictions_under_fsdp(job):
    case, rows = job.case(11), job.rows(12, "even")
    whole, model = job.models(StudentLoss)
    head, x, y = fsdp(job, model, True).head, case.features, case.target
    job.holds("the means are sharded", len(head.means.to_local()) <= -(-11 // job.size))
    job.close("calibrate", *(torch.tensor(h.calibrate(x, y)) for h in (head, whole.head)))
    job.close("topk", head.topk(x[rows], 3)[0], whole.head.topk(x[rows], 3)[0])
    job.close("distance", head.center_distance(x, y), whole.head.center_distance(x, y))
    job.holds("rank", torch.equal(head.label_rank(x, y), whole.head.label_rank(x, y)))
    got, want = head.logits(x[rows]), whole.head.logits(x)
    job.close("logits", got, want[rows])
    got.square().mean().backward()
    want.square().mean().backward()
    job.close("gradient of logits", head.means.grad.full_tensor(), whole.head.means.grad)


def form_under_fsdp(job):
    with torch.device("meta"):
        model = Model(StudentLoss(11, DIM, weight=torch.ones(11, device="cpu")))
    head = fsdp(job, model, True).to_empty(device=job.device).head
    head.reset_parameters()
    job.holds("reset", 0 < head.means.full_tensor().abs().max() < 1 and head.weight.sum() == 11)

    source = job.model(StudentLoss, form="paper")
    distributed.save(job.folder / "fsdp", fsdp(job, source, True))
    target = fsdp(job, job.model(StudentLoss, seed=1), True)
    distributed.load(job.folder / "fsdp", target)
    job.holds("form from a checkpoint", target.head.form == "paper")
    job.close("dof", target.head.dof, source.head.dof)

    full = states.StateDictOptions(full_state_dict=True, broadcast_from_rank0=True)
    state = job.model(StudentLoss, seed=2, form="bounded").state_dict() if job.rank == 0 else {}
    states.set_model_state_dict(target, state, options=full)
    job.holds("form from rank 0", target.head.form == "bounded")


def sharded_head_with_a_backbone(job):
    """Three clipped steps end where one process does."""

    def inside(model):
        return DDP(distributed.exclude_from_ddp(model))

    def beside(model):
        backbone = DDP(model.backbone)
        return lambda x, y: model.head(backbone(x), y)

    def recomputed(model):
        backbone = DDP(model.backbone)
        return lambda x, y: checkpoint(model.head, backbone(x), y, use_reentrant=False)

    def compiled(model):
        return torch.compile(inside(model), backend="eager")

    def under_fsdp(model):
        mesh = init_device_mesh(job.device.type, (job.size,))
        return fully_shard(model, mesh=mesh, ignored_params=set(model.head.parameters()))

    for wrap in (inside, beside, recomputed, compiled, under_fsdp):
        whole, model = job.models(ShardedStudentLoss, classes=12)
        call = wrap(model)
        groups = [{"params": part.parameters()} for part in (model.backbone, model.head)]
        optimizers = [
            torch.optim.SGD(parameters, 0.5, momentum=0.9, foreach=True)
            for parameters in (whole.parameters(), groups)
        ]
        for step, split in enumerate(("uneven", "empty", "even")):
            case, rows = job.case(12, seed=step, ignored=step), job.rows(12, split)
            whole(case.features, case.target).backward()
            call(case.features[rows], case.target[rows]).backward()
            job.same_parameters(wrap.__name__, model, whole, gradient)
            norm = torch.nn.utils.clip_grad_norm_(whole.parameters(), 0.1)
            job.close("norm", distributed.clip_grad_norm_(model, 0.1), norm)
            job.holds("the clip was idle", norm > 0.1)
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()
        job.same_parameters(f"{wrap.__name__}, trained", model, whole)

    with job.raises(RuntimeError, "exclude_from_ddp"):
        DDP(job.model(ShardedStudentLoss, classes=12))(case.features, case.target)
    with job.raises(ValueError, "sharded already"):
        fsdp(job, job.model(ShardedStudentLoss), False)


CHECKS = [
    equal_denominators,
    uneven_accumulation,
    sparse_gradients,
    unequal_denominators,
    predictions_under_fsdp,
    form_under_fsdp,
    sharded_head_with_a_backbone,
]
