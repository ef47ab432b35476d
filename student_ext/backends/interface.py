"""What a fused backend is given and what it provides. docs/kernels.md has the algebra."""

from typing import NamedTuple, Protocol

from torch import Tensor

from student_ext import bases

# Spec.term is a position in bases.FUSED, or one of two passes that share the kernels. Both come
# with plain labels, bounded = 0, and no margin, center term, smoothing or class weights.
JNPL = bases.FUSED.index(bases.JNPL)
APL = bases.FUSED.index(bases.APL)
CONFIDENCE = len(bases.FUSED)  # regularizers.confidence, with the threshold in Spec.a
RANK = CONFIDENCE + 1  # how many classes have a larger z than the label; it has no backward pass

# Spec.dof_rule: how n follows from Inputs.dof.
DOF_ITSELF, DOF_SQUARE, DOF_ABS = range(3)


class Spec(NamedTuple):
    """The options as plain numbers, integers first. csrc/problem.h has the same fields."""

    term: int
    bounded: int  # 1: p = softmax(f / |f|). 0: p = softmax(z)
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


class Shard(Protocol):
    """Marks the means, dof and class weights as rows `offset` onward of `total` classes.

    Every rank has the same features and target, plain or mixed, with labels in [0, total), and
    at least one class. Each gets the whole loss, and its own addend of the features' gradient.
    """

    @property
    def offset(self) -> int: ...

    @property
    def total(self) -> int: ...

    def gather(self, message: Tensor) -> Tensor:
        """Every rank's `message`, of one shape on all ranks, stacked in rank order."""


Needs = tuple[bool, bool, bool]  # gradients of the features, the means and the dof
Gradients = tuple[Tensor | None, Tensor | None, Tensor | None]


class Kernels(Protocol):
    """A fused backend. No method waits on the GPU or writes to its inputs."""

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
    ) -> Gradients:
        """Gradients in their inputs' dtypes. `grad` is contiguous; `saved` is outputs[1:]."""
