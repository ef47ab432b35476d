"""A temperature from noisy labels, for when no clean ones can be held out."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

_MOST_LOGITS = 2**22


@torch.no_grad()
def fit_through_noise(head: Any, features: Tensor, labels: Tensor) -> float:
    """Fit and store the head's temperature, on labels of which an unknown share is random.

    A plain fit would learn the noise: at 60% no probability would pass 0.4, and no threshold
    would fire. So this maximises the likelihood of (1 - r) softmax(z / T)_y + r / K over T and r.
    """
    classes = head.logits(features[:1]).shape[1]
    rows = max(64, _MOST_LOGITS // classes)
    logits = head.logits(features[:rows]).float()
    logits = logits - logits.amax(1, keepdim=True)
    labelled = logits.gather(1, labels[:rows, None])[:, 0]
    rates = torch.linspace(0.01, 0.99, 50, device=logits.device)[:, None]

    def likelihood(temperature: Tensor) -> Tensor:
        p = (labelled / temperature - (logits / temperature).logsumexp(1)).exp()
        return ((1 - rates) * p + rates / classes).log().mean(1).max()

    # The likelihood can have two peaks, so search a grid, then again around its best point.
    best = logits.std(1).mean().clamp_min(1e-6)
    for factors in (torch.logspace(-6, 2, 9, base=2), torch.logspace(-0.75, 0.75, 7, base=2)):
        best = max(best * factors.to(best.device), key=likelihood)
    head.temperature.fill_(best)
    return float(best)
