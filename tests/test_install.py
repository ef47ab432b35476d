"""setup.py leaves out what the machine cannot build, and nothing else."""

import json
import os
import runpy
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
import setuptools
import torch
from click.testing import CliRunner
from torch.utils import cpp_extension

from student_ext import backends
from student_ext.cli import main

ROOT = Path(__file__).parents[1]


@pytest.fixture
def project(tmp_path):
    copy = tmp_path / "project"
    built = shutil.ignore_patterns("*.so", "build.json", "__pycache__")
    for folder in ("student_ext", "triton_kernels", "csrc"):
        shutil.copytree(ROOT / folder, copy / folder, symlinks=True, ignore=built)
    for file in ("setup.py", "pyproject.toml", "README.md"):
        shutil.copy(ROOT / file, copy)
    return copy


def python(folder, *arguments, **environment):
    command = [sys.executable, *arguments]
    environment = os.environ | environment
    return subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)


def build_wheel(project, **environment):
    code = "from setuptools import build_meta; build_meta.build_wheel('dist')"
    return python(project, "-c", code, **environment)


def test_without_a_compiler_the_wheel_is_eager_and_says_why(project, tmp_path):
    done = build_wheel(project, CXX="no-such-compiler")
    assert done.returncode == 0, done.stderr
    with zipfile.ZipFile(next(project.glob("dist/*.whl"))) as wheel:
        wheel.extractall(tmp_path / "site")
        names = wheel.namelist()
    assert "student_ext/triton_kernels/backend.py" in names
    assert {name.split("/")[0].split("-")[0] for name in names} == {"student_ext"}
    sources = {p.relative_to(project).as_posix() for p in project.glob("student_ext/**/*.*")}
    assert {name for name in sources if "__pycache__" not in name} <= set(names)

    info = python(tmp_path / "site", "-m", "student_ext", "info").stdout
    assert "native  missing: no C++ compiler (no-such-compiler)" in info
    assert "auto    takes eager" in info


@pytest.mark.skipif(bool(backends.why_missing("native", "cpu")), reason="needs a compiler")
def test_a_compile_error_fails_the_install(project):
    for source in project.glob("csrc/**/*.cpp"):
        source.unlink()
    (project / "csrc" / "module.cpp").write_text("#error broken on purpose\n")
    done = build_wheel(project, CUDA_HOME=str(project))
    assert done.returncode != 0
    assert "cuda kernels: skipped: nvcc was not found" in done.stdout
    assert "broken on purpose" in done.stdout + done.stderr


NVCC = """#!/bin/sh
echo "Cuda compilation tools, release {release}, V{release}.1"
echo "#$ _HERE_=$(dirname "$0")"
for arch in {known}; do echo sm_$arch; done
"""
KNOWN = {"11.8": "60 75 80 90", "12.4": "60 70 75 80 86 89 90", "13.0": "75 80 86 90 100 110 120"}


@pytest.fixture
def configure(project, monkeypatch):
    """What setup.py asks for, given an nvcc that only answers questions, and these cards."""

    def run(release="13.0", cards=(), torch_cuda="13.0", **environment):
        nvcc, asked = project / "bin" / "nvcc", {}
        nvcc.parent.mkdir(exist_ok=True)
        nvcc.write_text(NVCC.format(release=release, known=KNOWN[release]))
        nvcc.chmod(0o755)
        monkeypatch.chdir(project)
        for name, value in {
            "CUDA_HOME": project,
            "TORCH_CUDA_ARCH_LIST": "",
            **environment,
        }.items():
            monkeypatch.setenv(name, str(value))
        monkeypatch.setattr(setuptools, "setup", asked.update)
        monkeypatch.setattr(cpp_extension, "CUDA_HOME", None)
        monkeypatch.setattr(torch.version, "cuda", torch_cuda)
        monkeypatch.setattr(torch.cuda, "is_available", lambda: bool(cards))
        monkeypatch.setattr(torch.cuda, "device_count", lambda: len(cards))
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda i: divmod(cards[i], 10))
        runpy.run_path("setup.py")
        skipped = json.loads((project / "student_ext" / "build.json").read_text())
        if skipped["cpu"]:
            pytest.skip(skipped["cpu"])
        return skipped["cuda"], asked["ext_modules"][0].extra_compile_args

    return run


@pytest.mark.parametrize(
    ("machine", "code"),
    [
        ({}, "sm_75 sm_80 sm_90a sm_100 sm_120 compute_80"),
        ({"release": "12.4"}, "sm_75 sm_80 sm_90a compute_80"),
        ({"release": "12.4", "torch_cuda": None}, "sm_75 sm_80 sm_90a compute_80"),
        ({"release": "12.4", "cards": [120]}, "sm_90a compute_90"),
        ({"cards": [61, 86]}, "sm_86 compute_86"),
        ({"cards": [75]}, "sm_75 compute_75"),
        ({"cards": [86], "TORCH_CUDA_ARCH_LIST": "6.0 9.0;12.0+PTX"}, "sm_90a sm_120 compute_90"),
    ],
    ids=str,
)
def test_the_architectures(configure, machine, code):
    skipped, flags = configure(**machine)
    assert not skipped
    assert [flag.split("code=")[-1] for flag in flags["nvcc"] if "gencode" in flag] == code.split()
    assert torch.version.cuda == machine.get("release", "13.0")  # else torch's builder refuses


@pytest.mark.parametrize(
    ("machine", "reason"),
    [({"cards": [61]}, "compute capability 7.5"), ({"release": "11.8"}, "nvcc was 11.8")],
    ids=str,
)
def test_what_is_too_old_is_skipped(configure, machine, reason):
    skipped, flags = configure(**machine)
    assert reason in skipped
    assert "-DSTUDENT_WITH_CUDA" not in flags["cxx"]


@pytest.mark.parametrize("compiler", ["g++", "clang++"])
def test_the_compiler_takes_its_flags(configure, compiler):
    flags = configure(CXX=compiler)[1]["cxx"]
    subprocess.run([compiler, *flags, "-Werror", "-fsyntax-only", "-xc++", os.devnull], check=True)


def test_info_lists_every_backend_on_both_devices():
    lines = CliRunner().invoke(main, ["info"]).output.splitlines()
    listed = [line.split()[0] for line in lines if line.startswith("  ")]
    assert listed == ["eager", "native", "triton", "auto"] * 2


def test_importing_needs_only_torch_and_numpy():
    code = """
import sys, numpy, torch
before = set(sys.modules)
import student_ext
print(*{name.split(".")[0] for name in set(sys.modules) - before} - sys.stdlib_module_names)
print(*(name for name in sys.modules if name.startswith("student_ext.")))
"""
    packages, modules = python(ROOT, "-c", code).stdout.splitlines()
    assert set(packages.split()) <= {"student_ext", "torch", "numpy"}
    assert not {"student_ext.train", "student_ext.data", "student_ext.audit"} & set(modules.split())
