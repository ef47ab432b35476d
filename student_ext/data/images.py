"""Images as the web serves them, turned into plain 8-bit pictures."""

from __future__ import annotations

from pathlib import Path

from PIL import Image, ImageOps

from .split import UnreadableImage


def read_image(path: str | Path) -> Image.Image:
    """The picture in a file as upright RGB, with transparent parts on white."""
    try:
        with Image.open(path) as image:
            image.load()
            return ImageOps.exif_transpose(image).convert("RGB")
    except Exception as error:
        raise UnreadableImage(f"{path}: {error}") from error
