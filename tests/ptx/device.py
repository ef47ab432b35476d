"""The mock GPU of this process. Once it has started, CPU tensors are its memory."""

import contextlib
import ctypes
import functools
import re
from ctypes import POINTER, c_char_p, c_int, c_size_t, c_uint, c_uint64
from typing import NamedTuple

import torch

from tests.ptx import build


class Settings(ctypes.Structure):
    """See interpreter/machine.h."""

    _names = "arch processors execute reverse allow_unset allow_unfenced_copies profile"
    _fields_ = [(name, c_int) for name in _names.split()]


class Config(ctypes.Structure):
    _fields_ = [
        ("grid", c_uint * 3),
        ("block", c_uint * 3),
        ("shared", c_uint),
        ("stream", c_uint64),
    ]


class _Record(ctypes.Structure):
    _fields_ = [
        *((name, c_char_p) for name in ("name", "ptx")),
        ("config", Config),
        *((name, c_uint64) for name in ("read", "written", "lines")),
        ("counts", POINTER(c_uint64)),
    ]


class Launch(NamedTuple):
    name: str
    grid: tuple
    block: tuple
    shared: int  # dynamic bytes
    stream: int
    read: int  # distinct bytes of global memory
    written: int
    ptx: str
    counts: list  # under `profile`: how often a warp came to each line of the PTX


@functools.cache
def driver():
    library = ctypes.CDLL(build.driver())
    library.mock_settings.restype = POINTER(Settings)
    library.mock_launches.restype = c_size_t
    library.mock_launch.restype, library.mock_launch.argtypes = POINTER(_Record), [c_size_t]
    return library


def start(arch):
    """For the rest of the process. Tensors made earlier, or from numpy, are out of bounds."""
    settings().arch = arch
    driver().mock_adopt_torch()
    torch.library.impl("aten::mm.dtype_out", "cpu", _widening_product)
    torch.library.impl("aten::mm.dtype", "cpu", lambda a, b, dtype: a.to(dtype) @ b.to(dtype))


def _widening_product(a, b, dtype, *, out):
    """cuBLAS has it, and torch has none for the CPU. With `out`, autocast leaves it alone."""
    return torch.mm(a.to(dtype), b.to(dtype), out=out) if settings().execute else out


def settings():
    return driver().mock_settings().contents


@contextlib.contextmanager
def using(**changes):
    """Changes fields of the settings for a while."""
    before = {name: getattr(settings(), name) for name in changes}
    try:
        _change(changes)
        yield
    finally:
        _change(before)


def _change(fields):
    for name, value in fields.items():
        setattr(settings(), name, value)


@contextlib.contextmanager
def sabotaged(pattern, replacement="", count=0):
    """Launches run their PTX after `re.sub`: for showing that a test would notice a fault."""
    texts = []

    @ctypes.CFUNCTYPE(ctypes.c_void_p, c_char_p)
    def edit(ptx):
        edited = re.sub(pattern, replacement, ptx.decode(), count=count)
        texts.append(ctypes.create_string_buffer(edited.encode()))
        return ctypes.addressof(texts[-1])

    driver().mock_edit(edit)
    try:
        yield
    finally:
        driver().mock_edit(None)


class Launches:
    """The launches from now on, as a sequence that grows."""

    def __init__(self):
        self.first = driver().mock_launches()

    def __len__(self):
        return driver().mock_launches() - self.first

    def __getitem__(self, index):
        record = driver().mock_launch(self.first + range(len(self))[index]).contents
        config = record.config
        place = (tuple(config.grid), tuple(config.block), config.shared, config.stream)
        code = (record.ptx.decode(), record.counts[: record.lines])
        return Launch(record.name.decode(), *place, record.read, record.written, *code)


def check(status):
    if status:
        text = c_char_p()
        driver().cuGetErrorString(status, ctypes.byref(text))
        raise RuntimeError(text.value.decode())
