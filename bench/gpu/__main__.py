"""Test and time the kernels on this machine's GPU. Each CALL takes under ten minutes:

\b
1  Whether both backends are right, and their times beside Linear + CE's
2  compute-sanitizer, the other losses and targets, and Triton's tile settings
3  The test suite's cases on the GPU, the demo, a ResNet-50, and the peers
"""

import fnmatch
import os
import resource
import shutil
import signal
import sys
from pathlib import Path

import click
import torch
from tabulate import tabulate

from bench.gpu import schedule
from bench.gpu.calls import Calls
from bench.gpu.schedule import OK, Step

WORK = schedule.ROOT / "build" / "gpu"
_TAIL = 80  # lines of a failed step's log


@click.command(help=__doc__, context_settings={"show_default": True})
@click.argument("call", type=click.IntRange(1, 3), default=1)
@click.option("--output", type=click.Path(file_okay=False, path_type=Path), default="results/gpu")
@click.option("--seconds", type=click.FloatRange(1), default=560.0, help="For the whole call.")
@click.option("--only", multiple=True, metavar="PATTERN", help="Only these steps, in all the time.")
@click.option("--rehearse", is_flag=True, help="On the CPU, with small shapes.")
def main(call: int, output: Path, seconds: float, only: tuple[str, ...], rehearse: bool) -> None:
    if not (rehearse or torch.cuda.is_available()):
        raise click.ClickException("torch sees no GPU; --rehearse tries the steps on the CPU")
    folder, stem = WORK / str(call), output / f"call-{call}"
    memory = 0 if rehearse else torch.cuda.get_device_properties(0).total_memory
    calls = Calls("cpu" if rehearse else "cuda", len(os.sched_getaffinity(0)), folder, memory)
    steps = _chosen([calls.first, calls.second, calls.third][call - 1](), only)
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    output.mkdir(parents=True, exist_ok=True)
    _prepare_process()

    def ended(step: Step) -> None:
        click.echo(f"{step.name:<28} {step.seconds:4.0f} s  {step.outcome}")
        store(steps, folder, stem)

    try:
        schedule.run(steps, folder, seconds, ended)
    finally:
        store(steps, folder, stem)
    click.echo(f"The tables are in {stem}.md, and all logs and figures in {stem}.zip")
    sys.exit(any(step.outcome != OK for step in steps))


def _chosen(steps: list[Step], only: tuple[str, ...]) -> list[Step]:
    if not only:
        return steps
    names, wanted = [step.name for step in steps], set()
    for pattern in only:
        if not (found := fnmatch.filter(names, pattern)):
            raise click.UsageError(f"there is no step {pattern!r}, only {', '.join(names)}")
        wanted.update(found)
    wanted.update(name for step in steps if step.name in wanted for name in step.needs)
    chosen = [step for step in steps if step.name in wanted]
    last = max(step.until for step in chosen)
    for step in chosen:
        step.until /= last
    return chosen


def _prepare_process() -> None:
    # ninja lies beside the interpreter, also when its environment is not activated.
    toolkit = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "bin")
    folders = Path(sys.executable).parent, os.environ["PATH"], toolkit
    os.environ["PATH"] = os.pathsep.join(map(str, folders))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # a late step is aborted
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("terminated"))  # and so stop the steps


def store(steps: list[Step], folder: Path, stem: Path) -> None:
    rows = [[step.name, round(step.seconds), step.outcome] for step in steps]
    parts = [tabulate(rows, ["step", "seconds", "outcome"], tablefmt="github")]
    for step in steps:
        for table in sorted((folder / step.name).glob("*.md")):
            parts += [f"## {step.name}: {table.stem}", table.read_text("utf-8").strip()]
        log = folder / f"{step.name}.log"
        if step.outcome != OK and log.exists():
            tail = log.read_text("utf-8", "replace").splitlines()[-_TAIL:]
            parts += [f"## {step.name}: {step.outcome}", "\n".join(["```", *tail, "```"])]
    stem.with_suffix(".md").write_text("\n\n".join(parts) + "\n", "utf-8")
    shutil.make_archive(str(stem), "zip", folder)


if __name__ == "__main__":
    main()
