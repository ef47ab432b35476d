"""Base losses: what the head does with the log-probability of the labelled class."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field, fields, replace
from typing import Any, ClassVar

import torch
from torch import Tensor

from student_ext.loss import tempered
from student_ext.loss.checks import check_choice, check_number
from student_ext.loss.tempered import one_minus_exp

A = -math.log(1e-4)  # reverse cross-entropy's stand-in for -ln 0


class Base(ABC):
    @abstractmethod
    def loss(self, log_p: Tensor, t: Tensor) -> Tensor:
        """[B, K]: entry k is the row's loss if k is its label. t is the dense target."""

    def row_loss(self, log_p: Tensor, t: Tensor, uniforms: Tensor | None) -> Tensor | float:
        """[B, 1]: what the row adds whatever its label. `log_p` is the posterior, in every form."""
        return 0.0


@dataclass(frozen=True)
class Fused(Base):
    """One with kernels: its fields are numbers from 0 up, within `LIMITS`."""

    LIMITS: ClassVar[dict[str, Any]] = {}

    def __post_init__(self) -> None:
        for number in fields(self):
            check_number(number.name, getattr(self, number.name), **self.LIMITS)

    def weights(self) -> tuple[float, float]:
        """The two numbers that the kernels take for this loss."""
        first, second, *_ = (*(getattr(self, number.name) for number in fields(self)), 0.0, 0.0)
        return first, second


@dataclass(frozen=True)
class CE(Fused):
    """Cross-entropy."""

    def loss(self, log_p: Tensor, t: Tensor) -> Tensor:
        return -log_p


@dataclass(frozen=True)
class GCE(Fused):
    """Generalised cross-entropy (Zhang and Sabuncu 2018)."""

    q: float = 0.7
    LIMITS = {"high": 1, "open_low": True}

    def loss(self, log_p: Tensor, t: Tensor) -> Tensor:
        return one_minus_exp(self.q * log_p) / self.q


@dataclass(frozen=True)
class _ActivePassive(Fused):
    alpha: float
    beta: float

    def weights(self) -> tuple[float, float]:
        return self.alpha, self.beta * A


@dataclass(frozen=True)
class SCE(_ActivePassive):
    """Symmetric cross-entropy (Wang et al. 2019)."""

    def loss(self, log_p: Tensor, t: Tensor) -> Tensor:
        return -self.alpha * log_p + self.beta * A * one_minus_exp(log_p)


@dataclass(frozen=True)
class APL(_ActivePassive):
    """Normalised cross-entropy plus reverse cross-entropy (Ma et al. 2020)."""

    def loss(self, log_p: Tensor, t: Tensor) -> Tensor:
        active = log_p / log_p.sum(1, keepdim=True)
        return self.alpha * active + self.beta * A * one_minus_exp(log_p)


@dataclass(frozen=True)
class MAE(Fused):
    """Mean absolute error (Ghosh et al. 2017)."""

    scale: float = 2.0

    def loss(self, log_p: Tensor, t: Tensor) -> Tensor:
        return self.scale * one_minus_exp(log_p)


@dataclass(frozen=True)
class Focal(Fused):
    """Focal loss (Lin et al. 2017)."""

    gamma: float = 0.5

    def loss(self, log_p: Tensor, t: Tensor) -> Tensor:
        return -(_above_zero(one_minus_exp(log_p)) ** self.gamma) * log_p


@dataclass(frozen=True)
class JS(Fused):
    """Scaled Jensen-Shannon divergence (Englesson and Azizpour 2021)."""

    pi: float = 0.1
    LIMITS = {"high": 1, "open_low": True, "open_high": True}

    def loss(self, log_p: Tensor, t: Tensor) -> Tensor:
        # Written so that each term is of the order of pi, which may be as small as 1 / K.
        log_p = log_p.clamp(min=-40)  # the loss is flat below, and 1 / p^2 would overflow
        p, miss = log_p.exp(), one_minus_exp(log_p)
        gap = torch.log1p(self.pi * miss / p)  # ln m_y - ln p_y
        norm = -(1 - self.pi) * math.log1p(-self.pi)
        return miss - (self.pi * log_p + (p + self.pi * miss) * gap) / norm

    def weights(self) -> tuple[float, float]:
        return self.pi, -math.log1p(-self.pi)


@dataclass(frozen=True)
class JNPL(Fused):
    """Joint negative and positive learning (Kim et al. 2021)."""

    weight: float = 1.0
    # The negative terms of all other classes together have the gradient of 1 - p_y.
    all_negatives: float = field(default=0.0, repr=False)  # its weight, which `resolve` sets

    @staticmethod
    def uniforms(like: Tensor) -> Tensor:
        """[B, 2] from torch's generator, in float32 always, so that backends and dtypes agree."""
        return torch.rand(like.shape[0], 2, dtype=torch.float32, device=like.device)

    def loss(self, log_p: Tensor, t: Tensor) -> Tensor:
        return self.all_negatives * one_minus_exp(log_p)

    def row_loss(self, log_p: Tensor, t: Tensor, uniforms: Tensor | None) -> Tensor:
        classes = log_p.shape[1]
        pick, accept = (self.uniforms(log_p) if uniforms is None else uniforms).split(1, dim=1)
        log_ph, log_second = log_p.topk(2, dim=1).values.split(1, dim=1)
        p = log_ph.detach().exp()
        counts = (log_second < -math.log(classes)) & (accept < p)
        factor = (1 + p) * (1 + p**2) * (1 + p**4) * (1 + p**8)
        positive = -self.weight * (counts * factor) * log_ph
        if self.all_negatives:
            return positive

        other = (pick * (classes - 1)).long().clamp(max=classes - 2)
        log_pc = log_p.gather(1, other + (other >= t.argmax(1, keepdim=True)))
        miss = _above_zero(one_minus_exp(log_pc))
        # ln(1 - p): log1p is exact for a small p, and the log of 1 - p for a large one.
        log_miss = torch.where(miss > 0.5, torch.log1p(-log_pc.exp().clamp(max=0.6)), miss.log())
        return positive - miss.detach() * log_miss


@dataclass(frozen=True)
class Custom(Base):
    """A user's function from log-probabilities [B, K] to losses [B, K]. It runs eagerly."""

    function: Callable[[Tensor], Tensor]

    def loss(self, log_p: Tensor, t: Tensor) -> Tensor:
        losses = self.function(log_p)
        if losses.shape != log_p.shape:
            raise ValueError(
                f"base must return one loss for each class, shape {tuple(log_p.shape)}, "
                f"but returned shape {tuple(losses.shape)}"
            )
        return losses


# The kernels number the base losses in this order, and check these names when they load.
FUSED = (CE, GCE, SCE, MAE, Focal, APL, JS, JNPL)
NAMES = tuple(kind.__name__.lower() for kind in FUSED)

BaseLike = str | Base | Callable[[Tensor], Tensor]


def default(name: str, num_classes: int, form: str) -> Base:
    """The loss that a name stands for. `form` is a head's, or "linear" for logits."""
    check_choice("base", name, NAMES)
    check_choice("form", form, ("tempered", "bounded", "paper", "linear"))
    k = num_classes
    table: dict[str, tuple[float, ...]] = {"ce": (), "focal": (0.5,), "jnpl": (0.01,)}
    # Each pulls about as hard as CE. At 1, JNPL's positive term would merge classes.
    if form == "tempered":
        s = _surprise(k)
        table.update(gce=(0.7 / s,), sce=(0.5, s / A), mae=(2 * s,))
        table.update(apl=(k / 4, 1.5 * s / A), js=(0.1,))
    elif form == "bounded":  # p stays near 1 / K, so terms whose gradient follows it grow with K
        table.update(gce=(0.01 if k < 100 else 0.001,), sce=(0.5, k / (4 * A)), mae=(k / 2,))
        table.update(apl=(k * math.log(k) / 2, k / (4 * A)), js=(min(0.1, 1 / k),), jnpl=(0.1,))
    else:
        table.update(gce=(min(0.7, 1.62 / math.log(k)),), sce=(0.1, 1.0) if k < 100 else (6.0, 0.1))
        table.update(mae=(max(2.0, k / 10),), apl=(max(1.0, k / 10), 1.0), js=(min(0.1, 1 / k),))
    arguments = table[name]
    return FUSED[NAMES.index(name)](*arguments)


def resolve(base: BaseLike, num_classes: int, form: str) -> Base:
    """The loss that runs."""
    if isinstance(base, str):
        base = default(base, num_classes, form)
    if form == "tempered" and type(base) is APL:
        return SCE(base.alpha / num_classes, base.beta)  # K stands in for -sum ln p
    if form == "tempered" and type(base) is JNPL:
        return replace(base, all_negatives=2 * _surprise(num_classes))
    return base if isinstance(base, Base) else Custom(base)


def _surprise(num_classes: int) -> float:
    """The tempered -ln p at chance under the usual robustness, but at least 1."""
    q = tempered.usual_robustness(num_classes)
    return max(1.0, (1 - num_classes**-q) / q)


def _above_zero(value: Tensor) -> Tensor:
    return value.clamp(min=torch.finfo(value.dtype).tiny)
