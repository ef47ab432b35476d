"""`--sharded`: steps use a sharded head; predictions and checkpoints use a gathered copy.

So a checkpoint is that of a plain run: it predicts anywhere, and resumes on any number of ranks.
"""

from __future__ import annotations

from typing import Any

import torch
import torch.distributed as dist

from student_ext import StudentLoss

from .world import World


def shard(head: StudentLoss, world: World) -> Any:
    from student_ext.distributed import ShardedStudentLoss

    if world.size == 1:
        raise ValueError("--sharded needs several processes; start the command with torchrun")
    sharded = ShardedStudentLoss(
        head.num_classes, head.dim, device=world.device, **vars(head.options)
    )
    try:
        sharded.backend_for(sharded.means)
    except RuntimeError as error:
        raise ValueError(f"--sharded: {error}") from error
    sharded.load_state_dict(head.state_dict())
    return sharded


def _with_head_moments(state: dict[str, Any], head: Any, change: Any) -> dict[str, Any]:
    """An optimiser's state dict with `change` applied to the head's tensors, which come last."""
    changed = dict(state["state"])
    for index in state["param_groups"][0]["params"][-len(list(head.parameters())) :]:
        moments = changed.get(index, {}).items()
        changed[index] = {key: change(value) if value.ndim else value for key, value in moments}
    return state | {"state": changed}


def whole_moments(state: dict[str, Any], head: Any) -> dict[str, Any]:
    """On rank 0, the optimiser's state for all classes. Every rank calls this."""

    def gather(own: torch.Tensor) -> torch.Tensor:
        parts: list[Any] | None = [None] * dist.get_world_size() if dist.get_rank() == 0 else None
        dist.gather_object(own.cpu(), parts)
        return torch.cat(parts) if parts else own

    return _with_head_moments(state, head, gather)


def own_moments(state: dict[str, Any], head: Any) -> dict[str, Any]:
    rows = slice(head.classes.start, head.classes.stop)
    return _with_head_moments(state, head, lambda whole: whole[rows].clone())
