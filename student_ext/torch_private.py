"""Every use of torch's private names, so that a new release of torch is checked in one place."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.nn.parallel import DistributedDataParallel

Function = TypeVar("Function", bound=Callable[..., Any])


def in_functorch() -> bool:
    return torch._C._are_functorch_transforms_active()


def needs_plain_operations() -> bool:
    """Whether torch.func, forward-mode autograd or torch.jit.trace is watching."""
    return in_functorch() or forward_ad._current_level >= 0 or torch.jit.is_tracing()


def is_exporting() -> bool:
    return torch.compiler._is_exporting_flag  # some releases' public call is also true in compile


def is_traced() -> bool:
    return torch.compiler.is_compiling() or torch._C._len_torch_dispatch_stack() > 0


def is_batched(grad: Tensor) -> bool:
    return in_functorch() or torch._C._functorch.is_legacy_batchedtensor(grad)


def in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def after_backward(callback: Callable[[], None]) -> None:
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def graph_is_retained() -> bool:
    return torch._C._autograd._get_current_graph_task_keep_graph()


def raw_stream(device: int) -> int:
    return torch._C._cuda_getCurrentRawStream(device)


def assert_on_device(condition: Tensor, message: str) -> None:
    torch._assert_async(condition, message)


def constant(function: Function) -> Function:
    """torch.compiler.assume_constant_result, without the seconds that its imports take."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def bare_apply(function: Any) -> Callable[..., Tensor]:
    """`function.apply`, without the Python that only serves torch.func."""
    return super(torch.autograd.Function, function).apply  # type: ignore[misc]


def bare_op(op: Any) -> Callable[..., Any]:
    return op.default._op


def running_ddp(parameter: Tensor | None = None) -> DistributedDataParallel | None:
    """The wrapper whose forward pass is running, provided that it manages `parameter`."""
    ddp = DistributedDataParallel._active_ddp_module
    if ddp is None or parameter is None or any(p is parameter for p in ddp._module_parameters):
        return ddp
    return None


def allows_uneven_steps(ddp: DistributedDataParallel) -> bool:
    return ddp.find_unused_parameters or ddp._join_config.enable


def ignore_in_ddp(model: torch.nn.Module, names: set[str]) -> None:
    names = names | set(getattr(model, "_ddp_params_and_buffers_to_ignore", ()))
    DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(model, names)


def group_named(name: Any) -> Any:
    return torch.distributed.distributed_c10d._resolve_process_group(name)
