"""The Student (LT) loss: a classification head for noisy labels."""

from typing import TYPE_CHECKING

from student_ext import bases, hf, regularizers
from student_ext.head import StudentLoss, base_loss, student_loss
from student_ext.loss.targets import MixedTarget
from student_ext.row_adam import RowAdam
from student_ext.selection import SelfFilter

if TYPE_CHECKING:
    from student_ext.distributed import ShardedStudentLoss

__version__ = "0.2.0"

__all__ = [
    "MixedTarget",
    "RowAdam",
    "SelfFilter",
    "ShardedStudentLoss",
    "StudentLoss",
    "base_loss",
    "bases",
    "hf",
    "regularizers",
    "student_loss",
]


def __getattr__(name: str) -> object:
    if name == "ShardedStudentLoss":  # torch's checkpoint and compiler modules are slow to import
        from student_ext.distributed import ShardedStudentLoss

        return ShardedStudentLoss
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
