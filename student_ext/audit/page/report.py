"""This module chooses the samples for the page, and assembles the page from its parts."""

from __future__ import annotations

import base64
import hashlib
import math
from collections import Counter
from collections.abc import Sequence
from importlib.resources import files
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
from jinja2 import Environment, StrictUndefined

from student_ext.data import replacing
from student_ext.data.files import FORMULA

from ..findings import Findings
from ..identity import PATTERN, written
from ..source import clean_command
from .previews import Previews, shares

_SAMPLES, _CLASSES, _PAIRS = 50_000, 200, 20  # the most that the page shows
_DOUBTFUL = 100, 2000  # the fewest and the most
# Each script uses only those before it.
_SCRIPTS = "audit identity journal decisions files chooser cards view commands"
_TITLES = {
    "flagged": "All flagged",
    "wrong": "Wrong labels",
    "duplicates": "Near-duplicates",
    "leaks": "Copied in a test set",
    "outliers": "Samples of no class",
    "unreadable": "Unreadable pictures",
    "unlabelled": "Unlabelled samples",
    "doubtful": "The next doubtful labels",
}


def write_report(
    issues: Findings, path: Path, table: Path, previews: Previews, source: Sequence[str]
) -> None:
    """Write the page to `path`. `source` holds the arguments with which `clean` reads the data."""
    decisions = table.with_suffix(".decisions.csv")
    folder = files(__package__)
    scripts = [(folder / f"scripts/{name}.js").read_text("utf-8") for name in _SCRIPTS.split()]
    environment = Environment(autoescape=True, undefined=StrictUndefined, trim_blocks=True)
    environment.filters["number"] = "{:,}".format
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":"), "ensure_ascii": False}
    page = environment.from_string((folder / "page.html").read_text("utf-8")).generate(
        summary=issues.summary().splitlines(),
        table=table.name,
        commands=[clean_command(source, [decisions]), clean_command(source, [decisions, table])],
        class_count=np.count_nonzero(np.unique(issues.given_label) >= 0),
        classes=_noise_by_class(issues),
        pairs=_confused_pairs(issues),
        data={"file": decisions.name, **_cards(issues, previews), **_identity(issues)},
        style=(folder / "page.css").read_text("utf-8"),
        scripts=scripts,
        hashes=[base64.b64encode(hashlib.sha256(s.encode()).digest()).decode() for s in scripts],
    )
    with replacing(path) as file:
        file.writelines(page)


def _cards(issues: Findings, previews: Previews) -> dict[str, Any]:
    """Return the samples that the page shows, its views of them, and the groups of duplicates."""
    kinds, groups = _kinds(issues), _groups(issues)
    limits = shares([len(rows) for rows in kinds.values()], _SAMPLES)
    shown = {kind: kinds[kind][:limit] for kind, limit in zip(kinds, limits, strict=True)}
    flags = [kind for kind in kinds if kind not in ("unlabelled", "doubtful")]
    for views in (kinds, shown):
        views["flagged"] = [*dict.fromkeys(chain(*(views[kind] for kind in flags)))]
    # Of a group, `clean` keeps the best label, and the page advises to keep the first.
    rows = np.unique(np.fromiter(chain(*shown.values()), np.int64))
    rows = rows[np.argsort(-issues.label_quality[rows], kind="stable")].tolist()
    index = {row: n for n, row in enumerate(rows)}
    leaks = _leaks(issues, rows, previews)
    parts = zip(rows, _samples(issues, rows, kinds), previews(rows), strict=True)
    return {
        "classes": list(map(written, issues.classes)),
        "samples": [sample | preview | leaks.get(row, {}) for row, sample, preview in parts],
        "groupSizes": np.bincount(groups[groups >= 0]).tolist(),
        "views": [
            {
                "kind": kind,
                "title": title,
                "total": len(kinds[kind]),
                "samples": [index[row] for row in shown[kind]],
            }
            for kind, title in _TITLES.items()
            if kinds[kind] or kind == "flagged"
        ],
    }


def _groups(issues: Findings) -> np.ndarray:
    groups = issues.near_duplicate_group
    return np.full(len(issues.ids), -1) if groups is None else groups


def _kinds(issues: Findings) -> dict[str, list[int]]:
    """Return the positions of each kind's samples, the most pressing first."""
    order, groups = issues.worst_first(), _groups(issues)

    def ranked(flags: np.ndarray | None, key: np.ndarray | None = None) -> list[int]:
        rows = order[:0] if flags is None else order[flags[order]]
        return (rows if key is None else rows[np.argsort(key[rows], kind="stable")]).tolist()

    doubtful = ranked(~issues.is_label_issue & ~np.isnan(issues.label_quality))
    return {
        "wrong": ranked(issues.is_label_issue),
        "duplicates": ranked(groups >= 0, groups),
        "leaks": ranked(None if issues.test_copies is None else issues.test_copies.astype(bool)),
        "outliers": ranked(issues.is_outlier_issue, issues.outlier_score),
        "unreadable": ranked(issues.is_unreadable),
        "unlabelled": ranked(issues.given_label < 0, issues.predicted_label),
        "doubtful": doubtful[: np.clip(issues.is_label_issue.sum() // 4, *_DOUBTFUL)],
    }


def _samples(
    issues: Findings, rows: list[int], kinds: dict[str, list[int]]
) -> list[dict[str, Any]]:
    given, predicted, groups = issues.given_label, issues.predicted_label, _groups(issues)
    advice = np.where((issues.is_label_issue | (given < 0)) & (predicted >= 0), "relabel", "keep")
    advice[kinds["outliers"] + kinds["unreadable"]] = "drop"
    words = {"wrong": "wrong label", "outliers": "no class", "unreadable": "unreadable"}
    members = {word: set(kinds[kind]) for kind, word in words.items()}

    def tags(row: int) -> list[str]:
        found = [word for word, flagged in members.items() if row in flagged]
        quality = issues.label_quality[row]
        return found if math.isnan(quality) else [*found, f"quality {quality:.2f}"]

    return [
        {
            "position": row,
            "id": written(issues.ids[row]),
            "fingerprint": issues.fingerprints[row] if issues.fingerprints else "",
            "given": int(given[row]),
            "suggested": int(predicted[row]) if predicted[row] != given[row] else -1,
            "advice": str(advice[row]),
            "group": int(groups[row]),
            "tags": tags(row),
        }
        for row in rows
    ]


def _leaks(issues: Findings, rows: list[int], previews: Previews) -> dict[int, dict[str, Any]]:
    """Return the first copy that each of these samples has in a test set, and their number."""
    every = issues.test_copies
    copies = {row: every[row] for row in rows if every is not None and every[row]}
    shown = previews.of_tests({names[0] for names in copies.values()})
    return {
        row: {"leak": {"id": written(names[0]), "count": len(names), **shown.get(names[0], {})}}
        for row, names in copies.items()
    }


def _identity(issues: Findings) -> dict[str, Any]:
    """Return what the page needs to tell this data's decisions from those on other data."""
    prints = issues.fingerprints
    # Without fingerprints, only the scores tell two data sets of the same ids and labels apart.
    scope = hashlib.sha256((prints.hashes if prints else issues.label_quality).tobytes())
    scope.update(issues.given_label.tobytes())
    for name in chain(issues.classes, issues.ids):
        scope.update(f"{written(name)}\0".encode())
    hashes = np.unique(prints.hashes if prints else []).astype(">u8")
    return {
        "scope": scope.hexdigest()[:24],
        "letter": prints.letter if prints else "",
        "hashes": base64.b64encode(hashes.tobytes()).decode(),
        "numbered": prints.numbered if prints else isinstance(issues.ids[0], np.integer),
        "repeats": issues.ids_repeat(),
        "fingerprint": PATTERN,
        "formula": FORMULA.replace(r"\Z", "$"),
    }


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
