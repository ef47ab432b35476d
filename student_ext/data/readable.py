"""Finding the files that hold no picture."""

from __future__ import annotations

from concurrent.futures import ThreadPoolExecutor

import numpy as np

from .split import Split, UnreadableImage

_BATCH = 256  # files a task; a future for each of millions of files would not fit


def drop_unreadable(split: Split, workers: int = 4) -> tuple[Split, list[tuple[str, str]]]:
    """The samples whose images decode, and the id of each other one with the reason."""
    if split.array is not None:
        return split, []

    def check(start: int) -> list[tuple[int, str]]:
        failures = []
        for row in range(start, min(start + _BATCH, len(split))):
            try:
                split.image(row)
            except UnreadableImage as error:
                reason = str(error).removeprefix(f"{split.root / str(split.ids[row])}: ")
                failures.append((row, reason))
        return failures

    with ThreadPoolExecutor(max(1, workers)) as pool:
        failed = [entry for part in pool.map(check, range(0, len(split), _BATCH)) for entry in part]
    if not failed:
        return split, []
    keep = np.ones(len(split), bool)
    keep[[row for row, _ in failed]] = False
    return split.subset(keep), [(str(split.ids[row]), reason) for row, reason in failed]
