"""Embeddings on disk, keyed by the encoder and by each sample's content."""

from __future__ import annotations

import hashlib
import json
import sqlite3
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager, suppress
from typing import Any

import torch
from torch import nn

from student_ext.data.files import cache_folder

from .choice import Encoder

_FORMAT = 3  # raise it when the same file would be decoded to another picture, or cut otherwise
_PROVENANCE = ("training", "name_or_path")  # attributes that decide no embedding


class Cache:
    """The embeddings of one encoder.

    A sample that the encoder cannot take in at once has one embedding of the part that fits, and
    another of the `whole`. Any other sample has one embedding, which serves both uses.
    """

    def __init__(self, database: sqlite3.Connection, encoder: Encoder, whole: bool) -> None:
        self._database, self._encoder = database, _fingerprint(encoder)
        self._suffix = b"whole" if whole else b"part"

    def key(self, content: bytes) -> bytes:
        return hashlib.sha256(self._encoder + content).digest()

    def get(self, key: bytes) -> bytes | None:
        query = "SELECT v FROM e WHERE k IN (?, ?)"
        found = self._database.execute(query, (key, key + self._suffix)).fetchone()
        return found[0] if found else None

    def put(self, entries: Iterable[tuple[bytes, bool, bytes]]) -> None:
        """Store each key's value. The flag between them says whether its sample fits."""
        rows = [(key if fits else key + self._suffix, value) for key, fits, value in entries]
        with self._database:
            self._database.executemany("INSERT OR REPLACE INTO e VALUES (?, ?)", rows)


@contextmanager
def open_cache(encoder: Encoder, whole: bool, lasting: bool) -> Iterator[Cache]:
    """Open the user's cache, or an empty one that is deleted afterwards."""
    path = cache_folder() / "embeddings.sqlite"
    try:
        if lasting:
            with suppress(OSError):  # connecting then fails, with the advice below
                path.parent.mkdir(parents=True, exist_ok=True)
        with closing(sqlite3.connect(path if lasting else ":memory:", timeout=120)) as database:
            database.execute("CREATE TABLE IF NOT EXISTS e (k BLOB PRIMARY KEY, v BLOB)")
            yield Cache(database, encoder, whole)
    except sqlite3.Error as error:
        raise OSError(
            f"the cache {path}: {error}. Delete it, or name another folder in STUDENT_EXT_CACHE"
        ) from error


def _fingerprint(encoder: Encoder) -> bytes:
    """Hash all that decides an embedding, and not the name or folder that the encoder came from."""
    layers = [_settings(layer) for layer in encoder.model.modules()]
    digest = hashlib.sha256(json.dumps([_FORMAT, encoder.settings(), layers]).encode())
    for value in encoder.state_dict().values():
        digest.update(value.cpu().flatten().contiguous().view(torch.uint8).numpy().data)
    return digest.digest()


def _settings(layer: nn.Module) -> list[Any]:
    """Return a layer's type and plain attributes, such as its pooling mode or number of heads."""
    plain = {
        name: repr(value)
        for name, value in vars(layer).items()
        if isinstance(value, int | float | str | tuple)
        and not name.startswith("_")
        and name not in _PROVENANCE
    }
    return [type(layer).__name__, sorted(plain.items())]
