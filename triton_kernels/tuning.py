"""How each kernel cuts its work. After a change to BLOCKINGS, call `planned.cache_clear()`."""

import dataclasses
import functools
from typing import Any, NamedTuple

import torch


@dataclasses.dataclass(frozen=True)
class Blocking:
    """All sizes are powers of two. `rows` and `columns` go from 32 to 128.

    In "products" both may be 256, and in "columns" the rows have no limit.
    """

    rows: int  # of a program's result
    columns: int
    depth: int  # of one step of the product. The flash kernels take a whole row
    warps: int
    stages: int  # steps of the product that are in flight, each in shared memory
    strip: int = 32  # the epilogue takes this many columns at a time; in the backward pass, rows
    registers: int | None = None  # the most that a thread may have
    resident: int = 2  # how many programs a processor holds at a time

    def options(self) -> dict[str, Any]:
        return {"num_warps": self.warps, "num_stages": self.stages, "maxnreg": self.registers}


class Chip(NamedTuple):
    processors: int
    hopper: bool

    def bucket(self, batch: int, classes: int) -> str:
        """The bucket of BLOCKINGS for fp16 operands."""
        if batch * classes < self.processors * 128 * 128:
            return "small"
        return "large" if self.hopper else "large, other GPUs"

    def flash_bucket(self, dim: int) -> str:
        return ("narrow" if dim <= 128 else "wide") + ("" if self.hopper else ", other GPUs")


@functools.cache
def chip_of(device: torch.device) -> Chip:
    if device.type != "cuda":
        return Chip(2, True)  # the interpreter: few programs, yet enough to split the work
    properties = torch.cuda.get_device_properties(device)
    return Chip(properties.multi_processor_count, properties.major == 9)


_SWEEPS, _TILES = ("sweep", "weigh"), ("tile", "weighted tile")
# By kernel and bucket. "weighted tile" is `tile` for a loss that has a second sweep. A bucket has
# fp16 operands unless it names a dtype; "small" serves while large blocks would leave processors
# idle. Two "large" programs fit on an H100's processor, so that one's epilogue can run beside the
# other's product. Those that a consumer card takes fit its 99 KB.
#
# The compiler's choice of layouts is fragile, and the large blocks use all 255 registers. After a
# change, look for spills: python -m tests.triton_backend.compiled
BLOCKINGS: dict[tuple[str, str], Blocking] = {
    ("flash_rows", "narrow"): Blocking(64, 64, 128, 4, 3),
    ("flash_rows", "wide"): Blocking(64, 32, 256, 4, 3),
    ("flash_rows", "narrow, other GPUs"): Blocking(128, 32, 128, 8, 3, resident=1),
    ("flash_rows", "wide, other GPUs"): Blocking(64, 32, 256, 8, 2, resident=1),
    ("flash_classes", "narrow"): Blocking(64, 64, 128, 4, 3),
    ("flash_classes", "wide"): Blocking(32, 64, 256, 4, 3),
    ("flash_classes", "narrow, other GPUs"): Blocking(64, 128, 128, 8, 3),
    ("flash_classes", "wide, other GPUs"): Blocking(32, 64, 256, 4, 3),
    ("store", "large"): Blocking(128, 128, 64, 4, 3),
    ("store", "large, other GPUs"): Blocking(128, 128, 64, 8, 3),
    ("columns", "large"): Blocking(1024, 128, 0, 4, 1, strip=8),
    ("columns", "large, other GPUs"): Blocking(1024, 128, 0, 8, 1, strip=16),
    ("columns", "small"): Blocking(128, 64, 0, 4, 1, strip=16),
    ("sweep", "large"): Blocking(128, 128, 64, 4, 3, strip=16),
    ("weigh", "large"): Blocking(64, 128, 64, 4, 3, strip=16),
    ("tile", "large"): Blocking(128, 128, 64, 4, 3, strip=8),
    ("weighted tile", "large"): Blocking(128, 64, 64, 4, 3, strip=16),
    ("products", "large"): Blocking(128, 128, 64, 4, 3),
    ("sweep", "large, other GPUs"): Blocking(128, 128, 64, 8, 3, strip=16),
    ("weigh", "large, other GPUs"): Blocking(128, 64, 64, 8, 3, strip=16),
    ("tile", "large, other GPUs"): Blocking(128, 128, 64, 8, 3, strip=8),
    ("weighted tile", "large, other GPUs"): Blocking(128, 64, 64, 4, 3, strip=16),
    ("products", "large, other GPUs"): Blocking(128, 128, 32, 4, 4),
    **{(kernel, "small"): Blocking(64, 32, 128, 4, 4) for kernel in ("store", *_SWEEPS)},
    **{(kernel, "small"): Blocking(32, 64, 64, 4, 3) for kernel in _TILES},
    ("products", "small"): Blocking(64, 128, 64, 4, 3, strip=64),
    ("sweep", "dense"): Blocking(64, 64, 64, 4, 3, strip=64),
    ("weigh", "dense"): Blocking(128, 64, 64, 8, 3, strip=8),
    ("sweep", "fp32"): Blocking(64, 64, 32, 4, 3, strip=64),
    ("sweep", "fp32, dense"): Blocking(64, 32, 32, 4, 3),
    ("weigh", "fp32"): Blocking(64, 32, 32, 4, 3),
    ("tile", "fp32"): Blocking(64, 64, 32, 4, 3),
    ("weighted tile", "fp32"): Blocking(64, 64, 32, 4, 3, strip=16),
    ("products", "fp32"): Blocking(64, 64, 32, 4, 3, strip=64),
    ("best", "fp32"): Blocking(64, 64, 32, 4, 3),
    **{(kernel, "fp64"): Blocking(32, 32, 32, 4, 2) for kernel in ("best", *_SWEEPS, *_TILES)},
    ("products", "fp64"): Blocking(32, 64, 32, 4, 2, strip=64),
}
