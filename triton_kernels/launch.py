"""Launching kernels with less Python than Triton's dispatch, which would outlast a small head.

A kernel's first launch goes through the dispatch, with tensors. Later ones hand plain addresses to
the C launcher that it made.
"""

import contextlib
import copy
import functools
import math
import warnings
from collections.abc import Callable, Hashable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
import triton
from torch import Tensor
from triton import knobs
from triton.runtime import driver

from student_ext.triton_kernels.language import INTERPRETED
from student_ext.triton_kernels.tiles import Tile

# The releases whose launchers and rules of specialisation are known here. Under another one the
# key might pick a kernel that assumes too much, so there every launch takes the dispatch.
REMEMBERS = triton.__version__.startswith(("3.6.", "3.7.", "3.8.")) and not INTERPRETED

Start = Callable[..., None]  # takes the stream, the groups, and the kernel's own tensors
Kernels = dict[Hashable, Any]  # compiled ones, by function and alignment
Group = tuple[tuple[Tensor | None, ...], Tensor, tuple[Any, ...]]  # tensors, arena, other fields


@functools.cache
def kernels_for(*choices: Hashable) -> Kernels:
    """Where the passes that have these choices keep their kernels."""
    return {}


class Launch(NamedTuple):
    kernel: Any
    programs: int
    constants: tuple[Any, ...]  # its last arguments, which no step changes. A Tile comes last
    options: dict[str, Any] | None = None


class Pass:
    """Launches whose kernels start with the same groups of arguments, each of a type and a Layout.

    The choices of `kernels` and the groups' alignment must settle all that Triton specialises on.
    No integer is specialised, and what torch has just allocated is aligned.
    """

    def __init__(
        self, launches: list[Launch], kernels: Kernels, device: torch.device, *kinds: Any
    ) -> None:
        self.launches, self._kernels, self._device, self._kinds = launches, kernels, device, kinds
        self._offsets = [layout.offsets for _, layout in kinds]
        self._index, self._starts = device.index, dict[Hashable, list[Start]]()

    def begin(self, *groups: Group) -> tuple[list[Start], Any, tuple[Any, ...]]:
        """A Start for each launch, and the first two arguments of them all."""
        addresses: tuple[Any, ...] = ()
        alignment: tuple[int, ...] = ()
        for (tensors, arena, others), offsets in zip(groups, self._offsets):  # noqa: B905 - slower
            base, given = arena.data_ptr(), []
            for tensor in tensors:
                given.append(0 if tensor is None else tensor.data_ptr() or _no_memory(tensor))
            if math.gcd(16, base, *given) < 16:
                alignment += (len(addresses), base % 16, *[address % 16 for address in given])
            addresses += ((*given, *map(base.__add__, offsets), *others),)

        hooks = knobs.runtime.launch_enter_hook  # a profiler's, which only the dispatch calls
        starts = None
        if REMEMBERS and not getattr(hooks, "calls", hooks):
            starts = self._starts.get(alignment) or self._bind(alignment)
        if not starts:
            dispatch = functools.partial(self._dispatch, alignment)
            return [functools.partial(dispatch, x) for x in self.launches], 0, self.typed(groups)
        active, index = driver.active, self._index
        if index not in (active.get_current_device(), None):
            starts = [functools.partial(self._elsewhere, start) for start in starts]
        return starts, active.get_current_stream(index), addresses

    def typed(self, groups: tuple[Group, ...]) -> tuple[Any, ...]:
        return tuple(
            kind(*tensors, *layout.views(arena), *others)
            for (kind, layout), (tensors, arena, others) in zip(self._kinds, groups, strict=True)
        )

    def _bind(self, alignment: Hashable) -> list[Start] | None:
        found = [self._kernels.get((launch.kernel.fn, alignment)) for launch in self.launches]
        if not all(found):
            return None
        starts = self._starts[alignment] = list(map(_start, self.launches, found))
        return starts

    def _dispatch(
        self, alignment: Hashable, launch: Launch, _: int, groups: Any, *own: Any
    ) -> None:
        options = dict(launch.options or {})
        if isinstance(tile := launch.constants[-1], Tile):
            options.update(num_warps=tile.warps, num_stages=tile.stages, maxnreg=tile.registers)
        else:  # with a product fused into a sum across lanes, each lane would round it its own way
            options.update(enable_fp_fusion=False)
        with _on(self._device):
            compiled = launch.kernel[(launch.programs,)](
                *groups, *own, *launch.constants, **options
            )
        if REMEMBERS:
            self._kernels[launch.kernel.fn, alignment] = _bare(compiled)

    def _elsewhere(self, start: Start, *arguments: Any) -> None:
        with _on(self._device):
            start(*arguments)


class Bare(NamedTuple):
    """A compiled kernel's C launcher."""

    call: Callable[..., None]
    fixed: tuple[Any, ...]  # what it takes between the stream and the kernel's arguments
    packs: bool  # it takes those as one tuple, since 3.7
    compiled: Any  # which keeps the code loaded


def _bare(compiled: Any) -> Bare | None:
    """Notes what CudaLauncher.__call__ passes on, if that is the same at each launch."""
    run, seen, argument = compiled.run, list[Any](), object()
    if run.global_scratch_size or run.profile_scratch_size or getattr(run, "gsan_enabled", False):
        return None
    spy = copy.copy(run)
    spy.launch = lambda *given: seen.extend(given)
    spy(1, 1, 1, 0, compiled.function, compiled.packed_metadata, None, None, None, argument)
    return Bare(run.launch, tuple(seen[4:-1]), seen[-1] is not argument, compiled)


def _start(launch: Launch, bare: Any) -> Start:
    (_, programs, constants, _), (call, fixed, packs, _) = launch, bare
    if packs:
        return lambda stream, groups, *own: call(
            programs, 1, 1, stream, *fixed, groups + own + constants
        )
    return lambda stream, groups, *own: call(
        programs, 1, 1, stream, *fixed, *groups, *own, *constants
    )


def launch(kernel: Any, programs: int, device: torch.device, *given: Any, **options: Any) -> None:
    with _on(device):
        kernel[(programs,)](*given, **options)


def _no_memory(tensor: Tensor) -> int:
    if not tensor.is_meta:  # sharding libraries free a parameter by shrinking its storage
        raise ValueError(f"the memory of an input of shape {tuple(tensor.shape)} was freed")
    return 0


def _on(device: torch.device) -> contextlib.AbstractContextManager[Any]:
    """Triton launches on the current device, and on torch's current stream there."""
    if INTERPRETED.value:
        return _quietly()
    return contextlib.nullcontext() if device.index is None else torch.cuda.device(device)


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """The interpreter's numpy would warn of overflow in lanes that are masked afterwards."""
    with np.errstate(all="ignore"), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "All-NaN", RuntimeWarning)
        yield
