"""The steps of the three calls. Each call builds what it needs, and so can run on a new machine.

Compiling takes most of the time, so a call does all of that first, on every core, and only then
times, one process at a time. A process has one backend, as a fault on the GPU ends its use.
"""

import importlib.util
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from bench.gpu.schedule import Step

BACKENDS = ("native", "triton")
PEERS = {
    "torch-chunked": "torch",
    "liger": "liger_kernel",
    "cut-cross-entropy": "cut_cross_entropy",
    "quack": "quack",
}

_ESSENTIALS = "tests/gpu/test_essentials.py"
_ALL_TESTS = ("tests/gpu", "tests/loss", "tests/loops")
_HUGE = "offsets"  # tests that take most of the GPU's memory
_SMALL = ("--shape", "8x70x16", "--negatives", "32", "--seconds", "0")
_NOT_OURS = "regex=at6native|cutlass|nvjet|xmma|cublas"


@dataclass(frozen=True)
class Calls:
    device: str  # the CPU rehearses the steps on small shapes, with Triton in its interpreter
    cores: int
    folder: Path
    memory: int = 0  # the GPU's bytes

    def first(self) -> list[Step]:
        """Whether both backends are right, and their times beside Linear + CE's."""
        paths = ("tests/gpu", "tests/loss/test_gpu.py")
        others = "--suite steps --suite sampled-scaling --suite topk"
        heads = "--only linear-compiled --only {} --only linear --only floor"
        # The profiler slows a process's launches for good, so it gets a process of its own.
        kernels = "--kernels --only floor --only {} --seconds 0"
        return [
            self._build(),
            self._tests("native", paths, 0.5, self._share(4)),
            self._tests("triton", paths, 0.5, self._share(8)),
            *self._compile("heads", "triton", "--only triton", 0.5, 4),
            *self._compile("linear", "triton", "--only linear-compiled", 0.5, 5),
            *self._compile("steps", "triton", f"{others} --only triton*", 0.5, 2),
            self._time("heads", "native", heads.format("native"), 0.66),
            self._time("heads", "triton", heads.format("triton"), 0.78),
            self._time("kernels", "native", kernels.format("native"), 0.84),
            self._time("kernels", "triton", kernels.format("triton"), 0.9),
            self._time("steps", "native", others, 0.95),
            self._time("steps", "triton", others, 1),
        ]

    def second(self) -> list[Step]:
        """compute-sanitizer, the other losses and targets, and Triton's tile settings."""
        variants = "--suite variants --suite scaling"
        return [
            self._build(),
            self._tests("triton", (_ESSENTIALS,), 0.3, self._share(8)),
            *(step for b in BACKENDS if self.device == "cuda" for step in self._sanitize(b, 0.7)),
            *self._compile("variants", "triton", variants, 0.7, 4),
            *self._compile("tiles", "triton", "--suite tiles", 0.7, 4),
            self._time("tiles", "triton", "--suite tiles", 0.84),
            self._time("variants", "native", variants, 0.92),
            self._time("variants", "triton", variants, 1),
        ]

    def third(self) -> list[Step]:
        """The test suite's cases on the GPU, the demo, a ResNet-50, and the peers."""
        present = [name for name, module in PEERS.items() if importlib.util.find_spec(module)]
        peers = "--suite peers --only native --only floor --only "
        demo = [sys.executable, "-m", "student_ext", "demo", "--epochs", "20"]
        rest = f"{self.device} and not native and not triton"
        return [
            self._build(),
            self._tests("triton", _ALL_TESTS, 0.7, self._share(14)),
            self._tests("native", _ALL_TESTS, 0.7, self._share(4)),
            self._tests("eager", _ALL_TESTS, 0.7, self._share(2), rest, needs=("build",)),
            Step("demo", demo, 0.7, needs=("build",)),
            *self._compile("training", "triton", "--suite training --only triton", 0.7, 1),
            *(
                s
                for p in present
                for s in self._compile(p, "native", f"--suite peers --only {p}", 0.7, 1)
            ),
            *(self._huge(backend, 0.8) for backend in BACKENDS if self.memory > 49 << 30),
            *(self._time("training", backend, "--suite training", 0.9) for backend in BACKENDS),
            *(self._time(peer, "native", peers + peer, 1) for peer in present),
        ]

    def _share(self, sixteenths: int) -> int:
        return max(1, min(self.cores, 16) * sixteenths // 16)

    def _step(self, name: str, backend: str, command: list[str], until: float, **more: Any) -> Step:
        more.setdefault("needs", ("build",) if backend == "native" else ())
        step = Step(f"{name}-{backend}", command, until, **more)
        step.environment |= {"OMP_NUM_THREADS": "1", "TORCHINDUCTOR_COMPILE_THREADS": "1"}
        if self.device == "cpu":
            step.environment["TRITON_INTERPRET"] = "1"
        return step

    def _build(self) -> Step:
        command = [sys.executable, "setup.py", "build_ext", "--inplace"]
        return Step("build", command, 0.45, environment={"TORCH_CUDA_ARCH_LIST": "native"})

    def _pytest(self, backend: str, paths: tuple[str, ...], keywords: str) -> list[str]:
        options = ["-v", "-rfEs", "--tb=short", "-pno:cacheprovider", "-pbench.gpu.plugin"]
        chosen = [f"--require={backend}-{self.device}", "-m", "", "-k", keywords]
        return [sys.executable, "-m", "pytest", *options, *chosen, *paths]

    def _tests(
        self,
        backend: str,
        paths: tuple[str, ...],
        until: float,
        workers: int,
        keywords: str = "",
        **more: Any,
    ) -> Step:
        keywords = f"{keywords or f'{backend}-{self.device}'} and not {_HUGE}"
        command = [*self._pytest(backend, paths, keywords), f"-n{workers}"]
        return self._step("tests", backend, command, until, **more)

    def _huge(self, backend: str, until: float) -> Step:
        command = self._pytest(backend, ("tests/loss/test_gpu.py",), f"{backend} and {_HUGE}")
        return self._step("huge", backend, command, until, alone=True)

    def _sanitize(self, backend: str, until: float) -> list[Step]:
        def check(name: str, tool: str, tests: str, *options: str, **environment: str) -> Step:
            command = ["compute-sanitizer", "--tool", tool, "--error-exitcode", "1", *options]
            command += ["--target-processes", "application-only", "--launch-timeout", "600"]
            command += self._pytest(backend, (_ESSENTIALS,), f"{backend}-{self.device}{tests}")
            after = (f"tests-{backend}",)  # which compiles in parallel
            return self._step(name, backend, command, until, after=after, environment=environment)

        # Without torch's cache each tensor has bounds of its own, but no graph can be captured.
        quiet, uncached = ("--report-api-errors", "no"), {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
        return [
            check("memcheck", "memcheck", " and not graph", *quiet, **uncached),
            check("memcheck-graph", "memcheck", " and graph", *quiet),
            check("racecheck", "racecheck", "", "--kernel-name-exclude", _NOT_OURS),
        ]

    def _bench(self, backend: str, options: str) -> list[str]:
        command = [sys.executable, "-m", "bench", "--device", self.device, "--backend", backend]
        sizes = _SMALL if self.device == "cpu" else ("--seconds", "0.2")
        return [*command, *sizes, *options.split()]

    def _compile(
        self, name: str, backend: str, options: str, until: float, sixteenths: int
    ) -> list[Step]:
        count = self._share(sixteenths)
        commands = [
            self._bench(backend, f"{options} --compile-only {i} {count}") for i in range(count)
        ]
        return [
            self._step(f"compile-{name}-{i}", backend, command, until)
            for i, command in enumerate(commands)
        ]

    def _time(self, name: str, backend: str, options: str, until: float) -> Step:
        output = ["--output", str(self.folder / f"{name}-{backend}")]
        return self._step(name, backend, self._bench(backend, options) + output, until, alone=True)
