"""Times contenders against each other, and counts their memory and launches."""

import gc
import itertools
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

import numpy as np
import psutil
import torch
from torch.profiler import ProfilerActivity, profile

from bench import verify
from bench.contenders import Contender, Entry, Unavailable
from bench.problem import Problem, Setting, Shape

Step = Callable[[], object]

# A contender runs this long before the next has its turn. A GPU idles at the start of each turn.
_BLOCK_SECONDS = {"cpu": 0.005, "cuda": 0.03}
_FEWEST_ROUNDS = 5


@dataclass
class Timing:
    """Seconds for one step."""

    median: float
    low: float  # the quartiles
    high: float
    rounds: int


@dataclass
class Kernel:
    name: str
    launches: float  # in one step
    seconds: float  # of all of those


@dataclass
class Result:
    contender: str
    shape: str
    status: str = "ok"  # or "unavailable", "out of memory", "wrong result", "failed"
    detail: str = ""
    error: float | None = None
    wall: Timing | None = None
    graph: Timing | None = None
    extra_bytes: int | None = None  # at the peak, beyond the inputs and their gradients
    kernels: list[Kernel] = field(default_factory=list)


def limit_host_memory() -> None:
    """Linux kills a process that takes too much. Under a limit, the allocation raises instead."""
    if psutil.LINUX:
        process = psutil.Process()
        most = process.memory_info().data + int(0.9 * psutil.virtual_memory().available)
        soft, hard = process.rlimit(psutil.RLIMIT_DATA)
        if soft == psutil.RLIM_INFINITY:
            process.rlimit(psutil.RLIMIT_DATA, (most, hard))


@contextmanager
def recording_failure(*results: Result) -> Iterator[None]:
    """Whatever a contender raises becomes its result, and the others go on."""
    try:
        yield
    except Exception as error:
        text = str(error)
        if isinstance(error, Unavailable | ModuleNotFoundError):
            status = "unavailable"
        elif isinstance(error, torch.OutOfMemoryError | MemoryError) or "allocate memory" in text:
            status, text = "out of memory", ""
        else:
            status, text = "failed", f"{type(error).__name__}: {text}"
            traceback.print_exc()
        for result in results:
            result.status, result.detail = status, text.partition("\n")[0][:200]


def compare(
    contenders: dict[str, Contender], shape: Shape, setting: Setting, kernels: bool = False
) -> list[Result]:
    results = {name: Result(name, str(shape)) for name in contenders}
    torch.compiler.reset()
    with recording_failure(*results.values()):
        problem = Problem.make(shape, setting)
        entries = {}
        for name, contender in contenders.items():
            with recording_failure(results[name]):
                entries[name] = _prepared(problem, contender(problem), results[name])
            release(problem)
        steps: dict[str, Step] = {name: entry.step for name, entry in entries.items()}
        for name, timing in interleave(steps, results, setting).items():
            results[name].wall = timing
        timed = {name: entry for name, entry in entries.items() if results[name].wall}
        for name, entry in timed.items() if kernels else ():
            with recording_failure(results[name]):
                results[name].kernels = _kernels(entry, setting.device)
        if setting.device == "cuda":
            release(problem)
            graphs = {name: _capture(e.step) for name, e in timed.items() if e.capturable}
            steps = {name: graph.replay for name, graph in graphs.items() if graph}
            for name, timing in interleave(steps, results, setting).items():
                results[name].graph = timing
    return list(results.values())


def interleave(
    steps: dict[str, Step], results: dict[str, Result], setting: Setting
) -> dict[str, Timing]:
    """Turns in a shuffled order, so that drift and a neighbour's cache traffic hit all alike."""
    times: dict[str, list[float]] = {name: [] for name in steps}
    repeats = dict.fromkeys(steps, 1)
    order, started = np.random.default_rng(0), time.perf_counter()
    for round_ in itertools.count():
        late = time.perf_counter() - started > setting.seconds * len(steps)
        if round_ > _FEWEST_ROUNDS and late:
            break
        for name in order.permutation(list(steps)).tolist():
            if results[name].status != "ok":
                continue
            with recording_failure(results[name]):
                times[name].append(seconds_of(steps[name], repeats[name], setting.device))
                repeats[name] = max(1, round(_BLOCK_SECONDS[setting.device] / times[name][-1]))
    timings = {}
    for name, (_, *seconds) in ((n, t) for n, t in times.items() if results[n].status == "ok"):
        median, low, high = np.percentile(seconds, [50, 25, 75]).tolist()  # round 0 warms up
        timings[name] = Timing(median, low, high, len(seconds))
    return timings


def seconds_of(step: Step, repeats: int, device: str) -> float:
    synchronize = torch.get_device_module(device).synchronize
    synchronize()
    start = time.perf_counter()
    for _ in range(repeats):
        step()
    synchronize()
    return (time.perf_counter() - start) / repeats


def _prepared(problem: Problem, entry: Entry, result: Result) -> Entry:
    result.detail = entry.note
    if entry.head is None:
        entry.step()
    else:
        result.error = verify.error(problem, entry)
        if not result.error <= entry.tolerance:
            result.status, result.detail = "wrong result", f"allowed {entry.tolerance:g}"
            return entry
    problem.clear_gradients()
    peak = footprint(entry.step, problem.setting.device)
    result.extra_bytes = max(0, peak - problem.gradient_bytes())
    return entry


def _kernels(entry: Entry, device: str) -> list[Kernel]:
    if not entry.parts:
        return _profiled(entry.step, device)
    parts = {name: _profiled(part, device) for name, part in entry.parts.items()}
    return [Kernel(name, 1, sum(k.seconds for k in own)) for name, own in parts.items()]


def _profiled(step: Step, device: str, repeats: int = 5) -> list[Kernel]:
    """A step's kernels in the order of their first launch; on the CPU, its operators."""
    with profile(activities=[getattr(ProfilerActivity, device.upper())]) as trace:
        seconds_of(step, repeats, device)
    times: dict[str, list[float]] = {}
    for event in sorted(trace.events(), key=lambda event: event.time_range.start):
        if event.device_type.name == device.upper():
            own = event.self_cpu_time_total if device == "cpu" else event.time_range.elapsed_us()
            times.setdefault(event.name, []).append(own * 1e-6)
    return [Kernel(name, len(t) / repeats, sum(t) / repeats) for name, t in times.items()]


def footprint(step: Step, device: str) -> int:
    """The most bytes that a step holds of torch's allocator."""
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_stats()["requested_bytes.all.current"]
        step()
        return torch.cuda.memory_stats()["requested_bytes.all.peak"] - before
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as trace:
        step()
    events = trace.profiler.kineto_results.events()  # type: ignore[union-attr]
    changes = sorted((e.start_ns(), e.nbytes()) for e in events if e.name() == "[memory]")
    return max(itertools.accumulate((size for _, size in changes), initial=0))


def _capture(step: Step) -> "torch.cuda.CUDAGraph | None":
    """None if the step waits on the GPU, which no graph can hold, or does not fit again."""
    try:
        torch.cuda.set_sync_debug_mode("error")  # a failed capture can spoil the later ones
        try:
            step()
        finally:
            torch.cuda.set_sync_debug_mode("default")
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            step()
    except RuntimeError:
        return None
    return graph


def release(problem: Problem) -> None:
    problem.clear_gradients()
    gc.collect()
    torch.cuda.empty_cache()
