"""The Student head with its classes split over the ranks. docs/distributed.md is the guide."""

from student_ext.distributed.ddp import clip_grad_norm_, exclude_from_ddp
from student_ext.distributed.head import ShardedStudentLoss

__all__ = ["ShardedStudentLoss", "clip_grad_norm_", "exclude_from_ddp"]
