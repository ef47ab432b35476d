"""Which rank holds which classes, and the collectives between the ranks."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch import Tensor

if TYPE_CHECKING:
    from torch.distributed.tensor import DTensor


class Ranks:
    """A process group that shares `total` classes."""

    def __init__(self, total: int, group: dist.ProcessGroup | None) -> None:
        if not (dist.is_available() and dist.is_initialized()):
            raise RuntimeError(
                "ShardedStudentLoss needs a process group: start with torchrun, and call "
                "torch.distributed.init_process_group() first"
            )
        self.total, self.group = total, group
        self.rank, self.size = dist.get_rank(group), dist.get_world_size(group)
        if self.rank < 0:
            raise ValueError(f"group does not contain this process, rank {dist.get_rank()}")
        # DTensor's split, so that checkpoints need no copy. With few classes, the last ranks
        # hold none.
        self.share = -(-total // self.size)
        self.holders = range(-(-total // self.share))
        self.starts = [min(rank * self.share, total) for rank in range(self.size + 1)]
        self.classes = range(*self.starts[self.rank : self.rank + 2])

    def __deepcopy__(self, memo: dict[int, Any]) -> Ranks:
        return self  # a process group cannot be copied

    def stack(self, value: Tensor, of: Sequence[int] | None = None) -> Tensor:
        """Every rank's `value`, or that of some, in rank order."""
        stacked = value.new_empty(self.size, *value.shape)
        dist.all_gather(list(stacked.unbind()), value.contiguous(), self.group)
        if of is None or len(of) == self.size:
            return stacked
        return torch.stack([stacked[rank] for rank in of])

    def tell(self, numbers: Sequence[int]) -> list[list[int]]:
        """Every rank's `numbers`. They travel between the hosts, so no GPU is waited for."""
        stacked = torch.empty(self.size, len(numbers), dtype=torch.int64, device="cpu")
        dist.all_gather(list(stacked.unbind()), stacked.new_tensor(numbers), self._hosts)
        return stacked.tolist()

    @functools.cached_property
    def _hosts(self) -> Any:
        if "cpu:" in dist.get_backend_config(self.group):
            return self.group
        members = dist.get_process_group_ranks(self.group or dist.group.WORLD)
        return dist.new_group(members, backend="gloo", use_local_synchronization=True)

    def as_dtensor(self, rows: Tensor) -> DTensor:
        """This rank's `rows`, marked as their part of a tensor with a row for every class."""
        from torch.distributed.tensor import DeviceMesh, DTensor, Shard  # slow to import

        group = self.group or dist.group.WORLD
        assert group is not None
        mesh = DeviceMesh.from_group(group, rows.device.type)
        whole = rows.new_empty(self.total, *rows.shape[1:], device="meta")
        return DTensor.from_local(rows, mesh, [Shard(0)], shape=whole.shape, stride=whole.stride())

    def own_rows(self, name: str, value: Tensor) -> Tensor:
        """This rank's rows of a DTensor, or of an ordinary tensor that has every class."""
        from torch.distributed.tensor import DTensor

        if value.shape[:1] != (self.total,):
            raise ValueError(
                f"{name} must have a row for each of {self.total} classes, "
                f"but has shape {tuple(value.shape)}"
            )
        if not isinstance(value, DTensor):
            return value[self.classes.start : self.classes.stop]
        place = value.device_mesh.size(), list(value.device_mesh.get_coordinate() or ())
        if place != (self.size, [self.rank]):
            raise ValueError(
                f"{name} holds another rank's classes. Save a sharded head with "
                "torch.distributed.checkpoint, or save the state dict of head.gather()"
            )
        return value.to_local()
