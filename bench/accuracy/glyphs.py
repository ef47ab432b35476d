"""Real data with 20,902 classes: the CJK Unified Ideographs in 14 free typefaces, at 32 x 32."""

from pathlib import Path

import click
import numpy as np
from PIL import Image, ImageDraw, ImageFont

CLASSES = 20_902
_FIRST = 0x4E00
_PACKAGES = (
    "fonts-arphic-ukai fonts-arphic-uming fonts-babelstone-han fonts-cns11643-kai "
    "fonts-cns11643-sung fonts-hanazono fonts-lxgw-wenkai fonts-noto-cjk fonts-wqy-microhei "
    "fonts-wqy-zenhei"
)
_TYPEFACES = {
    "train": (
        *(
            f"Noto{kind}CJK-{weight}.ttc"
            for kind in ("Sans", "Serif")
            for weight in ("Regular", "Bold")
        ),
        *("ukai.ttc", "uming.ttc", "BabelStoneHan.ttf", "TW-Sung-98_1.ttf", "HanaMinA.ttf"),
        *("LXGWWenKai-Bold.ttf", "LXGWWenKai-Light.ttf", "wqy-microhei.ttc"),
    ),
    "test": ("TW-Kai-98_1.ttf", "wqy-zenhei.ttc"),
}


def picture(font: ImageFont.FreeTypeFont, code: int) -> bytes | None:
    """The character, centred in a square with a small border; None if it has no ink."""
    canvas = Image.new("L", (64, 64))
    ImageDraw.Draw(canvas).text((32, 32), chr(code), fill=255, font=font, anchor="mm")
    if (box := canvas.getbbox()) is None:
        return None
    low, high = np.array(box[:2]), np.array(box[2:])
    middle, reach = (low + high) / 2, (high - low).max() / 2 + 2
    square = canvas.crop((*(middle - reach), *(middle + reach)))
    return square.resize((32, 32), Image.Resampling.BILINEAR).tobytes()


def build(fonts: Path, output: Path) -> None:
    """Write an .npz that `student-ext train` reads too."""
    files = {path.name: path for path in fonts.rglob("*.tt[cf]")}
    if absent := [name for names in _TYPEFACES.values() for name in names if name not in files]:
        raise click.ClickException(
            f"{fonts} lacks {', '.join(absent)}. On Debian or Ubuntu: apt install {_PACKAGES}"
        )
    arrays: dict = {}
    for split, names in _TYPEFACES.items():
        pictures, labels = [], []
        for name in names:
            font = ImageFont.truetype(files[name], 44)
            stand_in = picture(font, 0x10FF00)  # what it shows for a character that it lacks
            for label in range(CLASSES):
                if (drawn := picture(font, _FIRST + label)) not in (None, stand_in):
                    pictures.append(drawn)
                    labels.append(label)
        arrays[f"x_{split}"] = np.array(pictures, "V1024").view(np.uint8).reshape(-1, 32, 32)
        arrays[f"y_{split}"] = np.array(labels)
    partial = output.with_suffix(".part.npz")
    np.savez(partial, **arrays)
    partial.replace(output)
