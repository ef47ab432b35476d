"""The `student-ext audit` command."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import click
import numpy as np

from student_ext.data import Split
from student_ext.data.lists import locate
from student_ext.data.strings import Strings

from .embeddings import EPOCHS, find_label_issues
from .issues import LabelIssues, report_path

_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)
_NEAR_CHANCE = 0.8  # of the disagreement that shuffled labels would have


@click.command(context_settings={"show_default": True})
@click.argument("features", type=_FILE)
@click.argument("labels", type=_FILE)
@click.option(
    "--output",
    "-o",
    type=click.Path(dir_okay=False, path_type=Path),
    default="label_issues.csv",
    help="The table to write. The HTML report goes beside it.",
)
@click.option("--label-column", help="The column of LABELS to check, if it has an unusual name.")
@click.option(
    "--images",
    type=click.Path(exists=True, file_okay=False, path_type=Path),
    help="Where the report finds its pictures, if the ids are paths.  [default: beside LABELS]",
)
@click.option("--epochs", type=click.IntRange(1), default=EPOCHS)
@click.option("--seed", type=int, default=0)
@click.option("--device", type=click.Choice(["cpu", "cuda"]), help="[default: cuda if present]")
def audit(features: Path, labels: Path, output: Path, images: Path | None, **options: Any) -> None:
    """Find wrong labels from embeddings.

    FEATURES is a matrix [N, D] as .npy or .safetensors. LABELS has a number or a name for each
    row, in the same order, as .npy, CSV or text.
    """
    for target in (output, report_path(output)):
        if target.exists() and (target.samefile(features) or target.samefile(labels)):
            raise ValueError(f"{target} is an input, and would be overwritten: change --output")
    output.parent.mkdir(parents=True, exist_ok=True)
    issues = find_label_issues(features, labels, progress=_progress, **options)
    pictures = _pictures(issues, labels, images)
    page = issues.save(output, pictures.image if pictures else None)
    click.echo(f"{issues.summary()}\nTable:  {output}\nReport: {page}")
    if _near_chance(issues):
        click.echo(
            "Warning: the labels barely follow the features. Are the rows in the same order?",
            err=True,
        )


def _progress(epochs: range) -> Iterator[int]:
    with click.progressbar(epochs, label="Scoring", show_pos=True, file=sys.stderr) as bar:
        yield from bar


def _pictures(issues: LabelIssues, labels: Path, folder: Path | None) -> Split | None:
    if isinstance(issues.ids, Strings):
        paths, root = locate(issues.ids, labels, folder)
        if root is not None:
            return Split(paths, issues.given_label, root=root)
    if folder is not None:
        click.echo(
            f"Warning: the ids name no files in {folder}, so the report has no pictures.", err=True
        )
    return None


def _near_chance(issues: LabelIssues) -> bool:
    shares = np.bincount(issues.given_label) / len(issues.given_label)
    disagreement = np.mean(issues.predicted_label != issues.given_label)
    return bool(disagreement > _NEAR_CHANCE * (1 - shares @ shares))
