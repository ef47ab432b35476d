"""One epoch of training, and the look at the model that follows it."""

from __future__ import annotations

import time
from collections import ChainMap
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from student_ext import regularizers
from student_ext.audit import LabelScores
from student_ext.data import InputError
from student_ext.progress import Log
from student_ext.train.architecture.heads import IGNORE
from student_ext.train.architecture.network import Network
from student_ext.train.defaults import probe_size
from student_ext.train.inputs import augment
from student_ext.train.inputs.feed import Feed, Samples, send
from student_ext.train.semi import find_term
from student_ext.train.settings import Settings
from student_ext.train.world import World

from .dial import Dial
from .optimiser import Optimiser
from .selection import Selection
from .temperature import fit_through_noise
from .verdicts import Verdicts, judge

Figures = dict[str, float]
HELD_OUT = "held_out"
PROBE = 2000  # training samples behind a temperature
_LOOK = 512  # rows that the head judges at once: each call is also a pass over all means


class Trainer:
    """Trains on `feeds["train"]`, but for the rows in the mask `held`, and tests on the rest.

    Under several ranks, every rank calls every method.
    """

    def __init__(
        self,
        settings: Settings,
        network: Network,
        feeds: dict[str, Feed],
        held: np.ndarray,
        world: World,
    ) -> None:
        self.settings, self.network, self.feeds = settings, network, feeds
        self.held, self.world, self.split = held, world, feeds["train"].split
        if world.size > 1:
            network.replicate()
        self.optimiser = Optimiser(network, settings)
        self.selection = Selection(settings, self.split, network.classes, held)
        self.dial = Dial(settings, self.split.labels, network.classes, held)
        self.scores = LabelScores(self.split.labels) if settings.head == "student" else None
        self.term = find_term(settings.semi_term) if settings.semi else None
        self.history: list[Figures] = []
        self.verdicts: dict[str, Verdicts] = {}  # of the latest test
        self.log = Log(shown=False)  # a run puts its own here

    def epoch(self, on_step: Callable[[float], None]) -> Figures:
        """Train one more epoch. After each step, `on_step` gets the epochs done."""
        settings, epoch = self.settings, len(self.history) + 1
        figures: Figures = {"epoch": epoch}
        if settings.filters:
            figures |= self.selection.figures()
        figures |= self.train(epoch - 1, on_step)
        if self.dial.is_due(epoch):
            self._turn_dial(epoch)
        self._survey(epoch)
        if epoch % settings.val_interval == 0 or epoch == settings.epochs:
            figures |= self.test()
        self.history.append(figures)
        for feed in self.feeds.values():
            feed.unreadable = dict(ChainMap(*self.world.gather(feed.unreadable)))
        return figures

    def train(self, done: int, on_step: Callable[[float], None]) -> Figures:
        """The steps of the epoch that follows `done` others."""
        settings, world, network = self.settings, self.world, self.network
        # Every draw follows from the epoch, so a resumed run needs no generator's state.
        seeds = np.random.SeedSequence([settings.seed, done, world.rank]).generate_state(3).tolist()
        torch.manual_seed(seeds[0])
        shuffle = np.random.default_rng([settings.seed, done]).permutation

        labels, count = self.selection.labels(), int((~self.held).sum())
        rows, dropped = map(shuffle, self.selection.labelled_and_dropped())
        withheld = self.dial.withheld(done + 1)
        rows, dropped = (part[~np.isin(part, withheld)] for part in (rows, dropped))
        counts = torch.from_numpy(np.bincount(labels[rows], minlength=network.classes))
        size = max(2, min(settings.batch_size, len(rows) // world.size))
        if settings.filters:  # the kept samples repeat, or selection would cost the run steps
            rows = np.concatenate([shuffle(rows) for _ in range(-(-count // len(rows)))])[:count]
        steps = -(-count // (size * world.size))
        semi = self.term and len(dropped)
        unlabelled = self._views(dropped, steps, size, seeds[2]) if semi else None

        network.train()
        head: Any = network.head
        head.regularizer = self._regularizer(done)
        if settings.negatives and done:
            head.find_rivals()
        sums, started = torch.zeros(2, device=world.device), time.perf_counter()
        for step, (part, x, readable) in enumerate(self._views(rows, steps, size, seeds[1])):
            now = done + step / steps
            form = "paper" if now < settings.paper_epochs else settings.form
            if settings.head == "student" and (step == 0 or form != head.form):
                self._set_form(form, counts)
            target = send(np.where(readable, labels[part], IGNORE), world.device)
            loss = network.loss(*augment.mix(x, target, settings))
            if self.term and unlabelled:
                weak = next(unlabelled)[1]
                with network.statistics_held():  # no prediction is ever made on a strong view
                    term, used = self.term(network, weak, augment.strong(weak), settings.threshold)
                loss = loss + settings.semi_weight * term
                sums[1] += used
            self.optimiser.step(loss, now)
            sums[0] += loss.detach()
            on_step(done + (step + 1) / steps)

        mean_loss, mean_used = np.mean(world.gather((sums / steps).tolist()), 0).tolist()
        if not np.isfinite(mean_loss):
            raise InputError(f"the loss became {mean_loss} in epoch {done + 1}; try a lower --lr")
        speed = steps * size * world.size / (time.perf_counter() - started)
        world.copy_buffers_from_main(network.backbone)
        figures = {"loss": mean_loss, "samples_per_second": speed}
        if settings.tempered:
            figures["robustness"] = head.robustness
        return figures | ({"pseudo_labelled": 100 * mean_used} if unlabelled else {})

    def _set_form(self, form: str, counts: Tensor) -> None:
        head: Any = self.network.head
        head.form = form
        if form == "tempered":
            head.counts, head.robustness = counts, self.dial.robustness
            head.softness = self.dial.softness

    def _views(
        self, rows: np.ndarray, steps: int, size: int, seed: int
    ) -> Iterator[tuple[np.ndarray, Samples, np.ndarray]]:
        """Augmented batches. Rows repeat to fill the last, so all ranks' means weigh the same."""
        feed, kind = self.feeds["train"], self.settings.augment
        parts = self.world.parts(np.resize(rows, steps * size * self.world.size), size)
        batches = feed.batches(parts, None if kind == "none" else seed)
        for part, (x, readable) in zip(parts, batches, strict=True):
            yield part, augment.weak(x, kind, feed.preprocessing), readable

    def _regularizer(self, done: int) -> Any:
        settings = self.settings
        kind, weight = (
            (regularizers.WarmupConfidence, settings.warmup_reg_weight)
            if done < settings.select_after
            else (regularizers.Confidence, settings.reg_weight)
        )
        return kind(threshold=settings.reg_threshold, weight=weight) if weight else None

    def features(self, split: str, rows: np.ndarray) -> Iterator[tuple[np.ndarray, Tensor]]:
        """Batches of this rank's share of the readable rows, and their features.

        All ranks get as many batches, since a sharded head answers them together.
        """
        network, feed = self.network.eval(), self.feeds[split]
        size = _LOOK if feed.preprocessing.kind == "vectors" else self.settings.batch_size
        parts, group = self.world.parts(rows, size), -(-_LOOK // size)
        batches = feed.batches([part for part in parts if len(part)])
        for first in range(0, len(parts), group):
            if self.log.is_overdue:
                self.log.say(f"scoring the {split} samples: {first / len(parts):.0%}")
            seen, found = [rows[:0]], [torch.zeros(0, network.dim, device=network.device)]
            for part in filter(len, parts[first : first + group]):
                x, readable = next(batches)
                with torch.no_grad():
                    features = network.features(x)
                seen.append(part[readable])
                found.append(features if readable.all() else features[readable])
            yield np.concatenate(seen), torch.cat(found)

    def judge(self, split: str, rows: np.ndarray, labels: np.ndarray | None = None) -> Verdicts:
        """The verdicts on these rows, against `labels` or else the split's own."""
        labels = self.feeds[split].split.labels if labels is None else labels
        verdicts = judge(self.network.head, self.features(split, rows), labels, self.world)
        if not len(verdicts.labels):
            raise InputError(f"found no readable image in the {split} set")
        return verdicts

    def judge_held_out(self) -> Verdicts:
        return self.judge("train", np.flatnonzero(self.held), self.split.clean_labels)

    def probe(self, count: int) -> np.ndarray:
        """A fixed sample of the rows that are trained on."""
        return np.random.default_rng(0).permutation(np.flatnonzero(~self.held))[:count]

    def test(self) -> Figures:
        if len(self.history) + 1 >= self.settings.epochs:
            self.network.half_type = None  # the last figures are the saved model's, in float32
        tests = {name: feed.split for name, feed in self.feeds.items() if name != "train"}
        self.verdicts = {name: self.judge(name, np.arange(len(s))) for name, s in tests.items()}
        if self.held.any():
            self.verdicts[HELD_OUT] = self.judge_held_out()
        seen = self.judge("train", self.probe(probe_size(len(self.split))))
        figures = {"train_accuracy": 100 * float(seen.right.mean())}
        for name, verdicts in self.verdicts.items():
            figures |= verdicts.accuracies(name)
        return figures

    def _turn_dial(self, epoch: int) -> None:
        """Set the next epoch's robustness, and the head's temperature."""
        dial = self.dial
        head: Any = self.network.head
        unseen = self.judge("train", dial.unseen) if len(dial.withheld(epoch)) else None
        trained = self.probe(2 * len(dial.unseen))
        trained = trained[~np.isin(trained, dial.unseen)][: len(dial.unseen)]
        past = [*(figures["robustness"] for figures in self.history), head.robustness]
        if temperature := dial.turn(self.judge("train", trained), unseen, past):
            head.temperature.fill_(temperature)

    @torch.no_grad()
    def _survey(self, epoch: int) -> None:
        """A pass over all training samples, without augmentation, for selection and the audit."""
        head: Any = self.network.head  # a Student head, where there are scores
        settings, watched = self.settings, self.selection.watches(epoch)
        # Their threshold needs a temperature. The tempered form has a better one than this fit.
        if watched and (settings.semi or settings.relabel) and not settings.tempered:
            seen = self.judge("train", self.probe(PROBE))
            head.temperature.fill_(fit_through_noise(seen, head.num_classes))
        passes = settings.audit_passes  # evenly spaced, and one at the end
        due = epoch * passes // settings.epochs > (epoch - 1) * passes // settings.epochs
        if watched or (due and self.scores):
            for rows, features in self.features("train", np.arange(len(self.split))):
                if watched:
                    self.selection.observe(head, rows, features)
                if due and self.scores:
                    self.scores.update(rows, features, head)
        if due and self.scores:
            self.scores.end_epoch()
        if settings.filters:
            self.selection.end_epoch(epoch, self.world)
