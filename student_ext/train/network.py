"""A backbone and its head."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from student_ext import MixedTarget
from student_ext.precision import cpu_has_bf16

from .heads import LogitHead, build_head
from .inputs import Inputs
from .models import build_backbone
from .settings import Settings


def half_type(device: torch.device) -> torch.dtype | None:
    """The half precision that is fast on this device. Emulated bf16 is far slower than fp32."""
    if device.type == "cuda":
        native = torch.cuda.is_bf16_supported(including_emulation=False)
        return torch.bfloat16 if native else torch.float16
    return torch.bfloat16 if device.type == "cpu" and cpu_has_bf16() else None


class Network(nn.Module):
    def __init__(
        self, settings: Settings, inputs: Inputs, classes: int, device: torch.device
    ) -> None:
        super().__init__()
        self.backbone, self.dim = build_backbone(settings, inputs)
        self.head: Any = build_head(settings, classes, self.dim)
        self.device, self.classes = device, classes
        self.half_type = half_type(device) if settings.amp else None
        self.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        # Plain containers keep these out of the state dict.
        self._replicated: dict[str, nn.Module] = {}
        self._gathered: list[nn.Module] = []

    def replicate(self, *parts: str) -> None:
        """Average these parts' gradients over the ranks."""
        for part in parts:
            # A step may call a part twice, and a broadcast between would spoil the first call.
            wrapped = DistributedDataParallel(getattr(self, part), broadcast_buffers=False)
            self._replicated[part] = wrapped

    @property
    def predictor(self) -> Any:
        """The head that makes predictions: inside `gathered`, one that holds all classes."""
        return self._gathered[0] if self._gathered else self.head

    @contextmanager
    def gathered(self) -> Iterator[None]:
        """Lets each rank predict on its own, even if the head is sharded. Every rank enters."""
        if hasattr(self.head, "gather"):
            self._gathered = [self.head.gather(self.device)]
        yield
        self.head.temperature.copy_(self.predictor.temperature)
        self._gathered = []

    @contextmanager
    def statistics_held(self) -> Iterator[None]:
        """Batch norm works as in training, but its running statistics do not move."""
        norms: list[Any] = [m for m in self.modules() if getattr(m, "track_running_stats", False)]
        momenta = [norm.momentum for norm in norms]
        for norm in norms:
            norm.momentum = 0.0
        yield
        for norm, momentum in zip(norms, momenta, strict=True):
            norm.momentum = momentum

    def whole_state(self) -> dict[str, Tensor]:
        """The state dict that an unsharded network would have. Every rank calls this."""
        with self.gathered():
            return nn.ModuleDict({"backbone": self.backbone, "head": self.predictor}).state_dict()

    @property
    def backend(self) -> str | None:
        """The kernels that the Student head trains on."""
        if isinstance(self.head, LogitHead):
            return None
        return self.head.backend_for(torch.zeros(2, self.dim, device=self.device))

    def _autocast(self) -> torch.autocast:
        return torch.autocast(self.device.type, self.half_type, enabled=self.half_type is not None)

    def _part(self, name: str) -> nn.Module:
        plain = getattr(self, name)
        return self._replicated.get(name, plain) if self.training else plain

    def _embed(self, x: Tensor) -> Tensor:
        if x.ndim == 4:
            # With one channel, `contiguous` would keep the strides that choose the slow kernels.
            x = torch.empty_like(x, memory_format=torch.channels_last).copy_(x)
        return self._part("backbone")(x)

    def features(self, x: Tensor) -> Tensor:
        with self._autocast():
            return self._embed(x).float()

    def loss(self, x: Tensor, target: Tensor | MixedTarget) -> Tensor:
        """The head's mean loss over the rows whose label is not -100."""
        with self._autocast():
            return self._part("head")(self._embed(x), target)

    @torch.no_grad()
    def predict(self, x: Tensor, k: int = 1) -> tuple[Tensor, Tensor]:
        """The k best calibrated probabilities and their classes, each [B, k]."""
        return self.predictor.topk(self.features(x), min(k, self.classes))
