"""What a fused backend is given and what it provides. docs/kernels.md has the algebra."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, Protocol

from torch import Tensor

from student_ext.loss import bases

# Spec.term is a position in TERMS: a base loss, or one of three passes that share the kernels.
# Those have the softmax link and no margin, center term, smoothing or class weights.
TERMS = (*bases.NAMES, "confidence", "rank", "best")
CE, APL, JNPL = (TERMS.index(name) for name in ("ce", "apl", "jnpl"))
CONFIDENCE = TERMS.index("confidence")  # regularizers.confidence, with the threshold in Spec.a
RANK = TERMS.index("rank")  # how many classes have a larger logit than the label; no backward pass
BEST = TERMS.index("best")  # Kernels.best

SOFTMAX, BOUNDED, TEMPERED = range(3)  # Spec.link: how the base loss's p follows from the logits
DOF_ITSELF, DOF_SQUARE, DOF_ABS = range(3)  # Spec.dof_rule: how n follows from Inputs.dof


class Spec(NamedTuple):
    """The options as plain numbers, integers first. csrc/numbers.h has the same names."""

    term: int
    link: int
    dof_rule: int
    reduction: int  # a position in options.REDUCTIONS
    ignore_index: int
    half: int  # 1: the products may take half-precision operands
    keep: int  # 1: a backward pass may follow, so cosines are worth keeping
    workspace: int  # bytes
    a: float  # a and b are Base.weights()
    b: float
    scale: float
    margin: float
    center_weight: float
    smoothing: float
    order: float  # the logits are order * z + ln(prior)


INTEGERS = Spec._fields.index("a")


class Inputs(NamedTuple):
    """Contiguous tensors on one device, not always aligned. "Wide" is the accumulator's dtype."""

    features: Tensor  # [B, D], any float
    means: Tensor  # [K, D], any float
    dof: Tensor  # [K], wide
    labels: Tensor | None  # int64 [B] if plain, [B, T] if mixed; the backend checks their range
    weights: Tensor | None  # wide [B, T] if mixed; any float [B, K] if dense
    class_weight: Tensor | None  # [K], wide
    uniforms: Tensor | None  # [B, 2], float32, for JNPL
    prior: Tensor | None = None  # as in Classes, wide if float. The backward pass gets None


def outlines(tensors: Iterable[Tensor | None]) -> tuple[Any, ...]:
    """Each one's shape, dtype and device, and whether its memory holds its values in order."""
    found: list[Any] = []
    for t in tensors:
        found.append(
            None
            if t is None
            else (t.shape, t.dtype, t.device, t.is_contiguous() and not t.is_neg())
        )
    return tuple(found)


class Shard(NamedTuple):
    """Marks the per-class inputs as rows `offset` onward of `total` classes.

    Every rank has the same features and target, plain or mixed, with labels in [0, total), and
    at least one class. Each gets the whole loss, and its own addend of the features' gradient.
    """

    offset: int
    total: int
    gather: Callable[[Tensor], Tensor]  # stacks every rank's tensor, in rank order


Needs = tuple[bool, bool, bool]  # gradients of the features, the means and the dof
Gradients = tuple[Tensor | None, Tensor | None, Tensor | None]


class Kernels(Protocol):
    """A fused backend. No method waits on the GPU or writes to its inputs."""

    def why_missing(self, device_type: str) -> str: ...

    def allocate(self, inputs: Inputs, spec: Spec) -> list[Tensor]:
        """Empty outputs: the wide loss, [B] or [], and then what the backward pass needs.

        This is the op's fake implementation too, so it must not branch on B.
        """

    def forward(
        self, inputs: Inputs, outputs: list[Tensor], spec: Spec, shard: Shard | None
    ) -> None:
        """Fill `outputs`. B may be 0."""

    def backward(
        self,
        grad: Tensor,
        inputs: Inputs,
        saved: list[Tensor],
        spec: Spec,
        needs: Needs,
        shard: Shard | None,
        tally: Tensor | None,
    ) -> Gradients:
        """Gradients in their inputs' dtypes. `grad` is contiguous; `saved` is outputs[1:].

        Each counted row adds 1 to `tally` [K + 1] at its plain label, and 1 at the end.
        """

    def best(
        self, inputs: Inputs, spec: Spec, temperature: Tensor, k: int
    ) -> tuple[Tensor, Tensor, Tensor] | None:
        """What `logits.best` returns, or None if this k is not served. The target is [B, 0]."""
