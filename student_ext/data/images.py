"""Images as the web serves them, turned into plain 8-bit pictures."""

import io
import re
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from PIL import ExifTags, Image, ImageOps, ImageStat
from PIL.TiffImagePlugin import BITSPERSAMPLE, PLANAR_CONFIGURATION, SAMPLEFORMAT

from .errors import UnreadableImage, is_out_of_memory
from .pixels import black_and_white, to_bytes

# Files are read by content, whatever their suffix. PostScript is left out: it is a program.
_FORMATS = ("JPEG", "PNG", "GIF", "BMP", "TIFF", "WEBP", "PPM", "JPEG2000", "AVIF")
_JPEG_END = b"\xff\xd9"
_MOST_LOST = 0.1  # of the rows of a JPEG file that was cut short
_MOST_PIXELS = 500_000_000
_ENOUGH = 2048  # pixels a side: a JPEG file of twice that or more is decoded smaller
_THINNEST = 32  # a sliver would take gigabytes once its short side is scaled up
_LIGHT = 192  # what is lighter would vanish on white
_HEADROOM = 1 << 30  # bytes
_WHITES = (1, 255, 4095, 65535)
_LOCK = threading.Lock()
_earlier_limits: list[int | None] = []  # a stack, so the last reader to leave restores the user's


def read_image(path: str | Path, read: Callable[[], bytes] | None = None) -> Image.Image:
    """The picture in a file, or in the bytes that `read` returns for it, as upright RGB."""
    try:
        return upright_rgb(_decoded((read or Path(path).read_bytes)()))
    except Exception as error:  # Pillow's decoders raise many types
        if _may_lack_memory(error):
            raise MemoryError(f"cannot decode {path}") from error
        raise UnreadableImage(f"{path}: {getattr(error, 'strerror', None) or error}") from error


def _may_lack_memory(error: Exception) -> bool:
    """Decoders report a failed allocation as a broken file, so try whether there is room."""
    if isinstance(error, FileNotFoundError):
        return False
    try:
        np.empty(_HEADROOM, np.uint8)  # never touched, so it costs nothing
    except MemoryError:
        return True
    return is_out_of_memory(error)


def upright_rgb(image: Image.Image) -> Image.Image:
    # Broken EXIF data is common, and no reason to lose the picture.
    try:
        if image.getexif().get(ExifTags.Base.Orientation, 1) != 1:  # or it would make a copy
            image = ImageOps.exif_transpose(image)
    except Exception as error:
        if is_out_of_memory(error):
            raise
    if max(image.size) <= _THINNEST * min(image.size):
        return _rgb(image)
    long = min(max(image.size), _ENOUGH)
    size = (long, long // _THINNEST)
    return _rgb(image).resize(size if image.width > image.height else size[::-1])


@contextmanager
def _own_pixel_limit() -> Iterator[None]:
    """Pillow's limit is global and lies below phones' cameras, so ours stands in during a read."""
    with _LOCK:
        _earlier_limits.append(Image.MAX_IMAGE_PIXELS)
        Image.MAX_IMAGE_PIXELS = _MOST_PIXELS
    try:
        yield
    finally:
        with _LOCK:
            Image.MAX_IMAGE_PIXELS = _earlier_limits.pop()


@_own_pixel_limit()
def undecoded(blob: bytes) -> Image.Image:
    """Return a picture whose format and size are known, and whose pixels are not yet read."""
    # Image.open would hide why a broken header cannot be read.
    Image.init()
    plugins = (Image.OPEN[name] for name in _FORMATS if name in Image.OPEN)
    opener = next((opener for opener, accepts in plugins if accepts and accepts(blob[:16])), None)
    if opener is None:
        raise OSError("not an image, or in an unknown format")
    return opener(io.BytesIO(blob), "")


def _opened(blob: bytes) -> Image.Image:
    image = undecoded(blob)
    if image.width * image.height > _MOST_PIXELS:
        raise OSError(f"over {_MOST_PIXELS:,} pixels; scale it down")
    tags = getattr(image, "tag_v2", {})
    if tags.get(PLANAR_CONFIGURATION) == 2 and tags.get(BITSPERSAMPLE, ())[1:2] == (16,):
        raise OSError("Pillow garbles 16-bit colours in separate planes; save them interleaved")
    image.draft(None, (_ENOUGH, _ENOUGH))
    return image


@_own_pixel_limit()
def _decoded(blob: bytes) -> Image.Image:
    image = _opened(blob)
    deep = re.search(r"RGB[AX]?;16[BLN]", str(getattr(image, "tile", "")[:1]))
    # Pillow's LOAD_TRUNCATED_IMAGES is global, and would pass a blank picture as a good one.
    try:
        image.load()
    except OSError:
        if image.format != "JPEG":
            raise
        image = _opened(blob + _JPEG_END)
        rows = np.asarray(image).reshape(image.height, -1)
        lost = ((rows == 127) | (rows == 128)).all(1)  # the decoder fills with mid grey
        if lost.mean() > _MOST_LOST:
            raise
    return _deep_colour(image, blob, deep[0]) if deep else image


def _deep_colour(upper: Image.Image, blob: bytes, mode: str) -> Image.Image:
    """Pillow keeps the upper byte of 16-bit colours. In the other byte order it gives the lower."""
    swapped = mode[:-1] + ("L" if mode[-1] == "B" else "B")
    lower: Any = _opened(blob)
    lower.tile = [
        tile._replace(args=swapped if tile.args == mode else (swapped, *tile.args[1:]))
        for tile in lower.tile
    ]
    pixels = np.array(upper)
    colours = 256 * pixels[..., :3].astype(np.uint16) + np.asarray(lower)[..., :3]
    pixels[..., :3] = to_bytes(colours, *black_and_white(colours, _WHITES))
    upper.paste(Image.fromarray(pixels))
    return upper


def _rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith(("I", "F")):  # Pillow's own conversion clips these at 255
        pixels = np.asarray(image)
        if image.mode == "I" and getattr(image, "tag_v2", {}).get(SAMPLEFORMAT, (1,)) == (1,):
            pixels = pixels.view(np.uint32)  # Pillow takes these as signed
        black, white = black_and_white(pixels[np.isfinite(pixels)], _WHITES)
        image = Image.fromarray(to_bytes(np.nan_to_num(pixels, nan=black), black, white))
    if image.has_transparency_data:
        image = image.convert("RGBA")
        shown = ImageStat.Stat(image.convert("L"), image.getchannel("A"))
        ground = "black" if shown.sum[0] > _LIGHT * shown.count[0] else "white"
        image = Image.alpha_composite(Image.new("RGBA", image.size, ground), image)
    return image.convert("RGB")
