"""The Triton backend, as bench.compiled sees it."""

from types import ModuleType

from tests.ptx import device, triton_gpu

BACKEND = "triton"
# The kernels that each element goes through.
PASSES = {"forward": "store_pushes|flash_rows", "backward": "sum_columns|flash_classes"}


def kernels() -> ModuleType:
    return triton_gpu.backend()


def assemble(launch: device.Launch) -> bytes:
    return triton_gpu.start()(launch.ptx)
