"""Compiles what the mock GPU needs, and keeps each result until its sources change."""

import hashlib
import os
import platform
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest
import torch

HERE = Path(__file__).parent
CACHE = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache"), "student-ext", "ptx")
CXX = ["g++", "-std=c++20", "-fPIC"]


def call(*command, errors_too=False):
    if not shutil.which(command[0]):
        pytest.skip(f"{command[0]} was not found")
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(f"{command[0]} failed:\n{done.stdout}{done.stderr}")
    return done.stdout + done.stderr * errors_too


def built(name, command, depends=()):
    """The file that `command -o name` makes. A Path, there or in `depends`, counts by content."""
    digest = hashlib.sha256(platform.node().encode())  # for -march=native
    for part in (*command, *depends):
        if not isinstance(part, Path):
            digest.update(str(part).encode())
        elif part.is_file():
            digest.update(part.read_bytes())
    result = CACHE / digest.hexdigest()[:24] / name
    if not result.exists():
        result.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=result.parent) as folder:
            call(*command, "-o", Path(folder, name))
            Path(folder, name).replace(result)
    return result


def driver():
    folder, torch_folder = HERE / "interpreter", Path(torch.__file__).parent
    headers = sorted(folder.rglob("*.h"))
    flags = ["-O2", "-march=native", "-fopenmp-simd", "-fno-semantic-interposition", "-Wall"]
    flags += ["-fvect-cost-model=dynamic", "-fno-trapping-math", "-fno-math-errno"]
    objects = [
        built(f"{source.stem}.o", [*CXX, *flags, "-c", source], headers)
        for source in sorted(folder.rglob("*.cpp"))
    ]
    include = f"-I{torch_folder / 'include'}"
    command = [*CXX, include, "-c", HERE / "allocator.cpp"]
    objects.append(built("allocator.o", command, [torch.__version__]))
    link = ["-shared", "-Wl,-soname,libcuda.so.1", f"-L{torch_folder / 'lib'}", "-lc10"]
    return built("libcuda.so.1", [*CXX, *objects, *link])
