"""What all launchers share: the device guard, the compiler's options, and rounding of sizes."""

import functools
from typing import Any

import numpy as np
import torch

from student_ext.triton_kernels.language import INTERPRETED

# With a multiplication fused into a sum across lanes, each lane would round it its own way.
UNFUSED = {"enable_fp_fusion": False}
# Without `debug` Triton drops a kernel's asserts; with that alone, it adds others.
ASSERTING = {"debug": True, "sanitize_overflow": False}
per_plan = functools.lru_cache(1024)  # for sizes that follow from a Plan, and so never change


def ceil_div(size: int, step: int) -> int:
    return (size + step - 1) // step


def round_up(size: int, step: int) -> int:
    return ceil_div(size, step) * step


def on_device(device: torch.device) -> Any:
    """Triton launches on the current device, and on torch's current stream there."""
    if INTERPRETED.value:  # its numpy would warn of overflow in lanes that are masked afterwards
        return np.errstate(all="ignore")
    return torch.cuda.device(-1 if device.index is None else device.index)
