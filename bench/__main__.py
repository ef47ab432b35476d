"""Time the Student head against linear ones."""

from pathlib import Path

import click
import torch

from bench import measure, report, suites
from bench.problem import Setting, Shape


@click.command(context_settings={"show_default": True})
@click.option(
    "--suite", "names", type=click.Choice(list(suites.SHAPES)), multiple=True, default=["heads"]
)
@click.option(
    "--shape",
    "shapes",
    type=Shape.parse,
    multiple=True,
    metavar="BxKxD",
    help="In place of the suite's own.",
)
@click.option("--only", multiple=True, metavar="CONTENDER", help="Time only these.")
@click.option(
    "--device", type=click.Choice(["cpu", "cuda"]), help="[default: cuda, if there is one]"
)
@click.option("--autocast/--no-autocast", default=None, help="bf16. [default: on a GPU]")
@click.option("--threads", type=click.IntRange(1), help="[default: torch's]")
@click.option(
    "--seconds", type=click.FloatRange(0), default=1.0, help="For each contender and shape."
)
@click.option("--output", type=click.Path(file_okay=False, path_type=Path), default="results")
def main(
    names: tuple[str, ...],
    shapes: tuple[Shape, ...],
    only: tuple[str, ...],
    device: str | None,
    autocast: bool | None,
    threads: int | None,
    seconds: float,
    output: Path,
) -> None:
    """Time forward plus backward by the wall clock, with the contenders taking turns."""
    device = device or ("cuda" if torch.cuda.is_available() else "cpu")
    if device == "cuda" and not torch.cuda.is_available():
        raise click.BadParameter("torch sees no GPU", param_hint="--device")
    if threads:
        torch.set_num_threads(threads)
    setting = Setting(device, device == "cuda" if autocast is None else autocast, seconds)
    try:
        planned = [(suite, *t) for suite in names for t in suites.tables(suite, setting, only)]
    except ValueError as error:
        raise click.BadParameter(str(error), param_hint="--only") from error
    machine = report.environment(setting)
    click.echo(report.caption(machine))
    if device == "cpu":
        measure.limit_host_memory()

    wrong = False
    for suite, name, measured in planned:
        results: list[measure.Result] = []
        for shape in shapes or map(Shape.parse, suites.SHAPES[suite][device].split()):
            more = measured(shape)
            results += more
            click.echo(f"\n{name}\n{report.table(more, suite == 'training')}")
            report.write(
                output / name, results, machine, suite == "training"
            )  # a run may be cut short
        report.plot(output / f"{name}.png", results, machine)
        wrong |= any(result.status == "wrong result" for result in results)
    click.echo(f"\nTables, JSON and plots are in {output}")
    if wrong:
        raise click.ClickException("a contender gave a wrong result, and was not timed")


if __name__ == "__main__":
    main()
