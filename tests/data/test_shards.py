import io
import json
import pickle
import tarfile

import pytest
from PIL import Image

from student_ext.data import InputError, UnreadableImage, load, load_samples
from tests.layouts import CLASSES, label_of, pixels

datasets = pytest.importorskip("datasets")


@pytest.fixture(autouse=True)
def own_cache(tmp_path_factory, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path_factory.mktemp("cache"))


def png(label):
    Image.fromarray(pixels([label], 8)[0]).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def parquet(path, labels):
    features = {"image": datasets.Image(), "label": datasets.ClassLabel(names=list(CLASSES))}
    rows = {"image": [{"bytes": png(max(n, 0)), "path": None} for n in labels], "label": labels}
    path.parent.mkdir(parents=True, exist_ok=True)
    datasets.Dataset.from_dict(rows, datasets.Features(features)).to_parquet(path)


def tar(path, files):
    with tarfile.open(path, "w") as archive:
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


def test_a_shard_that_was_cut_short(tmp_path):
    tar(path := tmp_path / "0.tar", samples([0, 1] * 4))
    path.write_bytes(path.read_bytes()[:6700])
    with pytest.raises(InputError, match="cannot read the shards"):
        load(path)


def test_no_picture_is_lost_to_another_suffix(tmp_path):
    tar(tmp_path / "0.tar", samples([0, 1] * 3) | {"z.jpg": png(1), "z.cls": b"1"})
    assert_paired(train := load(tmp_path).train)
    assert len(train) == 7
