"""setup.py leaves out what the machine cannot build, and nothing else."""

import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
from click.testing import CliRunner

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
