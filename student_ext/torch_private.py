"""Every use of torch's private names, so that a new release of torch is checked in one place."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.nn.parallel import DistributedDataParallel as DDP

Function = TypeVar("Function", bound=Callable[..., Any])


def in_functorch() -> bool:
    return torch._C._are_functorch_transforms_active()


def needs_plain_operations() -> bool:
    """Whether torch.func, forward-mode autograd or torch.jit.trace is watching."""
    return in_functorch() or forward_ad._current_level >= 0 or torch.jit.is_tracing()


def is_traced() -> bool:
    return torch.compiler.is_dynamo_compiling() or torch._C._len_torch_dispatch_stack() > 0


def is_exporting() -> bool:
    return torch.compiler._is_exporting_flag  # some releases' public call is also true in compile


def is_watched() -> bool:
    """Whether any tracer or transform is at work."""
    return is_traced() or needs_plain_operations() or is_exporting()


def is_batched(grad: Tensor) -> bool:
    return in_functorch() or torch._C._functorch.is_legacy_batchedtensor(grad)


def assert_on_device(holds: Tensor, message: str) -> None:
    torch._assert_async(holds, message)


def raw_stream(device: int) -> int:
    return torch._C._cuda_getCurrentRawStream(device)


def constant(function: Function) -> Function:
    """Cache a function, and have torch.compile take its result as a constant.

    The mark is assume_constant_result's, without the seconds that its imports take.
    """
    cached = functools.cache(function)

    @functools.wraps(function)
    def marked(*arguments: Any) -> Any:
        return cached(*arguments)

    marked._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return cast(Function, marked)


def ddp_manages(parameter: Tensor) -> bool:
    ddp = DDP._active_ddp_module
    return ddp is not None and any(p is parameter for p in ddp._module_parameters)


def ignore_in_ddp(model: torch.nn.Module, names: set[str]) -> None:
    names = names | set(getattr(model, "_ddp_params_and_buffers_to_ignore", ()))
    DDP._set_params_and_buffers_to_ignore_for_model(model, names)
