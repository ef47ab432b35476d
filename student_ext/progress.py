"""A command shows its messages and its progress on standard error, and may keep them in a log."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rich.console import Console

_SILENCE = 10  # seconds without a line, at most


@cache
def console() -> Console:
    from rich.console import Console  # the command starts without the extra that has it

    return Console(stderr=True, highlight=False, markup=False, emoji=False, soft_wrap=True)


class Log:
    """A log says nothing unless it is `shown`, as that of rank 0 is."""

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
            console().print(text)
        self._last = time.monotonic()
        self._unwritten += f"{time.strftime('%Y-%m-%d %H:%M:%S')}  {text}\n"
        if self._path:
            with self._path.open("a", encoding="utf-8", errors="backslashreplace") as file:
                file.write(self._unwritten)
            self._unwritten = ""

    @property
    def is_overdue(self) -> bool:
        """Whether nothing has been said for a while."""
        return time.monotonic() - self._last > _SILENCE

    @contextmanager
    def steps(
        self, done: int, total: int, wording: str = "epoch {:.2f}/{}"
    ) -> Iterator[Callable[[float], None]]:
        """Yield a callback for how much is done. A terminal gets a bar, and a file gets lines."""
        from rich.progress import BarColumn, Progress, TextColumn, TimeRemainingColumn

        columns = TextColumn("{task.description}"), BarColumn(), TimeRemainingColumn()
        live = self.shown and console().is_terminal
        with Progress(*columns, console=console(), transient=True, disable=not live) as bar:
            task = bar.add_task("starting", total=total, completed=done)
            started = time.monotonic()

            def on_step(now: float) -> None:
                text = wording.format(now, total)
                if live:
                    bar.update(task, completed=now, description=text)
                if self.is_overdue:
                    left = (time.monotonic() - started) * (total - now) / (now - done)
                    self.say(f"{text}, {timedelta(seconds=round(left))} left", on_console=not live)

            yield on_step


def counted(steps: range, title: str) -> Iterator[int]:
    """Yield the numbers of `steps`, and show them as a count from 0 to its stop."""
    log, wording = Log(shown=True), title + ": {:,.0f}/{:,}"
    with log.steps(0, steps.stop, wording) as on_step:
        for step in steps:
            yield step
            on_step(min(step + steps.step, steps.stop))
    log.say(wording.format(steps.stop, steps.stop))
