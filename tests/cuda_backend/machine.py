"""A stand-in GPU: the real CUDA kernels in two sanitized processes. See emulator/driver.cpp."""

import contextlib
import os
import struct
import subprocess
import tempfile
from typing import NamedTuple

import torch

from tests.cuda_backend import toolkit

STREAM = 77  # emulator::kStream
DTYPES = (torch.float64, torch.float32, torch.float16, torch.bfloat16)  # Dtype in csrc/problem.h
SANITIZERS = {"address": "address,undefined", "thread": "thread"}
LOSS, STATE, UNITS, COSINES = range(7, 11)  # positions among a call's tensors
GRADIENTS = (12, 13, 14)


class DeviceError(Exception):
    """A driver has ended, and this is what it said."""


class Work(NamedTuple):
    launches: int
    library_products: int
    scratch_bytes: int


def build(folder, sanitizer):
    compiler = [toolkit.program("g++"), "-std=c++17", "-fcf-protection=none"]
    fibers = folder / "fibers.o"
    toolkit.call(*compiler, "-O3", "-c", toolkit.EMULATOR / "fibers.cpp", "-o", fibers)
    toolkit.call(
        *compiler,
        *("-Og", "-g1", f"-fsanitize={SANITIZERS[sanitizer]}", "-fno-sanitize-recover=all"),
        "-fpermissive",  # each .cu file instantiates the same class, and here they are one unit
        *(f"-I{path}" for path in (toolkit.EMULATOR, toolkit.CSRC)),
        *(f"-isystem{path}" for path in toolkit.include_folders()),
        *(toolkit.EMULATOR / "driver.cpp", fibers, "-o", folder / "driver"),
    )


def as_bytes(tensor):
    if tensor is None or tensor.numel() == 0:
        return bytearray()
    return memoryview(tensor.detach().reshape(-1).view(torch.uint8).numpy())


def encode(tensor):
    if tensor is None:
        return struct.pack("5q", -1, 0, 0, 0, 0)
    assert tensor.is_contiguous()
    dtype = DTYPES.index(tensor.dtype) if tensor.is_floating_point() else 0
    shape = (*tensor.shape, 1, 1)[:2]
    header = struct.pack("5q", tensor.nbytes, tensor.data_ptr() % 64, dtype, *shape)
    return header + as_bytes(tensor)


class Driver:
    def __init__(self, program):
        self.program, self.process = program, None

    def exchange(self, request, sizes):
        """The work done, and each tensor's bytes afterwards."""
        if self.process is None:
            self.log = tempfile.TemporaryFile("w+")  # noqa: SIM115
            options = {
                "TSAN_OPTIONS": "halt_on_error=1 atexit_sleep_ms=0",
                "ASAN_OPTIONS": "detect_leaks=0 detect_stack_use_after_return=0",
            }
            self.process = subprocess.Popen(
                [self.program],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=self.log,
                env=os.environ | options,
            )
        with contextlib.suppress(BrokenPipeError):
            self.process.stdin.write(request)
            self.process.stdin.flush()
        work = self.process.stdout.read(24)
        if not work:
            raise DeviceError(self.stop())
        return Work(*struct.unpack("3q", work)), [self.process.stdout.read(size) for size in sizes]

    def stop(self):
        if self.process is None:
            return ""
        self.process.communicate()
        self.process = None
        with self.log:
            self.log.seek(0)
            return self.log.read()


class Machine:
    """Has the signatures of the two ops in csrc/ops.cpp.

    The second driver runs blocks and threads in reverse, and must give the same bits: that finds
    sums whose order is not fixed, and races between blocks, which the sanitizer cannot see.
    """

    def __init__(self, programs):
        self.drivers = [Driver(program) for program in programs]
        self.runs = True  # else launches are only counted
        self.work = []

    def forward(self, *arguments):
        *tensors, integers, reals, stages, peers = arguments
        tensors += [peers, None, None, None]
        self._call(tensors, (stages, *integers, *reals), (LOSS, STATE, UNITS, COSINES))

    def backward(self, *arguments):
        tensors, (integers, reals), gradients = arguments[:11], arguments[11:13], arguments[13:]
        for gradient in gradients:
            poison(gradient)
        self._call([*tensors, None, *gradients], (0, *integers, *reals), GRADIENTS)

    def _call(self, tensors, numbers, outputs):
        payload, buffers = b"".join(map(encode, tensors)), list(map(as_bytes, tensors))
        (work, first), (_, second) = [
            driver.exchange(
                struct.pack("15q6d", backwards, self.runs, *numbers) + payload, map(len, buffers)
            )
            for backwards, driver in enumerate(self.drivers)
        ]
        self.work.append(work)
        for position, (tensor, buffer) in enumerate(zip(tensors, buffers, strict=True)):
            assert position in outputs or first[position] == buffer, "an input has changed"
            buffer[:] = first[position]
            # The state's padding may hold anything, and NaN comes with either sign.
            if position != STATE and second[position] != buffer:
                other = torch.frombuffer(bytearray(second[position]), dtype=tensor.dtype)
                torch.testing.assert_close(other, tensor.view(-1), rtol=0, atol=0, equal_nan=True)


def poison(tensor):
    buffer = as_bytes(tensor)
    buffer[:] = b"\xff" * len(buffer)
