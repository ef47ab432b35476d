"""What nvcc makes of the kernels for an H100."""

import re
from typing import NamedTuple

import pytest
import torch

from student_ext import backends
from tests.cuda_backend import toolkit

WRITERS = {"prepare", "product", "tile", "segments", "collect"}
READERS = {*WRITERS, "sweep", "weigh", "whole_rows"}
OTHERS = {"settle", "close", "peak", "merge", "probe"}


class Kernel(NamedTuple):
    name: str
    double: bool
    report: str  # from ptxas
    ptx: str


def build(folder):
    flags = (toolkit.CSRC / "cuda" / "nvcc.flags").read_text().split()
    flags += ["-std=c++17", "-DNDEBUG", "-arch=sm_90", "-cubin", "-Xptxas=-v", f"-I{toolkit.CSRC}"]
    flags += ["--keep", "--keep-dir", folder, "--output-directory", folder]
    sources = sorted(toolkit.CSRC.glob("cuda/*.cu"))
    (folder / "ptxas.txt").write_text(toolkit.call(toolkit.nvcc(), *flags, *sources))
    ptx = "".join((folder / f"{source.stem}.ptx").read_text() for source in sources)
    (folder / "ptx.txt").write_text(ptx)


@pytest.fixture(scope="module")
def kernels():
    folder = toolkit.built("sm_90", build)

    def sections(name, heading):
        parts = re.split(heading, (folder / name).read_text())
        return dict(zip(parts[1::2], parts[2::2], strict=True))

    reports = sections("ptxas.txt", r"Compiling entry function '(\w+)'")
    found = []
    for symbol, ptx in sections("ptx.txt", r"\.entry (\w+)").items():
        name, double = re.search(r"\d([a-z_]+)_kernel(Id)?", symbol).groups()
        found.append(Kernel(name, bool(double), reports[symbol], ptx))
    assert {kernel.name for kernel in found} == READERS | OTHERS
    return found


def having(kernels, pattern):
    return {kernel.name for kernel in kernels if re.search(pattern, kernel.ptx)}


def lacking(kernels, pattern):
    return {kernel.name for kernel in kernels if not re.search(pattern, kernel.ptx)}


def test_nothing_spills(kernels):
    clean = " 0 bytes stack frame, 0 bytes spill stores, 0 bytes spill loads"
    assert not [kernel.report for kernel in kernels if clean not in kernel.report]


def test_only_the_double_kernels_use_fp64(kernels):
    assert not having([kernel for kernel in kernels if not kernel.double], r"\.f64")
    assert "tile" in having(kernels, r"\.f64")


def test_rows_move_sixteen_bytes_at_a_time(kernels):
    wide = r"\.global(\.nc)?\.(v4\.\w32|v2\.\w64)"
    assert not lacking(kernels, "ld" + wide) & READERS
    assert not lacking(kernels, "st" + wide) & WRITERS


def test_the_only_atomic_is_the_ticket(kernels):
    assert having(kernels, r"\s(atom|red)\.") == {"close", "whole_rows"}
    assert not having(kernels, r"\s(atom|red)\.(?!\S*add\.u32)")


def test_small_products_use_the_tensor_cores(kernels):
    assert having(kernels, r"wmma\.mma\.sync\S*\.f32\.f32") == {"product"}


def test_the_label_check_survives_ndebug(kernels):
    assert "prepare" not in lacking(kernels, r"call\S*\s+__assertfail")


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a usable GPU")
def test_the_module_says_why_its_runtime_cannot_start(monkeypatch):
    if "are built" not in backends.why_missing("native", "cuda"):
        pytest.skip("the extension was built without CUDA")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    assert "were built with CUDA" in backends.kernels("native").why_missing("cuda")
