"""Training on a pretrained encoder's embeddings."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch

from student_ext.data import InputError, Split
from student_ext.encoders import Encoder, embed, encoder_for
from student_ext.progress import Log
from student_ext.train.architecture.backbones import OWN, Adapter
from student_ext.train.architecture.network import Network
from student_ext.train.inputs.feed import Feed, send
from student_ext.train.inputs.preprocessing import Preprocessing
from student_ext.train.settings import Settings
from student_ext.train.world import World

from .trainer import Trainer


def open_encoder(settings: Settings, split: Split, world: World) -> Encoder:
    if settings.encoder in OWN:
        raise InputError(f"--pretrained: --model {settings.encoder} has no published weights")
    size = settings.img_size or None
    try:
        return world.main_first(lambda: encoder_for(split, settings.encoder, size))
    except ValueError as error:
        scratch = " Or train from scratch: --no-pretrained." * split.has_images
        raise InputError(f"{str(error).rstrip('.')}.{scratch}") from error


def embedded(encoder: Encoder, split: Split, world: World, log: Log) -> Feed:
    """A feed of the split's embeddings. Each rank computes a share, and holds all."""
    mine = world.share(np.arange(len(split)))
    share = split.subset(mine) if world.size > 1 else split
    log.say(f"embedding {len(split):,} samples with {encoder.name}")
    with log.steps(0, len(share), "embedded {:,.0f}/{:,}") as on_step:
        found = embed(encoder.to(world.device), share, progress=on_step)
    rows, features = world.join(mine, found.features)
    vectors = replace(split, array=features[np.argsort(rows)], texts=None)
    feed = Feed(vectors, Preprocessing((encoder.dim,)), world.device)
    unreadable = {int(mine[place]): reason for place, reason in found.unreadable.items()}
    feed.unreadable = dict(ChainMap(*world.gather(unreadable)))
    return feed


def on_embeddings(
    settings: Settings, feeds: dict[str, Feed], classes: int, held: np.ndarray, world: World
) -> Trainer:
    """A trainer whose feeds are `embedded`."""
    torch.manual_seed(settings.seed)
    feed = feeds["train"]
    network = Network(settings, feed.preprocessing, classes, world.device)
    usable = ~held
    usable[list(feed.unreadable)] = False
    if not usable.any():
        raise InputError(f"found no readable training image; the first is {feed.split.ids[0]}")
    adapter = network.backbone.get_submodule("adapter")
    assert isinstance(adapter, Adapter) and feed.split.array is not None
    adapter.standardise(feed.split.array[usable])
    trainer = Trainer(settings, network, feeds, held, world)
    rows = np.setdiff1d(np.flatnonzero(usable), trainer.dial.unseen)
    rows = world.share(rows) if settings.sharded else rows
    with torch.no_grad():
        features = network.eval().features(send(feed.split.array[rows], world.device))
    # A small data set gives few steps in which to turn random means.
    network.head.init_from_features(features, send(feed.split.labels[rows], world.device))
    return trainer


def rehearse(
    settings: Settings,
    feed: Feed,
    classes: int,
    held: np.ndarray,
    world: World,
    on_step: Callable[[float], None],
) -> Trainer:
    """A whole run on embeddings, in memory, with no audit and no tests on the way."""
    trainer = on_embeddings(
        replace(settings, val_interval=settings.epochs), {"train": feed}, classes, held, world
    )
    trainer.scores = None
    while len(trainer.history) < settings.epochs:
        trainer.epoch(on_step)
    return trainer
