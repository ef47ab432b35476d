"""Triton kernels for the Student loss, and their launchers. Start with backend.py."""

from importlib.util import find_spec

if find_spec("triton") is None:
    raise ImportError("Triton is not installed; on Linux, run: pip install triton")

import triton

if tuple(map(int, triton.__version__.split(".")[:2])) < (3, 6):
    raise ImportError(f"the kernels need Triton 3.6 or later, but this is {triton.__version__}")
