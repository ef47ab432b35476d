"""The cost of starting on tar and Parquet shards, beside `datasets`: `python -m bench.shards`."""

import io
import os
import shutil
import tarfile
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import click
import numpy as np
from PIL import Image
from tabulate import tabulate

import student_ext.data

_SHARD = 10_000  # samples
_CLASSES = 100
_BATCH = 256
_TIMED_BATCHES = 80
Loader = tuple[int, Callable[[int], tuple[Image.Image, int]]]  # the size, and a reader of samples


def write_shards(folder: Path, suffix: str, count: int) -> None:
    """Write one shard of distinct JPEG pictures of 32 x 32 pixels, and copy it to make the rest."""
    import datasets

    rng, blobs = np.random.default_rng(0), []
    for pixels in rng.integers(0, 256, (min(count, _SHARD), 8, 8, 3), np.uint8):
        Image.fromarray(pixels).resize((32, 32)).save(file := io.BytesIO(), "JPEG")
        blobs.append(file.getvalue())
    labels, first = rng.integers(0, _CLASSES, len(blobs)).tolist(), folder / f"00000.{suffix}"
    folder.mkdir()
    if suffix == "parquet":
        rows = datasets.Dataset.from_dict({"jpg": blobs, "cls": labels})
        rows.cast_column("jpg", datasets.Image()).to_parquet(first)
    else:
        with tarfile.open(first, "w") as archive:
            for key, (picture, label) in enumerate(zip(blobs, labels, strict=True)):
                for field, blob in (("jpg", picture), ("cls", b"%d" % label)):
                    member = tarfile.TarInfo(f"{key:06d}.{field}")
                    member.size = len(blob)
                    archive.addfile(member, io.BytesIO(blob))
    for shard in range(1, count // _SHARD):
        shutil.copy(first, first.with_stem(f"{shard:05d}"))


def ours(folder: Path) -> Loader:
    train = student_ext.data.load(folder).train
    return len(train), lambda row: (train.image(row), int(train.labels[row]))


def theirs(folder: Path) -> Loader:
    from datasets import load_dataset

    builder = "parquet" if any(folder.glob("*.parquet")) else "webdataset"
    rows = load_dataset(builder, data_dir=str(folder), split="train")

    def read(row: int) -> tuple[Image.Image, int]:
        sample = rows[row]
        return sample["jpg"].convert("RGB"), sample["cls"]

    return len(rows), read


def measure(loader: Callable[[Path], Loader], folder: Path) -> tuple[float, float]:
    """The CPU seconds until the first shuffled batch, and the samples a CPU second after it."""
    times = [time.process_time()]
    count, read = loader(folder)
    order = np.random.default_rng(0).permutation(count)[: _BATCH * (1 + _TIMED_BATCHES)]
    for rows in np.array_split(order, range(_BATCH, len(order), _BATCH)):
        np.stack([np.asarray(read(row)[0]) for row in rows.tolist()])
        times.append(time.process_time())
    return times[1] - times[0], (len(order) - _BATCH) / (times[-1] - times[1])


def compare(loader: Callable[[Path], Loader], folder: Path, cache: Path) -> list[float]:
    """Start twice, each time in a new process, so that the second start finds only the cache."""
    os.environ.update(STUDENT_EXT_CACHE=str(cache), HF_DATASETS_CACHE=str(cache))
    starts = []
    for _ in range(2):
        with ProcessPoolExecutor(1, get_context("spawn")) as pool:
            starts.append(pool.submit(measure, loader, folder).result())
    (first, _), (later, speed) = starts
    disk = megabytes(cache)
    shutil.rmtree(cache)
    return [first, later, disk, speed]


def megabytes(folder: Path) -> float:
    return sum(file.stat().st_size for file in folder.rglob("*") if file.is_file()) / 1e6


@click.command()
@click.argument("counts", type=click.IntRange(2 * _BATCH), nargs=-1)
def main(counts: tuple[int, ...]) -> None:
    """Measure COUNTS pictures, 100,000 by default, in each kind of shard."""
    os.environ.update(HF_HUB_OFFLINE="1", HF_DATASETS_DISABLE_PROGRESS_BARS="1")
    rows = []
    for count in counts or (100_000,):
        for suffix in ("tar", "parquet"):
            with tempfile.TemporaryDirectory() as scratch:
                write_shards(folder := Path(scratch, "shards"), suffix, count)
                for name, loader in (("student-ext", ours), ("datasets", theirs)):
                    figures = compare(loader, folder, Path(scratch, "cache"))
                    rows.append([count, suffix, megabytes(folder), name, *figures])
    headers = ["pictures", "shards", "MB", "loader", "first start, s", "later, s", "cache, MB"]
    click.echo(tabulate(rows, [*headers, "samples/s"], floatfmt=",.1f", intfmt=","))


if __name__ == "__main__":
    main()
