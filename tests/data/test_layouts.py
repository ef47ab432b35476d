import os
import pickle
import shutil
import tracemalloc

import numpy as np
import pytest
import torch

from student_ext.data import InputError, UnreadableImage, load, load_samples
from tests import layouts
from tests.layouts import label_of, save_image

SPLIT_ROWS = [(0, "train"), (1, "train"), (1, "test")]


def assert_paired(data):
    """Every picture is the one that was drawn for its label."""
    for split in (data.train, *data.tests.values()):
        assert len(split) > 0
        assert [label_of(split.image(i)) for i in range(len(split))] == split.labels.tolist()


def test_class_folders(tmp_path):
    data = load(layouts.class_folders(tmp_path))
    assert (data.kind, data.classes) == ("folder", ["bird", "cat", "dog"])
    assert (len(data.train), len(data.tests["test"])) == (18, 6)
    assert_paired(data)


def test_stray_files_are_no_class_and_no_sample(tmp_path):
    clean = load(layouts.class_folders(tmp_path, test=0))
    for name in (".ipynb_checkpoints/a.png", "__MACOSX/cat/a.png", "cat/@eaDir/a.png", "logo.png"):
        save_image(tmp_path / name, 0)
    (tmp_path / "notes").mkdir()
    for name in (".DS_Store", "cat/.DS_Store", "cat/._0.png", "cat/Thumbs.db", "notes/a.txt"):
        (tmp_path / name).write_text("x")
    save_image(tmp_path / "runs/first/curves.png", 0)
    for name in ("settings.json", "checkpoint.pt"):
        (tmp_path / "runs/first" / name).touch()
    (tmp_path / "dog" / "loop").symlink_to(tmp_path)
    data = load(tmp_path)
    assert (data.classes, data.train.ids.tolist()) == (clean.classes, clean.train.ids.tolist())


def test_ids_survive_a_move_a_new_file_and_a_subset(tmp_path):
    before = load(layouts.class_folders(tmp_path / "a")).train
    ids = before.ids.tolist()
    shutil.move(tmp_path / "a", tmp_path / "b")
    save_image(tmp_path / "b/train/bird/deep/er.JPG", 0)
    after = load(tmp_path / "b").train
    assert set(after.ids) == {*ids, "bird/deep/er.JPG"}
    assert before.subset([7, 2]).ids.tolist() == [ids[7], ids[2]]
    assert len(before.subset([])) == 0


def test_a_class_may_be_called_train(tmp_path):
    data = load(layouts.class_folders(tmp_path, ("bus", "train"), test=0))
    assert (data.classes, data.tests) == (["bus", "train"], {})


def test_numbered_folders_are_in_numeric_order(tmp_path):
    names = [str(label) for label in range(12)]
    data = load(layouts.class_folders(tmp_path, names, per_class=1, test=0))
    assert data.classes == names
    assert_paired(data)


def test_a_folder_that_is_no_class_leaves_the_order_numeric(tmp_path):
    assert load(tree(tmp_path, "2", "10", "unlabelled")).classes == ["2", "10"]


def test_a_file_name_that_is_not_utf8(tmp_path):
    name = os.fsdecode(b"dog/caf\xe9.png")
    save_image(tree(tmp_path, "cat") / name, 1)
    train = load(tmp_path).train.subset([1])
    assert (train.ids.tolist(), label_of(train.image(0))) == ([name], 1)


def test_test_labels_go_by_name(tmp_path):
    layouts.class_folders(tmp_path)
    shutil.copytree(tmp_path / "test", tmp_path / "val")
    shutil.rmtree(tmp_path / "test/bird")
    data = load(tmp_path)
    assert list(data.tests) == ["test", "val"]
    assert_paired(data)
    assert_paired(load(tmp_path / "train", test=tmp_path / "test"))
    save_image(tmp_path / "test/Cat/0.png", 1)
    with pytest.raises(ValueError, match="no class 'Cat'"):
        load(tmp_path)


@pytest.mark.parametrize("names", [("train", "test"), ("train", "test", "extra")])
def test_flat_train_and_test_are_not_classes(tmp_path, names):
    layouts.class_folders(tmp_path, names, test=0)
    with pytest.raises(ValueError, match="are splits"):
        load(tmp_path)


def tree(root, *folders):
    for name in folders:
        save_image(root / name / "0.png", 0, size=4)
    return root


@pytest.mark.parametrize(
    "names", [("training_set", "test_set"), ("Train", "dev"), ("seg_train", "val2017")]
)
def test_split_folders_by_any_usual_name(tmp_path, names):
    data = load(tree(tmp_path, *(f"{n}/{c}" for n in names for c in ("cat", "dog")), "pred"))
    assert (data.classes, len(data.train), len(data.tests["test"])) == (["cat", "dog"], 2, 2)
    assert "left out: 1 images in pred/" in data.summary()


@pytest.mark.parametrize(
    "folders",
    [
        ("bus", "car", "train/steam", "train/diesel"),
        ("cat", "dog", "test/cat", "test/dog"),
        ("lernen/cat", "lernen/dog", "prüfen/cat", "prüfen/dog"),
        ("cat/train", "cat/test", "dog/train", "dog/test"),
        ("train_a/cat", "train_b/dog", "test/cat"),
    ],
)
def test_folders_that_may_be_classes_or_splits(tmp_path, folders):
    with pytest.raises(InputError, match="--dataset classes"):
        load(tree(tmp_path, *folders))
    names = sorted({folder.partition("/")[0] for folder in folders})
    assert load(tmp_path, classes=names).classes == names
    if "train_a" not in names:
        assert load(tmp_path, dataset="classes").classes == names


def test_a_folder_of_unlabelled_images(tmp_path):
    tree(tmp_path, "Unlabeled", "cat", "dog", "todo", ".")
    (tmp_path / "cat" / "notes.txt").touch()
    data = load(tmp_path)
    assert (data.classes, data.train.labels.tolist()) == (["cat", "dog", "todo"], [0, 1, 2])
    assert data.unlabelled.path(0) == tmp_path / "Unlabeled/0.png"
    assert sum(data.left_out.values()) == 2
    assert load(tmp_path, unlabelled="todo").unlabelled.ids.tolist() == ["todo/0.png"]


def test_a_folder_called_minus_one_is_as_that_label(tmp_path):
    with pytest.raises(InputError, match="--unlabelled none if it is a class"):
        load(tree(tmp_path, "-1", "0", "1"))
    data = load(tmp_path, unlabelled="-1")
    assert (data.classes, data.unlabelled.ids.tolist()) == (["0", "1"], ["-1/0.png"])
    assert load(tmp_path, classes=["-1", "0", "1"]).train.labels.tolist() == [0, 1, 2]


@pytest.mark.parametrize("rows", ["path,label,set\n{},{},{}", "{} {} {}"])
def test_test_rows_are_not_trained_on(tmp_path, rows):
    tree(tmp_path, *"abc")
    header, _, row = rows.rpartition("\n")
    lines = [row.format(f"{n}/0.png", *r) for n, r in zip("abc", SPLIT_ROWS, strict=True)]
    (tmp_path / "list.txt").write_text("\n".join([header, *lines]))
    data = load(tmp_path / "list.txt")
    assert (len(data.train), data.tests["test"].ids.tolist()) == (2, ["c/0.png"])
    (tmp_path / "list.txt").write_text("\n".join([header, *lines, row.format("a.png", 2, "val")]))
    with pytest.raises(InputError, match="no class '2'"):
        load(tmp_path / "list.txt")


def test_clothing1m(tmp_path):
    data = load(layouts.clothing1m(tmp_path))
    assert (data.kind, data.classes) == ("clothing1m", ["T-Shirt", "Shirt", "Down Coat"])
    assert [len(split) for split in (data.train, *data.tests.values())] == [3, 1, 1]
    assert sum(data.left_out.values()) == 2
    assert_paired(data)


def test_food101n(tmp_path):
    data = load(layouts.food101n(tmp_path))
    assert (data.kind, data.classes) == ("food101n", ["apple_pie", "waffles"])
    assert data.tests["test"].path(1) == tmp_path / "food-101/images/waffles/0a1b.jpg"
    assert_paired(data)


def test_list_with_a_split_column(tmp_path):
    data = load(layouts.image_list(tmp_path))
    assert (data.kind, len(data.train), len(data.tests["test"])) == ("list", 18, 6)
    assert_paired(data)


@pytest.mark.parametrize("prefix", ["", "images/", "images\\", "{root}/images/"])
def test_list_paths(tmp_path, prefix):
    for label in range(2):
        save_image(tmp_path / f"images/my photo {label}.jpg", label)
    prefix = prefix.format(root=tmp_path)
    (tmp_path / "train.txt").write_text(f"{prefix}my photo 0.jpg 0\n{prefix}my photo 1.jpg 1\n")
    (tmp_path / "test.txt").write_text(f"{prefix}my photo 1.jpg 1\n")
    assert_paired(load(tmp_path / "train.txt", test=tmp_path / "test.txt"))


def test_list_whose_images_are_elsewhere(tmp_path):
    (tmp_path / "train.txt").write_text("gone/a.jpg 0\ngone/b.jpg 1\n")
    with pytest.raises(ValueError, match=r"line 1 points to .*gone/a\.jpg"):
        load(tmp_path / "train.txt")


@pytest.mark.parametrize("below", ["", "images/1.jpg,cat,train\n"])
def test_a_note_in_a_list_is_no_sample(tmp_path, below):
    source = layouts.image_list(tmp_path, per_class=1, test=0)
    source.write_text(source.read_text() + "Checked in May,,train\n" + below)
    with pytest.raises(InputError, match="line 5: 'Checked in May' is no image"):
        load(source)


def test_unreadable_files_give_their_reason(tmp_path):
    source = layouts.image_list(tmp_path)
    (tmp_path / "images/1.jpg").write_text("<html>404</html>")
    (tmp_path / "images/2.jpg").unlink()
    train = load(source).train
    for row, reason in ((1, "not an image"), (2, "No such file")):
        with pytest.raises(UnreadableImage, match=f"images/{row}.jpg: {reason}"):
            train.image(row)


def test_pictures_without_labels(tmp_path):
    layouts.class_folders(tmp_path, per_class=1, test=0)
    assert load_samples(tmp_path).ids.tolist() == ["bird/0.png", "cat/0.png", "dog/0.png"]
    assert label_of(load_samples(tmp_path / "dog/0.png").image(0)) == 2


@pytest.mark.parametrize("flat", [False, True])
@pytest.mark.parametrize(
    ("dataset", "sizes"), [(None, [60, 40, 5, 5]), ("webvision-mini", [50, 12, 3, 3])]
)
def test_webvision(tmp_path, dataset, sizes, flat):
    imagenet = layouts.imagenet_val(tmp_path / "imagenet", flat=flat)
    data = load(layouts.webvision(tmp_path / "web"), dataset=dataset, test=imagenet)
    assert list(data.tests) == ["test", "imagenet"]
    assert [len(part) for part in (data.classes, data.train, *data.tests.values())] == sizes
    others = {"rows of other classes": 10, "ImageNet rows of other classes": 2} if dataset else {}
    assert {reason: count for reason, count in data.left_out.items() if count} == others
    assert data.classes[1] == "n01440765 kind 1"
    assert_paired(data)


def test_webvision_without_flickr_images(tmp_path):
    shutil.rmtree(layouts.webvision(tmp_path) / "flickr")
    with pytest.raises(ValueError, match="flickr, which is missing"):
        load(tmp_path)
    layouts.imagenet_val(tmp_path / "imagenet")
    assert list(load(tmp_path, dataset="webvision-mini").tests) == ["test", "imagenet"]


def test_real_webvision_lists(tmp_path, shared_data):
    for name in ("info", "google", "val_images_256"):
        (tmp_path / name).mkdir()
    want = []
    for name in ("train_filelist_google.txt", "val_filelist.txt"):
        text = shared_data(f"webvision/{name}").read_text()
        (tmp_path / "info" / name).write_text(text)
        want.append([(path, int(label)) for path, label in map(str.split, text.splitlines())])
    data = load(tmp_path)
    got = [list(zip(s.ids, s.labels, strict=True)) for s in (data.train, data.tests["test"])]
    assert got == want


def test_paths_take_little_memory(tmp_path):
    count = 20_000
    (tmp_path / "info").mkdir()
    (tmp_path / "google").mkdir()
    lines = (f"google/q{i % 1000:04d}/{i:014d}.jpg {i % 1000}\n" for i in range(count))
    (tmp_path / "info/train_filelist_google.txt").write_text("".join(lines))
    tracemalloc.start()
    data = load(tmp_path)
    held, peak = tracemalloc.get_traced_memory()
    blocks = len(tracemalloc.take_snapshot().traces)
    tracemalloc.stop()
    assert held / count < 70  # 31 bytes of path, an offset and a label
    assert peak < 1.5 * held  # a list of the paths would take more than the result does
    assert (
        blocks < count / 4
    )  # no object a sample, whose reference count a forked worker would write
    assert pickle.loads(pickle.dumps(data.train)).ids[-1] == "google/q0999/00000000019999.jpg"


def test_animal10n(tmp_path):
    (layouts.animal10n(tmp_path) / "training/.DS_Store").write_text("x")
    data = load(tmp_path)
    assert (data.kind, len(data.classes), len(data.train)) == ("animal10n", 10, 20)
    assert_paired(data)


def test_mnist_and_fashion_mnist(tmp_path):
    layouts.mnist(layouts.mnist(tmp_path), "FashionMNIST")
    with pytest.raises(ValueError, match="mnist and fashion-mnist"):
        load(tmp_path)
    data = load(tmp_path, dataset="mnist")
    assert data.train.array.shape == (40, 28, 28)
    assert (data.train.array[:, 5, 5] == 25 * data.train.labels).all()
    assert load(tmp_path / "FashionMNIST").classes[1] == "Trouser"


@pytest.mark.parametrize("suffix", [".pt", ".npy"])
@pytest.mark.parametrize(("classes", "key"), [(10, ":worse_label"), (100, "")])
def test_cifar_and_cifar_n(tmp_path, monkeypatch, classes, key, suffix):
    (tmp_path / f"cifar-{classes}-python.tar.gz").touch()  # torchvision leaves it there
    clean = load(layouts.cifar(tmp_path, classes, monkeypatch))
    assert clean.kind == f"cifar{classes}"
    assert_paired(clean)
    path = layouts.cifar_n(tmp_path / f"human{suffix}", classes)
    train = load(tmp_path, labels=f"{path}{key}").train
    assert np.array_equal(train.clean_labels, clean.train.labels)
    assert np.flatnonzero(train.labels != train.clean_labels).tolist() == list(range(0, 100, 4))


def test_cifar_n_errors(tmp_path, monkeypatch):
    layouts.cifar(tmp_path, 10, monkeypatch)
    with pytest.raises(ValueError, match="aggre_label, worse_label"):
        load(tmp_path, labels=str(layouts.cifar_n(tmp_path / "human.pt")))
    shuffled = np.arange(100)[::-1] % 10
    np.save(tmp_path / "ordered.npy", {"clean_label": shuffled, "worse_label": shuffled})
    with pytest.raises(ValueError, match="TensorFlow"):
        load(tmp_path, labels=str(tmp_path / "ordered.npy"))


class MakesFolder:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


def test_no_file_is_unpickled_freely(tmp_path, monkeypatch):
    layouts.cifar(tmp_path, 10, monkeypatch)
    content = {"clean_label": MakesFolder(tmp_path / "made")}
    torch.save(content, tmp_path / "labels.pt")
    np.save(tmp_path / "labels.npy", content)
    np.savez(tmp_path / "data.npz", x_train=content, y_train=content)
    for name in ("labels.pt", "labels.npy"):
        with pytest.raises(ValueError, match="plain arrays"):
            load(tmp_path, labels=str(tmp_path / name))
    with pytest.raises(ValueError, match="plain arrays"):
        load(tmp_path / "data.npz")
    (tmp_path / "cifar-10-batches-py/data_batch_1").write_bytes(pickle.dumps(content))
    with pytest.raises(ValueError, match="not the published ones"):
        load(tmp_path)
    assert not (tmp_path / "made").exists()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "one class, 'cat'"),
        ({"dataset": "svhn"}, "unknown dataset 'svhn'"),
        ({"dataset": "cifar10"}, "no cifar-10-batches-py folder"),
        ({"labels": "human.pt"}, "only tables and shards"),
    ],
)
def test_bad_requests(tmp_path, options, message):
    with pytest.raises(ValueError, match=message):
        load(layouts.class_folders(tmp_path, ["cat"], per_class=1, test=0), **options)
