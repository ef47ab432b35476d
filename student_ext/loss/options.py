"""The settings of the loss, as one frozen value that is checked when it is made."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from student_ext.loss import bases, tempered
from student_ext.loss.checks import check_choice, check_integer, check_number
from student_ext.loss.regularizers import Confidence, Regularizer, WarmupConfidence

FORMS = ("bounded", "paper", "tempered")  # state dicts store the position in this tuple
REDUCTIONS = ("none", "sum", "mean")
BACKENDS = ("auto", "eager", "triton", "native")
WORKSPACE = 256 << 20


class Constants(NamedTuple):
    """The numbers in the formulas of docs/loss.md, for a head of a given form and size."""

    scale: float = 1.0  # s in d = s (1 - cos)
    order: float = 1.0  # a, which multiplies z in training
    sharpness: float = 1.0  # what multiplies z in predictions
    robustness: float = 0.0  # q
    margin: float = 0.1
    center_weight: float = 0.05
    least_dof: float = 0.1
    shortest: float = 0.0  # a mean is divided by at least this length
    centred: bool = False  # whether each row of features loses its own average


@dataclass(frozen=True)
class Options:
    base: bases.BaseLike = "ce"
    margin: float | None = None  # here and in the next line, None leaves it to the form
    center_weight: float | None = None
    form: str = "tempered"
    label_smoothing: float = 0.0
    ignore_index: int = -100
    reduction: str = "mean"
    backend: str = "auto"
    workspace: int | None = None
    regularizer: Regularizer | None = None
    negatives: int | None = None
    sparse: bool = False
    use_prior: bool = False
    robustness: float | None = None
    steep: bool = False  # a tempered head from format version 2, which keeps its density
    softness: float = 0.0  # from 0 to 1. `train` raises it where samples are few

    def __post_init__(self) -> None:
        if isinstance(self.base, type):
            raise TypeError(f"base must be an instance, but is the class {self.base.__name__}")
        if not (isinstance(self.base, bases.Base) or callable(self.base)):
            check_choice("base", self.base, bases.NAMES)
        check_choice("form", self.form, FORMS)
        if self.margin is not None:
            check_number("margin", self.margin)
        if self.center_weight is not None:
            check_number("center_weight", self.center_weight)
        if self.robustness is not None:
            check_number("robustness", self.robustness, high=1)
            if self.form != "tempered" and self.robustness:
                raise ValueError(f"robustness is for the tempered form, but form is {self.form!r}")
        check_number("label_smoothing", self.label_smoothing, high=1)
        check_integer("ignore_index", self.ignore_index)
        check_choice("reduction", self.reduction, REDUCTIONS)
        check_choice("backend", self.backend, BACKENDS)
        if self.workspace is not None:
            check_integer("workspace", self.workspace, 1)
        if self.negatives is not None:
            check_integer("negatives", self.negatives, 2)
        if self.regularizer is not None and not isinstance(
            self.regularizer, (Confidence, WarmupConfidence)
        ):
            raise TypeError(
                "regularizer must be None, Confidence(...) or WarmupConfidence(...), "
                f"but is {self.regularizer!r}"
            )

    @property
    def has_custom_base(self) -> bool:
        return not (isinstance(self.base, str) or type(self.base) in bases.FUSED)

    @property
    def scale(self) -> float:
        """s in d = s (1 - cos)."""
        return 2.0 if self.form == "paper" else 1.0

    @property
    def room(self) -> int:
        """The workspace in bytes."""
        return self.workspace or WORKSPACE

    def constants(self, classes: int, dim: int) -> Constants:
        own = _defaults(self, classes, dim)
        return own._replace(
            margin=own.margin if self.margin is None else self.margin,
            center_weight=own.center_weight if self.center_weight is None else self.center_weight,
        )

    def base_for(self, num_classes: int) -> bases.Base:
        return bases.resolve(self.base, num_classes, self.form)


def _defaults(options: Options, classes: int, dim: int) -> Constants:
    if options.form != "tempered":
        return Constants(options.scale)
    q = tempered.robustness(classes, dim) if options.robustness is None else options.robustness
    constants = Constants(robustness=q, margin=0.0, center_weight=0.0)
    if options.steep:  # its z spans more, which a lower order makes up for
        sharpness = max(2.0, math.log(classes) / 1.7)
        return constants._replace(order=0.6 * tempered.order(classes), sharpness=sharpness)
    softer = 1 - (1 - tempered.SOFT_ORDER) * options.softness
    return constants._replace(
        order=tempered.order(classes) * tempered.flattening(dim) * softer,
        margin=tempered.SOFT_MARGIN * options.softness,
        center_weight=tempered.center_weight(classes, dim, q),
        sharpness=tempered.sharpness(classes, dim),
        least_dof=tempered.LEAST_DOF,
        shortest=tempered.SHORTEST,
        centred=dim >= tempered.NARROWEST_CENTRED,
    )
