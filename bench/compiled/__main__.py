"""Print what the compiled GPU kernels show on a mock GPU. It needs Linux, g++ and nvcc."""

import os

import click
import torch
from tabulate import tabulate

from bench.compiled import cuda, triton
from bench.compiled.figures import Figures
from tests.ptx import device

BACKENDS = {module.BACKEND: module for module in (triton, cuda)}
FIGURES = ("instructions", "traffic", "host", "launches")


@click.command(help=__doc__, context_settings={"show_default": True})
@click.option("--backend", "names", type=click.Choice(list(BACKENDS)), multiple=True)
@click.option("--only", type=click.Choice(FIGURES), multiple=True, help="Only these figures.")
@click.option("--arch", type=click.Choice(["80", "90"]), default="90")
def main(names: tuple[str, ...], only: tuple[str, ...], arch: str) -> None:
    os.environ.pop("TRITON_INTERPRET", None)
    torch.set_num_threads(1)
    device.start(int(arch))
    columns: dict[str, dict[str, str]] = {name: {} for name in names or BACKENDS}
    for name, column in columns.items():
        figures = Figures(BACKENDS[name])
        for figure in only or FIGURES:
            column |= getattr(figures, figure)()
        if figures.cubins:
            column |= figures.spills()
    titles = {title: None for column in columns.values() for title in column}
    rows = [[title, *(found.get(title, "") for found in columns.values())] for title in titles]
    headers = [f"sm_{arch}, not measured on a GPU", *columns]
    click.echo(tabulate(rows, headers, tablefmt="github", disable_numparse=True))


if __name__ == "__main__":
    main()
