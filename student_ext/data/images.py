"""Images as the web serves them, turned into plain 8-bit pictures."""

from __future__ import annotations

import io
from contextlib import suppress
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from .errors import UnreadableImage

# Files are read by content, whatever their suffix. PostScript is left out: it is a program.
_FORMATS = ("JPEG", "PNG", "GIF", "BMP", "TIFF", "WEBP", "PPM", "JPEG2000", "AVIF")
_JPEG_END = b"\xff\xd9"
_MOST_LOST = 0.1  # of the rows of a JPEG file that was cut short


def read_image(path: str | Path) -> Image.Image:
    """The picture in a file as upright RGB, with transparent parts on white."""
    try:
        with Image.open(path, formats=_FORMATS) as opened:
            image = _decoded(opened, Path(path))
        # Broken EXIF data is common, and no reason to lose the picture.
        with suppress(Exception):
            ImageOps.exif_transpose(image, in_place=True)
        return _rgb(image)
    except UnidentifiedImageError as error:
        raise UnreadableImage(f"{path}: not an image, or in an unknown format") from error
    except Exception as error:  # Pillow's decoders raise many types
        raise UnreadableImage(f"{path}: {getattr(error, 'strerror', None) or error}") from error


def _decoded(image: Image.Image, path: Path) -> Image.Image:
    # Pillow's LOAD_TRUNCATED_IMAGES is global, and would pass a blank picture as a good one.
    try:
        image.load()
    except OSError:
        if image.format != "JPEG":
            raise
        image = Image.open(io.BytesIO(path.read_bytes() + _JPEG_END))
        rows = np.asarray(image).reshape(image.height, -1)
        lost = ((rows == 127) | (rows == 128)).all(1)  # the decoder fills with mid grey
        if lost.mean() > _MOST_LOST:
            raise
    return image


def _rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith(("I", "F")):
        # Pillow's own conversion clips these at 255, which turns a 16-bit picture white.
        values = np.nan_to_num(np.asarray(image, np.float32))
        white = (
            1 if image.mode == "F" and values.max() <= 1 else 255 if image.mode == "F" else 65535
        )
        image = Image.fromarray((values * (255 / white)).round().clip(0, 255).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")
