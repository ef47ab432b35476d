"""What a fused backend is given and what it provides. docs/kernels.md has the algebra."""

import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, Protocol

from torch import Tensor

from student_ext.loss import bases, tempered
from student_ext.loss.logits import Best
from student_ext.loss.sampling import Draw, Drawn

# Spec.term is a position in TERMS: a base loss, or one of three passes that share the kernels.
# Those have the softmax link and no margin, center term, smoothing or class weights.
TERMS = (*bases.NAMES, "confidence", "rank", "best")
CE, JNPL = TERMS.index("ce"), TERMS.index("jnpl")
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
    centred: int  # 1: each row of features loses its own average before it is normalised
    a: float  # a and b are Base.weights()
    b: float
    scale: float
    margin: float
    center_weight: float
    smoothing: float
    order: float  # the logits are order * z + ln(prior)
    robustness: float  # q. It is above 0 under the tempered link, and 0 under the others
    least_dof: float  # what DOF_SQUARE and DOF_ABS add
    shortest: float  # a mean is divided by its length, or by this if it is more. It may be 0

    def for_kernels(self) -> "Spec":
        """With a tempered robustness above 0. Inside a graph, torch 2.11 would bake it in."""
        return self._replace(robustness=self.robustness + tempered.TINY * (self.link == TEMPERED))


INTEGERS = Spec._fields.index("a")


class Inputs(NamedTuple):
    """Contiguous tensors on one device, not always aligned. "Wide" is the accumulator's dtype."""

    features: Tensor  # [B, D], any float
    means: Tensor  # [K, D], any float
    dof: Tensor  # [K], wide; an n that is not positive is an error, or on a GPU a NaN
    labels: Tensor | None  # int64 [B] if plain, [B, T] if mixed; the backend checks their range
    weights: Tensor | None  # wide [B, T] if mixed; any float [B, K] if dense
    class_weight: Tensor | None  # [K], wide
    uniforms: Tensor | None  # [B, 2], float32, for JNPL
    # At most one of these two is there, as in Classes. The backward pass gets neither.
    prior: Tensor | None = None  # [K], wide
    tally: Tensor | None = None  # [K + 1], float64


SAVED = Inputs._fields.index("prior")  # how many of the inputs the backward pass gets


def readable(*tensors: Tensor | None) -> Sequence[Any]:
    """The tensors, or copies of those whose memory does not hold their values in order.

    Call it just before the kernels, and never in a traced region, where is_neg breaks the graph.
    """
    for tensor in tensors:
        if tensor is not None and (tensor.is_neg() or not tensor.is_contiguous()):
            return [t if t is None else t.contiguous().resolve_neg() for t in tensors]
    return tensors


outline = operator.attrgetter("shape", "dtype", "device")
Outlines = tuple[Any, ...]  # the outline of each tensor, or None for one that is absent


def outlines(tensors: Iterable[Tensor | None]) -> Outlines:
    return tuple([None if tensor is None else outline(tensor) for tensor in tensors])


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


class Rows(NamedTuple):
    """A matrix, Adam's state for it, and the gradient of some of its rows. All are contiguous.

    The floats are all float32 or all float64, but for `step`.
    """

    parameter: Tensor  # [K, ...]: a row has W numbers, which is 1 for a vector
    exp_avg: Tensor  # as the parameter
    exp_avg_sq: Tensor  # as the parameter
    step: Tensor  # [K], float32: how many updates each row has had
    values: Tensor  # [N, ...]: rows of the gradient
    rows: Tensor  # [N], int32, sorted, each in [0, K). The values of equal rows add up, in order
    order: Tensor  # [N], int64: values[order[j]] belongs to rows[j]
    lr: Tensor  # [], so that a scheduler can change it under a CUDA graph


class Adam(NamedTuple):
    beta1: float
    beta2: float
    eps: float
    weight_decay: float


class Kernels(Protocol):
    """A fused backend. No method waits on the GPU, and only `adam` writes to its inputs."""

    def why_missing(self, device_type: str) -> str:
        """Why the backend cannot run on this kind of device, or an empty string if it can."""

    def allocate(self, inputs: Inputs, spec: Spec) -> list[Tensor]:
        """Empty tensors like those that `forward` returns. Sizes may be symbolic, so it must not
        branch on B."""

    def forward(self, inputs: Inputs, spec: Spec, shard: Shard | None) -> list[Tensor]:
        """The wide loss, [B] or [], and then what the backward pass needs. B may be 0."""

    def backward(
        self,
        grad: Tensor,
        inputs: Inputs,
        saved: list[Tensor],
        spec: Spec,
        needs: Needs,
        shard: Shard | None,
    ) -> Gradients:
        """Gradients in their inputs' dtypes. `saved` is what `forward` returned after the loss."""

    def best(self, inputs: Inputs, spec: Spec, temperature: Tensor, k: int) -> Best | None:
        """What `logits.best` returns, or None if this k is not served. The target is [B, 0]."""

    def draw(self, labels: Tensor, key: Tensor, tally: Tensor, draw: Draw) -> Drawn:
        """What `sampling.draw` returns, with the same classes for the same key."""

    def adam(self, rows: Rows, adam: Adam) -> None:
        """What `row_adam.update` does, in one pass over the rows."""
