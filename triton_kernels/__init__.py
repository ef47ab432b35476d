"""Triton kernels for the Student loss, and their launchers. Start with backend.py."""

from importlib.util import find_spec

if find_spec("triton") is None:
    raise ImportError("Triton is not installed; on Linux, run: pip install triton")
