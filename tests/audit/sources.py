"""The same rows in every format, with the oddities that a careless copy would lose.

A builder writes rows into a folder, and returns the arguments that name the data there. A row is a
number, from which its content follows, a label from 0 to 2 or None, and a split.
"""

import csv
import gzip
import io
import json
import tarfile
from datetime import datetime
from functools import partial
from typing import NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from PIL import Image
from safetensors.torch import save_file

NAMES = ["007", "=thé, vert", "chien"]
ODD = ['"quoted", and', "=1+1", "two\nlines", "'-x", "  déjà vu à Noël ", "[1, 2]", "1.50", "NA"]


class Row(NamedTuple):
    n: int
    label: int | None
    split: str

    @property
    def name(self):
        return None if self.label is None else NAMES[self.label]

    @property
    def text(self):
        return f"texte numéro {self.n} {ODD[self.n % len(ODD)]}"

    @property
    def picture(self):
        Image.new("RGB", (8, 8), (5 * self.n, 0, 0)).save(blob := io.BytesIO(), "png")
        return blob.getvalue()

    @property
    def record(self):
        return {"text": self.text, "label": self.name, "split": self.split, "odd": ODD[-self.n % 8]}


def put(path, blob):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(blob)
    return [path]


def labelled(rows):
    return [row for row in rows if row.label is not None]


def training(rows):
    return [row for row in rows if row.split == "train"]


def shards(rows):
    parts = {}
    for row in rows:
        parts.setdefault(f"{row.split}-{row.n % 2}", []).append(row)
    return parts.items()


def delimited(folder, rows, name="data.csv", encoding="utf-8", start="", **dialect):
    writer = csv.writer(text := io.StringIO(), **dialect)
    writer.writerows([rows[0].record, *(row.record.values() for row in rows)])
    blob = (start + text.getvalue()).encode(encoding)
    return put(folder / name, gzip.compress(blob) if name.endswith(".gz") else blob)


def unquoted_tsv(folder, rows):
    lines = [f'"say {row.n}\t{row.name or ""}\t{row.split}\n' for row in rows]
    return put(folder / "data.tsv", "".join(["text\tlabel\tsplit\n", *lines]).encode())


def listed(folder, rows):
    for n in range(50):
        put(folder.parent / f"my photos/{n}.png", Row(n, 0, "").picture)
    names = ["big dog", "cat", "owl"]
    lines = [f"my photos/{r.n}.png  {names[r.label]} {r.split}\n" for r in labelled(rows)]
    return put(folder / "data.txt", "".join(["\ufeff", *lines]).encode())


def json_lines(folder, rows):
    records = [row.record | {"label": row.label, "tags": [row.n, {"label": 1}]} for row in rows]
    lines = [json.dumps(record)[:-1] + ', "w": 1.50}\r\n' for record in records]
    return put(folder / "data.jsonl", "".join(lines).encode())


def json_document(folder, rows, orient):
    frame = pd.DataFrame([row.record for row in rows], [row.n for row in rows], dtype=object)
    content = frame.to_dict(orient)
    return put(folder / "data.json", json.dumps(content, indent=1, ensure_ascii=False).encode())


def workbook(folder, rows):
    from openpyxl import Workbook
    from openpyxl.styles import Font

    book = Workbook()
    book.active.append(["notes on this data", 1.5])
    for row in rows:
        if row.split not in book:
            book.create_sheet(row.split).append(["text", "when", "label"])
        sheet = book[row.split]
        sheet.append([row.text, datetime(2020, 1, 1 + row.n % 28), row.name])
        text, _, label = sheet[sheet.max_row]
        text.font, text.hyperlink = Font(bold=row.n % 2), f"#Sheet!A{1 + row.n}"
        label.data_type = "s" if row.name else "n"
    book.save(*(path := put(folder / "data.xlsx", b"")))
    return path


def parquet_table(folder, rows, label):
    frame = pd.DataFrame([row.record for row in rows], [7 * row.n for row in rows])
    frame["vector"] = [np.arange(row.n % 3, dtype="f4") for row in rows]
    frame["label"] = label(rows)
    table = pa.Table.from_pandas(frame, preserve_index=True)
    pq.write_table(table, *(path := put(folder / "data.parquet", b"")), 7, compression="zstd")
    return path


def parquet_with_nested_labels(folder, rows):
    records = [{"text": r.text, "about": {"n": r.n, "kind": r.name}} for r in training(rows)]
    pq.write_table(pa.Table.from_pylist(records), *(path := put(folder / "data.parquet", b"")))
    return [*path, "--label-column=about.kind"]


def hugging_face(rows, names):
    import datasets

    label = datasets.ClassLabel(names=names)
    features = {"image": datasets.Image(), "label": label, "n": datasets.Value("int8")}
    columns = {
        "image": [{"bytes": row.picture, "path": None} for row in rows],
        "label": [names.index(row.name) if row.name else -1 for row in rows],
        "n": [row.n for row in rows],
    }
    return datasets.Dataset.from_dict(columns, datasets.Features(features))


def parquet_shards(folder, rows):
    put(folder / "README.md", b"a card")
    for name, part in shards(rows):  # whose classes have different numbers
        table = hugging_face(part, NAMES[:: 1 if name[-1] == "0" else -1]).data.table
        pq.write_table(table, *put(folder / f"data/{name}.parquet", b""))
    return [folder]


def saved_to_disk(folder, rows):
    import datasets

    parts = {split: [row for row in rows if row.split == split] for split in ("train", "test")}
    splits = datasets.DatasetDict({name: hugging_face(part, NAMES) for name, part in parts.items()})
    splits.save_to_disk(folder, num_shards={"train": 2, "test": 1})
    return [folder]


def tar(path, members):
    with tarfile.open(*put(path, b""), "w:gz" if path.suffix == ".gz" else "w") as archive:
        for name, blob in members:
            member = tarfile.TarInfo(name)
            member.size, member.mtime = len(blob), 1234
            archive.addfile(member, io.BytesIO(blob))


def webdataset(folder, rows):
    for name, part in shards(rows):  # with the members out of order, and dots in their keys
        members = [(f"a.b/{row.n}.x.input.png", row.picture) for row in part]
        members += [(f"a.b/{row.n}.x.txt", row.text.encode()) for row in part]
        members += [(f"a.b/{row.n}.x.cls", b"%d" % row.label) for row in labelled(part)]
        tar(folder / f"{name}.tar.gz", [*members, ("a.b/._junk", b"x")])
    return [folder]


def img2dataset(folder, rows, packed):
    records = [{"key": f"00000{r.n:04}", "status": "success", "label": r.name} for r in rows]
    files = [
        (f"{record['key']}.{suffix}", blob)
        for row, record in zip(rows, records, strict=True)
        for suffix, blob in (("png", row.picture), ("json", json.dumps(record, indent=4).encode()))
    ]
    if packed:
        tar(folder / "00000.tar", files)
    for name, blob in () if packed else files:
        put(folder / "00000" / name, blob)
    failed = {"key": "000009999", "status": "failed_to_download", "label": NAMES[0]}
    pq.write_table(pa.Table.from_pylist([failed, *records]), folder / "00000.parquet")
    put(folder / "00000_stats.json", b"{}")
    return [folder]


def class_folders(folder, rows):
    for row in rows:
        inner = f"train/{row.name or 'unlabelled'}/deep" if row.split == "train" else "test"
        put(folder / inner / f"{row.n}.png", row.picture)
    for name in ("val/007/1.png", "LICENSE", ".hidden/x", "train/chien/notes.txt"):
        put(folder / name, Row(1, 0, "").picture)
    return [folder]


def archive(folder, rows, save, sample, label):
    arrays = {"ids": np.array([r.n for r in labelled(training(rows))], "u2"), "mean": np.ones(3)}
    for split, key in (("train", "train"), ("test", "val")):
        part = [row for row in labelled(rows) if row.split == split]
        arrays[f"x_{key}"] = np.asfortranarray([sample(row.n) for row in part])
        arrays[f"y_{key}"] = np.array([label(row) for row in part])
    save(*(path := put(folder / "data.npz", b"")), **arrays)
    return path


def embeddings(folder, rows):
    rows = training(rows)
    np.save(*put(folder / "x.npy", b""), np.array([[row.n, 0.1] for row in rows], "f2"))
    np.save(folder / "y.npy", np.array([[-1 if r.label is None else r.label] for r in rows], "i1"))
    return [folder / "x.npy", folder / "y.npy"]


def safetensors(folder, rows):
    x = torch.tensor([[row.n, 0.1] for row in training(rows)], dtype=torch.bfloat16)
    labels = delimited(folder, training(rows), "y.csv")
    save_file({"features": x, "scale": torch.ones(1)}, folder / "x.safetensors", {"a": "b"})
    return [folder / "x.safetensors", *labels]


BUILDERS = {
    "csv": delimited,
    "csv of Excel": partial(delimited, encoding="cp1252", start="Titre;;;\r\n", delimiter=";"),
    "csv in UTF-16": partial(delimited, encoding="utf-16-be", start="\ufeff", delimiter="\t"),
    "csv.gz": partial(delimited, name="data.csv.gz", quoting=csv.QUOTE_ALL, lineterminator="\n"),
    "tsv without quoting": unquoted_tsv,
    "listed paths": listed,
    "jsonl": json_lines,
    **{f"json {o}": partial(json_document, orient=o) for o in ("records", "list", "dict")},
    "xlsx": workbook,
    "parquet of categories": partial(
        parquet_table, label=lambda rows: pd.Categorical([r.name for r in rows], NAMES, True)
    ),
    "parquet of floats": partial(
        parquet_table, label=lambda rows: np.array([row.label for row in rows], "f4")
    ),
    "parquet of structs": parquet_with_nested_labels,
    "parquet shards": parquet_shards,
    "save_to_disk": saved_to_disk,
    "webdataset": webdataset,
    "img2dataset tar": partial(img2dataset, packed=True),
    "img2dataset files": partial(img2dataset, packed=False),
    "folders": class_folders,
    "npz of float pictures": partial(
        archive,
        save=np.savez,
        sample=lambda n: np.random.default_rng(n).normal(size=(3, 4, 4)),
        label=lambda row: np.eye(3, dtype=bool)[row.label],
    ),
    "npz of vectors": partial(
        archive, save=np.savez_compressed, sample=lambda n: [n, 0.1], label=lambda row: row.name
    ),
    "npy": embeddings,
    "safetensors": safetensors,
}
