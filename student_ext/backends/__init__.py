"""Which backends exist here, and which one serves a call."""

import functools
import importlib
from typing import cast

import torch
from torch import Tensor

from student_ext import bases
from student_ext.backends.interface import Kernels
from student_ext.options import Options

_MODULES = {
    "native": "student_ext.backends.native",
    "triton": "student_ext.triton_kernels.backend",
}


@functools.cache
def kernels(backend: str) -> Kernels:
    return cast(Kernels, importlib.import_module(_MODULES[backend]))


@functools.cache
def _why_missing(backend: str, device_type: str) -> str:
    if backend == "eager":
        return ""
    try:
        module = importlib.import_module(_MODULES[backend])
    except ImportError as error:
        return str(error)
    return str(module.why_missing(device_type))


def why_missing(backend: str, device_type: str) -> str:
    """Why `backend` cannot run on this kind of device; empty if it can."""
    return _why_missing(backend, device_type)


# All that torch.compiler.assume_constant_result does, without the seconds that its imports take.
why_missing._dynamo_marked_constant = True  # type: ignore[attr-defined]


def choose(options: Options, features: Tensor) -> str:
    """The backend that runs. A named one runs or raises; only "auto" falls back."""
    if options.backend == "eager":
        return "eager"
    device_type = "cpu" if features.is_cpu else features.device.type
    if not (isinstance(options.base, str) or type(options.base) in bases.FUSED):
        unsupported = "a custom base loss has no kernel"
    elif torch._C._are_functorch_transforms_active():
        unsupported = "torch.func transforms need the eager backend"
    else:
        unsupported = ""

    if options.backend == "auto":
        return "eager" if unsupported else fastest(device_type)
    reason = unsupported or why_missing(options.backend, device_type)
    if reason:
        raise RuntimeError(f"backend {options.backend!r} cannot run on {device_type}: {reason}")
    return options.backend


def fastest(device_type: str) -> str:
    # On the CPU, Triton means its interpreter, which is for checking only.
    candidates = ("native",) if device_type != "cuda" else ("triton", "native")
    for backend in candidates:
        if not why_missing(backend, device_type):
            return backend
    return "eager"
