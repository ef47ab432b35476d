"""A sparse head under DistributedDataParallel, which averages only dense gradients of a head.

So the backward pass gives dense ones, and they turn sparse just before an optimiser's step.
"""

import functools
import weakref

from torch.optim.optimizer import register_optimizer_step_pre_hook

from student_ext import torch_private
from student_ext.head.base import Head

# A head stays here, since activation checkpointing repeats its call outside DDP's.
_HEADS: weakref.WeakSet[Head] = weakref.WeakSet()


def under_ddp(head: Head) -> bool:
    if head not in _HEADS and torch_private.ddp_manages(head.means):
        _HEADS.add(head)
        _watch_optimizers()
    return head in _HEADS


@functools.cache
def _watch_optimizers() -> None:
    register_optimizer_step_pre_hook(_make_sparse)


def _make_sparse(*_: object) -> None:
    for parameter in (p for head in _HEADS if head.sparse for p in head.parameters()):
        if parameter.grad is not None and not parameter.grad.is_sparse:
            parameter.grad = parameter.grad.to_sparse(1)
