"""What a run shows, on standard error and in its log: its messages, and how far it is."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeRemainingColumn

console = Console(stderr=True, highlight=False, markup=False, emoji=False, soft_wrap=True)

_SILENCE = 10  # seconds without a line, at most
_SHOWN = {
    "loss": "loss {:.3f}",
    "test_accuracy": "test {:.2f}%",
    "held_out_accuracy": "held out {:.2f}%",
    "imagenet_accuracy": "imagenet {:.2f}%",
    "kept": "kept {:,}",
    "selection_f1": "F1 {:.1f}%",
    "relabelled": "relabelled {:,}",
    "pseudo_labelled": "pseudo-labelled {:.0f}%",
    "samples_per_second": "{:,.0f} samples/s",
}


class Log:
    """Says nothing unless `shown`, as on rank 0."""

    def __init__(self, shown: bool) -> None:
        self.shown, self._last = shown, time.monotonic()
        self._path: Path | None = None
        self._unwritten = ""

    def keep_in(self, path: Path) -> None:
        """Append the lines to this file, from the first."""
        self._path = path

    def say(self, text: str, on_console: bool = True) -> None:
        if not self.shown:
            return
        if on_console:
            console.print(text)
        self._last = time.monotonic()
        self._unwritten += f"{time.strftime('%Y-%m-%d %H:%M:%S')}  {text}\n"
        if self._path:
            with self._path.open("a", encoding="utf-8", errors="backslashreplace") as file:
                file.write(self._unwritten)
            self._unwritten = ""

    def epoch(self, figures: dict[str, float], epochs: int) -> None:
        parts = [text.format(figures[key]) for key, text in _SHOWN.items() if key in figures]
        self.say(f"epoch {figures['epoch']:>{len(str(epochs))}}/{epochs}  " + "  ".join(parts))

    @contextmanager
    def steps(
        self, done: int, total: int, wording: str = "epoch {:.2f}/{}"
    ) -> Iterator[Callable[[float], None]]:
        """Yields a callback for how much is done. A terminal gets a bar, and a file gets lines."""
        columns = TextColumn("{task.description}"), BarColumn(), TimeRemainingColumn()
        live = self.shown and console.is_terminal
        with Progress(*columns, console=console, transient=True, disable=not live) as bar:
            task = bar.add_task("starting", total=total, completed=done)
            started = time.monotonic()

            def on_step(now: float) -> None:
                text = wording.format(now, total)
                if live:
                    bar.update(task, completed=now, description=text)
                if time.monotonic() - self._last > _SILENCE:
                    left = (time.monotonic() - started) * (total - now) / (now - done)
                    self.say(f"{text}, {timedelta(seconds=round(left))} left", on_console=not live)

            yield on_step
