"""A whole run: from the given settings to a directory with a model and its figures."""

from __future__ import annotations

from dataclasses import fields, replace
from pathlib import Path
from typing import Any

from student_ext.data import COLUMN_OPTIONS, Data, InputError

from .presets import with_preset
from .report.results import finish, write_epochs
from .settings import Runtime, flag, upgraded
from .start import start
from .storage import rundir

_PATHS = ("data", "test_data")
_FREE = (*_PATHS, *COLUMN_OPTIONS)  # a fingerprint says whether the data is the same
_SHOWN = {
    "loss": "loss {:.3f}",
    "robustness": "robustness {:.2f}",
    "test_accuracy": "test {:.2f}%",
    "held_out_accuracy": "held out {:.2f}%",
    "imagenet_accuracy": "imagenet {:.2f}%",
    "kept": "kept {:,}",
    "selection_f1": "F1 {:.1f}%",
    "relabelled": "relabelled {:,}",
    "pseudo_labelled": "pseudo-labelled {:.0f}%",
    "samples_per_second": "{:,.0f} samples/s",
}


def train(
    given: dict[str, Any],
    output: str | Path,
    runtime: Runtime | None = None,
    data: Data | None = None,
) -> dict[str, Any]:
    """Train with the given flags of the command, and return what `metrics.json` holds (on rank 0).

    `data` takes the place of the files that `given["data"]` names.
    """
    given, runtime = split_flags(given, runtime or Runtime())
    output = Path(output)
    with rundir.claimed(output, rundir.SETTINGS, runtime) as world:
        settings = with_preset(world.on_main(lambda: _with_stored(given, output)))
        run = start(settings, data, output, world, runtime.workers)
        trainer, epochs = run.trainer, run.trainer.settings.epochs
        with run.log.steps(len(trainer.history), epochs) as on_step:
            while len(trainer.history) < epochs:
                figures = trainer.epoch(on_step)
                if len(trainer.history) < epochs:  # the last is saved with its temperature
                    run.save()
                if world.main:
                    write_epochs(trainer.history, output)
                run.log.say(_epoch_line(figures, epochs))
        if not world.on_main((output / rundir.METRICS).exists):
            finish(run, runtime.plots)
        return rundir.read_json(output / rundir.METRICS) if world.main else {}


def _epoch_line(figures: dict[str, float], epochs: int) -> str:
    parts = [text.format(figures[key]) for key, text in _SHOWN.items() if key in figures]
    return f"epoch {figures['epoch']:>{len(str(epochs))}}/{epochs}  " + "  ".join(parts)


def split_flags(given: dict[str, Any], runtime: Runtime) -> tuple[dict[str, Any], Runtime]:
    """The settings among the flags, with absolute paths; and `runtime` with the others."""
    names = {option.name for option in fields(Runtime)}
    settings = {key: v for key, v in given.items() if key not in names and v is not None}
    settings |= {key: str(Path(given[key]).absolute()) for key in _PATHS if given.get(key)}
    return settings, replace(runtime, **{key: given[key] for key in names & set(given)})


def _with_stored(given: dict[str, Any], output: Path) -> dict[str, Any]:
    """A resumed run keeps its settings; flags may repeat them, but not change them."""
    if not (output / rundir.SETTINGS).exists():
        return given
    stored = upgraded(rundir.read_json(output / rundir.SETTINGS))
    for key, value in given.items():
        if key not in _FREE and stored.get(key, value) != value:
            raise InputError(f"{output} was run with {flag(key)} {stored[key]}, not {value}")
    return stored | given
