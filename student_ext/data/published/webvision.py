"""WebVision 1.0, whole or as its first 50 Google classes, and ImageNet's validation set."""

from array import array
from collections.abc import Iterable, Iterator
from itertools import chain
from pathlib import Path

import numpy as np

from ..errors import InputError
from ..files import contents
from ..layouts.folders import load_classes
from ..layouts.rows import load_rows
from ..split import Data, Split, named_files, renumbered
from ..strings import Strings

MINI_CLASSES = 50


def load_webvision(root: Path, mini: bool, imagenet: Path | None) -> Data:
    info = root / "info"
    # Where info/ has train_filelist_all.txt too, it repeats the other two.
    lists = [info / f"train_filelist_{source}.txt" for source in ("google", "flickr")]
    lists = lists[:1] if mini else [path for path in lists if path.exists()]
    parts = [read_numbered(path) for path in lists or [info / "train_filelist_all.txt"]]
    hint = "" if mini else "; the 50-class subset (webvision-mini) needs only google/"
    for first in (paths[0] for paths, _ in parts if paths):
        listed_folder(info, [root / first.partition("/")[0]], hint)
    labels = np.concatenate([labels for _, labels in parts])
    whole = {"train": Split(Strings(chain(*(paths for paths, _ in parts))), labels, root=root)}
    if (listing := info / "val_filelist.txt").exists():
        folders = [root / name for name in ("val_images_256", "val_images", "val")]
        whole["test"] = Split(*read_numbered(listing), root=listed_folder(listing, folders))

    splits = {n: s.subset(s.labels < MINI_CLASSES) if mini else s for n, s in whole.items()}
    left_out = {"rows of other classes": sum(len(whole[n]) - len(splits[n]) for n in whole)}
    count = 1 + max(int(split.labels.max(initial=0)) for split in splits.values())
    lines = read_lines(info / "synsets.txt") if (info / "synsets.txt").exists() else []
    synsets = [line.partition(",")[0].strip() for line in lines]  # such as "n01440764 tench"
    classes = synsets[: MINI_CLASSES if mini else None] or [str(label) for label in range(count)]
    if len(classes) < count:
        raise InputError(f"{info}: the lists use label {count - 1}, which synsets.txt lacks")
    if imagenet is None and (root / "imagenet" / "val").is_dir():
        imagenet = root / "imagenet"
    if imagenet is not None:
        splits["imagenet"] = _imagenet(imagenet, synsets, len(classes))
    kind = "webvision-mini" if mini else "webvision"
    return Data(splits.pop("train"), classes, kind, splits, left_out=left_out)


def listed_folder(listing: Path, folders: list[Path], hint: str = "") -> Path:
    """The first that exists of the folders in which the images of a list may lie."""
    if not (found := [folder for folder in folders if folder.is_dir()]):
        raise InputError(f"{listing} lists images in {folders[0]}, which is missing{hint}")
    return found[0]


def read_lines(path: Path) -> list[str]:
    return list(filter(None, map(str.strip, path.read_text("utf-8-sig", "replace").splitlines())))


def read_numbered(path: Path) -> tuple[Strings, np.ndarray]:
    """A published list of millions of paths and class numbers, read with no object a row."""
    labels = array("q")

    def paths(lines: Iterable[str]) -> Iterator[str]:
        for number, cells in enumerate((line.rsplit(None, 1) for line in lines), 1):
            if len(cells) == 2 and cells[1].isdecimal():
                labels.append(int(cells[1]))
                yield cells[0]
            elif cells:
                raise InputError(f"{path}, line {number}: expected a path and a class number")

    with open(path, encoding="utf-8-sig", errors="surrogateescape") as file:
        return Strings(paths(file)), np.asarray(labels)


def _imagenet(source: Path, synsets: list[str], count: int) -> Split:
    """The validation images of the first `count` classes."""
    if not synsets:
        raise InputError(
            "ImageNet's classes are matched through info/synsets.txt, which is missing"
        )
    folder = source / "val" if (source / "val").is_dir() else source
    if source.is_file():
        data = load_rows(source, {"split_column": "none"})
    else:
        data = _devkit_labels(folder) if contents(folder)[1] else load_classes(folder)
    numbered = all(name.isdecimal() for name in data.classes)
    known = [str(label) if numbered else name.split()[0] for label, name in enumerate(synsets)]
    if unknown := set(data.classes) - set(known):
        raise InputError(f"{source}: info/synsets.txt has no class {min(unknown)!r}")
    split = renumbered(data.train, data.classes, {name: label for label, name in enumerate(known)})
    return split.subset(split.labels < count)


def _devkit_labels(folder: Path) -> Data:
    """The images as ImageNet ships them: in one folder, with labels in the development kit."""
    from scipy.io import loadmat

    kits = [above / "ILSVRC2012_devkit_t12" / "data" for above in (folder, folder.parent)]
    if not (found := [kit for kit in kits if kit.is_dir()]):
        raise InputError(
            f"{folder} has no class folders: unpack ILSVRC2012_devkit_t12 beside it, for the labels"
        )
    # The kit numbers the classes in an order of its own.
    synsets = loadmat(found[0] / "meta.mat", squeeze_me=True)["synsets"]
    wnids = {int(synset[0]): str(synset[1]) for synset in synsets}
    truth = (found[0] / "ILSVRC2012_validation_ground_truth.txt").read_text("ascii").split()
    by_name = {f"ILSVRC2012_val_{i:08d}": wnids[int(n)] for i, n in enumerate(truth, 1)}
    names = contents(folder)[1]
    labels = [by_name.get(Path(name).stem) for name in names]
    if None in labels:
        raise InputError(
            f"{folder / names[labels.index(None)]} is not in ImageNet's validation set"
        )
    return named_files(folder, names, np.array(labels), "imagenet")
