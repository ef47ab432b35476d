"""Which number formats the sums and the matrix products use."""

import functools
from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor

FLOATS = (torch.float64, torch.float32, torch.float16, torch.bfloat16)


@functools.cache
def cpu_has_bf16() -> bool:
    """Without bf16 instructions, a bf16 product is many times slower than a float32 one."""
    return any(map(torch.cpu.get_capabilities().get, ("avx512_bf16", "amx_bf16")))


def has_half(tensor: Tensor) -> bool:
    """Whether torch's half-precision product is quick on this device, and sums in float32."""
    if tensor.is_cuda:
        return not torch.backends.cuda.matmul.allow_fp16_accumulation
    return cpu_has_bf16()


def accumulator(*tensors: Tensor) -> torch.dtype:
    """The dtype of every sum, and of the loss."""
    for tensor in tensors:
        if tensor.dtype == torch.float64:
            return torch.float64
    return torch.float32


def wants_half(features: Tensor) -> bool:
    """Whether the caller has asked for half-precision products, by dtype or by autocast."""
    return features.dtype.itemsize == 2 or torch.is_autocast_enabled(
        "cuda" if features.is_cuda else "cpu"
    )


def no_autocast(tensor: Tensor) -> AbstractContextManager[object]:
    kind = tensor.device.type
    if kind != "meta" and torch.is_autocast_enabled(kind):
        return torch.autocast(kind, enabled=False)
    return nullcontext()
