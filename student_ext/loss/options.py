"""The settings of the loss, as one frozen value that is checked when it is made."""

from dataclasses import dataclass

from torch import Tensor

from student_ext.loss import bases, tempered
from student_ext.loss.checks import check_choice, check_integer, check_number
from student_ext.loss.regularizers import Confidence, Regularizer, WarmupConfidence

FORMS = ("bounded", "paper", "tempered")  # state dicts store the position in this tuple
REDUCTIONS = ("none", "sum", "mean")
BACKENDS = ("auto", "eager", "triton", "native")
WORKSPACE = 256 << 20


@dataclass(frozen=True)
class Options:
    base: bases.BaseLike = "ce"
    margin: float = 0.1
    center_weight: float = 0.05
    form: str = "tempered"
    label_smoothing: float = 0.0
    ignore_index: int = -100
    reduction: str = "mean"
    backend: str = "auto"
    workspace: int = WORKSPACE
    regularizer: Regularizer | None = None
    negatives: int | None = None
    sparse: bool = False
    use_prior: bool = False

    def __post_init__(self) -> None:
        if isinstance(self.base, type):
            raise TypeError(f"base must be an instance, but is the class {self.base.__name__}")
        if not (isinstance(self.base, bases.Base) or callable(self.base)):
            check_choice("base", self.base, bases.NAMES)
        check_number("margin", self.margin)
        check_number("center_weight", self.center_weight)
        check_choice("form", self.form, FORMS)
        check_number("label_smoothing", self.label_smoothing, high=1)
        check_integer("ignore_index", self.ignore_index)
        check_choice("reduction", self.reduction, REDUCTIONS)
        check_choice("backend", self.backend, BACKENDS)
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
    def scale(self) -> float:
        """s in d = s (1 - cos)."""
        return 2.0 if self.form == "paper" else 1.0

    def order(self, num_classes: int) -> float:
        return tempered.order(num_classes) if self.form == "tempered" else 1.0

    def sharpness(self, num_classes: int) -> float:
        return tempered.sharpness(num_classes) if self.form == "tempered" else 1.0

    def center(self, num_classes: int) -> float:
        """The weight of d. The tempered form scales it as the base loss of an average class."""
        order = self.order(num_classes)
        return self.center_weight * (order * num_classes ** (1 / order) if order > 1 else 1)

    def base_for(self, num_classes: int) -> bases.Base:
        return bases.resolve(self.base, num_classes, self.form)

    def dof_from(self, raw_dof: Tensor) -> Tensor:
        """n from the head's raw parameter r."""
        return (raw_dof.abs() if self.form == "paper" else raw_dof.square()) + 0.1
