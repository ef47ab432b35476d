"""Builds student_ext._native with what this machine has, and records what it leaves out.

A missing compiler or toolkit is a smaller install. A compile error is a failed one.
"""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import torch
from setuptools import find_namespace_packages, setup
from torch.utils import cpp_extension

CSRC = Path("csrc")
WINDOWS = sys.platform == "win32"
STABLE_ABI = "-DTORCH_TARGET_VERSION=0x020a000000000000"  # one binary for every torch from 2.10
NVCC_FLAGS = (CSRC / "cuda" / "nvcc.flags").read_text().split()  # the tests compile with them too
# With no GPU in sight. The PTX lets the driver compile for newer cards.
ARCHITECTURES = "7.5;8.0;9.0;10.0+PTX"
OLD_ARCHITECTURES = "7.5;8.0;9.0+PTX"  # before CUDA 12.8


def why_no_compiler() -> str:
    default = "cl" if WINDOWS else sysconfig.get_config_var("CXX") or "c++"
    compiler = shlex.split(os.environ.get("CXX") or default, posix=not WINDOWS)[0]
    if not shutil.which(compiler):
        return f"no C++ compiler ({compiler}) was found when student-ext was installed"
    if not Path(sysconfig.get_path("include"), "Python.h").exists():
        return "Python's headers (Python.h) were missing when student-ext was installed"
    return ""


def find_nvcc() -> str | None:
    home = os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH")
    if home:
        return shutil.which("nvcc", path=Path(home, "bin"))
    return shutil.which("nvcc") or shutil.which("nvcc", path="/usr/local/cuda/bin")


def ask(*command: str) -> str:
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    return done.stdout + done.stderr


def configure_cuda() -> str:
    """Point torch's builder at the toolkit, or say why there will be no CUDA kernels."""
    nvcc = find_nvcc()
    if not nvcc:
        return "nvcc was not found when student-ext was installed; set CUDA_HOME and install again"
    if not torch.version.cuda:
        return f"student-ext was built against torch {torch.__version__}, which has no CUDA"
    release = re.findall(r"release (\d+)\.(\d+)", ask(nvcc, "--version"))[0]
    if release[0] != torch.version.cuda.split(".")[0]:
        return f"nvcc is CUDA {'.'.join(release)}, but torch was built for {torch.version.cuda}"
    # The nvcc on PATH may be a wrapper script. The real one knows where it lives.
    here = re.findall(r"_HERE_=(.+)", ask(nvcc, "--dryrun", "-E", "-x", "cu", os.devnull))[-1]
    cpp_extension.CUDA_HOME = str(Path(here.strip()).parent)
    if not torch.cuda.is_available():
        recent = tuple(map(int, release)) >= (12, 8)
        os.environ.setdefault(
            "TORCH_CUDA_ARCH_LIST", ARCHITECTURES if recent else OLD_ARCHITECTURES
        )
    return ""


def extension(with_cuda: bool):
    sources = [*CSRC.glob("*.cpp"), *CSRC.glob("cpu/*.cpp")]
    # Contraction and the two -fno flags let the loops vectorise. Unlike -ffast-math, they keep NaN.
    gnu = "-O3 -g0 -fopenmp-simd -ffp-contract=fast -fno-trapping-math -fno-math-errno"
    gnu += " -fschedule-insns -fsched-pressure"  # interleaves independent chains; Clang ignores it
    flags = ["/O2", "/openmp:experimental"] if WINDOWS else [*gnu.split(), "-fvisibility=hidden"]
    include_dirs, library_dirs, libraries = [CSRC.resolve()], [], []
    if with_cuda:
        sources += CSRC.glob("cuda/*.cu")
        flags.append("-DSTUDENT_WITH_CUDA")
        # A static runtime and no link to torch's CUDA library: the module loads under any torch.
        home = Path(cpp_extension.CUDA_HOME)
        library_dirs = [home / "lib64", home / "lib", home / "lib" / "x64"]
        libraries = ["cudart_static"] + ([] if WINDOWS else ["dl", "rt", "pthread"])
    return cpp_extension.CppExtension(
        "student_ext._native",
        sorted(map(str, sources)),
        depends=sorted(str(path) for path in CSRC.rglob("*") if path.suffix in (".h", ".cuh")),
        include_dirs=list(map(str, include_dirs)),
        library_dirs=list(map(str, library_dirs)),
        libraries=libraries,
        extra_compile_args={"cxx": [STABLE_ABI, *flags], "nvcc": NVCC_FLAGS},
        py_limited_api=True,
    )


class Build(cpp_extension.BuildExtension):
    def run(self) -> None:
        super().run()
        # Python started in the project's folder imports from there, not from the installed copy.
        self.copy_extensions_to_source()


skipped = {"cpu": why_no_compiler()}
skipped["cuda"] = skipped["cpu"] or configure_cuda()
for device, reason in skipped.items():
    print(f"student-ext: {device} kernels:", f"skipped: {reason}" if reason else "building")
Path("student_ext", "build.json").write_text(json.dumps(skipped))

setup(
    packages=find_namespace_packages(include=["student_ext*"], exclude=["*.__pycache__"]),
    # The name triton_kernels belongs to another project, so ours installs inside the package.
    package_dir={"student_ext": "student_ext", "student_ext.triton_kernels": "triton_kernels"},
    package_data={"": ["py.typed", "build.json", "*.html", "*.jinja", "*.toml", "*.json"]},
    ext_modules=[] if skipped["cpu"] else [extension(with_cuda=not skipped["cuda"])],
    cmdclass={"build_ext": Build},
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
)
