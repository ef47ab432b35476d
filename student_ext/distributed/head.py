"""The Student loss with its classes split over the ranks, as in Partial FC (An et al. 2021)."""

from __future__ import annotations

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from student_ext import backends, bases, checks, precision, predict
from student_ext.common import Head
from student_ext.distributed.batch import Batch
from student_ext.distributed.passes import Passes
from student_ext.distributed.ranks import Ranks
from student_ext.head import StudentLoss
from student_ext.options import Options
from student_ext.targets import MixedTarget, Target

_SHARDED = ("means", "raw_dof")


class ShardedStudentLoss(Head):
    """`StudentLoss`, of which each rank holds the means and dof of `classes` only.

    Every rank calls every method, with its own rows. The keywords are those of `StudentLoss`;
    `weight` has all K entries, and `group` defaults to all ranks.
    """

    def __init__(
        self,
        num_classes: int,
        dim: int,
        base: bases.BaseLike = "ce",
        *,
        weight: Tensor | None = None,
        group: dist.ProcessGroup | None = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        **options: Any,
    ) -> None:
        checks.check_integer("num_classes", num_classes, 2)
        self.ranks = ranks = Ranks(int(num_classes), group)
        checked = Options(base, **options)
        super().__init__(num_classes, ranks.classes, dim, checked, weight, device, dtype)

    @torch.compiler.disable
    def forward(self, features: Tensor, target: Tensor | MixedTarget) -> Tensor:
        """The loss of the joined batch, the same on every rank; unreduced, this rank's rows."""
        self._refuse_ddp()
        backend = self.backend_for(self.means)
        batch = self._batch(features, target)
        passes = self._passes(batch, precision.wants_half(features))
        loss = passes.loss(backend, self._target(batch))
        loss = batch.result(loss)
        return loss.view(features.shape[:-1]) if self.reduction == "none" else loss

    def backend_for(self, features: Tensor) -> str:
        """The backend that `forward` would run on these features."""
        backend = backends.choose(self.options, self._rows(features))
        if backend == "eager":
            raise RuntimeError(
                "ShardedStudentLoss needs the native or the triton backend, and one of the "
                "built-in base losses: the eager backend works on whole rows of [B, K]. It has "
                f"backend={self.backend!r} and base={self.base!r}; `student-ext info` lists the "
                "backends"
            )
        return backend

    @torch.compiler.disable
    @torch.no_grad()
    def topk(self, features: Tensor, k: int = 1) -> tuple[Tensor, Tensor]:
        """The k largest probabilities among all classes, and these classes, both [..., k]."""
        self._check_k(k)
        batch = self._batch(features, None)
        p, classes = self._passes(batch).topk(k, self.temperature)
        shape = *features.shape[:-1], k
        return batch.own(p).view(shape), batch.own(classes).view(shape)

    @torch.compiler.disable
    @torch.no_grad()
    def label_rank(self, features: Tensor, labels: Tensor) -> Tensor:
        """How many classes beat the label, int64 [...]: 0 is top-1, and ignored rows give 0."""
        backend, batch = self.backend_for(self.means), self._batch(features, labels)
        labels = self._target(batch).strongest(self.ignore_index)
        rank = self._passes(batch, precision.wants_half(features)).label_rank(backend, labels)
        return batch.own(rank).view(features.shape[:-1])

    @torch.compiler.disable
    @torch.no_grad()
    def center_distance(self, features: Tensor, target: Tensor | MixedTarget) -> Tensor:
        """d_y [...], without a gradient; 0 in ignored rows."""
        batch = self._batch(features, target)
        rows = batch.features()
        labels, ignored = self._known(self._target(batch).strongest(self.ignore_index))
        held = ~ignored & (labels >= self.classes.start) & (labels < self.classes.stop)
        own_means = self.means[labels[held] - self.classes.start]
        d = predict.center_distance(rows[held], own_means, self.options.scale)
        d = batch.own_sum(d.new_zeros(len(rows)).masked_scatter(held, d))
        return d.view(features.shape[:-1])

    @torch.no_grad()
    def gather(self, device: torch.device | str = "cpu") -> StudentLoss:
        """A plain head with all classes, on every rank. It is filled one shard at a time."""
        whole = StudentLoss(
            self.num_classes, self.dim, weight=self.weight, device="meta", **vars(self.options)
        )
        whole.to(self.means.dtype).to_empty(device=device)
        for name, buffer in self.named_buffers():
            whole.get_buffer(name).copy_(buffer)
        for name in _SHARDED:
            own = getattr(self, name).detach()
            for rank, rows in enumerate(getattr(whole, name).split(self.ranks.share)):
                shard = own if rank == self.ranks.rank else own.new_empty(rows.shape)
                dist.broadcast(shard, group=self.ranks.group, group_src=rank)
                rows.copy_(shard)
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
        return self.ranks.gather(value)

    def _all_rows(self, features: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        batch = self._batch(features, labels)
        return batch.features(), self._target(batch).strongest(self.ignore_index)

    def _batch(self, features: Tensor, target: Tensor | MixedTarget | None) -> Batch:
        def parse() -> tuple[Tensor, Target]:
            rows = self._rows(features)
            if target is None:
                return rows, Target(None, None)
            parsed = Target.parse(target, features, self.num_classes)
            if parsed.labels is None:
                raise ValueError(
                    "target must be labels or a MixedTarget: dense weights [B, K] would have to "
                    "travel to every rank"
                )
            return rows, parsed

        return Batch(self.ranks, self.means.device, parse)

    def _target(self, batch: Batch) -> Target:
        return batch.target(self.ignore_index, precision.accumulator(self.means))

    def _passes(self, batch: Batch, half: bool = False) -> Passes:
        features, classes = batch.features(), self._classes()
        if self.weight is not None:
            classes = classes._replace(
                weight=self.weight.to(precision.accumulator(features, self.means))
            )
        return Passes(self.ranks, features, classes, self.options, half)

    def _refuse_ddp(self) -> None:
        ddp = DistributedDataParallel._get_active_ddp_module()
        if ddp is not None and any(p is self.means for p in ddp._module_parameters):
            raise RuntimeError(
                "DistributedDataParallel has overwritten the head's shards with rank 0's. Wrap "
                "student_ext.distributed.exclude_from_ddp(model), or the backbone alone"
            )
