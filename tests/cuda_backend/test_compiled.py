"""What nvcc makes of the kernels for an A100 and an H100."""

import re
from typing import NamedTuple

import pytest
import torch

from bench.compiled import cuda
from bench.compiled.figures import Figures
from student_ext import backends
from tests.ptx import build, native_gpu, nvcc
from tests.ptx.worker import on_mock_gpu

RINGS = {"fused_sweep", "products", "flash_rows", "flash_classes", "fused_best"}
WRITERS = {"prepare", "tile", "segments", "collect", "split", "adam", "factors"} | RINGS - {
    "fused_best"
}
READERS = {"prepare", "tile", "segments", "collect", "sweep", "weigh", "whole_rows", "best"}
READERS |= {"factors", "fold", "adam"}
OTHERS = {"settle", "close", "levels", "fold_best", "peak", "merge", "own_classes", "draw"}
OTHERS |= {"probe"}


class Kernel(NamedTuple):
    name: str
    double: bool
    report: str  # from ptxas
    ptx: str


def sections(text, heading):
    parts = re.split(heading, text)
    return dict(zip(parts[1::2], parts[2::2], strict=True))


def compiled(arch, sources, folder):
    flags = [*native_gpu.FLAGS, "-std=c++17", f"-arch=sm_{arch}", "-cubin", "--resource-usage"]
    log = ptx = ""
    for source in sources:  # one at a time, since two folders may have files of one name
        command = [*flags, "--keep", "--keep-dir", folder, "-o", folder / "kernels.cubin", source]
        log += build.call(nvcc.compiler(), *command, errors_too=True)
        ptx += (folder / f"{source.stem}.ptx").read_text()
    assert not re.search("serialized|is injected", log)  # where ptxas waits for a wgmma too soon
    reports = sections(log, r"Compiling entry function '(\w+)'")
    found = []
    for symbol, text in sections(ptx, r"\.entry (\w+)").items():
        name, double = re.search(r"\d([a-z_]+)_kernel(Id)?", symbol).groups()
        found.append(Kernel(name, bool(double), reports[symbol], text))
    return found


def having(kernels, pattern):
    return {kernel.name for kernel in kernels if re.search(pattern, kernel.ptx)}


def lacking(kernels, pattern):
    return {kernel.name for kernel in kernels if not re.search(pattern, kernel.ptx)}


def spilling(kernels, ring_bytes):
    frames = [(k.name, int(re.search(r"(\d+) bytes stack frame", k.report)[1])) for k in kernels]
    return [(name, size) for name, size in frames if size > ring_bytes * (name in RINGS)]


def xfail_if_spilling(kernels):
    """The target is no spill. The rings' kernels miss it, and must not get worse."""
    if found := spilling(kernels, ring_bytes=0):
        pytest.xfail(f"these kernels spill: {found}")


@pytest.mark.long
def test_the_code_for_an_h100(tmp_path):
    kernels = compiled("90a", sorted(native_gpu.CSRC.rglob("*.cu")), tmp_path)
    assert {kernel.name for kernel in kernels} == RINGS | WRITERS | READERS | OTHERS
    assert not spilling(kernels, ring_bytes=24)
    assert having(kernels, r"wgmma\.mma_async") == having(kernels, r"bulk\.tensor") == RINGS

    assert not having([kernel for kernel in kernels if not kernel.double], r"(add|mul|fma)\S*\.f64")
    wide = r"\.global(\.nc|\.cs)?\.(v4\.\w32|v2\.\w64)"
    assert not lacking(kernels, "ld" + wide) & READERS
    assert not lacking(kernels, "st" + wide) & WRITERS

    # The ticket and a row's highest E. They are integers, so no order matters.
    assert having(kernels, r"\s(atom|red)\.") == {"close", "whole_rows", "fold", "fused_sweep"}
    assert not having(kernels, r"\s(atom|red)\.(?!\S*(add|max)\.u32)")
    assert "prepare" not in lacking(kernels, r"call\S*\s+__assertfail")  # under NDEBUG too
    xfail_if_spilling(kernels)


@pytest.mark.long
def test_the_code_for_an_a100(tmp_path):
    folder = native_gpu.CSRC / "cuda"
    sources = sorted(folder.glob("fused/*.cu"))
    kernels = compiled("80", sources, tmp_path)
    assert not spilling(kernels, ring_bytes=64)
    assert having(kernels, r"\smma\.sync") == having(kernels, r"cp\.async") == RINGS
    xfail_if_spilling(kernels)


@pytest.mark.long
@on_mock_gpu
def test_the_instructions_of_a_large_step():
    pytest.importorskip("triton")  # for its disassembler
    found = Figures(cuda).instructions()
    counts = [text for title, text in found.items() if title.startswith("instructions an element")]
    kept, flash = (float(text.split()[0]) for text in counts)
    assert 10 < kept <= 28 and 10 < flash <= 28, found


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a usable GPU")
def test_the_module_says_why_its_runtime_cannot_start(monkeypatch):
    if "are built" not in backends.why_missing("native", "cuda"):
        pytest.skip("the extension was built without CUDA")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    assert "were built with CUDA" in backends.kernels("native").why_missing("cuda")
