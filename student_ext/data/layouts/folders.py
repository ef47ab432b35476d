"""Images on disk, whose labels are the names of their folders."""

import re
import unicodedata
from collections import Counter
from pathlib import Path

from ..errors import InputError
from ..files import contents, walk
from ..labels.classes import ordered
from ..names import split_name
from ..split import Source, Split, named_files


def load_folders(root: Path) -> dict[str, Split]:
    """`root/CLASS/...`, or `root/SPLIT/CLASS/...`."""
    inner = {name: set(_with_images(root / name)) for name in _with_images(root)}
    named = {name: split_name(name, within=True) for name in inner if inner[name]}
    splits = {split: name for name, split in named.items() if split}
    others = [name for name in inner if name not in splits.values()]
    shared = set.intersection(*inner.values()) if len(inner) > 1 else set()
    for name in inner:
        if re.fullmatch(r"\d{5}", name) and any((root / name).glob(f"{name}[0-9]*.json")):
            raise InputError(
                f"{root / name} is a shard of img2dataset, whose labels are in {name}.parquet;"
                " put that file beside it, or add --dataset classes if the folders are classes"
            )
    if not splits and len(shared) < 2:
        return {"train": load_classes(root)}
    # Beside bus/ and car/, train/ may be a class. A flat test/ is a competition's, without labels.
    alone = len(splits) == 1 and not all(split_name(name, within=True) for name in others)
    if "train" not in splits or alone or len(splits) < sum(map(bool, named.values())):
        raise InputError(
            f"{root}: cannot tell whether {', '.join(list(inner)[:6])} are classes or splits; add"
            " --dataset classes, or give the training folder, with --test-data for the other"
        )
    parts = {split: load_classes(root / name) for split, name in splits.items()}
    left_out = parts["train"].sources[0].left_out
    left_out["images outside class folders"] += len(contents(root)[1])
    left_out.update({f"images in {name}/": len(list(walk(root / name))) for name in others})
    return parts


def _with_images(folder: Path) -> list[str]:
    return [name for name in contents(folder)[0] if any(walk(folder / name, (folder.resolve(),)))]


def load_classes(root: Path) -> Split:
    """The images under each subfolder, labelled with its name. One without images is no class."""
    (folders, loose), paths, names = contents(root), list[str](), list[str]()
    left_out = Counter({"images outside class folders": len(loose)})
    for name in ordered(folders):
        paths += [f"{name}/{path}" for path in walk(root / name, (root.resolve(),), left_out)]
        names += [unicodedata.normalize("NFC", name)] * (len(paths) - len(names))
    if not paths:
        raise InputError(
            f"{root} has no class folders with images; if a file lists the labels, give that file"
        )
    return named_files(Source(root, "folder", left_out=left_out), paths, names)
