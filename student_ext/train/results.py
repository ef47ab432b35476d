"""The files that a finished run leaves."""

from __future__ import annotations

from copy import deepcopy
from pathlib import Path
from typing import Any

import numpy as np
import torch

from student_ext.calibration import calibration_error
from student_ext.data.files import write_csv

from . import rundir
from .gradcam import draw_grad_cam
from .progress import console
from .published import published
from .trainer import Figures, Trainer

_POINTS, _DISTANCES, _HELD_OUT = 1000, 5000, 10_000  # the samples behind each figure


def write_epochs(history: list[Figures], output: Path) -> None:
    columns = list(dict.fromkeys(key for figures in history for key in figures))
    rows = ([figures.get(key, "") for key in columns] for figures in history)
    write_csv(output / "epochs.csv", columns, rows)


@torch.no_grad()
def write_results(trainer: Trainer, output: Path, plots: bool) -> dict[str, Any]:
    """Write everything, and `metrics.json` last: a run that has it is complete."""
    data, settings = trainer.data, trainer.settings
    metrics: dict[str, Any] = {
        "test_accuracy": None,
        "test_top5": None,
        **trainer.history[-1],
        "backend": trainer.network.backend,
        "train_size": len(data.train),
        "unreadable": _list_unreadable(trainer, output),
    }
    if data.train.clean_labels is not None:
        metrics["noise_rate"] = 100 * float((data.train.labels != data.train.clean_labels).mean())
    if figure := published(settings, data, trainer.world.size):
        metrics["published"] = figure
    write_epochs(trainer.history, output)
    if trainer.scores:
        issues = trainer.scores.issues(data.classes, ids=data.train.ids)
        image = data.train.image if data.train.has_images else None
        issues.save(output / "label_issues.csv", image=image)
        metrics["label_issues"] = int(issues.is_label_issue.sum())
        console.print(issues.summary() + (f"; see {output / 'label_issues.html'}" if plots else ""))
    if settings.head == "student" and "test" in data.tests:
        metrics["calibration_error"] = _calibration(trainer)
    if plots:
        _draw(trainer, output)
    rundir.write_json(output / rundir.METRICS, metrics)
    return metrics


def _list_unreadable(trainer: Trainer, output: Path) -> int:
    rows = [
        (name, str(feed.split.ids[row]), reason)
        for name, feed in trainer.feeds.items()
        for row, reason in sorted(feed.unreadable.items())
    ]
    if rows:
        write_csv(output / "unreadable.csv", ("split", "id", "reason"), rows)
        console.print(f"unreadable images left out: {len(rows):,}; see {output / 'unreadable.csv'}")
    return len(rows)


def _calibration(trainer: Trainer) -> dict[str, float] | None:
    """Calibration errors in percent on half of the test set; the other half is held out."""
    _, features, labels = trainer.probe("test", _HELD_OUT)
    if len(labels) < 2:
        return None
    head = deepcopy(trainer.network.predictor)  # the saved head never sees test labels

    def error() -> float:
        confidence, predicted = (best[:, 0] for best in head.topk(features[1::2], 1))
        return 100 * calibration_error(confidence, predicted == labels[1::2])

    as_saved = error()
    head.temperature.fill_(1)
    raw = error()
    head.calibrate(features[::2], labels[::2])
    return {"no_temperature": raw, "as_saved": as_saved, "held_out_temperature": error()}


def _draw(trainer: Trainer, output: Path) -> None:
    from . import plots

    split, head, classes = trainer.data.train, trainer.network.predictor, trainer.data.classes
    truth = split.labels if split.clean_labels is None else split.clean_labels
    wrong = truth != split.labels
    right_share = None if split.clean_labels is None else 1 - float(wrong.mean())
    plots.accuracy(trainer.history, right_share, output / "accuracy.png")

    largest = np.argsort(-np.bincount(truth), kind="stable")[:10]
    rows, features, _ = trainer.probe("train", _POINTS, np.flatnonzero(np.isin(truth, largest)))
    if len(rows) > 1:
        points = features.cpu().numpy()
        plots.features(points, truth[rows], wrong[rows], classes, output / "features.png")

    if hasattr(head, "center_distance"):
        rows, features, labels = trainer.probe("train", _DISTANCES)
        values = head.center_distance(features, labels).cpu().numpy()
        plots.distances(values, wrong[rows], output / "center_distances.png")

    if trainer.inputs.images:
        feed = trainer.feeds.get("test", trainer.feeds["train"])
        chosen = np.random.default_rng(0).permutation(len(feed.split))[:8]
        for _, x in feed.readable_batches(chosen, len(chosen)):
            draw_grad_cam(trainer.network, x, classes, output / "gradcam.png")
