"""The ranks' batches as one, and the way of the gradients back.

As under DDP, the objective is the average of what the ranks call `backward` on. So the upstream
gradients are averaged, and the features' gradient is multiplied by the number of ranks, which
DDP divides by again.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from student_ext.distributed.ranks import Ranks
from student_ext.loss import precision
from student_ext.loss.targets import Target


class _Header(NamedTuple):
    """What the ranks tell each other before any tensor whose shape depends on it."""

    failed: int = 0
    rows: int = 0
    slots: int = 0  # T of a mixed target; 0 for plain labels
    dtype: int = 0  # a position in precision.FLOATS
    trains: int = 0


class Batch:
    """All ranks' rows in rank order: `features` [B, D], in at least float32, and `target`."""

    def __init__(self, ranks: Ranks, parse: Callable[[], tuple[Tensor, Target]]) -> None:
        """`parse` checks this rank's input. If it raises on one rank, every rank raises."""
        self.ranks = ranks
        try:
            self._features, self._target = rows, (labels, weights) = parse()
        except (TypeError, ValueError):
            self._exchange(_Header(failed=1))
            raise
        slots = 0 if labels is None or weights is None else labels.shape[1]
        dtype = precision.FLOATS.index(rows.dtype)
        headers = self._exchange(_Header(0, len(rows), slots, dtype, rows.requires_grad))
        for rank, header in enumerate(headers):
            if header.failed:
                raise RuntimeError(f"rank {rank} was given bad input; its own error says why")
        if any(header.dtype != dtype for header in headers):
            dtypes = [precision.FLOATS[header.dtype] for header in headers]
            raise TypeError(f"features must have one dtype on all ranks, but have {dtypes}")
        self._counts = [header.rows for header in headers]
        self._slots = max(header.slots for header in headers)
        self._trains = any(header.trains for header in headers)

    def _exchange(self, header: _Header) -> list[_Header]:
        return [_Header(*numbers) for numbers in self.ranks.tell(header)]

    def features(self) -> Tensor:
        rows = self._features
        if self._trains and not rows.requires_grad:
            rows = rows.detach().requires_grad_()  # or this rank would miss the backward exchange
        return _Join.apply(rows, self)

    def target(self, ignore_index: int, dtype: torch.dtype) -> Target:
        """Mixed, if any rank's is."""
        labels, weights = self._target
        assert labels is not None
        if not self._slots:
            return Target(self.join(labels), None)
        if weights is None:
            labels, weights = labels[:, None], torch.ones_like(labels[:, None])
        padding = 0, self._slots - labels.shape[1]
        labels, weights = F.pad(labels, padding, value=ignore_index), F.pad(weights, padding)
        return Target(self.join(labels), self.join(weights.to(dtype)))

    def result(self, loss: Tensor) -> Tensor:
        """A reduced loss as it is; of losses [B], this rank's."""
        return _Result.apply(loss, self)

    def join(self, rows: Tensor) -> Tensor:
        stacked = self.ranks.stack(self._padded(rows))
        return torch.cat([part[:count] for part, count in zip(stacked, self._counts, strict=True)])

    def own(self, joined: Tensor) -> Tensor:
        return joined.split(self._counts)[self.ranks.rank]

    def own_sum(self, joined: Tensor) -> Tensor:
        """This rank's rows of the sum of every rank's `joined`."""
        parts = [self._padded(part) for part in joined.split(self._counts)]
        total = torch.empty_like(parts[0])
        dist.reduce_scatter(total, parts, group=self.ranks.group)
        return total[: self._counts[self.ranks.rank]]

    def _padded(self, rows: Tensor) -> Tensor:
        padded = rows.new_zeros(max(1, *self._counts), *rows.shape[1:])
        padded[: len(rows)] = rows
        return padded


class _Join(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, batch: Batch) -> Tensor:
        ctx.batch = batch
        # Widened after the exchange, so that the ranks' addends of the gradient are not rounded.
        return batch.join(rows).to(precision.accumulator(rows))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return ctx.batch.own_sum(grad) * ctx.batch.ranks.size, None


class _Result(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, loss: Tensor, batch: Batch) -> Tensor:
        ctx.batch = batch
        return (batch.own(loss) if loss.ndim else loss).clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        ranks = ctx.batch.ranks
        return ctx.batch.join(grad) / ranks.size if grad.ndim else ranks.stack(grad).mean(), None
