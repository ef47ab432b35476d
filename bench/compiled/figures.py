"""Steps of one backend on the mock GPU, with bf16 features, fp32 means and plain labels."""

import math
import re
import time
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from bench.compiled import sass
from bench.problem import Shape
from student_ext import StudentLoss
from tests.ptx import device

LARGE = Shape(1024, 360_232, 512)
WEBVISION = (Shape(32, 50, 1536), Shape(256, 1000, 2048))
_WORKSPACE = 256 << 20
_PROCESSORS = 132  # an H100's


class TorchWork(TorchDispatchMode):
    """The bytes that each of torch's own kernels reads and writes, cuBLAS's among them."""

    def __init__(self) -> None:
        super().__init__()
        self.bytes: list[int] = []

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op.namespace != "aten":  # the extension's, whose own calls of torch count
            with self:
                cpu = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
                return op.redispatch(cpu, *args, **(kwargs or {}))
        result = op(*args, **(kwargs or {}))
        if not (op.is_view or "empty" in op.name()):
            touched = tree_leaves((args, result))
            self.bytes.append(sum(t.nbytes for t in touched if isinstance(t, torch.Tensor)))
        return result


class Figures:
    def __init__(self, backend: ModuleType) -> None:
        self.backend, self.kernels = backend, backend.kernels()
        self.cubins: dict[tuple[str, str], bytes] = {}

    def instructions(self) -> dict[str, str]:
        """For each row and class. As in a large call, most tiles hold no label."""
        return self._instructions(Shape(1024, 8192, LARGE.dim)) | self._instructions(
            Shape(1024, 2048, 128)
        )

    def _instructions(self, shape: Shape) -> dict[str, str]:
        with device.using(processors=1, profile=True):
            launches, _ = self._watch(self._step(shape, labelled=256))
        found = {}
        for name, pattern in self.backend.PASSES.items():
            own = [self._counted(launch) for launch in launches if re.search(pattern, launch.name)]
            if own:
                found[name] = [32 * sum(n) / math.prod(shape[:2]) for n in zip(*own, strict=True)]
        if not found:
            raise LookupError(f"no launch matches {self.backend.PASSES}")
        self._assemble(launches)
        outside, total, special = map(sum, zip(*found.values(), strict=True))
        each = ", ".join(f"{name} {numbers[0]:.1f}" for name, numbers in found.items())
        return {
            f"instructions an element at D = {shape.dim}": f"{outside:.1f} ({each})",
            f"the same with those kernels' products, D = {shape.dim}": f"{total:.1f}",
            f"logarithms, exponentials and divisions, D = {shape.dim}": f"{special:.2f}",
        }

    def _counted(self, launch: device.Launch) -> tuple[int, int, int]:
        code = sass.blocks(sass.disassemble(self._cubin(launch)))
        return *sass.instructions(code, launch.counts), sass.special_functions(code, launch.counts)

    def traffic(self) -> dict[str, str]:
        """It is linear in the classes, so two small heads tell it. A narrower one would not."""
        few, more = 256, 1280
        low, high = (self._moved(LARGE._replace(classes=classes)) for classes in (few, more))
        moved = low + (high - low) * (LARGE.classes - few) / (more - few)
        return {f"GB moved at {LARGE}, if the workspace is no limit": f"{moved / 1e9:.1f}"}

    def _moved(self, shape: Shape) -> int:
        with device.using(processors=1):
            launches, by_torch = self._watch(self._step(shape))
        return sum(launch.read + launch.written for launch in launches) + sum(by_torch)

    def launches(self) -> dict[str, str]:
        rows = {}
        for shape in WEBVISION:
            with device.using(processors=_PROCESSORS, execute=False):
                launches, by_torch = self._watch(self._step(shape))
            rows[f"launches at {shape}"] = str(len(launches) + len(by_torch))
            self._assemble(launches)
        return rows

    def host(self) -> dict[str, str]:
        """Here a launch costs the driver nothing, and buffers come from malloc, not a cache."""
        shapes = (Shape(70, 200, 136), WEBVISION[0])
        with device.using(processors=_PROCESSORS, execute=False):
            linear, *ours = _least_seconds(_tiny_linear_step(), *map(self._step, shapes))
        return {
            f"host µs at {shape} (over a tiny Linear + CE's)": f"{t * 1e6:.0f} ({t / linear:.2f})"
            for shape, t in zip(shapes, ours, strict=True)
        }

    def spills(self) -> dict[str, str]:
        """Of the kernels that `instructions` and `launches` have seen."""
        spilled = {name: n for (name, _), c in self.cubins.items() if (n := sass.spilled_bytes(c))}
        found = ", ".join(f"{name[:40]}: {size}" for name, size in spilled.items())
        return {"bytes spilled": found or f"none in {len(self.cubins)} kernels"}

    def _step(
        self, shape: Shape, workspace: int = _WORKSPACE, labelled: int | None = None
    ) -> Callable[[], None]:
        torch.manual_seed(0)
        head = StudentLoss(*shape[1:], backend=self.backend.BACKEND, workspace=workspace)
        features = torch.randn(shape.batch, shape.dim).bfloat16().requires_grad_()
        labels = torch.randint(labelled or shape.classes, (shape.batch,))
        return _training_step(lambda: head(features, labels), [features, *head.parameters()])

    def _watch(self, step: Callable[[], None]) -> tuple[list[device.Launch], list[int]]:
        """The step's own launches, and the bytes of those that it leaves to torch."""
        work, launches = TorchWork(), device.Launches()
        names = ("allocate", "forward", "backward")
        methods = {name: getattr(self.kernels, name) for name in names}

        def watched(method: Callable[..., Any]) -> Callable[..., Any]:
            def call(*arguments: Any) -> Any:
                with work:
                    return method(*arguments)

            return call

        vars(self.kernels).update({name: watched(method) for name, method in methods.items()})
        try:
            step()
        finally:
            vars(self.kernels).update(methods)
        return list(launches), work.bytes

    def _cubin(self, launch: device.Launch) -> bytes:
        key = (launch.name, launch.ptx)
        if key not in self.cubins:
            self.cubins[key] = self.backend.assemble(launch)
        return self.cubins[key]

    def _assemble(self, launches: list[device.Launch]) -> None:
        for launch in launches:
            self._cubin(launch)


def _training_step(loss: Callable[[], torch.Tensor], leaves: list[Any]) -> Callable[[], None]:
    one = torch.ones(())

    def step() -> None:
        for leaf in leaves:
            leaf.grad = None
        loss().backward(one)

    return step


def _tiny_linear_step() -> Callable[[], None]:
    """So small that its time is all the host's."""
    layer, labels = torch.nn.Linear(8, 4), torch.arange(4)
    features = torch.randn(4, 8).bfloat16().requires_grad_()

    def loss() -> torch.Tensor:
        with torch.autocast("cpu", torch.bfloat16):
            return F.cross_entropy(layer(features), labels)

    return _training_step(loss, [features, *layer.parameters()])


def _least_seconds(*steps: Callable[[], None]) -> list[float]:
    def seconds(step: Callable[[], None], repeats: int = 50) -> float:
        start = time.thread_time()
        for _ in range(repeats):
            step()
        return (time.thread_time() - start) / repeats

    # oneDNN's set-up would count against Linear.
    with torch.backends.mkldnn.flags(enabled=False, allow_tf32=None):
        rounds = [list(map(seconds, steps)) for _ in range(100)]
    return list(map(min, zip(*rounds, strict=True)))
