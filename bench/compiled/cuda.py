"""The CUDA backend, as bench.compiled sees it."""

from types import ModuleType

from tests.ptx import device, native_gpu, nvcc

BACKEND = "native"
PASSES = {"sweep": "fused_sweep_kernel", "tile": "fused_tile_kernel"}


def kernels() -> ModuleType:
    return native_gpu.backend()


def assemble(launch: device.Launch) -> bytes:
    return nvcc.assemble(launch.ptx, launch.name)
