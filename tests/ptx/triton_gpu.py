"""Triton's own compiler, dispatch and C launcher on the mock GPU."""

import functools
import os

import pytest

from tests.ptx import build, device


@functools.cache
def start():
    """Makes the mock Triton's GPU. Its kernels' "cubin" is their PTX, which spares ptxas.

    Returns the function that they would have gone through, from PTX to a real cubin.
    """
    triton = pytest.importorskip("triton")
    from triton.backends.nvidia.compiler import CUDABackend
    from triton.backends.nvidia.driver import CudaDriver

    os.environ["TRITON_LIBCUDA_PATH"] = str(build.driver().parent)
    os.environ["TRITON_CACHE_DIR"] = str(build.CACHE / "triton")  # apart from real cubins
    # This release puts no proxy fence between any cp.async and wgmma.
    device.settings().allow_unfenced_copies = triton.__version__.startswith("3.6.")
    assembler = CUDABackend.make_cubin
    CUDABackend.make_cubin = lambda self, ptx, *rest: ptx.encode()
    capability = divmod(device.settings().arch, 10)
    driver = CudaDriver()
    driver.get_current_device = lambda: 0
    driver.get_current_stream = lambda index: 0
    driver.get_device_capability = lambda index: capability
    triton.runtime.driver.set_active(driver)
    target = CUDABackend(driver.get_current_target())
    return lambda ptx: assembler(target, ptx, {}, target.parse_options({}), target.target.arch)


@functools.cache
def backend():
    """The project's Triton backend, made to take CPU tensors for the mock's."""
    start()
    from student_ext.triton_kernels import backend, plan, tuning

    settings = device.settings()
    backend.why_missing = lambda device_type: ""
    tuning.chip_of = lambda _: tuning.Chip(settings.processors, settings.arch == 90)
    planned = plan.planned.__wrapped__
    by_chip = functools.cache(lambda chip, *call: planned(*call))
    backend.planned = lambda *call: by_chip(tuning.chip_of(None), *call)
    backend.checked_labels = lambda *_: None  # on a GPU, a kernel checks them
    return backend


def engine():
    """For `tests.cases.check`. Its `calls` are the launches."""
    from tests.cases import Engine

    backend()
    return Engine("triton", "cpu", device.Launches())
