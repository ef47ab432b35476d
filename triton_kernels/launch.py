"""Launching a kernel with less Python than Triton's dispatch, which would outlast a small head.

A kernel's first launch goes through the dispatch, with tensors. Later ones hand plain addresses to
the C launcher that it made.
"""

import contextlib
import functools
import math
import warnings
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import numpy as np
import torch
import triton
from torch import Tensor
from triton import knobs
from triton.runtime import driver

from student_ext.triton_kernels.arena import Layout
from student_ext.triton_kernels.language import INTERPRETED
from student_ext.triton_kernels.tiles import Tile

# The releases whose launchers and rules of specialisation are known here. Under another one the
# key might pick a kernel that assumes too much, so there every launch takes the dispatch.
REMEMBERS = triton.__version__.startswith(("3.6.", "3.7.", "3.8.")) and not INTERPRETED
_STAY = contextlib.nullcontext()

Start = Callable[[int, int, tuple[Any, ...]], None]  # takes the programs, stream and arguments
Kernels = dict[Hashable, dict[Hashable, Start]]
# An argument of a pass's every kernel: its type, then its tensors, buffers, and other fields.
Group = tuple[Any, tuple[Tensor | None, ...], Tensor, Layout, tuple[Any, ...]]


@functools.cache
def kernels_for(*choices: Hashable) -> Kernels:
    """Where the passes that have these choices keep their kernels."""
    return {}


class Launcher:
    """The launches of one pass. It looks at the pass's tensors once, not at each launch.

    The choices of `kernels`, these `choices` and the groups' alignment must settle all that Triton
    specialises on. No integer is specialised, and what torch has just allocated is aligned.
    """

    def __init__(
        self, kernels: Kernels, device: torch.device, choices: Hashable, *groups: Group
    ) -> None:
        self._groups, self._tensors, self._known = groups, [], {}  # type: ignore[var-annotated]
        hooks = knobs.runtime.launch_enter_hook  # a profiler's, which only the dispatch calls
        self._remembers = REMEMBERS and not getattr(hooks, "calls", hooks)
        if not self._remembers:
            return
        self._addresses: tuple[Any, ...] = ()
        for _, tensors, arena, layout, others in groups:
            base, given = arena.data_ptr(), [0 if t is None else t.data_ptr() for t in tensors]
            if math.gcd(16, base, *given) < 16:
                choices = (choices, len(self._addresses), base % 16, *[a % 16 for a in given])
            given += [base + offset for offset in layout.offsets]
            self._addresses += ((*given, *others),)
        self._known = kernels.setdefault(choices, self._known)
        self._stream = driver.active.get_current_stream(device.index)

    def __call__(self, kernel: Any, programs: int, *arguments: Any, **options: Any) -> None:
        """The kernel gets the groups, and then `arguments`. A Tile comes last."""
        if start := self._known.get(kernel.fn):
            start(programs, self._stream, self._addresses + arguments)
            return
        if isinstance(tile := arguments[-1], Tile):
            options.update(num_warps=tile.warps, num_stages=tile.stages, maxnreg=tile.registers)
        else:  # with a product fused into a sum across lanes, each lane would round it its own way
            options.update(enable_fp_fusion=False)
        compiled = kernel[(programs,)](*self.tensors(), *arguments, **options)
        if self._remembers and (start := _bind(compiled)):
            self._known[kernel.fn] = start

    def tensors(self) -> list[Any]:
        """The groups, each in its type."""
        self._tensors = self._tensors or [
            kind(*tensors, *layout.views(arena), *others)
            for kind, tensors, arena, layout, others in self._groups
        ]
        return self._tensors


def _bind(compiled: Any) -> Start | None:
    """What CudaLauncher.__call__ does, for a kernel that needs no scratch and has no hooks."""
    run = compiled.run
    if run.global_scratch_size or run.profile_scratch_size or getattr(run, "gsan_enabled", False):
        return None
    launch, flags = run.launch, (run.launch_cooperative_grid, run.launch_pdl)
    # These name `compiled`, which keeps its code loaded.
    if hasattr(run, "kernel_signature"):  # one launcher serves all kernels, since 3.7
        fixed = (*flags, compiled.packed_metadata, *[None] * 5)
        fixed += (run.arg_annotations, run.kernel_signature)
        return lambda n, stream, given: launch(n, 1, 1, stream, compiled.function, *fixed, given)
    fixed = (*flags, None, None, compiled.packed_metadata, None, None, None)
    return lambda n, stream, given: launch(n, 1, 1, stream, compiled.function, *fixed, *given)


def on(device: torch.device) -> contextlib.AbstractContextManager[Any]:
    """Triton launches on the current device, and on torch's current stream there."""
    if INTERPRETED.value:
        return _quietly()
    if device.index in (driver.active.get_current_device(), None):
        return _STAY
    return torch.cuda.device(device)


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """The interpreter's numpy would warn of overflow in lanes that are masked afterwards."""
    with np.errstate(all="ignore"), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "All-NaN", RuntimeWarning)
        yield
