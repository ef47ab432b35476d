"""The page on which labels get fixed: one HTML file, with nothing to fetch."""

from __future__ import annotations

import base64
import hashlib
import io
import math
import os
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from importlib.resources import files
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from jinja2 import Environment, StrictUndefined

from student_ext.data import UnreadableImage, replacing
from student_ext.data.files import FORMULA

from .decisions import DROP, spare_copies, written
from .findings import Findings

if TYPE_CHECKING:
    from PIL.Image import Image

_SAMPLES, _CLASSES, _PAIRS, _CHARACTERS = 50_000, 200, 20, 2000  # the most that the page shows
_DOUBTFUL = 100, 2000  # the fewest and the most
_SIDES = 96, 192  # of a thumbnail, the least and the most
_PIXELS = 5000 * 192**2  # of all thumbnails, while their side allows it
_TITLES = {
    "flagged": "All flagged",
    "wrong": "Wrong labels",
    "duplicates": "Near-duplicates",
    "outliers": "Samples of no class",
    "unreadable": "Unreadable pictures",
    "unlabelled": "Unlabelled samples",
    "doubtful": "The next doubtful labels",
}


def write_report(
    issues: Findings,
    path: Path,
    table: str,
    image: Callable[[int], Image] | None,
    text: Callable[[int], str] | None,
) -> None:
    kinds = _kinds(issues)
    shown = _within_limit(kinds)
    for views in (kinds, shown):
        views["flagged"] = [*dict.fromkeys(chain(*(views[k] for k in list(_TITLES)[1:5])))]
    rows = [*dict.fromkeys(chain(*shown.values()))]
    samples = _samples(issues, rows, kinds)
    if image:
        side = int(np.clip(math.sqrt(_PIXELS / max(len(rows), 1)), *_SIDES))
        with ThreadPoolExecutor(min(8, os.cpu_count() or 1)) as pool:
            pictures = pool.map(partial(_thumbnail, image, side), rows)
            samples = [s | {"picture": p} for s, p in zip(samples, pictures, strict=True)]
    elif text:
        samples = [s | {"text": _shortened(text(s["position"]))} for s in samples]
    index = {row: n for n, row in enumerate(rows)}
    data = {
        "key": f"student-ext/{_fingerprint(issues)}",
        "file": f"{Path(table).stem}.decisions.csv",
        "formula": FORMULA.replace(r"\Z", "$"),
        "repeats": issues.ids_repeat(),
        "classes": list(map(written, issues.classes)),
        "samples": samples,
        "views": {
            kind: {
                "title": title,
                "total": len(kinds[kind]),
                "samples": [*map(index.get, shown[kind])],
            }
            for kind, title in _TITLES.items()
            if kinds[kind] or kind == "flagged"
        },
    }
    html, style, script = (
        files(__package__).joinpath(f"page/page.{kind}").read_text("utf-8")
        for kind in ("html", "css", "js")
    )
    environment = Environment(autoescape=True, undefined=StrictUndefined, trim_blocks=True)
    environment.filters["number"] = "{:,}".format
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    page = environment.from_string(html).render(
        headline=issues.summary().splitlines()[0],
        table=table,
        class_count=np.count_nonzero(np.unique(issues.given_label) >= 0),
        classes=_noise_by_class(issues),
        pairs=_confused_pairs(issues),
        data=data,
        style=style,
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )
    with replacing(path) as file:
        file.write(page)


def _groups(issues: Findings) -> np.ndarray:
    groups = issues.near_duplicate_group
    return np.full(len(issues.ids), -1) if groups is None else groups


def _kinds(issues: Findings) -> dict[str, list[int]]:
    """The positions of each kind's samples, the most pressing first."""
    order, groups = issues.worst_first(), _groups(issues)

    def ranked(flags: np.ndarray | None, key: np.ndarray | None = None) -> list[int]:
        rows = order[:0] if flags is None else order[flags[order]]
        return (rows if key is None else rows[np.argsort(key[rows], kind="stable")]).tolist()

    doubtful = ranked(~issues.is_label_issue & ~np.isnan(issues.label_quality))
    return {
        "wrong": ranked(issues.is_label_issue),
        "duplicates": ranked(groups >= 0, groups),
        "outliers": ranked(issues.is_outlier_issue, issues.outlier_score),
        "unreadable": ranked(issues.is_unreadable),
        "unlabelled": ranked(issues.given_label < 0, issues.predicted_label),
        "doubtful": doubtful[: np.clip(issues.is_label_issue.sum() // 4, *_DOUBTFUL)],
    }


def _within_limit(kinds: dict[str, list[int]]) -> dict[str, list[int]]:
    """Small kinds stay whole, and the large ones share the room that is left."""
    shown: dict[str, list[int]] = {}
    room = _SAMPLES
    for kind in sorted(kinds, key=lambda kind: len(kinds[kind])):
        shown[kind] = kinds[kind][: room // (len(kinds) - len(shown))]
        room -= len(shown[kind])
    return shown


def _samples(
    issues: Findings, rows: list[int], kinds: dict[str, list[int]]
) -> list[dict[str, Any]]:
    given, predicted, groups = issues.given_label, issues.predicted_label, _groups(issues)
    advice = np.where(issues.is_label_issue | (given < 0), predicted, given)
    advice[kinds["outliers"] + kinds["unreadable"]] = DROP
    advice[spare_copies(groups, issues.label_quality, advice != DROP)] = DROP
    pairs = {(groups[row], given[row]) for row in kinds["duplicates"] if given[row] >= 0}
    labels_in = Counter(group for group, _ in pairs)
    words = {"wrong": "wrong label", "outliers": "no class", "unreadable": "unreadable"}
    members = {word: set(kinds[kind]) for kind, word in words.items()}

    def tags(row: int) -> list[str]:
        found = [word for word, flagged in members.items() if row in flagged]
        if (group := groups[row]) >= 0:
            found += [f"duplicate {group}", *["labels conflict"] * (labels_in[group] > 1)]
        quality = issues.label_quality[row]
        return found if math.isnan(quality) else [*found, f"quality {quality:.2f}"]

    return [
        {
            "position": row,
            "id": written(issues.ids[row]),
            "given": int(given[row]),
            "suggested": int(predicted[row]) if predicted[row] != given[row] else -1,
            "advice": int(advice[row]),
            "group": int(groups[row]),
            "tags": tags(row),
        }
        for row in rows
    ]


def _fingerprint(issues: Findings) -> str:
    """Stored decisions belong to these samples and labels, whichever audit shows them."""
    digest = hashlib.sha256(issues.given_label.tobytes())
    for name in chain(issues.classes, issues.ids):
        digest.update(f"{written(name)}\0".encode())
    return digest.hexdigest()[:24]


def _noise_by_class(issues: Findings) -> list[dict[str, Any]]:
    sizes = np.bincount(issues.given_label[issues.given_label >= 0])
    flagged = np.bincount(issues.given_label[issues.is_label_issue], minlength=len(sizes))
    shares = flagged / np.maximum(sizes, 1)
    noisiest = [k for k in np.lexsort((-sizes, -shares)) if sizes[k]][:_CLASSES]
    return [
        {"name": issues.classes[k], "size": sizes[k], "flagged": flagged[k], "share": shares[k]}
        for k in noisiest
    ]


def _confused_pairs(issues: Findings) -> list[dict[str, Any]]:
    rows = issues.is_label_issue
    pairs = Counter(zip(issues.given_label[rows], issues.predicted_label[rows], strict=True))
    return [
        {"given": issues.classes[given], "suggested": issues.classes[suggested], "count": count}
        for (given, suggested), count in pairs.most_common(_PAIRS)
    ]


def _shortened(text: str) -> str:
    return text[:_CHARACTERS] + "…" * (len(text) > _CHARACTERS)


def _thumbnail(image: Callable[[int], Image], side: int, row: int) -> str | None:
    try:
        picture = image(row).convert("RGB")
    except UnreadableImage:
        return None
    picture.thumbnail((side, side))
    # Tiny pictures are enlarged on the page, where JPEG's blocks would show.
    options: Any = {"quality": 95, "subsampling": 0} if max(picture.size) <= 64 else {}
    picture.save(buffer := io.BytesIO(), "jpeg", optimize=True, **options)
    return base64.b64encode(buffer.getvalue()).decode()
