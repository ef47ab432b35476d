"""Whether Triton can run on a kind of device."""

import os
import shutil

import torch
import triton

from student_ext.triton_kernels.language import INTERPRETED


def why_missing(device_type: str) -> str:
    if device_type == "cpu":
        return "" if INTERPRETED else "Triton runs on the CPU only under TRITON_INTERPRET=1"
    if device_type != "cuda":
        return "the Triton kernels are for cuda only"
    if torch.version.hip or not torch.cuda.is_available():
        return "torch sees no NVIDIA GPU"
    for device in range(torch.cuda.device_count()):
        major, minor = torch.cuda.get_device_capability(device)
        if major < 8:
            return f"the kernels need compute capability 8.0; GPU {device} has {major}.{minor}"
    return _why_no_launcher()


def _why_no_launcher() -> str:
    """Triton builds its launchers from C as it goes, so a filled cache proves nothing."""
    compilers = [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"]
    if not (triton.knobs.build.impl or any(map(shutil.which, compilers))):
        return f"Triton needs a C compiler, and {' or '.join(compilers)} was not found"
    try:
        triton.runtime.driver.active  # noqa: B018 - the first use builds it
    except Exception as error:  # it has no type of its own for a missing header or library
        return f"Triton cannot build its launcher, which needs Python.h and libcuda.so.1: {error}"
    return ""
