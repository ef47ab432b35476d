"""The Student head with its classes split over the ranks. docs/distributed.md is the guide."""

import importlib
from typing import TYPE_CHECKING, Any

from student_ext.distributed.ddp import clip_grad_norm_, exclude_from_ddp
from student_ext.distributed.head import ShardedStudentLoss

if TYPE_CHECKING:
    from student_ext.distributed.checkpoint import load, save

__all__ = ["ShardedStudentLoss", "clip_grad_norm_", "exclude_from_ddp", "load", "save"]


def __getattr__(name: str) -> Any:
    if name in ("load", "save"):  # torch.distributed.checkpoint is slow to import
        return getattr(importlib.import_module("student_ext.distributed.checkpoint"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
