"""The update: Adam or SGD on a cosine schedule, with loss scaling and a gradient clip."""

from __future__ import annotations

import math
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer

from student_ext import RowAdam
from student_ext.train.architecture.network import Network
from student_ext.train.settings import Settings

_WARM_UP = 0.1  # of a fine-tuning run


class Optimiser:
    """The head has an optimiser of its own, as its gradients may be sparse or sharded."""

    def __init__(self, network: Network, settings: Settings) -> None:
        self.settings, self.device = settings, network.device
        self._parameters = [
            [p for p in part.parameters() if p.requires_grad]
            for part in (network.backbone, network.head)
        ]
        self.backbone = self._dense(self._parameters[0])
        self.head, self._head_pace = (
            self._sparse(self._parameters[1], min(1, settings.negatives / network.classes))
            if settings.negatives
            else (self._dense(self._parameters[1]), 1.0)
        )
        scaled = network.half_type == torch.float16
        self.scaler = torch.amp.GradScaler(self.device.type, enabled=scaled)

    def _dense(self, parameters: list[nn.Parameter]) -> Optimizer:
        settings = self.settings
        groups: list[dict[str, Any]] = [{"params": parameters}]
        if settings.encoder:
            groups = [
                {"params": [p for p in parameters if p.ndim > 1]},
                {"params": [p for p in parameters if p.ndim <= 1], "weight_decay": 0.0},
            ]
        common: dict[str, Any] = {"lr": settings.lr, "weight_decay": settings.weight_decay}
        if settings.opt == "sgd":  # unfused, it would wait for the loss scaler's check
            fused = self.device.type == "cuda"
            return torch.optim.SGD(groups, momentum=settings.momentum, fused=fused, **common)
        # Adam scales an L2 term up to a full step, which erases weights that get little gradient.
        kind = torch.optim.AdamW if settings.encoder else torch.optim.Adam
        return kind(groups, fused=True, **common)

    def _sparse(self, parameters: list[nn.Parameter], drawn: float) -> tuple[Optimizer, float]:
        """One that moves only a step's rows, and the factor on its rate.

        A row is in the share `drawn` of the steps. It goes as far and as soon as a dense one would.
        """
        if self.settings.opt == "sgd":
            return torch.optim.SGD(parameters), 1 / max(1 - self.settings.momentum, 0.01)
        betas = 0.9 ** (1 / drawn), 0.999 ** (1 / drawn)
        return RowAdam(parameters, betas=betas), drawn**-0.5

    def step(self, loss: Tensor, epoch: float) -> None:
        """One update, `epoch` epochs into the run. Selection changes the steps in an epoch."""
        settings, parts = self.settings, (self.backbone, self.head)
        done = epoch / settings.epochs
        rate = settings.lr * (1 + math.cos(math.pi * epoch / settings.epochs)) / 2
        if settings.fine_tune and settings.encoder:  # Adam's first steps are its largest
            rate *= min(1, 0.1 + done / _WARM_UP)
        self.scaler.scale(loss).backward()
        for part in parts:
            self.scaler.unscale_(part)
        if settings.clip_grad:
            self._clip(settings.clip_grad)
        for part, pace in zip(parts, (1, self._head_pace), strict=True):
            for group in part.param_groups:
                group["lr"] = rate * pace
            self.scaler.step(part)
            part.zero_grad()
        self.scaler.update()

    def _clip(self, most: float) -> None:
        grads = [
            [_dense_part(p.grad) for p in part if p.grad is not None] for part in self._parameters
        ]
        backbone, head = (nn.utils.get_total_norm(part).square() for part in grads)
        if self.settings.sharded:
            dist.all_reduce(head)
        # After an overflow in one part, the scaler still steps the other: keep NaN out of it.
        norm = (backbone + head).sqrt().nan_to_num(math.inf, math.inf)
        nn.utils.clip_grads_with_norm_(self._parameters[0], most, norm)
        for grad in grads[1]:  # that call would copy a sparse gradient
            grad *= (most / (norm + 1e-6)).clamp(max=1)


def _dense_part(grad: Tensor) -> Tensor:
    return grad._values() if grad.is_sparse else grad  # coalescing would wait on the GPU
