"""The update: Adam or SGD on a cosine schedule, with loss scaling and a gradient clip."""

from __future__ import annotations

import math
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.utils import clip_grads_with_norm_, get_total_norm

from .network import Network
from .settings import Settings


def _norm(module: torch.nn.Module) -> Tensor:
    return get_total_norm([p.grad for p in module.parameters() if p.grad is not None])


class Optimiser:
    def __init__(self, network: Network, settings: Settings) -> None:
        self.network, self.settings = network, settings
        self.parameters = [p for p in network.parameters() if p.requires_grad]
        common: dict[str, Any] = {"lr": settings.lr, "weight_decay": settings.weight_decay}
        self.inner = (
            torch.optim.Adam(self.parameters, fused=True, **common)
            if settings.opt == "adam"
            else torch.optim.SGD(self.parameters, momentum=settings.momentum, **common)
        )
        scaled = network.half_type == torch.float16
        self.scaler = torch.amp.GradScaler(network.device.type, enabled=scaled)

    def step(self, loss: Tensor, epoch: float) -> None:
        """One update, `epoch` epochs into the run. Selection changes the steps in an epoch."""
        settings = self.settings
        cosine = (1 + math.cos(math.pi * epoch / settings.epochs)) / 2
        self.inner.param_groups[0]["lr"] = settings.lr * cosine
        self.scaler.scale(loss).backward()
        if settings.clip_grad:
            self.scaler.unscale_(self.inner)
            clip_grads_with_norm_(self.parameters, settings.clip_grad, self._gradient_norm())
        self.scaler.step(self.inner)
        self.scaler.update()
        self.inner.zero_grad()

    def _gradient_norm(self) -> Tensor:
        head = _norm(self.network.head).square()
        if self.settings.sharded:  # ranks that clipped differently would drift apart
            dist.all_reduce(head)
        return (_norm(self.network.backbone).square() + head).sqrt()

    def state_dict(self) -> dict[str, Any]:
        return {"inner": self.inner.state_dict(), "scaler": self.scaler.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.inner.load_state_dict(state["inner"])
        if state["scaler"]:
            self.scaler.load_state_dict(state["scaler"])
