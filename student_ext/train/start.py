"""From a run's settings to its data, and to a trainer that is ready for its next epoch."""

from __future__ import annotations

import hashlib
from collections.abc import Sequence
from copy import deepcopy
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from student_ext.data import COLUMN_OPTIONS, Data, InputError, load, noise
from student_ext.encoders import Encoder, load_encoder
from student_ext.progress import Log

from .architecture.network import Network
from .defaults import frozen_start, resolve
from .inputs import holdout
from .inputs.feed import Feed
from .inputs.preprocessing import Preprocessing, measure, of_encoder
from .loop import pretrained
from .loop.trainer import Trainer
from .settings import Settings
from .storage import checkpoint, rundir
from .world import World


@dataclass(frozen=True)
class Run:
    trainer: Trainer
    data: Data
    output: Path
    log: Log
    about: dict[str, Any]  # what a checkpoint holds beside the trainer's state

    def save(self) -> None:
        checkpoint.save(self.output, self.about, self.trainer)


def start(settings: Settings, data: Data | None, output: Path, world: World, workers: int) -> Run:
    """Begin the run, or take it up from the checkpoint in `output`."""
    if settings.sharded and world.size == 1:
        raise InputError("--sharded needs several processes; start the command with torchrun")
    log, resumed = Log(world.main), world.on_main((output / rundir.CHECKPOINT).exists)
    state = checkpoint.read(output) if resumed else {}
    if data is None:
        data = _read(settings, state.get("classes"), world)
    log.say(data.summary())
    data = _sample(settings, data)
    fingerprint = _fingerprint(data)
    if resumed and state["fingerprint"] != fingerprint:
        raise InputError(f"the training data has changed since {output} was started")
    if not resumed:
        settings = resolve(settings, data)

    encoder = None
    if settings.encoder and resumed:
        encoder = load_encoder(output / rundir.ENCODER)
    elif settings.encoder:
        encoder = pretrained.open_encoder(settings, data.train, world)
    if resumed:
        preprocessing = Preprocessing(**state["preprocessing"])
    elif encoder:
        preprocessing = of_encoder(encoder)
        settings = replace(settings, img_size=preprocessing.shape[1] if preprocessing.shape else 0)
    else:
        preprocessing = measure(data.train, settings.img_size)

    log.keep_in(output / rundir.LOG)
    trainer = _trainer(settings, data, preprocessing, encoder, world, workers, log)
    trainer.log = log
    if resumed:
        checkpoint.restore(output, state, trainer)
    if world.main:
        rundir.write_json(output / rundir.SETTINGS, asdict(settings))
        if encoder and not resumed:
            plain = deepcopy(encoder).to("cpu", memory_format=torch.contiguous_format)  # type: ignore[call-overload]
            plain.save(output / rundir.ENCODER)
    log.say(_describe(trainer))
    if settings.fine_tune and not resumed:
        _start_from_frozen(trainer, data, log)
    about = {
        "settings": asdict(settings),
        "preprocessing": asdict(preprocessing),
        "classes": list(data.classes),
        "fingerprint": fingerprint,
    }
    world.gather(None)
    return Run(trainer, data, output, log, about)


def _read(settings: Settings, classes: Sequence[str] | None, world: World) -> Data:
    def read() -> Data:
        return load(
            settings.data,
            dataset=settings.dataset or None,
            test=settings.test_data or None,
            labels=settings.labels or None,
            download=settings.dataset_download,
            classes=classes,
            **{name: getattr(settings, name) for name in COLUMN_OPTIONS},
        )

    if not settings.data:
        raise InputError('the setting "data" is missing: give the path of the data')
    data = world.main_first(read) if settings.dataset_download else read()
    world.gather(None)
    return data


def _sample(settings: Settings, data: Data) -> Data:
    seed, size = settings.seed, settings.train_size
    if size > len(data.train):
        raise InputError(f"--train-size is {size}, but there are {len(data.train)} samples")
    if size:
        rows = np.random.default_rng(seed).permutation(len(data.train))[:size]
        data = replace(data, train=data.train.subset(np.sort(rows)))
    return noise.apply(settings.noise, data, seed)


def _fingerprint(data: Data) -> str:
    train = data.train
    digest = hashlib.sha256(train.labels.tobytes() + repr(data.classes).encode())
    if train.array is None:
        for name in train.ids if train.texts is None else train.texts:
            digest.update(ascii(name).encode())
    else:
        digest.update(np.ascontiguousarray(train.array).data)
    return digest.hexdigest()


def _trainer(
    settings: Settings,
    data: Data,
    preprocessing: Preprocessing,
    encoder: Encoder | None,
    world: World,
    workers: int,
    log: Log,
) -> Trainer:
    splits, classes = {"train": data.train, **data.tests}, len(data.classes)
    held = np.zeros(len(data.train), bool)
    if encoder and settings.frozen:  # it learns from all samples, and is cross-validated
        feeds = {name: pretrained.embedded(encoder, s, world, log) for name, s in splits.items()}
        return pretrained.on_embeddings(settings, feeds, classes, held, world)
    if settings.hold_out:
        held = next(holdout.folds(data.train.labels, settings.hold_out, settings.seed), held)
    feeds = {
        name: Feed(split, preprocessing, world.device, workers, encoder)
        for name, split in splits.items()
    }
    torch.manual_seed(settings.seed)
    network = Network(settings, preprocessing, classes, world.device, encoder)
    return Trainer(settings, network, feeds, held, world)


def _start_from_frozen(trainer: Trainer, data: Data, log: Log) -> None:
    """Fit all but the encoder first: a random head would spoil it (Kumar et al. 2022)."""
    network, world = trainer.network, trainer.world
    assert network.encoder is not None
    settings = frozen_start(trainer.settings, data)
    feed = pretrained.embedded(network.encoder, data.train, world, log)
    with log.steps(0, settings.epochs) as on_step:
        fitted = pretrained.rehearse(settings, feed, network.classes, trainer.held, world, on_step)
    network.load_state_dict(fitted.network.state_dict(), strict=False)
    accuracy = fitted.history[-1].get("held_out_accuracy")
    log.say("fitted on frozen features" + (f": held out {accuracy:.2f}%" if accuracy else ""))


def _describe(trainer: Trainer) -> str:
    settings, network, held = trainer.settings, trainer.network, int(trainer.held.sum())
    use = "frozen" if settings.frozen else "fine-tuned" if settings.pretrained else "from scratch"
    size = f" at {settings.img_size} px" if settings.img_size else ""
    backend = f" ({network.backend} backend)" if network.backend else ""
    precision = str(network.half_type or "float32").removeprefix("torch.")
    return (
        f"{settings.model}{size}, {use}, with the {settings.head} head{backend}, {precision} on "
        f"{network.device}: {len(trainer.split) - held:,} samples, {network.classes:,} classes"
        + (f"; {held:,} more are held out to test on" if held else "")
        + (f"; resuming after epoch {len(trainer.history)}" if trainer.history else "")
    )
