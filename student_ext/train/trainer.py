"""One epoch of training, and the look at the model that follows it."""

from __future__ import annotations

import time
from collections import ChainMap
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from student_ext import regularizers
from student_ext.audit import LabelScores
from student_ext.data import Data

from . import augment
from .cleaning import Cleaner
from .defaults import probe_size
from .feed import Feed
from .heads import IGNORE
from .inputs import Inputs
from .network import Network
from .optimiser import Optimiser
from .semi import find_term
from .settings import Settings
from .sharding import shard
from .temperature import fit_through_noise
from .world import World

Figures = dict[str, float]
_PROBE = 2000  # training samples behind the temperature and the training accuracy


class Trainer:
    def __init__(
        self, settings: Settings, data: Data, inputs: Inputs, world: World, workers: int
    ) -> None:
        self.settings, self.data, self.inputs, self.world = settings, data, inputs, world
        torch.manual_seed(settings.seed)
        self.network = Network(settings, inputs, len(data.classes), world.device)
        if settings.sharded:
            self.network.head = shard(self.network.head, world)
            self.network.replicate("backbone")
        elif world.size > 1:
            self.network.replicate("backbone", "head")
        self.optimiser = Optimiser(self.network, settings)
        self.cleaner = Cleaner(settings, data.train, len(data.classes))
        self.scores = LabelScores(data.train.labels) if settings.head == "student" else None
        self.term = find_term(settings.semi_term) if settings.semi else None
        splits = {"train": data.train, **data.tests}
        self.feeds = {name: Feed(s, inputs, world.device, workers) for name, s in splits.items()}
        self.history: list[Figures] = []

    @torch.no_grad()
    def aim_means(self) -> None:
        """Point the means at their classes' average features, before a pretrained model's run.

        Its learning rate is too low to turn random means in the steps that a small data set gives.
        """
        network, labels = self.network, self.data.train.labels
        rows = np.random.default_rng(self.settings.seed).permutation(len(labels))
        size = self._batch_size(len(rows))
        sums = torch.zeros(network.classes, network.dim, device=self.world.device)
        network.eval().backbone.train()  # the features of a step: batch norm sees this data
        for part, x, readable in self._views(rows, self._steps(len(rows), size), size):
            features = F.normalize(network.features(x))[torch.from_numpy(readable)]
            sums.index_add_(0, torch.as_tensor(labels[part[readable]], device=x.device), features)
        self.world.add_up(sums)
        sums[~sums.any(1)] = 1  # a class with no readable image; a zero mean would never learn
        network.head.init_from_linear(F.normalize(sums))

    def epoch(self, on_step: Callable[[float, int], None]) -> Figures:
        """Train one more epoch. `on_step` gets the epochs done and the samples of that step."""
        figures: Figures = {"epoch": len(self.history) + 1}
        if self.settings.filters:
            figures |= self.cleaner.figures()
        figures |= self._train(on_step)
        with self.network.gathered():
            figures |= self._review()
        self.history.append(figures)
        for feed in self.feeds.values():
            feed.unreadable = dict(ChainMap(*self.world.gather(feed.unreadable)))
        return figures

    def _train(self, on_step: Callable[[float, int], None]) -> Figures:
        settings, world, network, done = self.settings, self.world, self.network, len(self.history)
        # Every draw follows from the epoch, so a resumed run needs no generator's state.
        seeds = np.random.SeedSequence([settings.seed, done, world.rank])
        torch.manual_seed(int(seeds.generate_state(1)[0]))
        shuffle = np.random.default_rng([settings.seed, done]).permutation

        labels, labelled = self.cleaner.labels(), self.cleaner.labelled()
        rows, dropped = shuffle(np.flatnonzero(labelled)), shuffle(np.flatnonzero(~labelled))
        size = self._batch_size(len(rows))
        if settings.filters:  # the kept samples repeat, or selection would cost the run steps
            rounds = -(-len(labels) // len(rows))
            rows = np.concatenate([shuffle(rows) for _ in range(rounds)])[: len(labels)]
        steps = self._steps(len(rows), size)
        unlabelled = self._views(dropped, steps, size) if self.term and len(dropped) else None

        network.train()
        network.head.regularizer = self._regularizer(done)
        sums, started = torch.zeros(2, device=world.device), time.perf_counter()
        for step, (part, x, readable) in enumerate(self._views(rows, steps, size)):
            now = done + step / steps
            if settings.head == "student":
                network.head.form = "paper" if now < settings.paper_epochs else settings.form
            target = torch.as_tensor(np.where(readable, labels[part], IGNORE), device=world.device)
            loss = network.loss(*augment.mix(x, target, settings))
            if self.term and unlabelled:
                weak = next(unlabelled)[1]
                with network.statistics_held():  # no prediction is ever made on a strong view
                    term, used = self.term(network, weak, augment.strong(weak), settings.threshold)
                loss = loss + settings.semi_weight * term
                sums[1] += used
            self.optimiser.step(loss, now)
            sums[0] += loss.detach()
            on_step(done + (step + 1) / steps, size * world.size)

        mean_loss, mean_used = np.mean(world.gather((sums / steps).tolist()), 0).tolist()
        if not np.isfinite(mean_loss):
            raise ValueError(f"the loss became {mean_loss} in epoch {done + 1}; try a lower --lr")
        speed = steps * size * world.size / (time.perf_counter() - started)
        figures = {"loss": mean_loss, "samples_per_second": speed}
        return figures | ({"pseudo_labelled": 100 * mean_used} if unlabelled else {})

    def _batch_size(self, count: int) -> int:
        return max(2, min(self.settings.batch_size, count // self.world.size))

    def _steps(self, count: int, size: int) -> int:
        return -(-count // (size * self.world.size))

    def _views(
        self, rows: np.ndarray, steps: int, size: int
    ) -> Iterator[tuple[np.ndarray, Tensor, np.ndarray]]:
        """Augmented batches. Rows repeat to fill the last, so all ranks' means weigh the same."""
        feed, kind = self.feeds["train"], self.settings.augment
        mine = self.world.share(np.resize(rows, steps * size * self.world.size))
        for part, x, readable in feed.batches(mine, size, random_crop=kind != "none"):
            yield part, augment.weak(x, kind, self.inputs, feed.crops), readable

    def _regularizer(self, done: int) -> Any:
        settings = self.settings
        kind, weight = (
            (regularizers.WarmupConfidence, settings.warmup_reg_weight)
            if done < settings.select_after
            else (regularizers.Confidence, settings.reg_weight)
        )
        return kind(threshold=settings.reg_threshold, weight=weight) if weight else None

    def features(self, split: str, rows: np.ndarray) -> Iterator[tuple[np.ndarray, Tensor, Tensor]]:
        """Batches of the readable among these rows: their rows, features and given labels."""
        feed = self.feeds[split]
        self.network.eval()
        for part, x in feed.readable_batches(rows, self.settings.batch_size):
            with torch.no_grad():
                features = self.network.features(x)
            yield part, features, torch.as_tensor(feed.split.labels[part], device=x.device)

    def probe(
        self, split: str, count: int = _PROBE, among: np.ndarray | None = None
    ) -> tuple[np.ndarray, Tensor, Tensor]:
        """The same for a fixed sample of a split, in one piece."""
        among = np.arange(len(self.feeds[split].split)) if among is None else among
        batches = list(self.features(split, np.random.default_rng(0).permutation(among)[:count]))
        if not batches:
            raise ValueError(f"found no readable image in the {split} set")
        parts, features, labels = zip(*batches, strict=True)
        return np.concatenate(parts), torch.cat(features), torch.cat(labels)

    def _share(self, split: str) -> np.ndarray:
        return self.world.share(np.arange(len(self.feeds[split].split)))

    @torch.no_grad()
    def _review(self) -> Figures:
        settings, head, epoch = self.settings, self.network.predictor, len(self.history) + 1
        self.world.copy_buffers_from_main(self.network.backbone)
        tested = epoch % settings.val_interval == 0 or epoch == settings.epochs
        figures: Figures = {}
        thresholds = (settings.semi or settings.relabel) and self.cleaner.watches(epoch)
        fitted = thresholds or epoch == settings.epochs
        if tested or fitted:
            count = _PROBE if fitted else probe_size(len(self.data.train))
            _, features, labels = self.probe("train", count)
            if fitted:
                figures["temperature"] = fit_through_noise(head, features, labels)
            if tested:
                right = head.topk(features, 1)[1][:, 0] == labels  # a rank of 0 may be a tie
                figures["train_accuracy"] = 100 * float(right.double().mean())
        self._survey(head, epoch)
        if tested:
            for name in self.data.tests:
                figures |= self._test(head, name)
        return figures

    def _survey(self, head: Any, epoch: int) -> None:
        """A pass over all training samples, without augmentation, for selection and the audit."""
        epochs, watched = self.settings.epochs, self.cleaner.watches(epoch)
        passes = self.settings.audit_passes  # evenly spaced, and one at the end
        due = epoch * passes // epochs > (epoch - 1) * passes // epochs
        scores = self.scores if due else None
        if watched or scores:
            for rows, features, labels in self.features("train", self._share("train")):
                if watched:
                    self.cleaner.observe(head, rows, features, labels)
                if scores:
                    scores.update(rows, features, head)
        if scores:
            scores.end_epoch()
        if self.settings.filters:
            self.cleaner.end_epoch(epoch, self.world)

    def _test(self, head: Any, name: str) -> Figures:
        counts = torch.zeros(3, dtype=torch.int64, device=self.world.device)
        for rows, features, labels in self.features(name, self._share(name)):
            hits = head.topk(features, min(5, self.network.classes))[1] == labels[:, None]
            counts += torch.stack([counts.new_tensor(len(rows)), hits[:, 0].sum(), hits.sum()])
        total, top1, top5 = np.sum(self.world.gather(counts.tolist()), 0).tolist()
        if not total:
            raise ValueError(f"found no readable image in the {name} set")
        return {f"{name}_accuracy": 100 * top1 / total, f"{name}_top5": 100 * top5 / total}

    def state_dict(self) -> dict[str, Any]:
        return {
            "history": self.history,
            "network": self.network.whole_state(),
            "optimiser": self.optimiser.state_dict(),
            "cleaner": self.cleaner.state_dict(),
            "scores": self.scores and self.scores.state_dict(),
            "unreadable": {name: feed.unreadable for name, feed in self.feeds.items()},
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.history = state["history"]
        self.network.load_state_dict(state["network"])
        self.optimiser.load_state_dict(state["optimiser"])
        self.cleaner.load_state_dict(state["cleaner"])
        if self.scores:
            self.scores.load_state_dict(state["scores"])
        for name, feed in self.feeds.items():
            feed.unreadable = state["unreadable"].get(name, {})
