"""A sharded head in a model whose backbone is data-parallel."""

from collections.abc import Iterable
from typing import TypeVar

import torch
from torch import Tensor, nn

from student_ext import torch_private
from student_ext.distributed.head import ShardedStudentLoss

Model = TypeVar("Model", bound=nn.Module)


def sharded_heads(model: nn.Module) -> dict[str, ShardedStudentLoss]:
    return {name: m for name, m in model.named_modules() if isinstance(m, ShardedStudentLoss)}


def exclude_from_ddp(model: Model) -> Model:
    """Tell DistributedDataParallel neither to broadcast nor to average the sharded heads."""
    names: set[str] = set()
    for prefix, head in sharded_heads(model).items():
        names.update(name for name, _ in head.named_parameters(prefix))
        names.update(name for name, _ in head.named_buffers(prefix))
    torch_private.ignore_in_ddp(model, names)
    return model


@torch.no_grad()
def clip_grad_norm_(model: nn.Module, max_norm: float) -> Tensor:
    """Clip by the norm over all shards, and return it. Torch's own sees one rank's shard only."""
    heads = sharded_heads(model).values()
    sharded = [p for head in heads for p in head.parameters()]
    taken = set(sharded)
    others = [p for p in model.parameters() if p not in taken]

    def norm(parameters: Iterable[Tensor]) -> Tensor:
        grads = [p.grad for p in parameters if p.grad is not None]
        # Older releases of torch have no norm of a sparse tensor.
        total = nn.utils.get_total_norm(
            [g.coalesce().values() if g.is_sparse else g for g in grads]
        )
        if hasattr(total, "full_tensor"):  # under FSDP2
            total = total.full_tensor()
        return total.to(next(model.parameters()).device, torch.float32)

    norms = [head.ranks.stack(norm(head.parameters())) for head in heads]
    total = torch.cat([*norms, norm(others)[None]]).norm()
    for parameters in (sharded, others):  # apart, since FSDP2's tensors do not mix with plain ones
        nn.utils.clip_grads_with_norm_(parameters, max_norm, total)
    return total
