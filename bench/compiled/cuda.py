"""The CUDA backend, as bench.compiled sees it."""

from types import ModuleType

from tests.ptx import device, native_gpu, nvcc

BACKEND = "native"
# The kernels that each element goes through.
PASSES = {
    "forward": "(fused_sweep|flash_rows)_kernel",
    "backward": "(products|flash_classes)_kernel",
}


def kernels() -> ModuleType:
    return native_gpu.backend()


def assemble(launch: device.Launch) -> bytes:
    return nvcc.assemble(launch.ptx, launch.name)
