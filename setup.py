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
ARCHITECTURES = (75, 80, 90, 100, 120)  # with no GPU in sight


def ask(*command: str) -> str:
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    return done.stdout + done.stderr


def compiler() -> list[str]:
    default = "cl" if WINDOWS else sysconfig.get_config_var("CXX") or "c++"
    return shlex.split(os.environ.get("CXX") or default, posix=not WINDOWS)


def why_no_compiler() -> str:
    if not shutil.which(compiler()[0]):
        return f"no C++ compiler ({compiler()[0]}) was found when student-ext was installed"
    if not Path(sysconfig.get_path("include"), "Python.h").exists():
        return "Python's headers (Python.h) were missing when student-ext was installed"
    return ""


def compiler_flags() -> list[str]:
    if WINDOWS:
        return ["/O2", "/openmp:experimental"]
    # Contraction and the two -fno flags let the loops vectorise. Unlike -ffast-math, they keep NaN.
    flags = "-O3 -g0 -fopenmp-simd -ffp-contract=fast -fno-trapping-math -fno-math-errno"
    flags += " -fno-wrapv"  # under Python's -fwrapv, a loop over a[c + l] gathers and scatters
    if "__clang__" in ask(*compiler(), "-dM", "-E", "-x", "c++", os.devnull):
        flags += " -Wno-pass-failed"  # a loop that stays scalar is no concern of the user's
        # Clang flattens one level of calls only, and the rest would not get the wider vectors.
        flags += " -mllvm -inline-threshold=5000"
    else:
        flags += " -fschedule-insns -fsched-pressure"  # interleaves independent chains
    return [*flags.split(), "-fvisibility=hidden"]


def find_nvcc() -> str | None:
    home = os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH")
    if home:
        return shutil.which("nvcc", path=Path(home, "bin"))
    return shutil.which("nvcc") or shutil.which("nvcc", path="/usr/local/cuda/bin")


def wanted_architectures() -> set[int]:
    listed = os.environ.get("TORCH_CUDA_ARCH_LIST", "").removeprefix("native")
    if listed:  # of names such as Ampere, the usual ones cover all
        numbers = {int(a + b) for a, b in re.findall(r"(\d+)\.(\d)", listed)}
        return numbers | set(ARCHITECTURES if re.search("[A-Z][a-z]", listed) else ())
    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    visible = map(torch.cuda.get_device_capability, range(count))
    return {10 * major + minor for major, minor in visible} or set(ARCHITECTURES)


def architecture_flags(nvcc: str) -> list[str]:
    """Machine code for each card that is recent enough, or else the nearest that nvcc knows."""
    known = list(map(int, re.findall(r"sm_(\d+)", ask(nvcc, "--list-gpu-code"))))
    cards = [card for card in wanted_architectures() if card >= ARCHITECTURES[0]]
    chosen = sorted({max(arch for arch in known if arch <= card) for card in cards})
    names = ["90a" if arch == 90 else arch for arch in chosen]  # the "a" brings wgmma
    flags = [f"-gencode=arch=compute_{name},code=sm_{name}" for name in names]
    # From PTX the driver compiles for later cards. Ampere's has all that those can use.
    portable = [arch for arch in chosen if arch >= 80][:1] or chosen
    return flags + [f"-gencode=arch=compute_{arch},code=compute_{arch}" for arch in portable]


def configure_cuda() -> str:
    """Point torch's builder at the toolkit, or say why there will be no CUDA kernels."""
    nvcc = find_nvcc()
    if not nvcc:
        return "nvcc was not found when student-ext was installed; set CUDA_HOME and install again"
    if torch.version.hip:
        return "torch was a build for ROCm when student-ext was installed"
    release = re.findall(r"release (\d+\.\d+)", ask(nvcc, "--version"))[0]
    if float(release) < 12:
        return f"nvcc was {release} when student-ext was installed, and 12.0 is the oldest to serve"
    if not (architectures := architecture_flags(nvcc)):
        return "no GPU had compute capability 7.5 or more when student-ext was installed"
    NVCC_FLAGS.extend(architectures)
    # The nvcc on PATH may be a wrapper script. The real one knows where it lives.
    here = re.findall(r"_HERE_=(.+)", ask(nvcc, "--dryrun", "-E", "-x", "cu", os.devnull))[-1]
    cpp_extension.CUDA_HOME = str(Path(here.strip()).parent)
    # The builder insists on torch's own release, though the module uses none of torch's CUDA.
    torch.version.cuda = release
    return ""


def extension(with_cuda: bool):
    sources, flags = [*CSRC.glob("*.cpp"), *CSRC.glob("cpu/*.cpp")], compiler_flags()
    include_dirs, library_dirs, libraries = [CSRC.resolve()], [], []
    if with_cuda:
        sources += CSRC.rglob("*.cu")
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
    package_data={
        "": ["py.typed", "build.json", "*.html", "*.css", "*.js", "*.jinja", "*.toml", "*.json"]
    },
    ext_modules=[] if skipped["cpu"] else [extension(with_cuda=not skipped["cuda"])],
    cmdclass={"build_ext": Build},
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
)
