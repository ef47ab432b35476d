"""The loss as a module and as a function."""

from student_ext.head.functional import base_loss, student_loss
from student_ext.head.plain import StudentLoss

__all__ = ["StudentLoss", "base_loss", "student_loss"]
