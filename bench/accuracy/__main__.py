"""Trains each head on each case, and prints the table. docs/results.md has the figures."""

from pathlib import Path

import click
import torch
from tabulate import tabulate

from bench.accuracy import glyphs
from bench.accuracy.cases import CASES, GLYPHS, TABLE
from bench.accuracy.heads import HEADS
from bench.accuracy.problem import Problem
from bench.accuracy.training import train


def cell(problem: Problem, head: str, seed: int) -> str:
    """A linear head gets the best of its learning rates. The others train at the body's rate."""
    rates = problem.rates if head == "linear" else (1,)
    result = max((train(problem, head, rate, seed) for rate in rates), key=lambda r: r.best)
    text = f"{result.last:.1f} / {result.best:.1f} / {result.confidence:.0f}"
    return text if result.as_linear is None else f"{text} / {result.as_linear:.1f}"


@click.command(context_settings={"show_default": True})
@click.option("--case", "cases", type=click.Choice(list(CASES)), multiple=True, default=list(TABLE))
@click.option(
    "--head",
    "heads",
    multiple=True,
    default=["linear", "student"],
    help=f"One of {', '.join(HEADS)}, with any options, as in student:robustness=0.2.",
)
@click.option("--fonts", type=Path, default="/usr/share/fonts", help="Where to look for typefaces.")
@click.option("--output", type=Path, default="results", help=f"The folder that keeps {GLYPHS}.")
@click.option("--data", type=Path, envvar="STUDENT_EXT_DATA", help="The folder of the other files.")
@click.option("--seed", default=0)
def main(
    cases: list[str], heads: list[str], fonts: Path, output: Path, data: Path | None, seed: int
) -> None:
    """Compare heads by their score on the test set, at the last and at the best epoch."""
    for name in {head.split(":")[0] for head in heads} - set(HEADS):
        raise click.BadParameter(f"{name} is none of {', '.join(HEADS)}", param_hint="--head")
    torch.set_flush_denormal(True)  # or the heads with a softmax spend their time on those
    rows = []
    for case in cases:
        name, make = CASES[case]
        file = (output if name == GLYPHS else data or Path()) / name
        if name == GLYPHS and not file.exists():
            output.mkdir(parents=True, exist_ok=True)
            glyphs.build(fonts, file)
        if not file.exists():
            rows.append([case, *[f"needs {name} in --data"] * len(heads)])
            continue
        problem, cells = make(file), []
        for head in heads:
            cells.append(cell(problem, head, seed))
            click.echo(f"{case}, {head}: {cells[-1]}", err=True)
        rows.append([case, *cells])
    click.echo(tabulate(rows, ["last / best / confidence / to_linear", *heads], "github"))


if __name__ == "__main__":
    main()
