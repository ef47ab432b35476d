"""Small trees in the layouts of real data sets.

Each builder returns the path to hand to `load`. A picture's colour follows from its label, so a
model can learn the classes and a test can tell whether images and labels are paired rightly.
"""

import csv
import hashlib
import pickle
import struct
import zipfile

import numpy as np
from PIL import Image

CLASSES = ("bird", "cat", "dog")


def colour(label):
    return np.array([label % 5, label // 5 % 5, label // 25 % 5]) * 50 + 25


def pixels(labels, size=32, seed=0):
    """uint8 [N, size, size, 3]: each label's colour, with a little noise."""
    base = np.stack([colour(label) for label in labels])[:, None, None]
    jitter = np.random.default_rng(seed).integers(-10, 11, (len(labels), size, size, 3))
    return (base + jitter).astype(np.uint8)


def label_of(image):
    """The label that a picture was drawn for."""
    digits = np.round((np.asarray(image).mean((0, 1)) - 25) / 50)
    return int(digits @ [1, 5, 25])


def save_image(path, label, size=32, seed=0):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels([label], size, seed)[0]).save(path)


def class_folders(root, classes=CLASSES, per_class=6, test=2, size=32):
    """root/train/CLASS and root/test/CLASS; with test=0, root/CLASS."""
    parts = {root / "train": per_class, root / "test": test} if test else {root: per_class}
    for folder, count in parts.items():
        for label, name in enumerate(classes):
            for i in range(count):
                save_image(folder / name / f"{i}.png", label, size, seed=i + count)
    return root


def image_list(root, classes=CLASSES, per_class=6, test=2):
    """root/labels.csv with the columns path, label and split."""
    rows = []
    for label, name in enumerate(classes):
        for i in range(per_class + test):
            rows.append((f"images/{len(rows)}.jpg", name, "train" if i < per_class else "test"))
            save_image(root / rows[-1][0], label, seed=i)
    with open(root / "labels.csv", "w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows([("path", "label", "split"), *rows])
    return root / "labels.csv"


def wnid(label):
    return f"n{1440764 + label:08d}"


def webvision(root, labels=(0, 1, 49, 50, 59), per_class=4):
    """WebVision 1.0 with 60 classes, of which `labels` have images."""
    lists = {"train_filelist_google": [], "train_filelist_flickr": [], "val_filelist": []}
    for n, label in enumerate(labels, 1):
        for source in ("google", "flickr"):
            for i in range(per_class):
                path = f"{source}/q{label + 1:04d}/-{i}SGyyEcsprvCM.jpg"
                save_image(root / path, label, seed=i)
                lists[f"train_filelist_{source}"].append(f"{path} {label}\n")
        save_image(root / "val_images_256" / f"val{n:06d}.jpg", label)
        lists["val_filelist"].append(f"val{n:06d}.jpg {label}\n")
    lists["train_filelist_all"] = lists["train_filelist_google"] + lists["train_filelist_flickr"]
    lists["test_filelist"] = ["test000001.jpg\n"]
    lists["synsets"] = [f"{wnid(label)} kind {label}, Genus species\n" for label in range(60)]
    (root / "info").mkdir()
    for name, lines in lists.items():
        (root / "info" / f"{name}.txt").write_text("".join(lines))
    return root


def imagenet_val(root, labels=(0, 1, 49, 50, 59), flat=False):
    """root/val in class folders; or flat, beside the development kit."""
    for n, label in enumerate(labels, 1):
        folder = root / "val" if flat else root / "val" / wnid(label)
        save_image(folder / f"ILSVRC2012_val_{n:08d}.JPEG", label)
    if flat:
        from scipy.io import savemat

        kit = root / "ILSVRC2012_devkit_t12" / "data"
        kit.mkdir(parents=True)
        # The kit's class numbers start at 1 and are not in the order of the synsets.
        fields = [("ILSVRC2012_ID", "O"), ("WNID", "O"), ("words", "O")]
        synsets = np.array([(60 - label, wnid(label), "kind") for label in range(60)], fields)
        savemat(kit / "meta.mat", {"synsets": synsets[::-1, None]})
        truth = "".join(f"{60 - label}\n" for label in labels)
        (kit / "ILSVRC2012_validation_ground_truth.txt").write_text(truth)
    return root


def animal10n(root, per_class=2, size=64):
    for folder, count in (("training", per_class), ("testing", 1)):
        for label in range(10):
            for i in range(count):
                save_image(root / folder / f"{label}_img_{i}.jpg", label, size, seed=i)
    return root


def clothing1m(root):
    """Three noisy training images, one of each clean split, and one in no list."""
    keys = [f"images/{n}/0{n}/{n}11,{n}22.jpg" for n in range(7)]
    rows = [f"{key} {n % 3}" for n, key in enumerate(keys)]
    lists = {
        "category_names_eng": ["T-Shirt", "Shirt", "Down Coat"],
        "noisy_label_kv": [*rows[:3], f"{keys[3]} 2", rows[6]],
        "clean_label_kv": rows[3:6],
        "noisy_train_key_list": keys[:3],
        "clean_test_key_list": keys[3:4],
        "clean_val_key_list": keys[4:5],
        "clean_train_key_list": keys[5:6],
    }
    for n, key in enumerate(keys):
        save_image(root / key, n % 3)
    for name, lines in lists.items():
        (root / f"{name}.txt").write_text("\n".join(lines) + "\n")
    return root


def food101n(root):
    """Food-101N_release, with food-101 beside it."""
    noisy, clean = root / "Food-101N_release", root / "food-101"
    for folder, name, suffix in ((noisy, "imagelist.tsv", ".jpg"), (clean, "test.txt", "")):
        lines = ["class_name/key"] if suffix else []
        for label, dish in enumerate(("apple_pie", "waffles")):
            save_image(folder / "images" / dish / "0a1b.jpg", label)
            lines.append(f"{dish}/0a1b{suffix}")
        (folder / "meta").mkdir()
        (folder / "meta" / name).write_text("\n".join(lines) + "\n")
    return noisy


def mnist(root, name="MNIST", train=40, test=10):
    """torchvision's MNIST/raw, or FashionMNIST/raw. A picture's grey level is 25 x its label."""
    raw = root / name / "raw"
    raw.mkdir(parents=True)
    for part, count in (("train", train), ("t10k", test)):
        labels = np.arange(count, dtype=np.uint8) % 10
        images = np.repeat(labels * 25, 28 * 28)
        header = struct.pack(">4i", 2051, count, 28, 28)
        (raw / f"{part}-images-idx3-ubyte").write_bytes(header + images.tobytes())
        header = struct.pack(">2i", 2049, count)
        (raw / f"{part}-labels-idx1-ubyte").write_bytes(header + labels.tobytes())
    return root


def cifar(root, classes, monkeypatch, train=100, test=20):
    """torchvision's CIFAR-10 or CIFAR-100, with its checksums set to those of these files."""
    from torchvision import datasets

    reader = getattr(datasets, f"CIFAR{classes}")
    folder = root / reader.base_folder
    folder.mkdir(parents=True)

    def write(name, content):
        (folder / name).write_bytes(blob := pickle.dumps(content, 2))
        return [name, hashlib.md5(blob).hexdigest()]

    for attribute, count in (("train_list", train), ("test_list", test)):
        names = [name for name, _ in getattr(reader, attribute)]
        entries = []
        for name, labels in zip(
            names, np.array_split(np.arange(count) % classes, len(names)), strict=True
        ):
            planes = pixels(labels).transpose(0, 3, 1, 2).reshape(len(labels), -1)
            key = "labels" if classes == 10 else "fine_labels"
            entries.append(write(name, {"data": planes, key: labels.tolist()}))
        monkeypatch.setattr(reader, attribute, entries)
    names = [f"class {label}" for label in range(classes)]
    _, md5 = write(reader.meta["filename"], {reader.meta["key"]: names})
    monkeypatch.setattr(reader, "meta", {**reader.meta, "md5": md5})
    return root


def cifar_n(path, classes=10, train=100):
    """CIFAR-N's .pt or .npy for `cifar`, as NumPy 1 wrote it. Every fourth label is wrong."""
    clean = np.arange(train) % classes
    noisy = np.where(np.arange(train) % 4, clean, (clean + 1) % classes)
    if classes == 10:
        sets = {"clean_label": clean, "aggre_label": clean, "worse_label": noisy}
    else:
        sets = {"clean_label": clean, "noisy_label": noisy, "noisy_coarse_label": noisy // 5}

    def numpy1(blob):
        return blob.replace(b"numpy._core.", b"numpy.core.")

    if path.suffix == ".npy":
        with open(path, "wb") as file:
            header = {"descr": "|O", "fortran_order": False, "shape": ()}
            np.lib.format.write_array_header_1_0(file, header)
            file.write(numpy1(pickle.dumps(np.array(sets), 3)))
    else:
        with zipfile.ZipFile(path, "w") as archive:
            archive.writestr("archive/data.pkl", numpy1(pickle.dumps(sets, 2)))
            archive.writestr("archive/version", "3\n")
    return path


def npz(path, classes=3, train=60, test=15, vectors=False, size=16):
    """Colour images, or with `vectors` 12 features a sample."""
    arrays = {}
    for part, count in (("train", train), ("test", test)):
        labels = np.arange(count) % classes
        x = pixels(labels, 2 if vectors else size, seed=count)
        arrays[f"x_{part}"] = x.reshape(count, -1) / 255 if vectors else x
        arrays[f"y_{part}"] = labels
    np.savez(path, **arrays)
    return path
