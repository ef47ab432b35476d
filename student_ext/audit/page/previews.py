"""A card shows its sample as a thumbnail with the picture's size, or as a text."""

from __future__ import annotations

import base64
import io
import math
import os
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from student_ext.data import Split, UnreadableImage

if TYPE_CHECKING:
    from PIL.Image import Image

_SIDES = 96, 192  # of a thumbnail, the least and the most
_PIXELS = 5000 * 192**2  # of all thumbnails, while their side allows it
_CHARACTERS = 100_000_000  # of all texts; a browser cannot hold a much longer string


@dataclass(frozen=True)
class Previews:
    """Each function takes a sample's position. `file` gives a picture's bytes as stored."""

    image: Callable[[int], Image] | None = None
    text: Callable[[int], str] | None = None
    file: Callable[[int], bytes] | None = None
    tests: Mapping[str, Split] = field(default_factory=dict)

    @staticmethod
    def of(samples: Split, tests: Mapping[str, Split]) -> Previews:
        image = samples.image if samples.has_images else None
        text = None if samples.texts is None else samples.texts.__getitem__
        file = samples.blob if image and samples.array is None else None
        return Previews(image, text, file, tests)

    def of_tests(self, names: set[str]) -> dict[str, dict[str, Any]]:
        """Return the previews and the labels of the test samples that are named as SPLIT:ID."""
        found: dict[str, dict[str, Any]] = {}
        for part, split in self.tests.items():
            rows = [row for row, id in enumerate(split.ids) if f"{part}:{id}" in names]
            for row, preview in zip(rows, Previews.of(split, {})(rows), strict=True):
                found[f"{part}:{split.ids[row]}"] = preview | {"given": int(split.labels[row])}
        return found

    def __call__(self, rows: list[int]) -> list[dict[str, Any]]:
        if self.image:
            side = int(np.clip(math.sqrt(_PIXELS / max(len(rows), 1)), *_SIDES))
            with ThreadPoolExecutor(min(8, os.cpu_count() or 1)) as pool:
                return list(pool.map(partial(self._picture, side), rows))
        return _texts(self.text, rows) if self.text else [{} for _ in rows]

    def _picture(self, side: int, row: int) -> dict[str, Any]:
        from student_ext.data.images import undecoded

        assert self.image
        try:
            picture = self.image(row).convert("RGB")
        except UnreadableImage:
            return {"picture": None}
        size = "{} × {}".format(*picture.size)
        if self.file:  # a very large picture is decoded smaller than it is
            stored = undecoded(blob := self.file(row))
            sides = sorted(stored.size, reverse=picture.width > picture.height)
            size = "{} × {}, {:,.1f} kB {}".format(*sides, len(blob) / 1000, stored.format)
        picture.thumbnail((side, side))
        # Tiny pictures are enlarged on the page, where JPEG's blocks would show.
        options: Any = {"quality": 95, "subsampling": 0} if max(picture.size) <= 64 else {}
        picture.save(buffer := io.BytesIO(), "jpeg", optimize=True, **options)
        return {"picture": base64.b64encode(buffer.getvalue()).decode(), "size": size}


def _texts(text: Callable[[int], str], rows: list[int]) -> list[dict[str, Any]]:
    lengths = [len(text(row)) for row in rows]
    return [
        {"text": text(row)[:shown], "size": f"{length:,} characters", "cut": length - shown}
        for row, length, shown in zip(rows, lengths, shares(lengths, _CHARACTERS), strict=True)
    ]


def shares(sizes: list[int], room: int) -> list[int]:
    """Divide `room` so that small sizes stay whole, and the large ones share what is left."""
    granted = [0] * len(sizes)
    for done, n in enumerate(sorted(range(len(sizes)), key=sizes.__getitem__)):
        granted[n] = min(sizes[n], room // (len(sizes) - done))
        room -= granted[n]
    return granted
