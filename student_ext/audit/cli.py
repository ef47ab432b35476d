"""This module defines the commands `student-ext audit` and `student-ext clean`."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import click
import numpy as np

from student_ext.data import (
    COLUMN_OPTIONS,
    DATASETS,
    Data,
    Split,
    check_output,
    column_options,
    load,
)
from student_ext.data.layouts.rows import locate
from student_ext.progress import counted

from .clean import Cleaning, Matcher, Policy, Verdicts
from .dataset import audit_data
from .embeddings import EPOCHS
from .inputs import load_features
from .issues import LabelIssues, report_path
from .samples import pooled
from .source import clean_command, source_arguments

_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)
_MATRICES = (".npy", ".safetensors")
_NEAR_CHANCE = 0.8  # of the disagreement that shuffled labels would have


def _data_options(command: Callable) -> Callable:
    dataset = click.option(
        "--dataset", type=click.Choice(DATASETS), help="The layout of DATA.  [default: detected]"
    )
    labels = click.option("--labels", metavar="FILE:SET", help="CIFAR-N labels for CIFAR.")
    images = click.option(
        "--images",
        type=click.Path(exists=True, file_okay=False, path_type=Path),
        help="Where the pictures are, if the ids in LABELS are paths.  [default: beside LABELS]",
    )
    return dataset(labels(column_options(images(command))))


def _read(source: Path, label_file: Path | None, options: dict[str, Any]) -> Data:
    """Load the data, say what it holds, and remove the options that this used."""
    columns = {name: options.pop(name) for name in COLUMN_OPTIONS}
    layout = {name: options.pop(name) for name in ("dataset", "labels")}
    if label_file is not None:
        if any(layout.values()):
            raise click.UsageError("--dataset and --labels are for DATA, not for FEATURES LABELS")
        data = load_features(source, label_file, **columns)
    elif options["images"]:
        raise click.UsageError("--images is for FEATURES LABELS; DATA has its own pictures")
    elif source.suffix.lower() in _MATRICES:
        raise click.UsageError(f"{source} holds no labels: name their file after it")
    else:
        data = load(source, **layout, **columns)
    click.echo(data.summary())
    if label_file is not None and data.train.array is not None:
        click.echo(f"  features: {data.train.array.shape[1]:,} columns of {source}")
    return replace(data, source=source)


@click.command(context_settings={"show_default": True})
@click.argument("source", metavar="DATA", type=click.Path(exists=True, path_type=Path))
@click.argument("label_file", metavar="[LABELS]", type=_FILE, required=False)
@click.option(
    "--output",
    "-o",
    type=click.Path(dir_okay=False, path_type=Path),
    default="label_issues.csv",
    help="The table to write. The HTML report goes beside it.",
)
@click.option("--overwrite", is_flag=True, help="Replace an earlier table and report.")
@click.option(
    "--encoder",
    metavar="NAME",
    help="A timm or sentence-transformers model, or its folder."
    "  [default: DINOv2-small; for texts, by their language]",
)
@click.option(
    "--img-size",
    type=click.IntRange(16, 2048),
    help="The side at which pictures are embedded.  [default: 224, or 112 for small ones]",
)
@click.option("--cache/--no-cache", default=True, help="Keep the embeddings for later commands.")
@_data_options
@click.option("--epochs", type=click.IntRange(1), default=EPOCHS)
@click.option("--seed", type=click.IntRange(-(2**63), 2**64 - 1), default=0, metavar="INTEGER")
@click.option("--device", type=click.Choice(["cpu", "cuda"]), help="[default: cuda if present]")
def audit(
    source: Path,
    label_file: Path | None,
    output: Path,
    overwrite: bool,
    **options: Any,
) -> None:
    """Find wrong labels, near-duplicates and samples of no class.

    DATA is anything that `train` reads: class folders, a table of paths or texts, an archive or
    shards. With LABELS, DATA is a matrix [N, D] of your own embeddings, as .npy or .safetensors,
    and LABELS has a number or a name for each row, in the same order, as .npy, CSV or text.
    """
    noisy_labels = options["labels"] and options["labels"].rsplit(":", 1)[0]
    for target in (output, report_path(output)):
        check_output(target, (source, label_file, noisy_labels), overwrite)
    arguments = source_arguments([source, label_file], options)
    data, images = _read(source, label_file, options), options.pop("images")
    output.parent.mkdir(parents=True, exist_ok=True)  # so that it fails before the work
    progress = partial(counted, title="Scoring")
    issues, samples = audit_data(data, progress=progress, log=click.echo, **options)
    shown = _pictures(samples, label_file, images)
    page = issues.save_with(shown, data.tests, output, arguments, overwrite)
    click.echo(f"{issues.summary()}\nTable:  {output}\nReport: {page}")
    click.echo(f"To apply the flags without a review: {clean_command(arguments, [output])}")
    if _near_chance(issues):
        hint = "Are the rows in the same order?" if label_file else "Try another --encoder."
        click.echo(f"Warning: the labels barely follow the features. {hint}", err=True)


def _pictures(samples: Split, labels: Path | None, folder: Path | None) -> Split:
    """Return the pictures that the ids in `labels` name, or else `samples` itself."""
    if labels and isinstance(samples.ids[0], str):
        paths, root = locate(samples.ids, labels, folder)
        if root is not None:
            return Split(paths, samples.labels, root=root)
    if folder is not None:
        click.echo(f"Warning: the ids name no files in {folder}, so it is not used.", err=True)
    return samples


def _near_chance(issues: LabelIssues) -> bool:
    judged = ~np.isnan(issues.label_quality)
    given, predicted = issues.given_label[judged], issues.predicted_label[judged]
    shares = np.bincount(given) / len(given)
    return bool(np.mean(predicted != given) > _NEAR_CHANCE * (1 - shares @ shares))


@click.command(context_settings={"show_default": True})
@click.argument("source", metavar="DATA", type=click.Path(exists=True, path_type=Path))
@click.argument("tables", metavar="TABLE...", type=_FILE, nargs=-1, required=True)
@click.option(
    "--output",
    "-o",
    type=click.Path(path_type=Path),
    required=True,
    help="A new folder, or a new file of DATA's format. Pictures can also be listed in a .csv.",
)
@click.option(
    "--wrong-labels", type=click.Choice(["drop", "relabel", "keep"]), default=Policy.wrong_labels
)
@click.option(
    "--duplicates",
    type=click.Choice(["drop", "keep"]),
    default=Policy.duplicates,
    help="`drop` leaves one of each group.",
)
@click.option("--outliers", type=click.Choice(["drop", "keep"]), default=Policy.outliers)
@click.option("--fill-unlabelled", is_flag=True, help="Give unlabelled rows the suggested label.")
@click.option("--allow-empty-classes", is_flag=True, help="Let a class lose all its samples.")
@click.option(
    "--trust-ids",
    is_flag=True,
    help="Apply a table that has row numbers and no fingerprints: no row has moved since.",
)
@_data_options
def clean(source: Path, tables: tuple[Path, ...], output: Path, **options: Any) -> None:
    """Write a cleaned copy of DATA in its own format, with a record of every change.

    DATA is what `audit` was given, even FEATURES LABELS. TABLE is the audit's table, or the
    decisions saved from its report. Given both, the flags apply wherever you have not decided.
    DATA is never changed, and nothing is overwritten.
    """
    label_file = None
    if source.suffix.lower() in _MATRICES and len(tables) > 1:
        label_file, tables = tables[0], tables[1:]
    data = _read(source, label_file, options)
    cleaning = Cleaning(data, [source, label_file] if label_file else [source], output)
    samples = pooled(data)
    shown = _pictures(samples, label_file, options.pop("images"))
    verdicts = Verdicts(tables, Matcher(shown, data.classes, source, options.pop("trust_ids")))
    click.echo(cleaning.write(samples, verdicts, Policy(**options)))
