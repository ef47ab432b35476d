"""Progress on standard error: a bar in a terminal, and a line now and then in a log."""

from __future__ import annotations

import sys
import time
from collections.abc import Iterator

_SILENCE = 10  # seconds


def counted(steps: range, title: str) -> Iterator[int]:
    """The numbers of `steps`, shown as a count from 0 to its stop."""
    from tqdm import tqdm

    live, start = sys.stderr.isatty(), time.monotonic()
    last = start
    with tqdm(desc=title, total=steps.stop, disable=not live) as bar:
        for step in steps:
            yield step
            done, now = min(step + steps.step, steps.stop), time.monotonic()
            bar.update(done - step)
            if not live and (now - last > _SILENCE or done == steps.stop):
                print(tqdm.format_meter(done, steps.stop, now - start, 0, title), file=sys.stderr)
                last = now
