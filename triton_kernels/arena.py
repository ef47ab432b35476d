"""Several buffers in one allocation, since each allocation costs the host as much as a launch."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

_ALIGNMENT = 256


class Layout(NamedTuple):
    buffers: tuple[tuple[int, torch.dtype], ...]  # each one's length, which may be 0, and dtype
    offsets: tuple[int, ...]  # in bytes
    size: int

    @staticmethod
    def of(*buffers: tuple[Any, torch.dtype]) -> "Layout":
        offsets = [0]
        for length, dtype in buffers:
            blocks = (length * dtype.itemsize + _ALIGNMENT - 1) // _ALIGNMENT
            offsets.append(offsets[-1] + blocks * _ALIGNMENT)
        return Layout(buffers, tuple(offsets[:-1]), offsets[-1])

    def views(self, arena: Tensor) -> list[Tensor | None]:
        """The buffers within `arena`, of uint8. An empty one is None."""
        return [
            arena[offset : offset + length * dtype.itemsize].view(dtype) if length else None
            for (length, dtype), offset in zip(self.buffers, self.offsets, strict=True)
        ]
