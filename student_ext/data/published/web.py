"""The sets that were crawled from the web, whose labels are in lists or in the files' names."""

import re
from array import array
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np

from ..errors import InputError
from ..files import contents
from ..layouts.folders import load_classes
from ..layouts.rows import load_rows
from ..split import Source, Split, named_files, strings

MINI_CLASSES = 50
_ANIMAL_NAME = re.compile(r"\d+_")


def load_webvision(root: Path, mini: bool, imagenet: Path | None) -> dict[str, Split]:
    """WebVision 1.0, whole or as its first 50 Google classes, and ImageNet's validation set."""
    info, kind = root / "info", "webvision-mini" if mini else "webvision"
    # Where info/ has train_filelist_all.txt too, it repeats the other two.
    lists = [info / f"train_filelist_{source}.txt" for source in ("google", "flickr")]
    lists = lists[:1] if mini else [path for path in lists if path.exists()]
    splits = {"train": _numbered(root, *lists or [info / "train_filelist_all.txt"])}
    hint = "" if mini else "; the 50-class subset (webvision-mini) needs only google/"
    paths = splits["train"].ids
    for path in (*paths[:1], *paths[-1:]):  # one of Google's, and one of Flickr's
        _folder(info, [root / path.partition("/")[0]], hint)
    if (listing := info / "val_filelist.txt").exists():
        folders = [root / name for name in ("val_images_256", "val_images", "val")]
        splits["test"] = _numbered(_folder(listing, folders), listing)

    lines = _lines(info / "synsets.txt") if (info / "synsets.txt").exists() else []
    synsets = [line.partition(",")[0].strip() for line in lines]  # such as "n01440764 tench"
    most = MINI_CLASSES if mini else np.inf
    count = 1 + max(s.labels.max(initial=0, where=s.labels < most) for s in splits.values())
    classes = synsets[: MINI_CLASSES if mini else None] or [str(label) for label in range(count)]
    if len(classes) < count:
        raise InputError(f"{info}: the lists use label {count - 1}, which synsets.txt lacks")
    for name, split in splits.items():
        kept, source = split.subset(split.labels < count), Source(split.root, kind, classes=classes)
        source.left_out["rows of other classes"] = len(split) - len(kept)
        names = np.array(classes, object)[kept.labels]
        splits[name] = replace(kept, labels=names, sources=(source,))
    if imagenet is None and (root / "imagenet" / "val").is_dir():
        imagenet = root / "imagenet"
    return splits | ({"imagenet": _imagenet(imagenet, synsets, classes)} if imagenet else {})


def _imagenet(source: Path, synsets: list[str], classes: list[str]) -> Split:
    """The validation images of those of the `synsets` that are among the `classes`."""
    if not synsets:
        raise InputError(
            "ImageNet's classes are matched through info/synsets.txt, which is missing"
        )
    folder = source / "val" if (source / "val").is_dir() else source
    if source.is_file():
        split = load_rows(source, {"split_column": "none"})["train"]
    else:
        split = _devkit_labels(folder) if contents(folder)[1] else load_classes(folder)
    known = {"": ""} | {key: s for n, s in enumerate(synsets) for key in (str(n), s.split()[0])}
    if unknown := set(split.labels) - known.keys():
        raise InputError(f"{source}: info/synsets.txt has no class {min(unknown)!r}")
    names, wanted = [known[name] for name in split.labels], {"", *classes}
    kept = replace(split, labels=np.array(names, object)).subset([n in wanted for n in names])
    split.sources[0].left_out["ImageNet rows of other classes"] = len(split) - len(kept)
    return kept


def _devkit_labels(folder: Path) -> Split:
    """The images as ImageNet ships them: in one folder, with labels in the development kit."""
    from scipy.io import loadmat

    kits = [above / "ILSVRC2012_devkit_t12" / "data" for above in (folder, folder.parent)]
    if not (found := [kit for kit in kits if kit.is_dir()]):
        raise InputError(
            f"{folder} has no class folders: unpack ILSVRC2012_devkit_t12 beside it, for the labels"
        )
    # The kit numbers the classes in an order of its own.
    synsets = loadmat(found[0] / "meta.mat", squeeze_me=True)["synsets"]
    wnids = {str(synset[0]): str(synset[1]) for synset in synsets}
    truth = _lines(found[0] / "ILSVRC2012_validation_ground_truth.txt")
    known = {f"ILSVRC2012_val_{i:08d}": wnids[n] for i, n in enumerate(truth, 1)}
    files = contents(folder)[1]
    if others := [name for name in files if Path(name).stem not in known]:
        raise InputError(f"{folder / others[0]} is not in ImageNet's validation set")
    return named_files(Source(folder, "imagenet"), files, [known[Path(n).stem] for n in files])


def clothing1m_lists(root: Path) -> Path:
    return root / "annotations" if (root / "annotations/noisy_label_kv.txt").exists() else root


def load_clothing1m(root: Path) -> dict[str, Split]:
    """Clothing1M (Xiao et al. 2015): the noisy training images, and the clean val and test sets."""
    lists, known, splits = clothing1m_lists(root), {}, {}
    source = Source(root, "clothing1m", classes=_lines(lists / "category_names_eng.txt"))
    for kind in ("noisy", "clean"):
        listed = _numbered(root, lists / f"{kind}_label_kv.txt")
        if (last := listed.labels.max(initial=0)) >= len(source.classes):
            raise InputError(f"{lists}: category_names_eng.txt lacks the label {last}")
        known[kind] = {p: source.classes[n] for p, n in zip(listed.ids, listed.labels, strict=True)}
    unused = {*known["noisy"], *known["clean"]}
    for name, kind in (("train", "noisy"), ("test", "clean"), ("val", "clean")):
        keys = _lines(listing := lists / f"{kind}_{name}_key_list.txt")
        if lost := [key for key in keys if key not in known[kind]]:
            raise InputError(f"{listing} lists {lost[0]}, which {kind}_label_kv.txt lacks")
        splits[name] = named_files(source, keys, [known[kind][key] for key in keys])
        unused.difference_update(keys)
    _folder(lists, [root / "images"])
    source.left_out["images of the clean training set or of no split"] = len(unused)
    return splits


def load_food101n(root: Path, food101: Path | None) -> dict[str, Split]:
    """All of Food-101N (Lee et al. 2018), with the test images of Food-101."""
    splits = {"train": _food(root, _lines(root / "meta" / "imagelist.tsv")[1:])}
    if (test := food101 or root.resolve().parent / "food-101").exists():
        splits["test"] = _food(test, _lines(test / "meta" / "test.txt"))
    return splits


def _food(root: Path, keys: list[str]) -> Split:
    """From lines of CLASS/NAME, which have .jpg in Food-101N and lack it in Food-101."""
    source = Source(_folder(root / "meta", [root / "images"]), "food101n")
    paths = [key.removesuffix(".jpg") + ".jpg" for key in keys]
    return named_files(source, paths, [key.partition("/")[0] for key in keys])


def is_animal10n(root: Path) -> bool:
    images = contents(root / "training")[1] if (root / "training").is_dir() else []
    return 2 * sum(bool(_ANIMAL_NAME.match(name)) for name in images) > len(images)


def load_animal10n(root: Path) -> dict[str, Split]:
    """ANIMAL-10N has flat `training` and `testing` folders of files named LABEL_anything."""
    tests = {"test": _animals(root / "testing")} if (root / "testing").is_dir() else {}
    return {"train": _animals(root / "training"), **tests}


def _animals(folder: Path) -> Split:
    files = contents(folder)[1]
    if unnamed := [name for name in files if not _ANIMAL_NAME.match(name)]:
        raise InputError(f"{folder / unnamed[0]}: the name must start with a label, as in 3_a.jpg")
    return named_files(Source(folder, "animal10n"), files, [n.partition("_")[0] for n in files])


def _folder(listing: Path, folders: list[Path], hint: str = "") -> Path:
    """The first that exists of the folders in which the images of a list may lie."""
    if not (found := [folder for folder in folders if folder.is_dir()]):
        raise InputError(f"{listing} lists images in {folders[0]}, which is missing{hint}")
    return found[0]


def _lines(path: Path) -> list[str]:
    return list(filter(None, map(str.strip, path.read_text("utf-8-sig", "replace").splitlines())))


def _numbered(root: Path, *lists: Path) -> Split:
    """The paths and the class numbers in published lists, which are too long to read as tables."""
    numbers = array("q")

    def paths() -> Iterator[str]:
        for path in lists:
            with open(path, encoding="utf-8-sig", errors="surrogateescape") as file:
                for line, cells in enumerate((text.rsplit(None, 1) for text in file), 1):
                    if len(cells) == 2 and cells[1].isdecimal():
                        numbers.append(int(cells[1]))
                        yield cells[0]
                    elif cells:
                        raise InputError(f"{path}, line {line}: expected a path and a class number")

    return Split(strings(paths()), np.asarray(numbers), root=root)
