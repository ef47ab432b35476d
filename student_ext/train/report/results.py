"""The end of a run: its temperature, its figures, and the files that it leaves."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import numpy as np
import torch

from student_ext.audit.source import source_arguments
from student_ext.calibration import calibration_error
from student_ext.data import write_csv
from student_ext.loss.options import Options
from student_ext.train.inputs import holdout
from student_ext.train.loop import pretrained
from student_ext.train.loop.temperature import (
    confidence,
    fit_through_noise,
    plain_accuracy,
    temperature_for,
)
from student_ext.train.loop.trainer import HELD_OUT, PROBE, Figures, Trainer
from student_ext.train.loop.verdicts import Verdicts, pooled
from student_ext.train.start import Run
from student_ext.train.storage import rundir

from .published import published

_WORST = 12  # classes that the log names


def write_epochs(history: list[Figures], output: Path) -> None:
    columns = list(dict.fromkeys(key for figures in history for key in figures))
    rows = ([figures.get(key, "") for key in columns] for figures in history)
    write_csv(output / "epochs.csv", columns, rows)


def finish(run: Run, plots: bool) -> None:
    """Write everything, and `metrics.json` last: a run that has it is complete.

    Every rank calls this.
    """
    trainer, data, settings = run.trainer, run.data, run.trainer.settings
    metrics: dict[str, Any] = {"test_accuracy": None, "test_top5": None, **trainer.history[-1]}
    if not trainer.verdicts:  # the last epoch ended in another process
        trainer.test()
    verdicts = dict(trainer.verdicts)
    if settings.frozen and settings.hold_out and (folds := _cross_validate(run)):
        verdicts[HELD_OUT] = pooled(folds)
        metrics |= verdicts[HELD_OUT].accuracies(HELD_OUT)
    metrics |= _calibrate(run, verdicts)
    run.save()
    if plots:
        from .plots import draw_run

        draw_run(run)

    metrics |= {"backend": trainer.network.backend, "train_size": int((~trainer.held).sum())}
    if data.train.clean_labels is not None:
        metrics["noise_rate"] = 100 * float((data.train.labels != data.train.clean_labels).mean())
    if figure := published(settings, data, trainer.world.size):
        metrics["published"] = figure

    def write() -> None:
        write_epochs(trainer.history, run.output)
        found = _list_unreadable(run) | _audit(run) | _by_class(run, verdicts)
        rundir.write_json(run.output / rundir.METRICS, metrics | found)

    trainer.world.on_main(write)


def _cross_validate(run: Run) -> list[Verdicts]:
    """The verdicts of runs like this one, each on the samples that it did not see."""
    trainer, settings, found = run.trainer, run.trainer.settings, []
    feed, classes = trainer.feeds["train"], trainer.network.classes
    for number, held in enumerate(
        holdout.folds(feed.split.labels, settings.hold_out, settings.seed)
    ):
        held[list(feed.unreadable)] = False
        if held.any():
            run.log.say(f"fold {number + 1}: training again, with {held.sum():,} samples held out")
            with run.log.steps(0, settings.epochs) as on_step:
                fold = pretrained.rehearse(settings, feed, classes, held, trainer.world, on_step)
            found.append(fold.verdicts[HELD_OUT])
    return found


def _calibrate(run: Run, verdicts: dict[str, Verdicts]) -> dict[str, Any]:
    """Set the temperature, on samples that the model has not seen if there are any.

    The test set has no part in it. A validation set's labels are taken as right, and the training
    data's are not.
    """
    trainer, classes, test = run.trainer, run.trainer.network.classes, verdicts.get("test")
    metrics: dict[str, Any] = {}
    # ImageNet's validation set, beside WebVision, is a test set too.
    name = next((name for name in verdicts if name not in ("test", "imagenet")), None)
    if name is None:
        temperature = _temperature_without_samples(trainer)
    elif name == HELD_OUT and trainer.split.clean_labels is None:
        temperature = fit_through_noise(verdicts[name], classes)
    else:
        temperature = temperature_for(plain_accuracy(verdicts[name]), verdicts[name], classes)
    trainer.network.head.temperature.fill_(temperature)
    metrics["temperature"] = temperature
    if test:
        right = torch.from_numpy(test.right)
        metrics["calibration_error"] = {
            name: 100 * calibration_error(torch.tensor(confidence(test.best, classes, t)), right)
            for name, t in (("no_temperature", 1.0), ("as_saved", temperature))
        }
    return metrics


def _temperature_without_samples(trainer: Trainer) -> float:
    """That of a run which has trained on every sample. A fit on those is biased, so comes last."""
    settings, classes = trainer.settings, trainer.network.classes
    if settings.tempered:  # it is 1, or the dial has set it
        return float(trainer.network.head.temperature)
    if (settings.head, settings.form) == ("student", "bounded"):  # it learns unsharpened densities
        return 1 / Options(steep=True).constants(classes, trainer.network.dim).sharpness
    return fit_through_noise(trainer.judge("train", trainer.probe(PROBE)), classes)


def _list_unreadable(run: Run) -> dict[str, int]:
    rows = [
        (name, str(feed.split.ids[row]), reason)
        for name, feed in run.trainer.feeds.items()
        for row, reason in sorted(feed.unreadable.items())
    ]
    if rows:
        write_csv(path := run.output / "unreadable.csv", ("split", "id", "reason"), rows)
        run.log.say(f"unreadable images left out: {len(rows):,}; see {path}")
    return {"unreadable": len(rows)}


def _audit(run: Run) -> dict[str, int]:
    if not run.trainer.scores:
        return {}
    split = run.data.train
    issues = run.trainer.scores.issues(run.data.classes, ids=split.ids)
    settings = vars(run.trainer.settings)
    source = source_arguments([settings["data"]], settings)
    page = issues.save_with(split, {}, run.output / "label_issues.csv", source, overwrite=True)
    run.log.say(f"{issues.summary()}; see {page}")
    return {"label_issues": int(issues.is_label_issue.sum())}


def _by_class(run: Run, verdicts: dict[str, Verdicts]) -> dict[str, float]:
    name = "test" if "test" in verdicts else HELD_OUT
    if name not in verdicts:
        return {}
    found, classes, trainer = verdicts[name], run.data.classes, run.trainer
    trained, tested, right = (
        np.bincount(labels, minlength=len(classes))
        for labels in (trainer.split.labels[~trainer.held], found.labels, found.labels[found.right])
    )
    accuracy = 100 * right / np.maximum(tested, 1)
    rows = (
        (label, int(trained[k]), int(tested[k]), round(float(accuracy[k]), 2) if tested[k] else "")
        for k, label in enumerate(classes)
    )
    write_csv(path := run.output / "classes.csv", ("class", "trained", "tested", "accuracy"), rows)
    known = np.flatnonzero(tested)
    worst = known[np.argsort(accuracy[known], kind="stable")]
    title = f"{name.replace('_', '-')} accuracy by class, worst first"
    if name == HELD_OUT and trainer.split.clean_labels is None:
        title += "; a wrong label counts as a miss"
    lines = [f"  {accuracy[k]:5.1f}% of {tested[k]:<7,} {classes[k]}" for k in worst[:_WORST]]
    run.log.say("\n".join([f"{title} ({path}):", *lines]))
    return {
        "mean_class_accuracy": float(accuracy[known].mean()),
        "worst_class_accuracy": float(accuracy[worst[0]]),
    }
