"""Frozen pretrained encoders of pictures (timm) and texts (sentence-transformers), and a cache."""

from __future__ import annotations

import hashlib
import json
import os
import sqlite3
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from student_ext.data import InputError, Split, UnreadableImage
from student_ext.data.progress import counted

if TYPE_CHECKING:
    from PIL.Image import Image

IMAGE_ENCODER = "vit_small_patch14_dinov2.lvd142m"
TEXT_ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
_SIZE = 224  # the largest default
_SMALL_SIZE, _SMALL_PICTURES = 112, 160
_BATCH = 32
_CACHE_FORMAT = 1  # raise it when the same file would be decoded to another picture


class ImageEncoder(nn.Module):
    """A timm model without its classifier: `transform`ed pictures [B, C, size, size] -> [B, dim].

    `name` is timm's, or a hub repository, or a folder. `size` defaults to the model's own; given
    the pictures' `typical_side`, to what is worth computing for them.
    """

    def __init__(
        self, name: str = IMAGE_ENCODER, size: int | None = None, typical_side: float | None = None
    ) -> None:
        import timm

        super().__init__()
        if Path(name).is_dir():
            source = f"local-dir:{name}"
        else:
            source = f"hf-hub:{name}" if "/" in name and ":" not in name else name
        if ":" not in source and not timm.is_model(source):
            raise InputError(f"the encoder {name!r} is no folder, and timm has no such model")
        with _loading(name):
            model = timm.create_model(source, pretrained=True, num_classes=0)
        config: Any = model.pretrained_cfg
        channels, _, own = config["input_size"]
        if size is None and typical_side is not None:
            # DINOv2 was trained on small crops too, and there it is four times as quick.
            small = "dinov2" in config["architecture"] and typical_side <= _SMALL_PICTURES
            size = min(own, _SMALL_SIZE if small else _SIZE)
        self.name, self.size = name, size or own
        self.shape = (channels, self.size, self.size)
        fixed = config.get("fixed_input_size")
        self._sizing: dict[str, Any] = {"img_size": self.size} if fixed else {}
        try:
            with torch.random.fork_rng([]), torch.no_grad():
                if self._sizing and self.size != own:
                    model = timm.create_model(source, True, num_classes=0, **self._sizing)
                self.dim = model.eval()(torch.zeros(1, *self.shape)).shape[1]
        except (RuntimeError, AssertionError) as error:
            raise InputError(f"{name} cannot take pictures of {self.size} px: {error}") from error
        self.model = model.requires_grad_(False)
        # input_size, interpolation, mean, std, crop_pct and crop_mode
        self.preprocessing = timm.data.resolve_data_config({"input_size": self.shape}, config)
        self._transform = timm.data.create_transform(**self.preprocessing)
        self.eval()

    def transform(self, picture: Image) -> Tensor:
        """Resized, cropped and normalised as the model was evaluated."""
        return self._transform(picture.convert("L" if self.shape[0] == 1 else "RGB"))

    def forward(self, pictures: Tensor) -> Tensor:
        return self.model(pictures)

    def save(self, folder: str | Path) -> None:
        """Write the current weights and the preprocessing, for `load_encoder`."""
        from timm.models import save_for_hf

        config = {"pretrained_cfg": self.preprocessing}
        save_for_hf(self.model, str(folder), config, self._sizing, safe_serialization=True)


class TextEncoder(nn.Module):
    """A sentence-transformers model, by name or folder: `transform`ed texts -> [B, dim]."""

    def __init__(self, name: str = TEXT_ENCODER) -> None:
        try:
            from sentence_transformers import SentenceTransformer
        except ModuleNotFoundError as error:
            raise InputError(
                f'{error}. For texts, run in the project\'s folder: pip install ".[text]"'
            ) from error
        super().__init__()
        with _loading(name):
            model = SentenceTransformer(name, device="cpu")
        self.name, self.model = name, model.float().requires_grad_(False)
        self.preprocessing: dict[str, Any] = {
            "prompt": model.prompts.get(model.default_prompt_name or ""),
            "most_tokens": model.max_seq_length,
        }
        self.dim = self.eval()(self.transform(["a"])).shape[1]

    def transform(self, texts: Sequence[str]) -> dict[str, Tensor]:
        """A batch of padded tokens. A text is cut at the model's limit."""
        tokens = self.model.preprocess(list(texts), prompt=self.preprocessing["prompt"])
        return {name: value for name, value in tokens.items() if isinstance(value, Tensor)}

    def forward(self, tokens: dict[str, Tensor]) -> Tensor:
        return self.model(dict(tokens))["sentence_embedding"]

    def save(self, folder: str | Path) -> None:
        """Write the current weights and the tokenizer, for `load_encoder`."""
        self.model.save(str(folder), create_model_card=False)


Encoder = ImageEncoder | TextEncoder


@contextmanager
def _loading(name: str) -> Iterator[None]:
    try:
        with torch.random.fork_rng([]):  # the weights start random
            yield
    except Exception as error:  # the hub's client and the two libraries raise many types
        advice = (
            "The folder must hold a model as timm or sentence-transformers saves it."
            if Path(name).is_dir()
            else "Pictures need a timm model, and texts a sentence-transformers one. Without a"
            " network, download the model elsewhere (`hf download REPOSITORY --local-dir DIR`;"
            " timm's models are at timm/NAME) and add --encoder DIR."
        )
        cause = str(error).strip().partition("\n")[0].rstrip(".")
        raise InputError(f"cannot load the encoder {name}: {cause}. {advice}") from error


def encoder_for(split: Split, name: str | None = None, size: int | None = None) -> Encoder:
    """The encoder `name`, or the default one, for this split's pictures or texts."""
    if split.texts is not None:
        if size is not None:
            raise InputError("texts have no image size")
        return TextEncoder(name or TEXT_ENCODER)
    if not split.has_images:
        raise InputError("these samples are feature vectors already, and need no encoder")
    return ImageEncoder(name or IMAGE_ENCODER, size, None if size else _typical_side(split))


def load_encoder(folder: str | Path) -> Encoder:
    """What an encoder's `save` wrote. It needs no network."""
    if not Path(folder).is_dir():
        raise FileNotFoundError(f"the encoder's folder {folder} does not exist")
    kind = TextEncoder if Path(folder, "modules.json").exists() else ImageEncoder
    return kind(str(folder))


def _typical_side(split: Split) -> float:
    sides = []
    for row in np.unique(np.linspace(0, len(split) - 1, _BATCH, dtype=int)).tolist():
        with suppress(UnreadableImage):
            sides.append(min(split.image(row).size))
    return float(np.median(sides or [_SIZE]))


class Embedded(NamedTuple):
    features: np.ndarray  # float32 [N, dim]; zeros for an unreadable picture
    unreadable: dict[int, str]  # position -> the file and the cause
    cached: int  # how many samples needed no computing


def cache_path() -> Path:
    home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "student-ext")
    return Path(os.environ.get("STUDENT_EXT_CACHE") or home, "embeddings.sqlite")


@torch.no_grad()
def embed(
    encoder: Encoder,
    split: Split,
    *,
    cache: bool = True,
    progress: bool | Callable[[int], object] = True,
) -> Embedded:
    """Every sample's embedding, computed on the encoder's device.

    The cache is keyed by the weights and the sample's content, so it follows a renamed file.
    A function as `progress` gets the number of samples done, after each batch.
    """
    features = np.zeros((len(split), encoder.dim), np.float32)
    unreadable: dict[int, str] = {}
    texts, computed = split.texts, 0
    device = next(encoder.parameters()).device
    fingerprint = _fingerprint(encoder.eval())
    rows = list(range(len(split)))
    if texts is not None:
        rows.sort(key=lambda row: -len(texts[row]))  # little padding

    def key(row: int) -> bytes | None:
        try:
            return hashlib.sha256(fingerprint + _content(split, row)).digest()
        except OSError as error:
            unreadable[row] = str(error)
            return None

    def read(row: int) -> Any:
        try:
            return encoder.transform(split.image(row)) if texts is None else texts[row]  # type: ignore[arg-type]
        except UnreadableImage as error:
            unreadable[row] = str(error)
            return None

    starts = range(0, len(rows), _BATCH)
    with _database(cache) as database, ThreadPoolExecutor(min(8, os.cpu_count() or 1)) as pool:
        for start in counted(starts, "Embedding") if progress is True else starts:
            batch = rows[start : start + _BATCH]
            keys = {row: k for row, k in zip(batch, pool.map(key, batch), strict=True) if k}
            missing = []
            for row, k in keys.items():
                if found := database.execute("SELECT v FROM e WHERE k = ?", (k,)).fetchone():
                    features[row] = np.frombuffer(found[0], "<f4")
                else:
                    missing.append(row)
            samples = [sample for sample in pool.map(read, missing) if sample is not None]
            if new := [row for row in missing if row not in unreadable]:
                features[new] = _encode(encoder, samples, device)
                computed += len(new)
            if new and cache:
                with database:
                    entries = [(keys[row], features[row].astype("<f4").tobytes()) for row in new]
                    database.executemany("INSERT OR REPLACE INTO e VALUES (?, ?)", entries)
            if callable(progress):
                progress(start + len(batch))
    cached = len(split) - computed - len(unreadable)
    return Embedded(features, dict(sorted(unreadable.items())), cached)


def _encode(encoder: Encoder, samples: list[Any], device: torch.device) -> np.ndarray:
    if isinstance(encoder, ImageEncoder):
        return encoder(torch.stack(samples).to(device)).float().cpu().numpy()
    tokens = {name: value.to(device) for name, value in encoder.transform(samples).items()}
    return encoder(tokens).float().cpu().numpy()


def _fingerprint(encoder: Encoder) -> bytes:
    digest = hashlib.sha256(json.dumps([_CACHE_FORMAT, encoder.preprocessing]).encode())
    for value in encoder.state_dict().values():
        digest.update(value.cpu().flatten().contiguous().view(torch.uint8).numpy().data)
    return digest.digest()


def _content(split: Split, row: int) -> bytes:
    if split.texts is not None:
        return split.texts[row].encode(errors="surrogatepass")
    if path := split.path(row):
        return path.read_bytes()
    picture = split.image(row)
    return repr(picture.size).encode() + picture.tobytes()


@contextmanager
def _database(on_disk: bool) -> Iterator[sqlite3.Connection]:
    path = cache_path()
    try:
        if on_disk:
            with suppress(OSError):  # connecting then fails, with the advice below
                path.parent.mkdir(parents=True, exist_ok=True)
        with closing(sqlite3.connect(path if on_disk else ":memory:", timeout=120)) as database:
            database.execute("CREATE TABLE IF NOT EXISTS e (k BLOB PRIMARY KEY, v BLOB)")
            yield database
    except sqlite3.Error as error:
        raise OSError(
            f"the cache {path}: {error}. Delete it, or name another folder in STUDENT_EXT_CACHE"
        ) from error
