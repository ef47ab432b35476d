"""The Student (LT) loss: a classification head for noisy labels."""

from student_ext import bases, regularizers
from student_ext.distributed import ShardedStudentLoss
from student_ext.functional import base_loss, student_loss
from student_ext.head import StudentLoss
from student_ext.selection import SelfFilter
from student_ext.targets import MixedTarget

__version__ = "0.1.0"

__all__ = [
    "MixedTarget",
    "SelfFilter",
    "ShardedStudentLoss",
    "StudentLoss",
    "base_loss",
    "bases",
    "regularizers",
    "student_loss",
]
