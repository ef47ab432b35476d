"""Every setting of a run, once: the command's flags and `settings.json` are made from this."""

from __future__ import annotations

import math
import os
from dataclasses import dataclass, field, fields
from typing import Any

HEADS = ("student", "linear", "gaussian")
# The settings of which `grid` takes several values.
AXES = (
    "head", "base", "form", "noise", "margin", "center_weight", "window", "reg_threshold", "seed",
)  # fmt: skip
INF = math.inf


def _option(default: Any, text: str, *, choices: tuple = (), limits: tuple = ()) -> Any:
    return field(default=default, metadata={"help": text, "choices": choices, "limits": limits})


@dataclass(frozen=True)
class Settings:
    """What decides a run's result. `presets.resolve` fills in the values that suit the data."""

    data: str = ""
    preset: str = _option("", "Start from a published set-up; other flags override it.")

    dataset: str = _option("", "The layout of DATA.  [default: detected]")
    dataset_download: bool = _option(False, "Let torchvision download MNIST or CIFAR into DATA.")
    test_data: str = _option("", "A test folder or list; for WebVision, ImageNet's validation set.")
    labels: str = _option("", "CIFAR-N labels as FILE:SET, or a list's column of labels.")
    train_size: int = _option(0, "Train on this many random samples; 0 is all.", limits=(0, INF))
    noise: str = _option("none", "Add label noise: symmetric|pair|instance|asymmetric:RATE.")
    seed: int = _option(0, "Seeds the subset, noise, weights and order.", limits=(0, INF))

    model: str = _option("", "cnn2, cnn3, cnn6, cifar-resnet18|34, mlp, or a timm model.")
    pretrained: bool = _option(False, "Start a timm model from its published weights.")
    img_size: int = _option(0, "Side of the input.  [default: from the data]", limits=(0, INF))
    feature_dim: int = _option(0, "Size of the features.  [default: the model's]", limits=(0, INF))

    head: str = _option("student", "The classifier and its loss.", choices=HEADS)
    base: str = _option("ce", "Base loss: a name, or a name and its arguments (sce:6:0.1).")
    form: str = _option("bounded", "Form of the Student loss.", choices=("bounded", "paper"))
    margin: float = _option(
        0.1, "Margin on the label.  [default: 0.3 up to 10 classes, else 0.1]", limits=(0, INF)
    )
    center_weight: float = _option(0.05, "Weight of the center term.", limits=(0, INF))
    paper_epochs: float = _option(
        0.0, "Start in the paper form.  [default: 1 under SGD from 1,000 classes]", limits=(0, INF)
    )
    covariance: bool = _option(False, "Let the Gaussian head learn diagonal covariances.")
    backend: str = _option(
        "auto", "Kernels of the Student head.", choices=("auto", "native", "triton", "eager")
    )
    sharded: bool = _option(False, "Under torchrun, split the Student head's classes over ranks.")

    epochs: int = _option(20, "Passes over the data.", limits=(1, INF))
    batch_size: int = _option(128, "Samples in a step, on each rank.", limits=(2, INF))
    opt: str = _option("adam", "Optimiser.", choices=("adam", "sgd"))
    lr: float = _option(
        1e-3, "Learning rate.  [default: 0.001 for Adam, 0.1 for SGD]", limits=(0, INF)
    )
    momentum: float = _option(0.9, "Momentum of SGD.", limits=(0, 1))
    weight_decay: float = _option(5e-4, "L2 penalty on every parameter.", limits=(0, INF))
    clip_grad: float = _option(5.0, "Largest gradient norm; 0 is no limit.", limits=(0, INF))
    amp: bool = _option(True, "Mixed precision, where the hardware has it.")
    val_interval: int = _option(1, "Test every so many epochs, and at the end.", limits=(1, INF))
    audit_passes: int = _option(10, "Epochs that the label scores average.", limits=(1, INF))

    augment: str = _option(
        "none", "[default: crop for small grey images, crop-flip for others]",
        choices=("none", "crop", "crop-flip"),
    )  # fmt: skip
    mixup: float = _option(0.0, "Mixup's alpha; 0 is off.", limits=(0, INF))
    cutmix: float = _option(0.0, "CutMix's alpha; 0 is off.", limits=(0, INF))
    smoothing: float = _option(0.0, "Label smoothing.", limits=(0, 1))

    select: bool = _option(False, "Self-Filtering: train on the samples that look clean.")
    select_after: int = _option(4, "Warm-up epochs.  [default: a fifth]", limits=(1, INF))
    window: int = _option(3, "Epochs in which a sample must not fluctuate.", limits=(1, 8))
    semi: bool = _option(False, "Use dropped samples without their labels; implies --select.")
    semi_term: str = _option("student_ext.train.semi:fixmatch", "That term, as MODULE:FUNCTION.")
    semi_weight: float = _option(1.0, "Weight of that term.", limits=(0, INF))
    relabel: bool = _option(False, "Give dropped samples a confident prediction; implies --select.")
    threshold: float = _option(0.95, "Confidence for --semi and --relabel.", limits=(0, 1))
    reg_weight: float = _option(0.0, "Confidence regulariser after the warm-up.", limits=(0, INF))
    warmup_reg_weight: float = _option(0.0, "The one during the warm-up.", limits=(0, INF))
    reg_threshold: float = _option(0.2, "T of both regularisers.", limits=(0, 1))

    def __post_init__(self) -> None:
        for option in fields(self):
            value = getattr(self, option.name)
            choices, limits = option.metadata.get("choices"), option.metadata.get("limits")
            if choices and value not in choices:
                raise ValueError(f"{flag(option.name)} must be one of {choices}, got {value!r}")
            if limits and not (math.isfinite(value) and limits[0] <= value <= limits[1]):
                wanted = f"at least {limits[0]}" if limits[1] == INF else f"in {list(limits)}"
                raise ValueError(f"{flag(option.name)} must be {wanted}, got {value}")
        if self.sharded and self.head != "student":
            raise ValueError(f"--sharded needs the Student head, got --head {self.head}")
        if self.filters and self.select_after >= self.epochs:
            raise ValueError(
                f"selection would never start: --select-after is {self.select_after} "
                f"and --epochs is {self.epochs}"
            )

    @property
    def filters(self) -> bool:
        return self.select or self.semi or self.relabel


@dataclass(frozen=True)
class Runtime:
    """How a run is carried out. Unlike its settings, this may change when it resumes."""

    resume: bool = False
    device: str = "auto"
    workers: int = min(8, os.cpu_count() or 1)
    plots: bool = True


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")
