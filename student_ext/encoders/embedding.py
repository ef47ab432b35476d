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
_THUMBNAIL = 8  # pixels a side
Pieces = list[tuple[Any, float]]  # the encoder's inputs for one sample, each with its share of it


class Embedded(NamedTuple):
    features: np.ndarray  # float32 [N, dim]; zeros for an unreadable picture
    unreadable: dict[int, str]  # position -> the file and the cause
    cached: int  # how many samples needed no computing
    thumbnails: np.ndarray  # uint8 [N, 192], the colours of each whole picture; [N, 0] for texts


class _Sample(NamedTuple):
    pieces: Pieces
    fits: bool  # the encoder takes it in uncut
    thumbnail: bytes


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
    thumbnails = np.zeros((len(split), 3 * _THUMBNAIL**2 if texts is None else 0), np.uint8)
    rows = list(range(len(split)))
    if texts is not None:
        rows.sort(key=lambda row: -len(texts[row]))  # little padding

    def key(row: int) -> bytes | None:
        try:
            return store.key(_content(split, row))
        except OSError as error:
            unreadable[row] = str(error)
            return None

    def read(row: int) -> _Sample | None:
        try:
            return _read(encoder, split, row, whole)
        except UnreadableImage as error:
            unreadable[row] = str(error)
            return None

    starts = range(0, len(rows), _BATCH)
    threads = min(8, os.cpu_count() or 1) if texts is None else 1  # a tokenizer has state
    with open_cache(encoder.eval(), whole, cache) as store, ThreadPoolExecutor(threads) as pool:
        for start in counted(starts, "Embedding") if progress is True else starts:
            batch = rows[start : start + _BATCH]
            keys = {row: k for row, k in zip(batch, pool.map(key, batch), strict=True) if k}
            values = {row: store.get(k) for row, k in keys.items()}
            missing = [row for row, value in values.items() if value is None]
            if samples := list(filter(None, pool.map(read, missing))):
                new, entries = [row for row in missing if row not in unreadable], []
                for row, sample, x in zip(new, samples, _average(encoder, samples), strict=True):
                    values[row] = value = x.astype("<f4").tobytes() + sample.thumbnail
                    entries.append((keys[row], sample.fits, value))
                store.put(entries if cache else ())
                computed += len(new)
            for row, found in values.items():
                if found:
                    features[row] = np.frombuffer(found, "<f4", encoder.dim)
                    thumbnails[row] = np.frombuffer(found, np.uint8)[features[row].nbytes :]
            if callable(progress):
                progress(start + len(batch))
    cached = len(split) - computed - len(unreadable)
    return Embedded(features, dict(sorted(unreadable.items())), cached, thumbnails)


def _read(encoder: Encoder, split: Split, row: int, whole: bool) -> _Sample:
    sample: Any = split.image(row) if split.texts is None else split.texts[row]
    cut: Pieces = encoder.pieces(sample)
    pieces: Pieces = cut if whole else [(sample, 1)]
    thumbnail = b""
    if isinstance(encoder, ImageEncoder):
        pieces = [(encoder.transform(piece), share) for piece, share in pieces]
        thumbnail = sample.resize((_THUMBNAIL,) * 2, reducing_gap=4).convert("RGB").tobytes()
    return _Sample(pieces, cut[0][0] is sample, thumbnail)


def _average(encoder: Encoder, samples: list[_Sample]) -> np.ndarray:
    """Return each sample's average embedding, scaled to the length that its pieces' have."""
    pieces = [(row, *piece) for row, sample in enumerate(samples) for piece in sample.pieces]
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
