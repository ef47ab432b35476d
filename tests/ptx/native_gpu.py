"""The whole extension on the mock GPU: its own host code, and nvcc's PTX of its kernels."""

import functools
import importlib.util
import re
import sys
import sysconfig
from pathlib import Path

import torch

from tests.ptx import build, device, nvcc

CSRC = Path(__file__).parents[2] / "csrc"
FLAGS = [*(CSRC / "cuda" / "nvcc.flags").read_text().split(), "-DNDEBUG", "-I", CSRC]
_STABLE_ABI = "-DTORCH_TARGET_VERSION=0x020a000000000000"


class _OnGpu(torch.Tensor):
    is_cuda, is_cpu = True, False
    __torch_function__ = torch._C._disabled_torch_function_impl


@functools.cache
def _headers(source):
    """The project's own, which it includes directly or not."""
    found = {CSRC / name for name in re.findall(r'#include "(.+)"', source.read_text())}
    return sorted(found.union(*map(_headers, found)))


def _extension():
    torch_folder, prelude = Path(torch.__file__).parent, build.HERE / "cpu_as_gpu.h"
    flags = [_STABLE_ABI, "-DSTUDENT_WITH_CUDA", "-include", prelude, "-iquote", CSRC]
    flags += [f"-I{torch_folder / 'include'}", f"-I{sysconfig.get_path('include')}"]
    objects = []
    for source in sorted([*CSRC.glob("*.cpp"), *CSRC.glob("cpu/*.cpp")]):
        level = "-O2" if source.parent == CSRC else "-O0"  # bench.compiled times the GPU's host
        command = [*build.CXX, *flags, level, "-c", source]
        objects.append(build.built("host.o", command, [torch.__version__, *_headers(source)]))
    for source in sorted(CSRC.rglob("*.cu")):
        multiplies = CSRC / "cuda/common/tensor_cores.cuh" in _headers(source)
        same_everywhere = not multiplies and "STUDENT_HOPPER" not in source.read_text()
        shares = same_everywhere and device.settings().arch >= 80  # one build for all of those
        arch = "compute_80" if shares else None
        objects.append(nvcc.part(source, *FLAGS, depends=_headers(source), arch=arch))
    return nvcc.library([], link=[*objects, f"-L{torch_folder / 'lib'}", "-ltorch_cpu"])


@functools.cache
def backend():
    """The project's native backend over that build, made to take CPU tensors for the mock's."""
    spec = importlib.util.spec_from_file_location("student_ext._native", _extension())
    sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    from student_ext.backends import native

    def moved(argument):
        if not isinstance(argument, native.Inputs):
            return argument
        return argument._replace(features=argument.features.detach().as_subclass(_OnGpu))

    def on_gpu(method):
        return lambda *arguments: method(*map(moved, arguments))

    for name in ("allocate", "forward", "backward", "best"):
        setattr(native, name, on_gpu(getattr(native, name)))
    torch._C._cuda_getCurrentRawStream = lambda index: 0
    return native


def engine():
    """For `tests.cases.check`. Its `calls` are the launches."""
    from tests.cases import Engine

    backend()
    return Engine("native", "cpu", device.Launches())
