"""The processes of a run: one, or those that `torchrun` started."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import numpy as np
import torch
import torch.distributed as dist

from student_ext.data import InputError

T = TypeVar("T")
_PATIENCE = timedelta(days=7)


@dataclass(frozen=True)
class World:
    device: torch.device
    rank: int = 0
    size: int = 1
    # Ranks wait here while one downloads, reads or writes. NCCL would give up after ten minutes.
    hosts: dist.ProcessGroup | None = None

    @property
    def main(self) -> bool:
        return self.rank == 0

    def share(self, rows: np.ndarray) -> np.ndarray:
        return rows[self.rank :: self.size]

    def parts(self, rows: np.ndarray, size: int) -> list[np.ndarray]:
        """This rank's batches. All ranks get as many, so the last may be empty."""
        step = size * self.size
        return [self.share(rows[start : start + step]) for start in range(0, len(rows), step)]

    def gather(self, value: T) -> list[T]:
        """Every rank's value, on every rank."""
        values: list[Any] = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value, self.hosts)
        return values

    def join(self, *arrays: np.ndarray) -> list[np.ndarray]:
        """Each array, with those of the other ranks appended."""
        return [np.concatenate(parts) for parts in zip(*self.gather(arrays), strict=True)]

    def on_main(self, action: Callable[[], T]) -> T:
        """Run `action` on rank 0 alone; every rank waits, and gets its result."""
        return self.gather(action() if self.main else None)[0]  # type: ignore[return-value]

    def main_first(self, action: Callable[[], T]) -> T:
        """Run `action` everywhere, but first on rank 0, which does any download."""
        if not self.main:
            self.gather(None)
        result = action()
        if self.main:
            self.gather(None)
        return result

    def copy_buffers_from_main(self, module: torch.nn.Module) -> None:
        if self.size > 1:
            for buffer in module.buffers():
                dist.broadcast(buffer, 0)


def choose_device(name: str) -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        device = torch.device(name)
    except RuntimeError as error:
        raise InputError(f"--device {name}: {error}") from error
    here = torch.accelerator.current_accelerator(check_available=True)
    if device.type not in ("cpu", here and here.type):
        raise InputError(f"--device {name}: torch finds no such device")
    if device.type == "cuda":
        if device.index is None:
            device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", "0")))
        if device.index >= torch.cuda.device_count():
            raise InputError(f"--device {name}: torch finds no {device}")
        torch.cuda.set_device(device)
    return device


@contextmanager
def joined(device_name: str) -> Iterator[World]:
    device = choose_device(device_name)
    if device.type == "cuda":
        torch.backends.cudnn.benchmark = True  # every step has the same shapes
    if int(os.environ.get("WORLD_SIZE", "1")) == 1:
        yield World(device)
        return
    ours = not dist.is_initialized()
    if ours:
        dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    hosts: Any = dist.new_group(backend="gloo", timeout=_PATIENCE)
    yield World(device, dist.get_rank(), dist.get_world_size(), hosts)
    # Not after an error: the other ranks may be inside a collective.
    dist.destroy_process_group(None if ours else hosts)
