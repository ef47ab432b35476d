"""The Student loss with its classes split over the ranks, as in Partial FC (An et al. 2021)."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from student_ext import backends, torch_private
from student_ext.backends.interface import Shard
from student_ext.backends.passes import Passes, Predictor
from student_ext.distributed.batch import Batch
from student_ext.distributed.ranks import Ranks
from student_ext.head import StudentLoss
from student_ext.head.base import Head, Own
from student_ext.loss import bases, checks, precision, sampling
from student_ext.loss.classes import Classes
from student_ext.loss.options import Options
from student_ext.loss.targets import MixedTarget, Target

_SHARDED = ("means", "raw_dof")


class ShardedStudentLoss(Head):
    """`StudentLoss`, of which each rank holds the means and dof of `classes` only.

    Every rank calls every method, with its own rows. The keywords are those of `StudentLoss`;
    `weight` and `counts` have all K entries, and `group` defaults to all ranks.
    """

    def __init__(
        self,
        num_classes: int,
        dim: int,
        base: bases.BaseLike = "ce",
        *,
        weight: Tensor | None = None,
        counts: Tensor | None = None,
        group: dist.ProcessGroup | None = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        **options: Any,
    ) -> None:
        checks.check_integer("num_classes", num_classes, 2)
        self.ranks = ranks = Ranks(int(num_classes), group)
        checked = Options(base, **options)
        super().__init__(num_classes, ranks.classes, dim, checked, weight, counts, device, dtype)

    @torch.compiler.disable
    def forward(self, features: Tensor, target: Tensor | MixedTarget) -> Tensor:
        """The loss of the joined batch, the same on every rank; unreduced, this rank's rows."""
        if torch_private.ddp_manages(self.means):
            raise RuntimeError(
                "DistributedDataParallel has overwritten the head's shards with rank 0's. Wrap "
                "student_ext.distributed.exclude_from_ddp(model), or the backbone alone"
            )
        self.backend_for(self.means)
        batch = self._batch(features, target)
        joined = batch.target(self.ignore_index, precision.accumulator(self.means))
        classes, sparse = self._classes(True), self.sparse
        if sparse and not self.classes:  # the stand-in class of `_passes` takes no sparse gradient
            none = self.means.new_empty(0, dtype=torch.int64)
            classes, sparse = sampling.gather(classes, none, True), False
        passes = self._passes(batch.features(), classes, precision.wants_half(features))
        loss = batch.result(passes.sampled_loss(joined, self.training, sparse, self._rivals))
        return loss.view(features.shape[:-1]) if self.reduction == "none" else loss

    def backend_for(self, features: Tensor) -> str:
        """The backend that `forward` would run on these features."""
        backend = backends.choose(self.options, checks.checked_rows(features, self.means))
        if backend == "eager":
            raise RuntimeError(
                "ShardedStudentLoss needs the native or the triton backend, and one of the "
                "built-in base losses: the eager backend works on whole rows of [B, K]. It has "
                f"backend={self.backend!r} and base={self.base!r}; `student-ext info` lists the "
                "backends"
            )
        return backend

    topk = torch.compiler.disable(Head.topk)
    center_distance = torch.compiler.disable(torch.no_grad()(Head.center_distance))

    @torch.compiler.disable
    def label_rank(self, features: Tensor, labels: Tensor) -> Tensor:
        self.backend_for(self.means)
        return super().label_rank(features, labels)

    @torch.no_grad()
    def gather(self, device: torch.device | str = "cpu") -> StudentLoss:
        """A plain head with all classes, on every rank. It is filled piece by piece."""
        whole = StudentLoss(self.num_classes, self.dim, weight=self.weight, device="meta")
        whole._store(**vars(self.options))
        whole.to(self.means.dtype).to_empty(device=device)
        for name, buffer in self.named_buffers():
            whole.get_buffer(name).copy_(buffer)
        for name in _SHARDED:
            for start, rows in self._pieces(getattr(self, name).detach()):
                getattr(whole, name)[start : start + len(rows)].copy_(rows)
        return whole.train(self.training)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _SHARDED and hasattr(value, "full_tensor"):
            raise ValueError(
                "the head is sharded already, and fully_shard would mix up its classes. Shard the "
                "backbone alone, or pass ignored_params=set(head.parameters())"
            )
        super().__setattr__(name, value)

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        # As ordinary tensors, a checkpoint would take the shards for copies and keep only one.
        super()._save_to_state_dict(destination, prefix, keep_vars)
        for name in _SHARDED:
            destination[prefix + name] = self.ranks.as_dtensor(destination[prefix + name])

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *rest: Any) -> None:  # type: ignore[override]
        for key in (prefix + name for name in _SHARDED):
            if key in state_dict:
                state_dict[key] = self.ranks.own_rows(key, state_dict[key])
        super()._load_from_state_dict(state_dict, prefix, *rest)

    def _generator(self) -> torch.Generator | None:
        """Different means on every rank, even under one seed."""
        if self.means.is_meta:
            return None
        seed = int(torch.randint(2**31, (), device="cpu")) + self.ranks.rank
        return torch.Generator(self.means.device).manual_seed(seed)

    def _gather(self, value: Tensor) -> Tensor:
        return self.ranks.stack(value, self.ranks.holders)

    def _pieces(self, own: Tensor) -> Iterator[tuple[int, Tensor]]:
        ranks, step = self.ranks, max(1, self.options.room // (self.dim * own.itemsize))
        for rank in ranks.holders:
            first, stop = ranks.starts[rank : rank + 2]
            for start in range(first, stop, step):
                size = min(step, stop - start)
                if rank == ranks.rank:
                    rows = own.narrow(0, start - first, size)
                else:
                    rows = own.new_empty(size, *own.shape[1:])
                dist.broadcast(rows, group=ranks.group, group_src=rank)
                yield start, rows

    def _join(
        self, features: Tensor, target: Tensor | MixedTarget | None, plain: bool = False
    ) -> tuple[Tensor, Target, Own]:
        batch = self._batch(features, target, plain)
        rows = batch.features()
        if target is None:
            return rows, Target(None, None), batch.own
        return rows, batch.target(self.ignore_index, rows.dtype), batch.own

    def _batch(self, features: Tensor, target: Any, plain: bool = False) -> Batch:
        def parse() -> tuple[Tensor, Target]:
            rows, parsed, _ = Head._join(self, features, target, plain)
            if target is not None and parsed.labels is None:
                raise ValueError(
                    "target must be labels or a MixedTarget: dense weights [B, K] would have to "
                    "travel to every rank"
                )
            return rows, parsed

        return Batch(self.ranks, parse)

    def _predictor(self, rows: Tensor, half: bool = False) -> Predictor:
        return self._passes(rows, self._classes(self.use_prior), half).predictor()

    def _passes(self, rows: Tensor, classes: Classes, half: bool) -> Passes:
        if not self.classes:
            # The kernels need a class. Its sums are not gathered, and its gradients are dropped.
            rows = torch.where(rows.new_ones((), dtype=torch.bool), rows.detach(), rows)
            means = F.pad(classes.means, (0, 0, 0, 1), value=1)
            classes = classes._replace(means=means, dof=F.pad(classes.dof, (0, 1), value=1))
        shard = Shard(self.classes.start if self.classes else 0, self.num_classes, self._gather)
        return Passes(rows, classes, self.options, half, shard)
