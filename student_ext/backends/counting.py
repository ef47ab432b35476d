"""Adding a step's labels to a head's tally.

That happens in the backward pass, once. So a forward pass that is repeated, by gradcheck or by
activation checkpointing, or that no step follows, leaves the loss as it was.
"""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from student_ext import torch_private
from student_ext.loss.targets import Target


class Counting:
    """One forward pass's claim on `tally`. The ranks of each named group add up their labels."""

    def __init__(self, tally: Tensor, groups: str = "") -> None:
        self.tally: Tensor | None = tally
        self.groups = groups

    def take(self) -> Tensor | None:
        tally, self.tally = self.tally, None
        return tally

    def after(self, loss: Tensor, target: Target, ignore_index: int) -> Tensor:
        """`loss`, whose backward pass now counts the strongest labels."""
        if not loss.requires_grad or torch_private.needs_plain_operations():
            return loss
        labels = target.strongest(ignore_index)
        if torch.compiler.is_compiling():
            return _counted(loss, self.tally, labels, ignore_index, self.groups)

        def hook(_: Tensor) -> None:
            if not torch.is_grad_enabled() and (tally := self.take()) is not None:
                # Not yet: a checkpoint may still repeat the forward pass.
                torch_private.after_backward(
                    lambda: _count(tally, labels, ignore_index, self.groups)
                )

        loss.register_hook(hook)
        return loss


def _count(tally: Tensor, labels: Tensor, ignore_index: int, groups: str) -> None:
    counted = (labels != ignore_index).long()
    added = torch.zeros_like(tally) if groups else tally
    added.index_add_(0, labels * counted, counted)[-1:].add_(counted.sum())
    if groups:
        for name in groups.split():
            dist.all_reduce(added, group=torch_private.group_named(name))
        tally += added


_count_op = torch.library.custom_op("student_ext::count", _count, mutates_args=("tally",))


@torch.library.custom_op("student_ext::counted", mutates_args=())
def _counted(loss: Tensor, tally: Tensor, labels: Tensor, ignore_index: int, groups: str) -> Tensor:
    return loss.clone()


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.arguments = inputs[1:]


def _differentiate(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    _count_op(*ctx.arguments)
    return grad, None, None, None, None


_counted.register_fake(lambda loss, *_: torch.empty_like(loss))
_counted.register_autograd(_differentiate, setup_context=_save)
