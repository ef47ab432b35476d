"""CUDA C++ on the mock GPU: single kernels launched from Python, or host code with its launches."""

import ctypes
import itertools
import os
import shutil
import tempfile
from pathlib import Path

import torch

from tests.ptx import build, device


def compiler():
    """The one that setup.py takes."""
    if home := os.environ.get("CUDA_HOME"):
        return str(Path(home, "bin", "nvcc"))
    return shutil.which("nvcc") or "/usr/local/cuda/bin/nvcc"


def _compile(name, source, flags, depends):
    version = build.call(compiler(), "--version")
    command = [compiler(), "-std=c++17", "-lineinfo", *flags, Path(source)]
    return build.built(name, command, [version, *depends])


def _virtual_arch():
    arch = device.settings().arch
    return f"compute_{arch}{'a' if arch == 90 else ''}"


def ptx(source, *flags, depends=()):
    """The PTX of a .cu file for this process's GPU. `depends` lists its headers, as Paths."""
    flags = ["-ptx", f"-arch={_virtual_arch()}", *flags]
    return _compile("kernels.ptx", source, flags, depends).read_text()


def part(source, *flags, depends=(), arch=None):
    """An object file for `library` to link. `arch` may be older than the GPU."""
    arch = arch or _virtual_arch()
    flags = ["-c", "-Xcompiler=-fPIC", f"-gencode=arch={arch},code={arch}", "--no-compress", *flags]
    return _compile("part.o", source, flags, depends)


def library(sources, *flags, depends=(), link=()):
    """A shared library of .cu and .cpp files, whose calls of the CUDA runtime reach the mock."""
    objects = [part(source, *flags, depends=depends) for source in sources]
    runtime = build.built("runtime.o", [*build.CXX, "-c", build.HERE / "runtime.cpp"])
    device.driver()  # loaded, it answers to its name
    return build.built("host.so", [*build.CXX, "-shared", *objects, runtime, build.driver(), *link])


def assemble(ptx, entry):
    """The machine code of one kernel, with the line of PTX that each instruction came from."""
    with tempfile.TemporaryDirectory() as folder:
        source = Path(folder, "kernel.ptx")
        source.write_text(ptx)
        flags = ["-cubin", f"-arch={_virtual_arch().replace('compute', 'sm')}", f"-e={entry}"]
        return _compile("kernel.cubin", source, flags, ()).read_bytes()


class Kernel:
    """`Kernel(ptx, name)(grid, block, *arguments, shared=bytes)` launches it, or raises.

    An argument is a tensor, None, an int, a float, or a struct as bytes or a ctypes value.
    """

    def __init__(self, ptx, name):
        self.driver, module, self.function = device.driver(), ctypes.c_void_p(), ctypes.c_void_p()
        device.check(self.driver.cuModuleLoadData(ctypes.byref(module), ptx.encode()))
        found = self.driver.cuModuleGetFunction(ctypes.byref(self.function), module, name.encode())
        self.driver.cuModuleUnload(module)
        device.check(found)

    def __call__(self, grid, block, *arguments, shared=0):
        values = [_as_bytes(*pair) for pair in zip(arguments, self._sizes(), strict=True)]
        pointers = (ctypes.c_char_p * len(values))(*values)
        most_dynamic_bytes = 8
        device.check(self.driver.cuFuncSetAttribute(self.function, most_dynamic_bytes, shared))
        config = ctypes.byref(device.Config(_dim3(grid), _dim3(block), shared))
        device.check(self.driver.cuLaunchKernelEx(config, self.function, pointers, None))

    def _sizes(self):
        offset, size = ctypes.c_size_t(), ctypes.c_size_t()
        for index in map(ctypes.c_size_t, itertools.count()):
            where = (ctypes.byref(offset), ctypes.byref(size))
            if self.driver.cuFuncGetParamInfo(self.function, index, *where):
                return
            yield size.value


def _dim3(size):
    return (*(size if isinstance(size, tuple) else (size,)), 1, 1)[:3]


def _as_bytes(argument, size):
    if argument is None or isinstance(argument, torch.Tensor):
        argument = ctypes.c_void_p(None if argument is None else argument.data_ptr())
    elif isinstance(argument, int):
        argument = argument.to_bytes(size, "little", signed=argument < 0)
    elif isinstance(argument, float):
        argument = {4: ctypes.c_float, 8: ctypes.c_double}[size](argument)
    if len(data := bytes(argument)) != size:
        raise TypeError(f"an argument of {len(data)} bytes, for a parameter of {size}")
    return data
