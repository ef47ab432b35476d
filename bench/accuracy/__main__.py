"""Trains each head on each case, and prints the table. docs/results.md has the figures."""

from pathlib import Path
from typing import NamedTuple

import click
import torch
from tabulate import tabulate

from bench.accuracy import glyphs
from bench.accuracy.cases import CASES, GLYPHS, TABLE, Problem
from bench.accuracy.heads import HEADS


class Score(NamedTuple):
    """In percent, on the test set."""

    last: float
    best: float
    confidence: float  # the mean top probability, at the last epoch


def train(problem: Problem, head_name: str, seed: int = 0) -> Score:
    torch.manual_seed(seed)
    body, head = problem.body(), HEADS[head_name](problem)
    (x, y), (x_test, y_test) = problem.train, problem.test
    optimizer = problem.optimizer([*body.parameters(), *head.parameters()])
    steps, accuracies = len(y) // problem.batch, []
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, problem.epochs * steps)
    for _ in range(problem.epochs):
        body.train()
        for rows in torch.randperm(len(y)).tensor_split(steps):
            head(body(x[rows]), y[rows]).backward()
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()
        with torch.no_grad():
            parts = [head.topk(body.eval()(part), 1) for part in x_test.split(500)]
        confidence, predicted = (torch.cat(column)[:, 0] for column in zip(*parts, strict=True))
        accuracies.append(100 * (predicted == y_test).double().mean().item())
    return Score(accuracies[-1], max(accuracies), 100 * confidence.mean().item())


@click.command(context_settings={"show_default": True})
@click.option("--case", "cases", type=click.Choice(list(CASES)), multiple=True, default=list(TABLE))
@click.option(
    "--head", "heads", type=click.Choice(list(HEADS)), multiple=True, default=list(HEADS)[:4]
)
@click.option("--fonts", type=Path, default="/usr/share/fonts", help="Where to look for typefaces.")
@click.option("--output", type=Path, default="results", help=f"The folder that keeps {GLYPHS}.")
@click.option("--data", type=Path, envvar="STUDENT_EXT_DATA", help="The folder of embeddings.")
@click.option("--seed", default=0)
def main(
    cases: list[str], heads: list[str], fonts: Path, output: Path, data: Path | None, seed: int
) -> None:
    """Compare heads by test accuracy, at the last and at the best epoch."""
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
            last, best, confidence = train(problem, head, seed)
            cells.append(f"{last:.1f} / {best:.1f} / {confidence:.0f}")
            click.echo(f"{case}, {head}: {cells[-1]}", err=True)
        rows.append([case, *cells])
    click.echo(tabulate(rows, ["last / best / confidence", *heads], "github"))


if __name__ == "__main__":
    main()
