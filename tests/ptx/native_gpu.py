"""The whole extension on the mock GPU: its own host code, and nvcc's PTX of its kernels."""

import functools
import importlib.util
import sys
import sysconfig
from pathlib import Path

import torch

from tests.ptx import build, device, nvcc

CSRC = Path(__file__).parents[2] / "csrc"
_STABLE_ABI = "-DTORCH_TARGET_VERSION=0x020a000000000000"


class _OnGpu(torch.Tensor):
    is_cuda = True
    __torch_function__ = torch._C._disabled_torch_function_impl


def _extension():
    torch_folder, prelude = Path(torch.__file__).parent, build.HERE / "cpu_as_gpu.h"
    shared = [*CSRC.glob("*.h"), *CSRC.glob("math/*.h"), *CSRC.glob("cuda/*.h")]
    flags = [_STABLE_ABI, "-DSTUDENT_WITH_CUDA", "-include", prelude, "-iquote", CSRC]
    flags += [f"-I{torch_folder / 'include'}", f"-I{sysconfig.get_path('include')}"]
    headers = [torch.__version__, *sorted([*shared, *CSRC.glob("cpu/*.h")])]
    host = [
        build.built("host.o", [*build.CXX, *flags, "-c", source], headers)
        for source in sorted([*CSRC.glob("*.cpp"), *CSRC.glob("cpu/*.cpp")])
    ]
    return nvcc.library(
        sorted(CSRC.glob("cuda/*.cu")),
        *(CSRC / "cuda" / "nvcc.flags").read_text().split(),
        *("-I", CSRC),
        depends=sorted([*shared, *CSRC.glob("cuda/*.cuh")]),
        link=[*host, f"-L{torch_folder / 'lib'}", "-ltorch_cpu"],
    )


@functools.cache
def backend():
    """The project's native backend over that build, made to take CPU tensors for the mock's."""
    spec = importlib.util.spec_from_file_location("student_ext._native", _extension())
    sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    from student_ext.backends import native

    def on_gpu(inputs):
        return inputs._replace(features=inputs.features.detach().as_subclass(_OnGpu))

    allocate, forward, backward = native.allocate, native.forward, native.backward
    native.allocate = lambda inputs, *rest: allocate(on_gpu(inputs), *rest)
    native.forward = lambda inputs, *rest: forward(on_gpu(inputs), *rest)
    native.backward = lambda grad, inputs, *rest: backward(grad, on_gpu(inputs), *rest)
    native.stepper = lambda *_: None  # a shortcut on the CPU alone
    torch._C._cuda_getCurrentRawStream = lambda index: 0
    return native


def engine():
    """For `tests.cases.check`. Its `calls` are the launches."""
    from tests.cases import Engine

    backend()
    return Engine("native", "cpu", device.Launches())
