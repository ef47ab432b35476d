"""The update: Adam or SGD on a cosine schedule, with loss scaling and a gradient clip."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from .network import Network
from .settings import Settings
from .sharding import own_moments, whole_moments


class Optimiser:
    def __init__(self, network: Network, settings: Settings) -> None:
        self.network, self.settings = network, settings
        parameters = [p for p in network.parameters() if p.requires_grad]
        common: dict[str, Any] = {"lr": settings.lr, "weight_decay": settings.weight_decay}
        self.inner = (
            torch.optim.Adam(parameters, fused=True, **common)
            if settings.opt == "adam"
            else torch.optim.SGD(parameters, momentum=settings.momentum, **common)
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
            self._clip(settings.clip_grad)
        self.scaler.step(self.inner)
        self.scaler.update()
        self.inner.zero_grad()

    def _clip(self, norm: float) -> None:
        if self.settings.sharded:
            from student_ext.distributed import clip_grad_norm_

            clip_grad_norm_(self.network, norm)
        else:
            torch.nn.utils.clip_grad_norm_(self.network.parameters(), norm)

    def state_dict(self) -> dict[str, Any]:
        inner = self.inner.state_dict()
        if self.settings.sharded:
            inner = whole_moments(inner, self.network.head)
        return {"inner": inner, "scaler": self.scaler.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        inner = state["inner"]
        if self.settings.sharded:
            inner = own_moments(inner, self.network.head)
        self.inner.load_state_dict(inner)
        if state["scaler"]:
            self.scaler.load_state_dict(state["scaler"])
