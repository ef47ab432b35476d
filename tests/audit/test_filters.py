"""`clean` is a filter: it writes what the source would be, had it been written without faults."""

import gzip
import json
import shlex
import tarfile
import zipfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from student_ext.audit.identity import fingerprints
from student_ext.audit.inputs import load_features
from student_ext.audit.samples import pooled
from student_ext.data import load, write_csv
from tests.audit.sources import BUILDERS, Row

pytest.importorskip("datasets")


def some_rows(rng):
    """The first six rows give each class a sample in each shard, and are never changed."""
    labels = [0, 1, 2, 0, 1, 2, *rng.choice([0, 1, 2, 0, 1, 2, None], rng.integers(8, 30))]
    rows = [Row(n, label, "train") for n, label in enumerate(labels)]
    rows += [Row(n, n % 3, "test") for n in range(40, 44)]
    return [rows[n] for n in rng.permutation(len(rows))]


def read(arguments):
    paths = [path for path in arguments if isinstance(path, Path)]
    options = {"label_column": "about.kind"} if arguments != paths else {}
    return load_features(*paths) if len(paths) == 2 else load(*paths, **options)


def files(folder, opened=Path.read_bytes):
    paths = (path for path in Path(folder).rglob("*") if path.is_file())
    return {str(p.relative_to(folder)): opened(p) for p in paths if p.name != "changes.csv"}


def meaning(path):
    """A file's bytes, or for a container all that it holds, without its times and offsets."""
    if ".tar" in path.suffixes:
        with tarfile.open(path) as tar:
            return sorted((m.name, m.mtime, tar.extractfile(m).read()) for m in tar)
    if path.suffix == ".gz":
        return gzip.decompress(path.read_bytes())
    if path.suffix == ".npz":
        with zipfile.ZipFile(path) as archive:
            return [(e.filename, e.compress_type, archive.read(e)) for e in archive.infolist()]
    if path.suffix == ".parquet":
        table, codec = (
            pq.read_table(path),
            pq.read_metadata(path).row_group(0).column(0).compression,
        )
        return table.schema, table.schema.metadata, table.to_pylist(), codec
    if path.suffix == ".xlsx":
        from openpyxl import load_workbook

        cells = (cell for sheet in load_workbook(path) for row in sheet for cell in row)
        return [
            (c.parent.title, c.coordinate, c.value, c.font.b, c.hyperlink and c.hyperlink.target)
            for c in cells
        ]
    if path.suffix == ".arrow":  # where one of a split's files ends is of no account
        tables = [pa.ipc.open_stream(p).read_all() for p in sorted(path.parent.glob("*.arrow"))]
        return tables[0].schema.metadata, pa.concat_tables(tables).to_pylist()
    if path.name == "state.json":
        return json.loads(path.read_text()) | {"_fingerprint": None}
    return path.read_bytes()


@pytest.mark.parametrize("seed", [0, 1, *(pytest.param(n, marks=pytest.mark.long) for n in (2, 3))])
@pytest.mark.parametrize("format", BUILDERS)
def test_only_what_was_decided_changes(run, format, seed):
    rng, build = np.random.default_rng([seed, *format.encode()]), BUILDERS[format]
    rows = some_rows(rng)
    source = build(Path("source"), rows)
    data, command = read(source), f"clean {shlex.join(map(str, source))}"
    samples, before = pooled(data), files("source")
    prints = fingerprints(samples)
    header = ("id", "fingerprint", "given_label", "action", "new_label")
    names = [*data.classes, ""]
    known = [(str(id), prints[n], names[samples.labels[n]]) for n, id in enumerate(samples.ids)]

    write_csv("same.csv", header, [(*sample, "keep", "") for sample in known])
    run(f"{command} same.csv -o same")
    assert files("same") == before

    # A sample's content tells its row, and the first rows tell how this format names each class.
    by_number = {number_of(samples, n): n for n in range(len(samples))}
    classes = [names[samples.labels[by_number[n]]] for n in range(3)]
    decisions, want = [], []
    for row in rows:
        label = rng.choice([row.label, "drop", 0, 1, 2]) if row.n >= 6 else row.label
        if row.n not in by_number or row.n >= 40 or str(label) == str(row.label):
            want.append(row)
        elif label == "drop":
            decisions.append((*known[by_number[row.n]], "drop", ""))
        else:
            decisions.append((*known[by_number[row.n]], "relabel", classes[int(label)]))
            want.append(row._replace(label=int(label)))
    write_csv("d.csv", header, decisions)
    run(f"{command} d.csv -o out")
    build(Path("want"), want)
    assert files("out", meaning) == files("want", meaning) != files("source", meaning)
    assert files("source") == before


def number_of(samples, n):
    if samples.texts is not None:
        return next(int(word) for word in samples.texts[n].split() if word.isdecimal())
    if samples.array is None:
        return samples.image(n).getpixel((0, 0))[0] // 5
    if samples.has_images:
        return int(np.load("source/data.npz")["ids"][n])
    return int(samples.array[n, 0])


def test_scaled_pictures_keep_their_fingerprints_when_the_brightest_goes():
    x, y = np.random.default_rng(0).normal(size=(6, 4, 4)), np.arange(6) % 2
    x[0] *= 3
    np.savez("a.npz", x_train=x, y_train=y)
    np.savez("b.npz", x_train=x[1:], y_train=y[1:])
    a, b = load("a.npz").train, load("b.npz").train
    assert (a.array[1] != b.array[0]).any() and fingerprints(a)[1] == fingerprints(b)[0]


def test_datasets_serves_no_cached_result_of_the_old_rows(run):
    from datasets import load_from_disk

    BUILDERS["save_to_disk"](Path("source"), some_rows(np.random.default_rng(0)))
    count = len(load_from_disk("source")["train"].map(lambda n: {"m": n}, input_columns="n"))
    Path("d.csv").write_text("id,action\ntrain/3,drop\n")
    run("clean source d.csv -o out")
    mapped = load_from_disk("out")["train"].map(lambda n: {"m": n}, input_columns="n")
    assert len(mapped) == count - 1


@pytest.mark.parametrize("kind", ["paths", "structs", "img2dataset"])
def test_a_parquet_file_elsewhere_still_finds_its_pictures(run, kind):
    rows = [Row(n, n % 3, "train") for n in range(6)]
    BUILDERS["img2dataset files"](Path("source"), rows)
    if kind != "img2dataset":
        paths = [f"00000/00000{row.n:04}.png" for row in rows]
        struct = pa.struct({"bytes": pa.binary(), "path": pa.string()})
        cells = paths if kind == "paths" else pa.array([{"path": path} for path in paths], struct)
        table = pa.table({"image": cells, "label": [row.name for row in rows]})
        pq.write_table(table, "source/00000.parquet")
    write_csv("d.csv", ("id", "action"), [(load("source/00000.parquet").train.ids[0], "drop")])
    run("clean source/00000.parquet d.csv -o far/away")
    cleaned = load("far/away/00000.parquet").train
    assert [cleaned.blob(n) for n in range(len(cleaned))] == [row.picture for row in rows[1:]]


def test_a_record_without_a_label_gains_one(run):
    Path("t.jsonl").write_text(
        '{"text": "a", "label": 1}\n{"text": "b", "label": 2}\n{"text": "c"}'
    )
    Path("d.csv").write_text("id,action,new_label\n2,relabel,1\n")
    run("clean t.jsonl d.csv -o new.jsonl")
    assert Path("new.jsonl").read_text().endswith('2}\n{"label": 1, "text": "c"}')
