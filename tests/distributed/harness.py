"""What the checks share. They run on every rank of a job that test_jobs.py starts."""

import contextlib

import torch
import torch.distributed as dist
from torch import nn

from student_ext import MixedTarget, ShardedStudentLoss, StudentLoss
from tests import cases

TOLERANCE = 1e-5
DIM = 24


class Job:
    """Findings are noted, not raised: a rank that left a check early would stall the others."""

    def __init__(self, device, folder):
        self.device, self.folder = device, folder
        self.rank, self.size = dist.get_rank(), dist.get_world_size()
        self.compared, self.failures = 0, []

    def holds(self, what, condition):
        self.compared += 1
        if not condition:
            self.failures.append(what)

    def close(self, what, got, want):
        error = cases.error(got, want) if got.shape == want.shape else torch.inf
        self.holds(f"{what}: relative error {error:.1e}", error <= TOLERANCE)

    @contextlib.contextmanager
    def raises(self, kind, words):
        try:
            yield
        except kind as error:
            self.holds(f"{words!r} is not in {error!r}", words in str(error))
        else:
            self.holds(f"no error about {words!r}", False)

    def rows(self, total, split="uneven"):
        """This rank's part of a batch. Under "empty", rank 0 of several has no row."""
        if split == "even":
            return slice(self.rank * total // self.size, (self.rank + 1) * total // self.size)
        ends = [total * rank**2 // self.size**2 for rank in range(self.size + 1)]
        if split == "empty" and self.size > 1:
            ends[1] = 0
        return slice(ends[self.rank], ends[self.rank + 1])

    def case(self, classes, target="plain", rows=12, **settings):
        return cases.make_case(rows, classes, DIM, target, **settings).to(self.device)

    def heads(self, case, backend="auto", **options):
        """An eager head of one process, and the same split over the ranks."""
        settings = {"device": self.device, "dtype": case.means.dtype, **options}
        whole = StudentLoss(*case.means.shape, backend="eager", **settings)
        with torch.no_grad():
            whole.means.copy_(case.means)
            whole.raw_dof.copy_(case.dof)
        if whole.form == "tempered":
            whole.counts = torch.arange(len(case.means)) % 7 * 10
        sharded = ShardedStudentLoss(*case.means.shape, backend=backend, **settings)
        sharded.load_state_dict(whole.state_dict())
        return whole, sharded

    def model(self, kind, classes=11, seed=0, **options):
        torch.manual_seed(seed)
        return Model(kind(classes, DIM, **options)).to(self.device)

    def models(self, kind, **options):
        """A model for one process, and its copy with a head of this kind."""
        whole = self.model(StudentLoss, backend="eager", **options)
        other = self.model(kind, **options)
        other.load_state_dict(whole.state_dict())
        return whole, other

    def same_parameters(self, what, model, whole, read=lambda parameter: parameter):
        for (name, got), want in zip(model.named_parameters(), whole.parameters(), strict=True):
            got, want = read(got), read(want)
            if hasattr(got, "full_tensor"):
                got = got.full_tensor()
            elif "head." in name:
                want = want[held(model.head)]
            self.close(f"{what}, {name}", got, want)


class Model(nn.Module):
    def __init__(self, head):
        super().__init__()
        self.backbone = nn.Sequential(nn.Linear(DIM, 16), nn.Tanh(), nn.Linear(16, DIM))
        self.head = head

    def forward(self, inputs, target):
        return self.head(self.backbone(inputs), target)


def held(head):
    return slice(head.classes.start, head.classes.stop)


def part(target, rows):
    if isinstance(target, MixedTarget):
        return MixedTarget(target.labels[rows], target.weights[rows])
    return target[rows]


def gradient(parameter):
    return parameter.grad
