"""Base losses: what the head does with the log-probability of the labelled class."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from student_ext.checks import check_choice, check_number

A = -math.log(1e-4)  # reverse cross-entropy's stand-in for -ln 0


class Base(ABC):
    @abstractmethod
    def loss(self, log_p: Tensor, t: Tensor) -> Tensor:
        """[B, K] or [B, 1]: entry k is the row's loss if k is its label. t is the dense target."""

    def weights(self) -> tuple[float, float]:
        """The two numbers that the kernels take for this loss."""
        return 0.0, 0.0


@dataclass(frozen=True)
class CE(Base):
    """Cross-entropy."""

    def loss(self, log_p: Tensor, t: Tensor) -> Tensor:
        return -log_p


@dataclass(frozen=True)
class GCE(Base):
    """Generalised cross-entropy (Zhang and Sabuncu 2018)."""

    q: float = 0.7

    def __post_init__(self) -> None:
        check_number("q", self.q, high=1, open_low=True)

    def loss(self, log_p: Tensor, t: Tensor) -> Tensor:
        return _one_minus(self.q * log_p) / self.q

    def weights(self) -> tuple[float, float]:
        return self.q, 0.0


@dataclass(frozen=True)
class _ActivePassive(Base):
    alpha: float
    beta: float

    def __post_init__(self) -> None:
        check_number("alpha", self.alpha)
        check_number("beta", self.beta)

    def weights(self) -> tuple[float, float]:
        return self.alpha, self.beta * A


@dataclass(frozen=True)
class SCE(_ActivePassive):
    """Symmetric cross-entropy (Wang et al. 2019)."""

    def loss(self, log_p: Tensor, t: Tensor) -> Tensor:
        return -self.alpha * log_p + self.beta * A * _one_minus(log_p)


@dataclass(frozen=True)
class APL(_ActivePassive):
    """Normalised cross-entropy plus reverse cross-entropy (Ma et al. 2020)."""

    def loss(self, log_p: Tensor, t: Tensor) -> Tensor:
        return self.alpha * log_p / log_p.sum(1, keepdim=True) + self.beta * A * _one_minus(log_p)


@dataclass(frozen=True)
class MAE(Base):
    """Mean absolute error (Ghosh et al. 2017)."""

    scale: float = 2.0

    def __post_init__(self) -> None:
        check_number("scale", self.scale)

    def loss(self, log_p: Tensor, t: Tensor) -> Tensor:
        return self.scale * _one_minus(log_p)

    def weights(self) -> tuple[float, float]:
        return self.scale, 0.0


@dataclass(frozen=True)
class Focal(Base):
    """Focal loss (Lin et al. 2017)."""

    gamma: float = 0.5

    def __post_init__(self) -> None:
        check_number("gamma", self.gamma)

    def loss(self, log_p: Tensor, t: Tensor) -> Tensor:
        return -(_above_zero(_one_minus(log_p)) ** self.gamma) * log_p

    def weights(self) -> tuple[float, float]:
        return self.gamma, 0.0


@dataclass(frozen=True)
class JS(Base):
    """Scaled Jensen-Shannon divergence (Englesson and Azizpour 2021)."""

    pi: float = 0.1

    def __post_init__(self) -> None:
        check_number("pi", self.pi, high=1, open_low=True, open_high=True)

    def loss(self, log_p: Tensor, t: Tensor) -> Tensor:
        # Written so that each term is of the order of pi, which may be as small as 1 / K.
        log_p = log_p.clamp(min=-40)  # the loss is flat below, and 1 / p^2 would overflow
        p, rest = log_p.exp(), _one_minus(log_p)
        gap = torch.log1p(self.pi * rest / p)  # ln m_y - ln p_y
        norm = -(1 - self.pi) * math.log1p(-self.pi)
        return rest - (self.pi * log_p + (p + self.pi * rest) * gap) / norm

    def weights(self) -> tuple[float, float]:
        return self.pi, -math.log1p(-self.pi)


@dataclass(frozen=True)
class JNPL(Base):
    """Joint negative and positive learning (Kim et al. 2021)."""

    weight: float = 1.0

    def __post_init__(self) -> None:
        check_number("weight", self.weight)

    @staticmethod
    def uniforms(like: Tensor) -> Tensor:
        """[B, 2] from torch's generator, in float32 always, so that backends and dtypes agree."""
        return torch.rand(like.shape[0], 2, dtype=torch.float32, device=like.device)

    def loss(self, log_p: Tensor, t: Tensor) -> Tensor:
        classes = log_p.shape[1]
        pick, accept = self.uniforms(log_p).split(1, dim=1)
        other = (pick * (classes - 1)).long().clamp(max=classes - 2)
        log_pc = log_p.gather(1, other + (other >= t.argmax(1, keepdim=True)))
        rest = _above_zero(_one_minus(log_pc))
        # ln(1 - p): log1p is exact for a small p, and the log of the rest for a large one.
        log_rest = torch.where(rest > 0.5, torch.log1p(-log_pc.exp().clamp(max=0.6)), rest.log())
        negative = -rest.detach() * log_rest

        log_ph, log_second = log_p.topk(2, dim=1).values.split(1, dim=1)
        p = log_ph.detach().exp()
        counts = (log_second < -math.log(classes)) & (accept < p)
        factor = (1 + p) * (1 + p**2) * (1 + p**4) * (1 + p**8)
        return negative - self.weight * (counts * factor) * log_ph

    def weights(self) -> tuple[float, float]:
        return self.weight, 0.0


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


# The kernels number the base losses in this order.
FUSED = (CE, GCE, SCE, MAE, Focal, APL, JS, JNPL)
NAMES = tuple(kind.__name__.lower() for kind in FUSED)

BaseLike = str | Base | Callable[[Tensor], Tensor]


def default(name: str, num_classes: int, form: str) -> Base:
    """The loss that a name stands for. `form` is "bounded", "paper", or "linear" for logits."""
    check_choice("base", name, NAMES)
    check_choice("form", form, ("bounded", "paper", "linear"))
    k, bounded = num_classes, form == "bounded"
    # The bounded p_y stays between about 1 / K and e / K. Terms whose gradient is proportional
    # to it are scaled by K, so that every loss pulls about as hard as CE.
    if name == "gce":
        return GCE((0.01 if k < 100 else 0.001) if bounded else min(0.7, 1.62 / math.log(k)))
    if name == "sce":
        return SCE(0.5, k / (4 * A)) if bounded else SCE(0.1, 1.0) if k < 100 else SCE(6.0, 0.1)
    if name == "mae":
        return MAE(k / 2 if bounded else max(2.0, k / 10))
    if name == "apl":
        return APL(k * math.log(k) / 2, k / (4 * A)) if bounded else APL(max(1.0, k / 10), 1.0)
    if name == "js":
        return JS(min(0.1, 1 / k))
    if name == "jnpl":
        return JNPL(0.1 if bounded else 0.01)  # at 1, the positive term merges classes
    return Focal(0.5) if name == "focal" else CE()


def resolve(base: BaseLike, num_classes: int, form: str) -> Base:
    if isinstance(base, str):
        return default(base, num_classes, form)
    return base if isinstance(base, Base) else Custom(base)


def _one_minus(log_p: Tensor) -> Tensor:
    # expm1's own derivative, result + 1, loses a small p; exp's derivative keeps it.
    p = log_p.exp()
    return -torch.expm1(log_p.detach()) - (p - p.detach())


def _above_zero(value: Tensor) -> Tensor:
    return value.clamp(min=torch.finfo(value.dtype).tiny)
