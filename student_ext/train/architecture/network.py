"""A backbone and its head."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from inspect import signature
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from student_ext import MixedTarget
from student_ext.encoders import Encoder, TextEncoder
from student_ext.loss.precision import cpu_has_bf16
from student_ext.train.inputs.feed import Samples
from student_ext.train.inputs.preprocessing import Preprocessing
from student_ext.train.settings import Settings

from .backbones import OWN, build_backbone
from .heads import Classifier, build_head


def half_type(device: torch.device) -> torch.dtype | None:
    """The half precision that is fast on this device. Emulated bf16 is far slower than fp32."""
    if device.type == "cuda":
        native = torch.cuda.is_bf16_supported(including_emulation=False)
        return torch.bfloat16 if native else torch.float16
    return torch.bfloat16 if device.type == "cpu" and cpu_has_bf16() else None


class Network(nn.Module):
    """A pretrained model's network takes embeddings, unless it is given the `encoder`."""

    def __init__(
        self,
        settings: Settings,
        preprocessing: Preprocessing,
        classes: int,
        device: torch.device,
        encoder: Encoder | None = None,
    ) -> None:
        super().__init__()
        self.backbone, self.dim = build_backbone(settings, preprocessing, encoder)
        self.head: Classifier = build_head(settings, classes, self.dim, device)
        self.settings, self.classes = settings, classes
        self.half_type = half_type(device) if settings.amp else None
        # On a CPU, torch's channels-last kernels crash on some of timm's models.
        fast = device.type == "cuda" or (device.type == "cpu" and settings.model in OWN)
        self._layout = torch.channels_last if fast else torch.contiguous_format
        self.backbone.to(device, memory_format=self._layout)  # type: ignore[call-overload]
        self._replicated: dict[str, nn.Module] = {}  # a plain dict stays out of the state dict

    @property
    def device(self) -> torch.device:
        return self.head.temperature.device

    @property
    def backend(self) -> str | None:
        """The kernels that the head trains on, if it has any."""
        return self.head.backend_for(torch.zeros(2, self.dim, device=self.device))

    @property
    def encoder(self) -> Encoder | None:
        return getattr(self.backbone, "encoder", None)

    def train(self, mode: bool = True) -> Network:
        super().train(mode)
        if self.encoder is not None:  # small batches would spoil its batch norm's statistics
            self.encoder.eval()
        return self

    def replicate(self) -> None:
        """Average over the ranks the gradients of what they all hold."""
        # A step may call a part twice, and a broadcast between would spoil the first call.
        renamed = "forward_sync_buffers" in signature(DistributedDataParallel).parameters
        options: dict[str, Any] = {
            "forward_sync_buffers" if renamed else "broadcast_buffers": False
        }
        unused = isinstance(self.encoder, TextEncoder)  # BERT's pooler
        for part in ("backbone",) if self.settings.sharded else ("backbone", "head"):
            self._replicated[part] = DistributedDataParallel(
                getattr(self, part), find_unused_parameters=unused, **options
            )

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

    def _autocast(self) -> torch.autocast:
        return torch.autocast(self.device.type, self.half_type, enabled=self.half_type is not None)

    def _part(self, name: str) -> nn.Module:
        plain = getattr(self, name)
        return self._replicated.get(name, plain) if self.training else plain

    def _embed(self, x: Samples) -> Tensor:
        if isinstance(x, Tensor) and x.ndim == 4:
            # With one channel, `contiguous` would keep the strides that choose other kernels.
            x = torch.empty_like(x, memory_format=self._layout).copy_(x)
        return self._part("backbone")(x)

    def features(self, x: Samples) -> Tensor:
        with self._autocast():
            return self._embed(x).float()

    def loss(self, x: Samples, target: Tensor | MixedTarget) -> Tensor:
        """The head's mean loss over the rows whose label is not -100."""
        with self._autocast():
            return self._part("head")(self._embed(x), target)

    @torch.no_grad()
    def predict(self, x: Samples, k: int = 1) -> tuple[Tensor, Tensor]:
        """The k best calibrated probabilities and their classes, each [B, k]."""
        return self.head.topk(self.features(x), min(k, self.classes))
