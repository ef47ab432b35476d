"""One HTML page, with no scripts and nothing to fetch."""

from __future__ import annotations

import base64
import io
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from jinja2 import Environment, StrictUndefined

from student_ext.data import UnreadableImage
from student_ext.data.files import replacing

from .issues import LabelIssues
from .template import TEMPLATE

if TYPE_CHECKING:
    from PIL.Image import Image

_SUSPECTS, _CLASSES, _PAIRS = 300, 200, 20  # the most that the page shows
_THUMBNAIL = (192, 192)


def write_report(
    issues: LabelIssues, path: Path, table: str, image: Callable[[int], Image] | None
) -> None:
    flagged = int(issues.is_label_issue.sum())
    suspects = [
        {
            "id": issues.ids[row],
            "given": issues.classes[issues.given_label[row]],
            "suggested": issues.classes[issues.predicted_label[row]],
            "quality": issues.label_quality[row],
            "picture": image and _thumbnail(image, row),
        }
        for row in issues.worst_first()[: min(flagged, _SUSPECTS)].tolist()
    ]
    environment = Environment(autoescape=True, undefined=StrictUndefined, trim_blocks=True)
    environment.filters["number"] = "{:,}".format
    page = environment.from_string(TEMPLATE).render(
        summary=issues.summary(),
        table=table,
        flagged=flagged,
        suspects=suspects,
        pictures=image is not None,
        class_count=len(np.unique(issues.given_label)),
        classes=_noise_by_class(issues),
        pairs=_confused_pairs(issues),
    )
    with replacing(path) as file:
        file.write(page)


def _noise_by_class(issues: LabelIssues) -> list[dict[str, Any]]:
    sizes = np.bincount(issues.given_label)
    flagged = np.bincount(issues.given_label[issues.is_label_issue], minlength=len(sizes))
    shares = flagged / np.maximum(sizes, 1)
    noisiest = [k for k in np.lexsort((-sizes, -shares)) if sizes[k]][:_CLASSES]
    return [
        {"name": issues.classes[k], "size": sizes[k], "flagged": flagged[k], "share": shares[k]}
        for k in noisiest
    ]


def _confused_pairs(issues: LabelIssues) -> list[dict[str, Any]]:
    rows = issues.is_label_issue
    pairs = Counter(zip(issues.given_label[rows], issues.predicted_label[rows], strict=True))
    return [
        {"given": issues.classes[given], "suggested": issues.classes[suggested], "count": count}
        for (given, suggested), count in pairs.most_common(_PAIRS)
    ]


def _thumbnail(image: Callable[[int], Image], row: int) -> str | None:
    try:
        picture = image(row).convert("RGB")
    except UnreadableImage:
        return None
    picture.thumbnail(_THUMBNAIL)
    # Small pictures are enlarged on the page, where JPEG's blocks would show.
    kind = "png" if max(picture.size) <= 64 else "jpeg"
    picture.save(buffer := io.BytesIO(), kind, quality=85)
    return f"data:image/{kind};base64,{base64.b64encode(buffer.getvalue()).decode()}"
