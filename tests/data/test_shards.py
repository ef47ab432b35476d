import io
import json
import os
import pickle
import tarfile

import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from student_ext.data import InputError, UnreadableImage, load, load_samples
from student_ext.data.files import cache_folder
from tests.layouts import CLASSES, label_of, pixels

datasets = pytest.importorskip("datasets")


@pytest.fixture(autouse=True)
def own_cache(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("STUDENT_EXT_CACHE", str(tmp_path_factory.mktemp("cache")))


def png(label, seed=0):
    Image.fromarray(pixels([label], 8, seed)[0]).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def dataset(labels):
    features = {"image": datasets.Image(), "label": datasets.ClassLabel(names=list(CLASSES))}
    rows = {"image": [{"bytes": png(max(n, 0)), "path": None} for n in labels], "label": labels}
    return datasets.Dataset.from_dict(rows, datasets.Features(features))


def parquet(path, labels):
    path.parent.mkdir(parents=True, exist_ok=True)
    dataset(labels).to_parquet(path)


def tar(path, files):
    with tarfile.open(path, "w:gz" if path.suffix == ".tgz" else "w") as archive:
        for name, blob in files.items():
            (entry := tarfile.TarInfo(name)).size = len(blob)
            archive.addfile(entry, io.BytesIO(blob))


def samples(labels, field="cls"):
    files = {}
    for key, label in enumerate(labels):
        text = str(label) if field == "cls" else json.dumps({"label": CLASSES[label], "w": 8})
        files |= {f"k{key}.png": png(label), f"k{key}.{field}": text.encode()}
    return files


def assert_paired(split):
    assert [label_of(split.image(i)) for i in range(len(split))] == split.labels.tolist()


def test_parquet_as_the_hub_lays_it_out(tmp_path):
    root = tmp_path / "set [1]"
    parquet(root / "data/train-00001.parquet", [2, -1, 1])
    parquet(root / "data/validation-00000.parquet", [1, 0])
    parquet(root / "data/train-00000.parquet", [0, 1])
    data = load(root)
    assert (data.kind, data.classes) == ("shards", list(CLASSES))
    assert data.unlabelled.ids.tolist() == ["data/train-00001.parquet/1"]
    assert_paired(data.tests["test"])
    picked = pickle.loads(pickle.dumps(data.train.subset([3, 2, 0])))
    assert_paired(picked)
    assert picked.ids[0] == "data/train-00001.parquet/2" and picked.path(0) is None

    parquet(root / "data/train-00000.parquet", [2, 0, 1])
    changed = load(root).train
    assert_paired(changed)
    assert changed.labels.tolist() == [2, 0, 1, 2, 1] and set(data.train.ids) < set(changed.ids)
    assert len(load_samples(root / "data/train-00001.parquet")) == 3
    parquet(root / "data/extra.parquet", [0])
    with pytest.raises(InputError, match=r"extra\.parquet has no split"):
        load(root)


def test_parquet_of_texts(tmp_path):
    rows = {"text": ["a", "b", None], "label": ["007", "x", "x"], "tags": [[1], [], [2]]}
    datasets.Dataset.from_dict(rows).to_parquet(path := tmp_path / "t.parquet")
    data = load(path, test=path)
    assert (data.train.texts.tolist(), data.classes) == (["a", "b"], ["007", "x"])
    with pytest.raises(InputError, match="is a list"):
        load(path, label_column="tags")


@pytest.mark.parametrize("field", ["cls", "json"])
def test_webdataset(tmp_path, field):
    tar(tmp_path / "000.tar", samples([0, 1, 2, 0, 1, 2], field))
    tar(tmp_path / "001.tar", samples([2, 1], field) | {"k1.png": b"<html>"})
    train = load(tmp_path).train
    assert train.ids.tolist()[5:] == ["000.tar/k5", "001.tar/k0", "001.tar/k1"]
    assert_paired(train.subset([6, 4, 0]))
    with pytest.raises(UnreadableImage, match=r"001\.tar/k1: not an image"):
        train.image(7)


@pytest.mark.parametrize("end", [0, 100, 512, 600])
def test_a_shard_that_was_cut_short(tmp_path, end):
    tar(path := tmp_path / "0.tar", samples([0, 1] * 4))
    with tarfile.open(path) as archive:
        start = archive.getmembers()[8].offset
    path.write_bytes(path.read_bytes()[: start + end])
    with pytest.raises(InputError, match=r"cannot read .*0\.tar"):
        load(path)


def test_a_damaged_header_is_not_the_end(tmp_path):
    tar(path := tmp_path / "0.tar", samples([0, 1] * 4))
    path.write_bytes(path.read_bytes().replace(b"k5.png", b"k5.pnX"))
    with pytest.raises(InputError, match="cut short or damaged"):
        load(path)


@settings(max_examples=20)
@given(st.permutations(range(12)), st.sampled_from(["k{}", "v1.{}", "./a.b/{}.x"]))
def test_members_in_any_order_with_any_names(tmp_path_factory, order, name):
    files = [(name.format(k[1]) + k[2:], blob) for k, blob in samples([0, 1, 2] * 2).items()]
    tar(path := tmp_path_factory.mktemp("tar") / "0.tar", dict(files[i] for i in order))
    train = load(path).train
    assert_paired(train)
    assert {train.origin(i)[1]: train.labels[i] for i in range(len(train))} == {
        name.format(key): key % 3 for key in range(6)
    }


def test_every_member_is_used_or_counted(tmp_path):
    odd = {"a.input.png": png(1), "a.cls": b"1", "b.png": png(0), "c.cls": b"0", "._b.png": b"x"}
    tar(tmp_path / "0.tar", samples([0, 1]) | odd)
    data = load(tmp_path)
    assert_paired(data.train)
    assert (len(data.train), data.unlabelled.ids.tolist()) == (3, ["0.tar/b"])
    assert "left out: 1 rows without a picture" in data.summary()
    tar(tmp_path / "0.tar", samples([0, 1]) | {"k0.mask.png": png(0)})
    with pytest.raises(InputError, match="two pictures for the key 'k0'"):
        load(tmp_path)


def test_each_split_has_its_own_class_names(tmp_path):
    for split, names in (("train", ["bird", "cat", "dog"]), ("test", ["dog", "cat"])):
        rows = datasets.Dataset.from_dict({"text": names, "label": names})
        rows.class_encode_column("label").to_parquet(tmp_path / f"{split}.parquet")
    data = load(tmp_path)
    for split in (data.train, data.tests["test"]):
        assert [data.classes[label] for label in split.labels] == split.texts.tolist()


def test_class_numbers_beside_class_names(tmp_path):
    parquet(tmp_path / "0.parquet", [0, 1])
    dataset([0, 1]).cast_column("label", datasets.Value("int64")).to_parquet(tmp_path / "1.parquet")
    with pytest.raises(InputError, match=r"1\.parquet numbers its classes"):
        load(tmp_path)


def test_an_empty_shard_and_a_repeated_member(tmp_path):
    tar(tmp_path / "0.tar", {})
    tar(path := tmp_path / "1.tar", samples([0, 1]))
    assert_paired(load(tmp_path).train)
    with tarfile.open(path, "a") as archive:
        archive.addfile(tarfile.TarInfo("k0.cls"))
    with pytest.raises(InputError, match=r"holds k0\.cls twice"):
        load(tmp_path)


@pytest.mark.parametrize("compression", ["none", "zstd"])
def test_every_row_of_many_row_groups_has_its_own_picture(tmp_path, compression):
    blobs = [b"%d" % row * 300 for row in range(1500)]
    rows = pd.DataFrame({"jpg": blobs, "label": [True, False] * 750})
    rows.to_parquet(tmp_path / "t.parquet", row_group_size=333, compression=compression)
    data = load(tmp_path / "t.parquet")
    assert [data.train.blob(row) for row in range(1500)] == blobs
    assert data.classes == ["False", "True"]


def test_splits_without_labels(tmp_path):
    rows = pd.DataFrame({"text": ["a", "b"], "label": [0, 1]})
    rows.to_parquet(tmp_path / "train.parquet")
    rows[["text"]].to_parquet(tmp_path / "test.parquet")
    rows.assign(label=7).to_parquet(tmp_path / "unsupervised.parquet")
    data = load(tmp_path)
    assert (data.classes, len(data.train), data.tests) == (["0", "1"], 2, {})
    assert data.unlabelled.ids.tolist() == ["unsupervised.parquet/0", "unsupervised.parquet/1"]
    assert "2 test rows without a label" in data.summary()


@pytest.mark.parametrize("column", ["split", "Split", "set"])
def test_a_split_column_divides_shards_that_are_all_called_train(tmp_path, column):
    rows = pd.DataFrame({"text": list("abc"), "label": list("xyx")})
    rows[column] = ["train", "train", "test"]
    rows.to_parquet(tmp_path / "train-00000-of-00001.parquet")
    data = load(tmp_path)
    assert (data.train.texts.tolist(), data.tests["test"].texts.tolist()) == (["a", "b"], ["c"])


def test_parquet_with_the_paths_of_pictures(tmp_path):
    (tmp_path / "a.png").write_bytes(png(0))
    cells = [{"bytes": None, "path": name} for name in ("a.png", str(tmp_path / "a.png"))]
    cells += [{"bytes": png(1), "path": "a.png"}, None]
    pd.DataFrame({"image": cells, "label": [0, 0, 1, 1]}).to_parquet(tmp_path / "t.parquet")
    train = load(tmp_path / "t.parquet").train
    assert_paired(train.subset([0, 1, 2]))
    with pytest.raises(UnreadableImage, match="t.parquet/3: the row holds no picture"):
        train.image(3)


def test_a_saved_data_set_is_read_in_place(tmp_path):
    parts = {"train": dataset([2, 0, 1, 1]), "test": dataset([1, 2])}
    datasets.DatasetDict(parts).save_to_disk(tmp_path, num_shards={"train": 2, "test": 1})
    data = load(tmp_path)
    assert (data.classes, data.train.labels.tolist()) == (list(CLASSES), [2, 0, 1, 1])
    assert_paired(pickle.loads(pickle.dumps(data.train)))
    assert_paired(data.tests["test"])
    source, row = data.tests["test"].origin(1)
    assert (source.path, source.format, row) == (tmp_path / "test", "saved", 1)
    assert_paired(load(tmp_path / "train").train)
    assert cache_size() == 0


@pytest.mark.parametrize("output", ["files", "parquet", "webdataset"])
def test_img2dataset(tmp_path, output):
    for shard in ("00000", "00001"):
        rows = pd.DataFrame({"key": [f"{shard}000{n}" for n in range(4)], "url": "a photo"})
        rows = rows.assign(label=[*CLASSES, "cat"], status=["success"] * 3 + ["failed_to_download"])
        files = {}
        for label, row in enumerate(rows[:3].to_dict("records")):
            files[f"{row['key']}.png"] = png(label)
            files[f"{row['key']}.json"] = json.dumps(row).encode()
        if output == "parquet":
            rows["png"] = [*map(png, range(3)), None]
        elif output == "webdataset":
            tar(tmp_path / f"{shard}.tar", files)
        else:
            (tmp_path / shard).mkdir()
            for name, blob in files.items():
                (tmp_path / shard / name).write_bytes(blob)
        rows.to_parquet(tmp_path / f"{shard}.parquet")
    data = load(tmp_path)
    assert (data.classes, len(data.train)) == (list(CLASSES), 6)
    assert data.left_out["rows without a picture"] == (0 if output == "webdataset" else 2)
    assert_paired(data.train)
    if output == "files":
        (tmp_path / "00001.parquet").unlink()
        with pytest.raises(InputError, match="img2dataset"):
            load(tmp_path)


def cache_size():
    return sum(file.stat().st_size for file in cache_folder().rglob("*") if file.is_file())


@pytest.mark.parametrize(("name", "most"), [("0.tar", 0.1), ("0.parquet", 1.3), ("0.tgz", 12)])
def test_the_cache_holds_one_copy_at_most(tmp_path, name, most):
    labels, path = [0, 1, 2] * 100, tmp_path / name
    pictures = [png(label, seed) for seed, label in enumerate(labels)]
    if name == "0.parquet":
        pd.DataFrame({"image": pictures, "label": labels}).to_parquet(path)
    else:
        tar(path, samples(labels) | {f"k{key}.png": blob for key, blob in enumerate(pictures)})
    train = load(path).train
    assert [train.blob(row) for row in range(len(train))] == pictures
    size, files = cache_size(), {file: file.stat().st_ino for file in cache_folder().rglob("*")}
    assert 0 < size < most * path.stat().st_size
    load(path)
    assert {file: file.stat().st_ino for file in files} == files
    os.utime(path, (1e9, 1e9))
    assert_paired(load(path).train)
    assert cache_size() == size


def test_no_picture_is_lost_to_another_suffix(tmp_path):
    tar(tmp_path / "0.tar", samples([0, 1] * 3) | {"z.jpg": png(1), "z.cls": b"1"})
    assert_paired(train := load(tmp_path).train)
    assert len(train) == 7


def test_a_table_that_is_partitioned_by_its_labels(tmp_path):
    labels = {"a": "cats/dogs", "b": "big fish", "c": "big fish", "d": None}
    table = pd.DataFrame({"text": [*labels], "label": [*labels.values()], "year": [1, 2, 1, 2]})
    table.to_parquet(tmp_path / "set", partition_cols=["label"])
    data = load(tmp_path / "set")
    found = {t: data.classes[k] for t, k in zip(data.train.texts, data.train.labels, strict=True)}
    assert found | dict.fromkeys(data.unlabelled.texts) == labels
