"""The compilers and the CUDA toolkit's tools, with a cache of what they have built."""

import functools
import hashlib
import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest
from filelock import FileLock

CSRC = Path(__file__).parents[2] / "csrc"
EMULATOR = Path(__file__).parent / "emulator"


def call(*command):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout + done.stderr


def program(name, *folders):
    found = shutil.which(name, path=os.pathsep.join([*map(str, folders), os.environ["PATH"]]))
    return found or pytest.skip(f"{name} was not found")


def nvcc():
    return program("nvcc", Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "bin"))


@functools.cache
def include_folders():
    plan = call(nvcc(), "--dryrun", "-E", "-x", "cu", os.devnull)
    return re.findall(r'"(?:-I)?(/[^"]*)"', "\n".join(re.findall(r"INCLUDES=.*", plan)))


def built(name, build, *arguments):
    """The folder that `build` has filled, once for all workers and until a source changes."""
    digest = hashlib.sha256(call(nvcc(), "--version").encode())
    sources = [*CSRC.glob("*.h"), *CSRC.glob("math/*"), *CSRC.glob("cuda/*"), *EMULATOR.iterdir()]
    for path in [*sorted(sources), Path(__file__), Path(build.__code__.co_filename)]:
        digest.update(path.read_bytes())
    folder = CSRC.parent / "build" / "cuda_tests" / name
    folder.mkdir(parents=True, exist_ok=True)
    stamp = folder / "sources.sha256"
    with FileLock(folder / "lock"):
        if not stamp.exists() or stamp.read_text() != digest.hexdigest():
            stamp.unlink(missing_ok=True)
            build(folder, *arguments)
            stamp.write_text(digest.hexdigest())
    return folder
