"""Times contenders against each other, and counts their memory and launches."""

import gc
import itertools
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
import psutil
import torch
from torch.profiler import ProfilerActivity, profile

from bench import verify
from bench.contenders import Contender, Entry, Unavailable
from bench.problem import Problem, Setting, Shape

Step = Callable[[], object]

_BLOCK_SECONDS = 0.005  # a contender runs this long before the next has its turn
_FEWEST_ROUNDS = 5


@dataclass
class Timing:
    """Seconds for one step."""

    median: float
    low: float  # the quartiles
    high: float
    rounds: int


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
    launches: int | None = None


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
        for result in results:
            result.status, result.detail = status, text.partition("\n")[0][:200]


def compare(contenders: dict[str, Contender], shape: Shape, setting: Setting) -> list[Result]:
    results = {name: Result(name, str(shape)) for name in contenders}
    torch.compiler.reset()
    with recording_failure(*results.values()):
        problem = Problem.make(shape, setting)
        steps = {}
        for name, contender in contenders.items():
            with recording_failure(results[name]):
                if step := _prepare(problem, contender(problem), results[name]):
                    steps[name] = step
            _release(problem)
        for name, timing in interleave(steps, results, setting).items():
            results[name].wall = timing
        if setting.device == "cuda":
            _release(problem)
            graphs = {name: graph for name, step in steps.items() if (graph := _capture(step))}
            replays: dict[str, Step] = {name: graph.replay for name, graph in graphs.items()}
            for name, timing in interleave(replays, results, setting).items():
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
                times[name].append(_time(steps[name], repeats[name], setting.device))
                repeats[name] = max(1, round(_BLOCK_SECONDS / times[name][-1]))
    timings = {}
    for name, (_, *seconds) in ((n, t) for n, t in times.items() if results[n].status == "ok"):
        median, low, high = np.percentile(seconds, [50, 25, 75]).tolist()  # round 0 warms up
        timings[name] = Timing(median, low, high, len(seconds))
    return timings


def _time(step: Step, repeats: int, device: str) -> float:
    synchronize = torch.get_device_module(device).synchronize
    synchronize()
    start = time.perf_counter()
    for _ in range(repeats):
        step()
    synchronize()
    return (time.perf_counter() - start) / repeats


def _prepare(problem: Problem, entry: Entry, result: Result) -> Step | None:
    def step() -> object:
        return entry.run(entry.target)

    if entry.student is None:
        step()
    else:
        result.error = verify.error(problem, entry)
        if not result.error <= entry.tolerance:
            result.status, result.detail = "wrong result", f"allowed {entry.tolerance:g}"
            return None
    problem.clear_gradients()
    peak, result.launches = footprint(step, problem.setting.device)
    result.extra_bytes = max(0, peak - problem.gradient_bytes())
    return step


def footprint(step: Step, device: str) -> tuple[int, int | None]:
    """The most bytes that a step holds of torch's allocator, and its launches on a GPU."""
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_stats()["requested_bytes.all.current"]
        with profile(activities=[ProfilerActivity.CUDA]) as trace:
            step()
            torch.cuda.synchronize()
        launches = sum(event.device_type.name == "CUDA" for event in trace.events())
        return torch.cuda.memory_stats()["requested_bytes.all.peak"] - before, launches
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as trace:
        step()
    events = trace.profiler.kineto_results.events()  # type: ignore[union-attr]
    changes = sorted((e.start_ns(), e.nbytes()) for e in events if e.name() == "[memory]")
    return max(itertools.accumulate((size for _, size in changes), initial=0)), None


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


def _release(problem: Problem) -> None:
    problem.clear_gradients()
    gc.collect()
    torch.cuda.empty_cache()
