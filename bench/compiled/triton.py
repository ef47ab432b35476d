"""The Triton backend, as bench.compiled sees it."""

from types import ModuleType

from tests.ptx import device, triton_gpu

BACKEND = "triton"
PASSES = {"sweep": r"^sweep$", "tile": r"^tile$"}  # the kernels that each element goes through


def kernels() -> ModuleType:
    return triton_gpu.backend()


def assemble(launch: device.Launch) -> bytes:
    return triton_gpu.start()(launch.ptx)
