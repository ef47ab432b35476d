"""What a run shows: a bar with its throughput, and a line for each epoch."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeRemainingColumn

console = Console(stderr=True, highlight=False, markup=False, soft_wrap=True)

_SHOWN = {
    "loss": "loss {:.3f}",
    "test_accuracy": "test {:.2f}%",
    "imagenet_accuracy": "imagenet {:.2f}%",
    "kept": "kept {:,}",
    "selection_f1": "F1 {:.1f}%",
    "relabelled": "relabelled {:,}",
    "pseudo_labelled": "pseudo-labelled {:.0f}%",
    "samples_per_second": "{:,.0f} samples/s",
}


def show_epoch(figures: dict[str, float], epochs: int) -> None:
    parts = [text.format(figures[key]) for key, text in _SHOWN.items() if key in figures]
    console.print(f"epoch {figures['epoch']:>{len(str(epochs))}}/{epochs}  " + "  ".join(parts))


@contextmanager
def bar(done: int, epochs: int, shown: bool) -> Iterator[Callable[[float, int], None]]:
    """Yields the callback for each step."""
    columns = TextColumn("{task.description}"), BarColumn(), TimeRemainingColumn()
    hidden = not (shown and console.is_terminal)
    with Progress(*columns, console=console, transient=True, disable=hidden) as progress:
        task = progress.add_task("starting", total=epochs, completed=done)
        started, samples = time.perf_counter(), 0

        def on_step(now: float, count: int) -> None:
            nonlocal samples
            samples += count
            speed = samples / (time.perf_counter() - started)
            text = f"epoch {now:.2f}/{epochs}  {speed:,.0f} samples/s overall"
            progress.update(task, completed=now, description=text)

        yield on_step
