"""Time the Student head against linear ones."""

from pathlib import Path

import click
import torch

from bench import measure, report
from bench.contenders import Contender
from bench.problem import Problem, Setting, Shape
from bench.suites import SUITES
from student_ext import backends

FUSED = ("native", "triton")
_MOST_TO_COMPILE = 1 << 29  # B x K, so that many such processes fit on one GPU

Tables = dict[str, dict[Shape, dict[str, Contender]]]


@click.command(context_settings={"show_default": True})
@click.option("--suite", "names", type=click.Choice(list(SUITES)), multiple=True, default=["heads"])
@click.option(
    "--shape",
    "shapes",
    type=Shape.parse,
    multiple=True,
    metavar="BxKxD",
    help="In place of the suite's own.",
)
@click.option(
    "--only", multiple=True, metavar="PATTERN", help="Only these contenders, in this order."
)
@click.option(
    "--backend", "named", type=click.Choice(FUSED), multiple=True, help="[default: all present]"
)
@click.option(
    "--device", type=click.Choice(["cpu", "cuda"]), help="[default: cuda, if there is one]"
)
@click.option("--autocast/--no-autocast", default=None, help="bf16. [default: on a GPU]")
@click.option("--negatives", type=click.IntRange(2), default=Setting.negatives)
@click.option("--threads", type=click.IntRange(1), help="[default: torch's]")
@click.option(
    "--seconds", type=click.FloatRange(0), default=1.0, help="For each contender and shape."
)
@click.option("--kernels", is_flag=True, help="Also store each kernel's time.")
@click.option(
    "--compile-only",
    type=(click.IntRange(0), click.IntRange(1)),
    metavar="I N",
    help="Time nothing, but fill the compilers' caches, as process I of N.",
)
@click.option("--output", type=click.Path(file_okay=False, path_type=Path), default="results")
def main(
    names: tuple[str, ...],
    shapes: tuple[Shape, ...],
    only: tuple[str, ...],
    named: tuple[str, ...],
    device: str | None,
    autocast: bool | None,
    negatives: int,
    threads: int | None,
    seconds: float,
    kernels: bool,
    compile_only: tuple[int, int] | None,
    output: Path,
) -> None:
    """Time steps by the wall clock, with the contenders taking turns."""
    device = device or ("cuda" if torch.cuda.is_available() else "cpu")
    if device == "cuda" and not torch.cuda.is_available():
        raise click.BadParameter("torch sees no GPU", param_hint="--device")
    if threads:
        torch.set_num_threads(threads)
    autocast = device == "cuda" if autocast is None else autocast
    setting = Setting(device, autocast, seconds, _backends(named, device), negatives)
    try:
        tables = {
            name: {
                shape: SUITES[name].among(only, shape, setting)
                for shape in shapes or SUITES[name].shapes(device)
            }
            for name in names
        }
    except ValueError as error:
        raise click.UsageError(str(error)) from error
    if compile_only:
        _compile(tables, setting, *compile_only)
    else:
        _time(tables, setting, kernels, output)


def _backends(named: tuple[str, ...], device: str) -> tuple[str, ...]:
    for name in named:
        if reason := backends.why_missing(name, device):
            raise click.ClickException(f"{name} is missing: {reason}")
    return named or tuple(b for b in FUSED if not backends.why_missing(b, device)) or ("eager",)


def _compile(tables: Tables, setting: Setting, index: int, processes: int) -> None:
    work = [
        (shape, name, contender)
        for table in tables.values()
        for shape, contenders in table.items()
        for name, contender in contenders.items()
        if shape.batch * shape.classes <= _MOST_TO_COMPILE
    ]
    for shape, name, contender in work[index::processes]:
        click.echo(f"{shape} {name}")
        torch.compiler.reset()
        with measure.recording_failure():  # the timed run reports it
            contender(Problem.make(shape, setting)).step()
        torch.cuda.empty_cache()


def _time(tables: Tables, setting: Setting, kernels: bool, output: Path) -> None:
    machine = report.environment(setting)
    click.echo(report.caption(machine))
    if setting.device == "cpu":
        measure.limit_host_memory()
    faults = []
    for name, table in tables.items():
        results: list[measure.Result] = []
        for shape, contenders in table.items():
            more = measure.compare(contenders, shape, setting, kernels)
            results += more
            click.echo(f"\n{name}\n{report.table(more, name == 'training')}")
            report.write(output / name, results, machine, name == "training")  # it may be cut short
        report.plot(output / f"{name}.png", results, machine)
        faults += [f"{r.contender} at {r.shape}: {r.status}" for r in results if _is_fault(r)]
    click.echo(f"\nTables, JSON and plots are in {output}")
    if faults:
        raise click.ClickException("; ".join(faults))


def _is_fault(result: measure.Result) -> bool:
    """Others may fail or run out of memory. Our backends must give a time."""
    ours = result.contender.startswith(FUSED)
    return result.status == "wrong result" or (ours and result.status != "ok")


if __name__ == "__main__":
    main()
