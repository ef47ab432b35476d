"""Compiles the launches of a real call for a GPU that need not be present, and reads the code.

The backend runs on meta tensors, and each launch stops where Triton has compiled it. So the
signatures, constants and alignments are those of a run. It needs a process without the interpreter:

    python -m tests.triton_backend.compiled [--arch 90] [--every]
"""

import argparse
import collections
import contextlib
import itertools
import re
import subprocess
import tempfile
import weakref
from dataclasses import dataclass, field
from types import SimpleNamespace
from unittest import mock

import torch
import triton
from torch.utils._python_dispatch import TorchDispatchMode
from triton.backends.compiler import GPUTarget
from triton.runtime.driver import driver

from student_ext.backends import interface
from student_ext.backends.passes import Passes
from student_ext.loss import bases
from student_ext.loss.classes import Classes
from student_ext.loss.options import Options
from student_ext.loss.targets import Target
from student_ext.triton_kernels import backend, plan, problem, tuning
from student_ext.triton_kernels.tuning import Chip
from tests.cases import describe

PROCESSORS = 132  # an H100's
FLASH = {"flash_rows", "flash_classes"}


@dataclass(frozen=True)
class Call:
    """Forward and backward. The default is bf16 features and fp32 means, as under autocast."""

    batch: int = 1024
    classes: int = 360_232
    dim: int = 512
    dtype: torch.dtype = torch.bfloat16
    target: str = "plain"
    options: dict = field(default_factory=dict)
    term: int | None = None  # interface.CONFIDENCE or interface.RANK
    needs: tuple = (True, True, True)
    ranks: int = 0
    misaligned: str = ""  # "features" or "target"
    counts: bool = True  # whether a tempered call has a tally
    best: int = 0  # k, for Kernels.best in place of the two passes

    def describe(self):
        wide = torch.float64 if self.dtype == torch.float64 else torch.float32
        features = torch.empty(self.batch, self.dim, dtype=self.dtype, device="meta")
        if self.misaligned == "features":
            features = shifted(features)
        means = features.new_empty(self.classes, self.dim, dtype=wide).requires_grad_()
        labels = features.new_empty(self.batch, 2, dtype=torch.int64)
        target = {
            "plain": Target(labels[:, 0].clone(), None),
            "mixed": Target(labels, means.new_empty(self.batch, 2)),
            "dense": Target(None, means.new_empty(self.batch, self.classes)),
        }[self.target]
        if self.misaligned == "target":
            target = Target(*(part if part is None else shifted(part) for part in target))
        options = Options(**self.options)
        counts = self.counts and options.form == "tempered" and not self.ranks
        tally = means.new_empty(self.classes + 1, dtype=torch.float64) if counts else None
        classes = Classes(
            means, means.new_empty(self.classes), True, None, self.classes, None, tally
        )
        passes = Passes(features, classes, options, self.dtype.itemsize == 2 and not self.best)
        if term := interface.BEST if self.best else self.term:
            passes = passes.predictor()
            return describe(passes, target)[0], passes.softmax_spec(term)
        return describe(passes, target)

    def run(self, inputs, spec):
        if self.best:
            backend.best(inputs, spec._replace(keep=0), inputs.dof[0], self.best)
            return
        shard = None
        if self.ranks:
            shard = interface.Shard(
                offset=self.classes,
                total=self.classes * self.ranks,
                gather=lambda message: message.new_empty(self.ranks, *message.shape),
            )
        loss, *saved = backend.forward(inputs, spec, shard)
        if self.term != interface.RANK:
            grad, inputs = torch.empty_like(loss), inputs._replace(prior=None, tally=None)
            backend.backward(grad, inputs, saved, spec, self.needs, shard)


def shifted(tensor):
    return tensor.new_empty(tensor.numel() + 1)[1:].view_as(tensor)


@dataclass(frozen=True)
class Launch:
    name: str
    grid: tuple
    key: str  # what Triton's cache of compiled kernels is looked up by
    kernel: object  # None if it was not compiled


def name_of(function):
    return function.__name__.removesuffix("_kernel")


def launches(call, arch=90, compiles=None, mode=None):
    """Every launch of `call`. `compiles` names the kernels to compile; None means all."""
    driver.set_active(
        SimpleNamespace(
            get_current_device=lambda: arch,
            get_current_stream=lambda device: 0,
            get_current_target=lambda: GPUTarget("cuda", arch, 32),
        )
    )
    plan.planned.cache_clear()
    found, keys, described = [], [], call.describe()
    run, build = triton.JITFunction.run, triton.JITFunction._do_compile

    def maybe_build(function, key, *arguments):
        keys.append(key)
        wanted = compiles is None or name_of(function) in compiles
        return build(function, key, *arguments) if wanted else None

    def record(function, *arguments, grid, warmup, **options):
        function.device_caches[arch][0].clear()  # else a known kernel would leave no key
        kernel = run(function, *arguments, grid=grid, warmup=True, **options)
        found.append(Launch(name_of(function), grid, keys.pop(), kernel))

    with (
        mock.patch.multiple(triton.JITFunction, run=record, _do_compile=maybe_build),
        mock.patch.object(tuning, "chip_of", lambda device: Chip(PROCESSORS, arch == 90)),
        mode or contextlib.nullcontext(),
    ):
        call.run(*described)
    return found


def reuse(calls):
    """For each launch that skips Triton's dispatch: the kernel's key, and the right one."""
    pairs = []

    def key_of(function, arguments, options):
        return str(function.device_caches[90][-1](*arguments, **options)[1])

    def run(function, *arguments, grid, warmup, **options):
        key, compiled = key_of(function, arguments, options), mock.MagicMock()
        compiled.run = lambda *now: pairs.append((key, key_of(function, now[9:], options)))
        return compiled

    launches(calls[0], compiles=())  # sets the driver
    with (
        mock.patch.object(triton.JITFunction, "run", run),
        mock.patch.object(tuning, "chip_of", lambda device: Chip(PROCESSORS, True)),
    ):
        for call in calls:
            call.run(*call.describe())
    return pairs


def keys_with(call, constants):
    with mock.patch.dict(vars(problem), constants):
        return {launch.key for launch in launches(call, compiles=())}


def torch_work(call):
    """What torch does besides: the most bytes that it holds, and its operations that launch."""
    work = SimpleNamespace(bytes=0, held=0, launches=[])

    def hold(size):
        work.held += size
        work.bytes = max(work.bytes, work.held)

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, arguments, keywords=None):
            result = op(*arguments, **(keywords or {}))
            if "empty" in op.name():
                hold(result.nbytes)
                weakref.finalize(result.untyped_storage(), hold, -result.nbytes)
            elif not op.is_view:
                work.launches.append(op.name())
            return result

    launches(call, compiles=(), mode=Watch())
    return work


def kernels(call, arch=90, compiles=None):
    return {x.name: x.kernel for x in launches(call, arch, compiles) if x.kernel is not None}


def cuobjdump(kernel, flag):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, flag, file.name]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def narrow_products(ttir):
    """32-bit multiplications of a program's id or of a size, which would wrap at 2^31."""
    sized = set(re.findall(r"(%[\w.]+): i32", ttir.split("tt.func", 1)[1].split("\n", 1)[0]))
    found = []
    for line in ttir.splitlines():
        code = line.split(" loc(")[0]
        names = re.findall(r"%[\w.]+", code)
        if loop := re.search(r"scf.for (%[\w.]+) = (%[\w.]+) to (%[\w.]+)", code):
            sized |= {loop[1]} if sized & {loop[2], loop[3]} else set()
            continue
        narrow = re.search(r"i32>?$", code) and " = " in code and "tt.load" not in code
        if narrow and ("get_program_id" in code or sized & set(names[1:])):
            sized.add(names[0])
            multiplies = re.search(r"arith.(muli|shli)", code) and "%c1_i32" not in names
            found += [code.strip()] if multiplies else []
    return found


@dataclass(frozen=True)
class Code:
    warps: int
    registers: int
    stack: int  # bytes a thread, which is where spills go
    shared: int  # bytes
    instructions: collections.Counter  # of the machine code, with their suffixes
    ptx: str
    narrow_products: list

    @property
    def tensor_cores(self):
        return sorted({op.split(".")[0] for op in self.instructions if re.match(r"\w*MMA\b", op)})

    @property
    def widest_load(self):
        loads = [op for op in self.instructions if re.match(r"LDG(STS)?\.", op)]
        return max(16 if ".128" in op else 8 if ".64" in op else 4 for op in loads)


def read(kernel):
    usage = re.search(r"REG:(\d+) STACK:(\d+)", cuobjdump(kernel, "-res-usage"))
    pattern = r"^\s+/\*[0-9a-f]+\*/\s+(?:@!?U?P\w+ )?([A-Z][\w.]*)"
    return Code(
        kernel.metadata.num_warps,
        *map(int, usage.groups()),
        kernel.metadata.shared,
        collections.Counter(re.findall(pattern, cuobjdump(kernel, "-sass"), re.MULTILINE)),
        kernel.asm["ptx"],
        narrow_products(kernel.asm["ttir"]),
    )


def code_of(call, arch=90, compiles=None):
    return {name: read(kernel) for name, kernel in kernels(call, arch, compiles).items()}


def table_row(title, name, code):
    sizes = (code.warps, code.registers, code.stack, code.shared, code.instructions.total())
    cells = (title, f"`{name}`", *sizes, code.widest_load, ", ".join(code.tensor_cores))
    return "| " + " | ".join(map(str, cells)) + " |"


SHOWN = {
    "256 × 1,000 × 2048": Call(256, 1000, 2048),
    "1024 × 21,843 × 768": Call(1024, 21_843, 768),
    "1024 × 360,232 × 512": Call(),
    "512 × 100,000 × 128": Call(512, 100_000, 128),
    "512 × 100,000 × 256": Call(512, 100_000, 256),
}


def every_variant():
    """Each base, form, target and dtype at least once, with the kernels that it changes."""
    forms = itertools.cycle(["tempered", "bounded", "paper"])
    targets = itertools.cycle(["mixed", "dense"])
    for base, form, target in zip(bases.NAMES, forms, targets, strict=False):
        options = {"base": base, "form": form, "label_smoothing": 0.1}
        names = {"weigh", "close", "tile"} | ({"prepare", "sweep"} if base == "jnpl" else set())
        yield f"{base} {form} {target}", Call(target=target, options=options), names
    for dim in (128, 256, 512):
        call = Call(dim=dim, target="mixed", options={"reduction": "none"})
        yield f"mixed, per row, D = {dim}", call, {*FLASH, "store_pushes", "sum_columns"}
    yield "bounded", Call(options={"form": "bounded"}), {"sweep", "tile"}
    yield "best", Call(best=5), {"prepare", "best"}
    for base, form in (("apl", "paper"), ("jnpl", "bounded"), ("jnpl", "tempered")):
        call = Call(1024, 21_843, 768, target="mixed", options={"base": base, "form": form})
        yield f"{base} {form} mixed, kept", call, {"sweep", "close", "tile"}
    options = {"base": "js", "label_smoothing": 0.1}
    yield "js smoothed", Call(target="mixed", options=options), {"sweep", "weigh"}
    yield "js smoothed, kept", Call(1024, 21_843, options=options), {"weigh"}
    yield "confidence", Call(term=interface.CONFIDENCE), {"weigh", "close", "tile"}
    yield "rank", Call(term=interface.RANK), {"settle", "weigh", "close"}
    yield "odd D, fp16", Call(8192, 5000, 75, torch.float16, options={"reduction": "sum"}), None
    for dtype, target, base in ((torch.float32, "dense", "gce"), (torch.float64, "mixed", "jnpl")):
        options = {"base": base, "label_smoothing": 0.1}
        yield f"{dtype} {target}", Call(dtype=dtype, target=target, options=options), None
    for needs in ((True, False, False), (False, True, False), (False, False, True)):
        yield f"needs {needs}", Call(32, 50, needs=needs), {"sum_columns", "products", "finish"}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--arch", type=int, default=90)
    parser.add_argument("--every", action="store_true", help="all bases, targets and dtypes")
    parser.add_argument("--only", default="", help="a pattern for the first column")
    arguments = parser.parse_args()
    print("| B × K × D | kernel | warps | registers | spilled bytes | shared bytes ", end="")
    print("| instructions | widest load | tensor cores |\n" + "|---" * 9 + "|")
    shown = [(title, call, None) for title, call in SHOWN.items()]
    for title, call, names in every_variant() if arguments.every else shown:
        if not re.search(arguments.only, title):
            continue
        for name, code in code_of(call, arguments.arch, names).items():
            print(table_row(title, name, code), flush=True)


if __name__ == "__main__":
    main()
