"""Launching a kernel with less Python than Triton's dispatch, which would outlast a small head."""

import contextlib
import warnings
from collections.abc import Hashable, Iterable, Iterator
from typing import Any

import numpy as np
import torch
import triton
from torch import Tensor

from student_ext.triton_kernels.tiles import Tile

# The releases whose rules of specialisation Launcher's key is known to cover. Under another one
# it might pick a kernel that assumes too much, so there every launch takes the dispatch.
REMEMBERS = triton.__version__.startswith(("3.6.", "3.8."))
_COMPILED: dict[Hashable, dict[Hashable, Any]] = {}


class Launcher:
    """The launches of one pass. It looks at the pass's tensors once, not at each launch.

    `tensors` and `choices` must settle all that Triton specialises on, the tile aside. No integer
    is specialised, and what torch has just allocated is aligned.
    """

    def __init__(self, tensors: Iterable[Tensor | None], *choices: Hashable) -> None:
        kinds = [None if t is None else (t.dtype, t.data_ptr() % 16) for t in tensors]
        self._compiled = _COMPILED.setdefault((*kinds, *choices), {})

    def __call__(self, kernel: Any, programs: int, *arguments: Any, **options: Any) -> None:
        tile = arguments[-1] if isinstance(arguments[-1], Tile) else None
        key = (kernel.__name__, tile)
        if (compiled := self._compiled.get(key)) is not None:
            compiled[programs, 1, 1](*arguments)
            return
        if tile:
            options.update(num_warps=tile.warps, num_stages=tile.stages, maxnreg=tile.registers)
        else:  # with a product fused into a sum across lanes, each lane would round it its own way
            options.update(enable_fp_fusion=False)
        compiled = kernel[(programs,)](*arguments, **options)  # None if interpreted
        if REMEMBERS:
            self._compiled[key] = compiled


def on(device: torch.device) -> contextlib.AbstractContextManager[Any]:
    """Triton launches on the current device, and on torch's current stream there."""
    return torch.cuda.device(device) if device.type == "cuda" else _quietly()


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """The interpreter's numpy would warn of overflow in lanes that are masked afterwards."""
    with np.errstate(all="ignore"), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "All-NaN", RuntimeWarning)
        yield
