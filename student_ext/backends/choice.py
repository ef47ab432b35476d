"""Which backends exist here, and which one serves a call."""

import functools
import importlib
import warnings

import torch
from torch import Tensor

from student_ext import torch_private
from student_ext.backends.interface import Kernels
from student_ext.loss.options import Options

_MODULES = {"native": "backends.native", "triton": "triton_kernels.backend"}


@functools.cache
def kernels(backend: str) -> Kernels:
    return importlib.import_module(f"student_ext.{_MODULES[backend]}")


@torch_private.constant
def why_missing(backend: str, device_type: str) -> str:
    """Why `backend` cannot run on this kind of device; empty if it can."""
    try:
        return "" if backend == "eager" else kernels(backend).why_missing(device_type)
    except (ImportError, OSError) as error:
        return str(error)


@torch_private.constant
def fastest(device_type: str) -> str:
    # docs/benchmarks.md has the times behind this order.
    # On the CPU, Triton means its interpreter, which is for checking only.
    candidates = ("native", "triton") if device_type == "cuda" else ("native",)
    for backend in candidates:
        if not why_missing(backend, device_type):
            return backend
    if device_type == "cuda" and torch.cuda.is_available():
        reasons = "; ".join(f"{name}: {why_missing(name, device_type)}" for name in candidates)
        warnings.warn(
            f"student-ext runs its slow eager backend on the GPU. {reasons}", stacklevel=1
        )
    return "eager"


def choose(options: Options, features: Tensor) -> str:
    """The backend that runs the loss."""
    unsupported = ""
    if options.has_custom_base:
        unsupported = "a custom base loss has no kernel"
    elif torch_private.needs_plain_operations():
        unsupported = "torch.func, forward-mode autograd and torch.jit.trace need the eager backend"
    return settle(options.backend, "cpu" if features.is_cpu else features.device.type, unsupported)


def settle(backend: str, device_type: str, unsupported: str) -> str:
    """A named backend runs or raises. Only "auto" falls back, if kernels are `unsupported`."""
    if backend == "auto":
        # An exported program should run without this package, at any batch size.
        return "eager" if unsupported or torch_private.is_exporting() else fastest(device_type)
    if backend != "eager" and (reason := unsupported or why_missing(backend, device_type)):
        raise RuntimeError(f"backend {backend!r} cannot run on {device_type}: {reason}")
    return backend
