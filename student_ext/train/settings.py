"""Every setting of a run, once: the command's flags and `settings.json` are made from this."""

from __future__ import annotations

import math
import os
import sys
from dataclasses import dataclass, field, fields
from functools import partial
from typing import Any

from student_ext.data import COLUMN_OPTIONS, InputError
from student_ext.loss.options import BACKENDS, FORMS

HEADS = ("student", "linear", "gaussian")
AUGMENTS = ("none", "crop", "crop-flip", "paper-cifar10", "paper-cifar100")
# The settings of which `grid` takes several values.
AXES = (
    "head", "base", "form", "noise", "robustness", "margin", "center_weight", "window",
    "reg_threshold", "seed",
)  # fmt: skip
WORKERS = min(8, os.cpu_count() or 1)
_SHARE, _FROM_0, _FROM_1 = (0, 1), (0, math.inf), (1, math.inf)


def _option(group: str, default: Any, text: str, limits: tuple = (), choices: tuple = ()) -> Any:
    about = {"group": group, "help": text, "choices": choices, "limits": limits}
    return field(default=default, metadata=about)


_data, _model, _head, _optimiser, _augment, _select, _review = (
    partial(_option, group)
    for group in ("Data", "Model", "Head", "Optimiser", "Augmentation", "Selection", "Testing")
)


@dataclass(frozen=True)
class Settings:
    """What decides a run's result. None stands for "from the data", until `resolve` fills it in."""

    data: str = ""
    preset: str = _data("", "Start from a published set-up; other flags override it.")
    dataset: str = _data("", "The layout of DATA.  [default: detected]")
    dataset_download: bool = _data(False, "Let torchvision download MNIST or CIFAR into DATA.")
    test_data: str = _data("", "A test folder or list; for WebVision, ImageNet's validation set.")
    labels: str = _data("", "CIFAR-N labels as FILE:SET.")
    label_column: str = _data("", COLUMN_OPTIONS["label_column"])
    path_column: str = _data("", COLUMN_OPTIONS["path_column"])
    text_column: str = _data("", COLUMN_OPTIONS["text_column"])
    id_column: str = _data("", COLUMN_OPTIONS["id_column"])
    split_column: str = _data("", COLUMN_OPTIONS["split_column"])
    unlabelled: str = _data("", COLUMN_OPTIONS["unlabelled"])
    encoding: str = _data("", COLUMN_OPTIONS["encoding"])
    train_size: int = _data(0, "Train on this many random samples; 0 is all.", _FROM_0)
    noise: str = _data("none", "Add label noise: symmetric|pair|instance|asymmetric:RATE.")
    seed: int = _data(0, "Seeds the subset, noise, weights and order.", _FROM_0)

    model: str = _model(None, "mlp, cnn2|3|6, cifar-resnet18|34, a preset's, or timm's.")
    encoder: str = _model("", "A pretrained --model: its name, hub repository or folder.")
    pretrained: bool = _model(None, "Fine-tune published weights, or train from scratch.")
    fine_tune: bool = _model(None, "Train a pretrained encoder too, or only on its embeddings.")
    img_size: int = _model(None, "Side of the input.", _FROM_0)
    feature_dim: int = _model(0, "Size of the features.  [default: the model's]", _FROM_0)

    head: str = _head("student", "The classifier and its loss.", choices=HEADS)
    base: str = _head("ce", "Base loss: a name, or a name and its arguments (sce:6:0.1).")
    form: str = _head(None, "Form of the Student loss.  [default: the head's own]", choices=FORMS)
    robustness: float = _head(
        None, "Fix it, from 0 (cross-entropy) to 1.  [default: follows the run's fit]", _SHARE
    )
    balanced: bool = _head(False, "Predict as if all classes were equally common.")
    margin: float = _head(None, "Margin on the label.  [default: the form's]", _FROM_0)
    center_weight: float = _head(None, "Center term's weight.  [default: the form's]", _FROM_0)
    paper_epochs: float = _head(None, "Epochs to start in the paper form.", _FROM_0)
    covariance: bool = _head(False, "Let the Gaussian head learn diagonal covariances.")
    backend: str = _head("auto", "Kernels of the Student head.", choices=BACKENDS)
    negatives: int = _head(0, "Classes that a step scores, a random sample; 0 is all.", _FROM_0)
    sharded: bool = _head(False, "Under torchrun, split the Student head's classes over ranks.")

    epochs: int = _optimiser(None, "Passes over the data.", _FROM_1)
    batch_size: int = _optimiser(None, "Samples in a step, on each rank.", (2, math.inf))
    opt: str = _optimiser("adam", "Optimiser.", choices=("adam", "sgd"))
    lr: float = _optimiser(None, "Learning rate.", _FROM_0)
    momentum: float = _optimiser(0.9, "Momentum of SGD.", _SHARE)
    weight_decay: float = _optimiser(None, "L2 penalty; decoupled for a pretrained model.", _FROM_0)
    clip_grad: float = _optimiser(5.0, "Largest gradient norm; 0 is no limit.", _FROM_0)
    amp: bool = _optimiser(True, "Mixed precision, where the hardware has it.")

    augment: str = _augment(None, "The random view of an image.", choices=AUGMENTS)
    mixup: float = _augment(0.0, "Mixup's alpha; 0 is off.", _FROM_0)
    cutmix: float = _augment(0.0, "CutMix's alpha; 0 is off.", _FROM_0)
    smoothing: float = _augment(0.0, "Label smoothing.", _SHARE)

    select: bool = _select(False, "Self-Filtering: train on the samples that look clean.")
    select_after: int = _select(None, "Warm-up epochs.  [default: a fifth]", _FROM_1)
    select_interval: int = _select(None, "Epochs between selections.  [default: 2 to 4]", _FROM_1)
    window: int = _select(3, "Selections in which a sample must not fluctuate.", (1, 8))
    semi: bool = _select(False, "Use dropped samples without their labels; implies --select.")
    semi_term: str = _select("student_ext.train.semi:fixmatch", "That term, as MODULE:FUNCTION.")
    semi_weight: float = _select(1.0, "Weight of that term.", _FROM_0)
    relabel: bool = _select(False, "Give dropped samples a confident prediction; implies --select.")
    threshold: float = _select(0.95, "Confidence for --semi and --relabel.", _SHARE)
    reg_weight: float = _select(0.0, "Confidence regulariser after the warm-up.", _FROM_0)
    warmup_reg_weight: float = _select(0.0, "The one during the warm-up.", _FROM_0)
    reg_threshold: float = _select(0.2, "T of both regularisers.", _SHARE)

    hold_out: float = _review(
        None, "Share of the training data to test and calibrate on.", (0, 0.5)
    )
    val_interval: int = _review(None, "Test every so many epochs, and at the end.", _FROM_1)
    audit_passes: int = _review(None, "Passes that the label scores average.", _FROM_1)

    def __post_init__(self) -> None:
        for option in fields(self):
            if (value := getattr(self, option.name)) is None:
                continue
            choices, limits = option.metadata.get("choices"), option.metadata.get("limits")
            if choices and value not in choices:
                raise InputError(f"{flag(option.name)} must be one of {choices}, got {value!r}")
            if limits and not (math.isfinite(value) and limits[0] <= value <= limits[1]):
                wanted = f"at least {limits[0]}" if limits[1] == math.inf else f"in {list(limits)}"
                raise InputError(f"{flag(option.name)} must be {wanted}, got {value}")
        for name in ("sharded", "negatives"):
            if getattr(self, name) and self.head != "student":
                raise InputError(f"{flag(name)} needs the Student head, got --head {self.head}")
        if not self.tempered and (self.balanced or self.robustness is not None):
            name = "--balanced" if self.balanced else "--robustness"
            raise InputError(f"{name} needs --head student and --form tempered")
        if self.negatives:
            self._check_sampled()
        if self.pretrained is False and (self.encoder or self.fine_tune):
            raise InputError("--encoder and --fine-tune need pretrained weights")
        if self.encoder and self.model not in (None, self.encoder):
            raise InputError(f"--model is {self.model} and --encoder {self.encoder}: give one")
        if self.filters and self.epochs and (self.select_after or 1) >= self.epochs:
            raise InputError(
                f"selection would never start: --select-after is {self.select_after or 1} "
                f"and --epochs is {self.epochs}"
            )

    def _check_sampled(self) -> None:
        if self.negatives == 1:
            raise InputError("--negatives must be at least 2, or 0 for all classes")
        if self.form not in (None, "tempered"):
            raise InputError(f"--negatives needs --form tempered, got {self.form}")
        for name in ("smoothing", "reg_weight", "warmup_reg_weight", "paper_epochs"):
            if getattr(self, name):
                raise InputError(f"{flag(name)} needs all classes: leave out --negatives")

    @property
    def tempered(self) -> bool:
        return self.head == "student" and self.form in (None, "tempered")

    @property
    def filters(self) -> bool:
        return self.select or self.semi or self.relabel

    @property
    def frozen(self) -> bool:
        return self.pretrained and not self.fine_tune


def upgraded(stored: dict[str, Any]) -> dict[str, Any]:
    """A stored run's settings, with what they were before each of today's existed.

    With no `encoder`, a pretrained model is built as any other, and gets its checkpoint's weights.
    """
    earlier = {"encoder": "", "fine_tune": stored["pretrained"], "hold_out": 0.0}
    balanced = (stored["head"], stored["form"]) == ("student", "tempered")
    return earlier | {"select_interval": 1, "balanced": balanced} | stored


@dataclass(frozen=True)
class Runtime:
    """How a run is carried out. Unlike its settings, this may change when it resumes."""

    resume: bool = False
    device: str = "auto"
    # Elsewhere a worker starts by running the caller's script again.
    workers: int = WORKERS if sys.platform == "linux" else 0
    plots: bool = True


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")
