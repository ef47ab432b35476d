"""Self-Filtering (Wei et al. 2022): keep the samples whose agreement with their label is steady."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import ArrayLike
from torch import Tensor
from torch.utils.data import Sampler

FORMAT = 1
_UNSEEN = 2**15 - 1  # ranks are stored in 16 bits
_WORST = _UNSEEN - 1


def rank_of_label(scores: Tensor, labels: Tensor) -> Tensor:
    """How many classes beat each row's label, from scores [B, K]. A NaN beats every label."""
    return (~(scores <= scores.gather(1, labels[:, None].long()))).sum(1)


def _integers(values: ArrayLike | Tensor, name: str, limit: int | None = None) -> np.ndarray:
    array = values.detach().cpu().numpy() if isinstance(values, Tensor) else np.asarray(values)
    if array.ndim != 1 or (array.size and array.dtype.kind not in "iu"):
        raise ValueError(f"{name} must be integers [N], got {array.dtype} {list(array.shape)}")
    array = array.astype(np.int64)
    bad = array[(array < 0) | (array >= (np.inf if limit is None else limit))]
    if bad.size:
        raise ValueError(f"{name} must be in [0, {limit or 'inf'}), got {bad[0]}")
    return array


class SelfFilter:
    """Chooses, afresh each epoch, the samples to train on.

    A sample agrees when its label is among the `top` predicted classes. It is kept when it agrees
    now and, in the last `window` epochs, has not gone from agreeing to disagreeing. Each epoch,
    show it predictions for all samples, dropped ones too, then call `end_epoch`.

    Args:
        labels: the given label of each sample. A sample's id is its position here.
        num_classes: K.
        warmup: every sample is kept until this many epochs have ended.
        window: epochs of history, 1 to 8.
        top: defaults to max(1, K // 20).
        floor: the share of each class that is always kept, and at least one sample of it.
        quorum: a class with fewer samples that pass is not learnt yet, and is kept whole.
    """

    def __init__(
        self,
        labels: ArrayLike | Tensor,
        num_classes: int,
        *,
        warmup: int = 4,
        window: int = 3,
        top: int | None = None,
        floor: float = 0.1,
        quorum: int = 5,
    ) -> None:
        top = min(max(1, num_classes // 20), _WORST) if top is None else top
        for name, value, low, high in (
            ("num_classes", num_classes, 2, 2**31 - 1),
            ("warmup", warmup, 0, np.inf),
            ("window", window, 1, 8),
            ("top", top, 1, min(num_classes, _WORST)),
            ("floor", floor, 0, 1),
            ("quorum", quorum, 0, np.inf),
        ):
            if not low <= value <= high:
                raise ValueError(f"{name} must be in [{low}, {high}], got {value}")
        self.labels = _integers(labels, "labels", num_classes).astype(np.int32)
        self.num_classes, self.warmup, self.window = num_classes, warmup, window
        self.top, self.floor, self.quorum = top, floor, quorum
        self.epoch = 0
        self.kept = np.ones(len(self.labels), bool)
        self._history = np.zeros(len(self.labels), np.uint8)  # bit i: agreed i epochs ago
        self._ranks = np.full(len(self.labels), _UNSEEN, np.int16)  # of this epoch

    def update(self, ids: ArrayLike | Tensor, predictions: ArrayLike | Tensor) -> None:
        """Record scores [B, K], the best classes in order [B, k], or the best class [B]."""
        rows = _integers(ids, "ids", len(self.labels))
        predicted = torch.as_tensor(predictions).detach()
        labels = torch.as_tensor(self.labels[rows], device=predicted.device)
        shape = list(predicted.shape)
        if predicted.is_floating_point():
            if shape != [len(rows), self.num_classes]:
                raise ValueError(f"scores must be {[len(rows), self.num_classes]}, got {shape}")
            return self.update_ranks(rows, rank_of_label(predicted, labels))
        best = predicted[:, None] if predicted.ndim == 1 else predicted
        if best.ndim != 2 or len(best) != len(rows) or best.shape[1] < self.top:
            raise ValueError(
                f"predictions must hold the best top={self.top} classes of {len(rows)} samples, "
                f"got {shape}; pass scores, or set top"
            )
        return self.update_ranks(rows, ((best == labels[:, None]).cumsum(1) == 0).sum(1))

    def update_ranks(self, ids: ArrayLike | Tensor, ranks: ArrayLike | Tensor) -> None:
        """Record how many classes beat each label, as `StudentLoss.label_rank` gives it."""
        rows, values = _integers(ids, "ids", len(self.labels)), _integers(ranks, "ranks")
        if len(values) != len(rows):
            raise ValueError(f"got {len(rows)} ids and {len(values)} ranks")
        # The best of a repeated sample counts, here as across processes.
        np.minimum.at(self._ranks, rows, values.clip(max=_WORST).astype(np.int16))

    def end_epoch(self, group: dist.ProcessGroup | None = None) -> np.ndarray:
        """Select, and return the mask `kept`. Under torch.distributed every rank calls this."""
        if dist.is_available() and dist.is_initialized():
            self._merge(group)
        seen = self._ranks != _UNSEEN
        agrees = (self._ranks < self.top).astype(np.uint8)
        self._history = np.where(seen, self._history << 1 | agrees, self._history)
        self.epoch += 1
        if self.epoch >= self.warmup:
            recent = self._history & np.uint8(2**self.window - 1)
            steady = (recent != 0) & ((recent & (recent + 1)) == 0)  # the bits 0...01...1
            self.kept = self._with_floor(np.where(seen, steady, self.kept))
        self._ranks.fill(_UNSEEN)
        return self.kept

    def _merge(self, group: dist.ProcessGroup | None) -> None:
        device = "cpu" if "cpu:" in dist.get_backend_config(group) else "cuda"
        ranks = torch.from_numpy(self._ranks).to(device, torch.int32)
        dist.all_reduce(ranks, dist.ReduceOp.MIN, group)
        self._ranks = ranks.to("cpu", torch.int16).numpy()

    def _with_floor(self, kept: np.ndarray) -> np.ndarray:
        """Fill each class up to its floor, best-ranked first, then most recently agreeing."""
        sizes = np.bincount(self.labels, minlength=self.num_classes)
        passed = np.bincount(self.labels[kept], minlength=self.num_classes)
        # Ranks say nothing in a class that is not learnt, and a few wrong picks would lock it in.
        floors = np.where(passed < self.quorum, sizes, np.maximum(1, np.floor(self.floor * sizes)))
        agreement = np.unpackbits(self._history[:, None], axis=1).sum(1, dtype=np.int16)
        order = np.lexsort((-agreement, self._ranks, ~kept, self.labels))
        labels = self.labels[order]
        place = np.arange(len(order)) - (sizes.cumsum() - sizes)[labels]
        kept[order[place < floors[labels]]] = True
        return kept

    def sampler(self, *, seed: int = 0, rank: int = 0, world_size: int = 1) -> KeptSampler:
        """A DataLoader sampler that follows the selection, in a new order each epoch."""
        return KeptSampler(self, seed, rank, world_size)

    def state_dict(self) -> dict[str, Any]:
        arrays = {"history": self._history, "ranks": self._ranks, "kept": self.kept}
        tensors = {name: torch.tensor(array) for name, array in arrays.items()}
        return {"format": FORMAT, "epoch": self.epoch, **tensors}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state.get("format") != FORMAT:
            raise ValueError(f"state has format {state.get('format')}; this version reads {FORMAT}")
        if len(state["kept"]) != len(self.labels):
            raise ValueError(f"state is of {len(state['kept'])} samples, not {len(self.labels)}")
        self.epoch = state["epoch"]
        self._history, self._ranks, self.kept = (
            state[name].cpu().numpy().copy() for name in ("history", "ranks", "kept")
        )


class KeptSampler(Sampler[int]):
    """This rank's share of the kept samples. A few repeat, so that all shares are equal."""

    def __init__(self, source: SelfFilter, seed: int, rank: int, world_size: int) -> None:
        if not 0 <= rank < world_size:
            raise ValueError(f"rank must be in [0, {world_size}), got {rank}")
        self.source, self.seed, self.rank, self.world_size = source, seed, rank, world_size

    def __len__(self) -> int:
        return -(-int(self.source.kept.sum()) // self.world_size)

    def __iter__(self) -> Iterator[int]:
        generator = np.random.default_rng([self.seed, self.source.epoch])
        order = generator.permutation(np.flatnonzero(self.source.kept))
        padded = np.resize(order, len(self) * self.world_size)
        return iter(padded[self.rank :: self.world_size].tolist())
