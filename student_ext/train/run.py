"""A whole run: from the given settings to a directory with a model and its figures."""

from __future__ import annotations

import hashlib
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np

from student_ext.data import Data, load, noise

from . import progress, rundir
from .defaults import resolve
from .inputs import Inputs, measure
from .models import pretrained_inputs
from .presets import with_preset
from .results import write_epochs, write_results
from .settings import EARLIER, Runtime, Settings, flag
from .trainer import Trainer
from .world import World

_PATHS = ("data", "test_data")  # these may move; a fingerprint says whether the data is the same


def train(
    given: dict[str, Any],
    output: str | Path,
    runtime: Runtime | None = None,
    data: Data | None = None,
) -> dict[str, Any]:
    """Train with the given fields of `Settings`, and return what `metrics.json` holds (on rank 0).

    `data` takes the place of the files that `given["data"]` names.
    """
    runtime, output = runtime or Runtime(), Path(output)
    with rundir.claimed(output, rundir.SETTINGS, runtime) as world:
        given = world.on_main(lambda: _with_stored(absolute_paths(given), output))
        trainer = _start(given, output, runtime, world, data)
        _fit(trainer, output)
        with trainer.network.gathered():
            return write_results(trainer, output, runtime.plots) if world.main else {}


def absolute_paths(given: dict[str, Any]) -> dict[str, Any]:
    return given | {key: str(Path(given[key]).absolute()) for key in _PATHS if given.get(key)}


def _with_stored(given: dict[str, Any], output: Path) -> dict[str, Any]:
    """A resumed run keeps its settings; flags may repeat them, but not change them."""
    if not (output / rundir.SETTINGS).exists():
        return given
    stored = EARLIER | rundir.read_json(output / rundir.SETTINGS)
    for key, value in given.items():
        if key not in _PATHS and stored[key] != value:
            raise ValueError(f"{output} was run with {flag(key)} {stored[key]}, not {value}")
    return stored | given


def _prepare(settings: Settings, data: Data | None) -> Data:
    if data is None:
        data = load(
            settings.data,
            dataset=settings.dataset or None,
            test=settings.test_data or None,
            labels=settings.labels or None,
            download=settings.dataset_download,
        )
    seed, size = settings.seed, settings.train_size
    if size > len(data.train):
        raise ValueError(f"--train-size is {size}, but there are {len(data.train)} samples")
    if size:
        rows = np.random.default_rng(seed).permutation(len(data.train))[:size]
        data = replace(data, train=data.train.subset(np.sort(rows)))
    return noise.apply(settings.noise, data, seed)


def _fingerprint(data: Data) -> str:
    digest = hashlib.sha256(data.train.labels.tobytes() + repr(data.classes).encode())
    if data.train.array is None:
        for name in data.train.ids:
            digest.update(ascii(name).encode())
    else:
        digest.update(np.ascontiguousarray(data.train.array).data)
    return digest.hexdigest()


def _start(
    given: dict[str, Any], output: Path, runtime: Runtime, world: World, data: Data | None
) -> Trainer:
    chosen = with_preset(given)
    if chosen.dataset_download and world.size > 1:  # one rank downloads, the others wait
        world.on_main(lambda: len(_prepare(chosen, data).train))
    data = _prepare(chosen, data)
    settings = resolve(chosen, data)
    state = None
    if world.on_main((output / rundir.CHECKPOINT).exists):
        state = rundir.load_checkpoint(output)
        if state["fingerprint"] != _fingerprint(data):
            raise ValueError(f"the training data has changed since {output} was started")
        inputs = Inputs(**state["inputs"])
    elif settings.pretrained:
        inputs = pretrained_inputs(settings)
    else:
        inputs = measure(data.train, settings.img_size)
    trainer = Trainer(settings, data, inputs, world, runtime.workers)
    if state:
        trainer.load_state_dict(state)
    elif settings.pretrained and settings.head == "student":
        trainer.aim_means()
    if world.main:
        progress.console.print(_describe(trainer))
        rundir.write_json(output / rundir.SETTINGS, asdict(settings))
    return trainer


def _describe(trainer: Trainer) -> str:
    settings, data, network = trainer.settings, trainer.data, trainer.network
    backend = f" ({network.backend} backend)" if network.backend else ""
    precision = str(network.half_type or "float32").removeprefix("torch.")
    resumed = f"; resuming after epoch {len(trainer.history)}" if trainer.history else ""
    return (
        f"{settings.model} with the {settings.head} head{backend}, {precision} on "
        f"{trainer.world.device}: {len(data.train):,} samples, {len(data.classes):,} classes"
        + resumed
    )


def _fit(trainer: Trainer, output: Path) -> None:
    epochs, main = trainer.settings.epochs, trainer.world.main
    about = {
        "settings": asdict(trainer.settings),
        "inputs": asdict(trainer.inputs),
        "classes": list(trainer.data.classes),
        "fingerprint": _fingerprint(trainer.data),
    }
    with progress.bar(len(trainer.history), epochs, main) as on_step:
        while len(trainer.history) < epochs:
            figures = trainer.epoch(on_step)
            state = trainer.state_dict()
            if main:
                rundir.save_checkpoint(output, about | state)
                write_epochs(trainer.history, output)
                progress.show_epoch(figures, epochs)
