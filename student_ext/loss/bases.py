"""Base losses: what the head does with the log-probability of the labelled class."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from student_ext.loss.checks import check_choice, check_number

A = -math.log(1e-4)  # reverse cross-entropy's stand-in for -ln 0


class Base(ABC):
    @abstractmethod
    def loss(self, log_p: Tensor, t: Tensor) -> Tensor:
        """[B, K]: entry k is the row's loss if k is its label. t is the dense target."""

    def row_loss(self, log_p: Tensor, t: Tensor, uniforms: Tensor | None) -> Tensor | float:
        """[B, 1]: what the row adds whatever its label. `log_p` is the posterior, in every form."""
        return 0.0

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
        return one_minus_exp(self.q * log_p) / self.q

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
        return -self.alpha * log_p + self.beta * A * one_minus_exp(log_p)


@dataclass(frozen=True)
class APL(_ActivePassive):
    """Normalised cross-entropy plus reverse cross-entropy (Ma et al. 2020)."""

    def loss(self, log_p: Tensor, t: Tensor) -> Tensor:
        return self.alpha * log_p / log_p.sum(1, keepdim=True) + self.beta * A * one_minus_exp(
            log_p
        )


@dataclass(frozen=True)
class MAE(Base):
    """Mean absolute error (Ghosh et al. 2017)."""

    scale: float = 2.0

    def __post_init__(self) -> None:
        check_number("scale", self.scale)

    def loss(self, log_p: Tensor, t: Tensor) -> Tensor:
        return self.scale * one_minus_exp(log_p)

    def weights(self) -> tuple[float, float]:
        return self.scale, 0.0


@dataclass(frozen=True)
class Focal(Base):
    """Focal loss (Lin et al. 2017)."""

    gamma: float = 0.5

    def __post_init__(self) -> None:
        check_number("gamma", self.gamma)

    def loss(self, log_p: Tensor, t: Tensor) -> Tensor:
        return -(_above_zero(one_minus_exp(log_p)) ** self.gamma) * log_p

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
        p, miss = log_p.exp(), one_minus_exp(log_p)
        gap = torch.log1p(self.pi * miss / p)  # ln m_y - ln p_y
        norm = -(1 - self.pi) * math.log1p(-self.pi)
        return miss - (self.pi * log_p + (p + self.pi * miss) * gap) / norm

    def weights(self) -> tuple[float, float]:
        return self.pi, -math.log1p(-self.pi)


@dataclass(frozen=True)
class JNPL(Base):
    """Joint negative and positive learning (Kim et al. 2021)."""

    weight: float = 1.0
    # The negative terms of all other classes together have the gradient of 1 - p_y.
    all_negatives: float = field(default=0.0, repr=False)  # its weight, which `resolve` sets

    def __post_init__(self) -> None:
        check_number("weight", self.weight)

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

    def weights(self) -> tuple[float, float]:
        return self.weight, self.all_negatives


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
    # Each pulls about as hard as CE. At chance the tempered p is 1 / e. The bounded p stays between
    # about 1 / K and e / K, so terms whose gradient is proportional to it are scaled by K.
    tempered, bounded, softmax = {
        "ce": lambda: (CE(),) * 3,
        "gce": lambda: (
            GCE(0.7),
            GCE(0.01 if k < 100 else 0.001),
            GCE(min(0.7, 1.62 / math.log(k))),
        ),
        "sce": lambda: (
            SCE(0.5, 1 / A),
            SCE(0.5, k / (4 * A)),
            SCE(0.1, 1.0) if k < 100 else SCE(6.0, 0.1),
        ),
        "mae": lambda: (MAE(2.0), MAE(k / 2), MAE(max(2.0, k / 10))),
        "focal": lambda: (Focal(0.5),) * 3,
        "apl": lambda: (
            APL(k / 4, 1.5 / A),
            APL(k * math.log(k) / 2, k / (4 * A)),
            APL(max(1.0, k / 10), 1.0),
        ),
        "js": lambda: (JS(0.1), JS(min(0.1, 1 / k)), JS(min(0.1, 1 / k))),
        "jnpl": lambda: (JNPL(0.01), JNPL(0.1), JNPL(0.01)),  # at 1, it merges classes
    }[name]()
    return {"tempered": tempered, "bounded": bounded}.get(form, softmax)


def resolve(base: BaseLike, num_classes: int, form: str) -> Base:
    """The loss that runs."""
    if isinstance(base, str):
        base = default(base, num_classes, form)
    if form == "tempered" and type(base) is APL:
        return SCE(base.alpha / num_classes, base.beta)  # the tempered ln p sum to -K
    if form == "tempered" and type(base) is JNPL:
        return replace(base, all_negatives=2.0)
    return base if isinstance(base, Base) else Custom(base)


def one_minus_exp(log_p: Tensor) -> Tensor:
    # expm1's own derivative, result + 1, loses a small p; exp's derivative keeps it.
    p = log_p.exp()
    return -torch.expm1(log_p.detach()) - (p - p.detach())


def _above_zero(value: Tensor) -> Tensor:
    return value.clamp(min=torch.finfo(value.dtype).tiny)
