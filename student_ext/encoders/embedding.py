"""The embeddings of all the samples of a split."""

from __future__ import annotations

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np
import torch

from student_ext.data import Split, UnreadableImage
from student_ext.progress import counted

from .cache import open_cache
from .choice import Encoder
from .pictures import ImageEncoder

_BATCH = 32
Pieces = list[tuple[Any, float]]  # the encoder's inputs for one sample, each with its share of it


class Embedded(NamedTuple):
    features: np.ndarray  # float32 [N, dim]; zeros for an unreadable picture
    unreadable: dict[int, str]  # position -> the file and the cause
    cached: int  # how many samples needed no computing


@torch.no_grad()
def embed(
    encoder: Encoder,
    split: Split,
    *,
    whole: bool = False,
    cache: bool = True,
    progress: bool | Callable[[int], object] = True,
) -> Embedded:
    """Compute every sample's embedding on the encoder's device.

    The encoder sees the start of a long text and the centre of a wide picture, as a trained model
    does. With `whole`, such a sample gets the average embedding of all its pieces instead.
    A function as `progress` gets the number of samples done, after each batch.
    """
    features = np.zeros((len(split), encoder.dim), np.float32)
    unreadable: dict[int, str] = {}
    texts, computed = split.texts, 0
    rows = list(range(len(split)))
    if texts is not None:
        rows.sort(key=lambda row: -len(texts[row]))  # little padding

    def key(row: int) -> bytes | None:
        try:
            return store.key(_content(split, row))
        except OSError as error:
            unreadable[row] = str(error)
            return None

    def read(row: int) -> tuple[Pieces, bool] | None:
        try:
            return _pieces(encoder, split, row, whole)
        except UnreadableImage as error:
            unreadable[row] = str(error)
            return None

    starts = range(0, len(rows), _BATCH)
    threads = min(8, os.cpu_count() or 1) if texts is None else 1  # a tokenizer has state
    with open_cache(encoder.eval(), whole, cache) as store, ThreadPoolExecutor(threads) as pool:
        for start in counted(starts, "Embedding") if progress is True else starts:
            batch = rows[start : start + _BATCH]
            keys = {row: k for row, k in zip(batch, pool.map(key, batch), strict=True) if k}
            missing = []
            for row, k in keys.items():
                if (found := store.get(k)) is None:
                    missing.append(row)
                else:
                    features[row] = found
            samples = list(filter(None, pool.map(read, missing)))
            if new := [row for row in missing if row not in unreadable]:
                pieces, fit = zip(*samples, strict=True)
                features[new] = _average(encoder, pieces)
                computed += len(new)
            if new and cache:
                store.put(zip(map(keys.__getitem__, new), fit, features[new], strict=True))
            if callable(progress):
                progress(start + len(batch))
    cached = len(split) - computed - len(unreadable)
    return Embedded(features, dict(sorted(unreadable.items())), cached)


def _pieces(encoder: Encoder, split: Split, row: int, whole: bool) -> tuple[Pieces, bool]:
    """Return the encoder's inputs for a sample, and whether the sample fits the encoder uncut."""
    sample: Any = split.image(row) if split.texts is None else split.texts[row]
    cut: Pieces = encoder.pieces(sample)
    pieces: Pieces = cut if whole else [(sample, 1)]
    if isinstance(encoder, ImageEncoder):  # here, so that the threads do it
        pieces = [(encoder.transform(piece), share) for piece, share in pieces]
    return pieces, cut[0][0] is sample


def _average(encoder: Encoder, samples: tuple[Pieces, ...]) -> np.ndarray:
    """Return each sample's average embedding, scaled to the length that its pieces' have."""
    pieces = [(row, *piece) for row, sample in enumerate(samples) for piece in sample]
    rows, inputs, shares = zip(*pieces, strict=True)
    starts = range(0, len(inputs), _BATCH)
    x = np.concatenate([_encode(encoder, inputs[start : start + _BATCH]) for start in starts])
    weights = np.zeros((len(samples), len(x)))
    weights[rows, np.arange(len(x))] = shares
    average, length = weights @ x, weights @ np.linalg.norm(x.astype(float), axis=1)
    return average * (length / np.linalg.norm(average, axis=1).clip(1e-30))[:, None]


def _encode(encoder: Encoder, inputs: tuple[Any, ...]) -> np.ndarray:
    device = next(encoder.parameters()).device
    if isinstance(encoder, ImageEncoder):
        return encoder(torch.stack(inputs).to(device)).float().cpu().numpy()
    tokens = {name: value.to(device) for name, value in encoder.transform(inputs).items()}
    return encoder(tokens).float().cpu().numpy()


def _content(split: Split, row: int) -> bytes:
    if split.texts is not None:
        return split.texts[row].encode(errors="surrogatepass")
    if split.array is not None:
        return repr(split.array.shape[1:]).encode() + split.array[row].tobytes()
    return split.blob(row)
