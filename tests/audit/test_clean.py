import io
import os
import tarfile
from pathlib import Path

import numpy as np
import pytest

from student_ext.data import load, write_csv
from tests.layouts import save_image

FILES = ["cat/1.png", "cat/2.png", "cat/deep/3.png", "dog/1.png", "dog/4.png", "owl/5.png"]
FLAGS = (
    "id,is_label_issue,label_quality,predicted_label,is_near_duplicate_issue,near_duplicate_group"
)


def tree(folder):
    files = (path for path in Path(folder).rglob("*") if path.is_file())
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in files}


def write(name, *lines):
    Path(name).write_text("\n".join(lines), "utf-8")


@pytest.fixture
def photos():
    for n, name in enumerate(FILES):
        save_image(Path("photos", name), n)
    before = tree("photos")
    yield before
    assert tree("photos") == before


def test_decisions_move_and_drop_and_are_recorded(photos, run, table):
    rows = (
        "cat/1.png;relabel;dog",
        "cat/deep/3.png;Relabel;owl",
        "dog/4.png;drop;",
        "owl/5.png;keep;",
    )
    write("d.csv", "\ufeffid;action;new_label", *rows)
    run("clean photos d.csv -o out")
    moves = {"dog/1-2.png": "cat/1.png", "owl/deep/3.png": "cat/deep/3.png"}
    moves |= {name: name for name in ("cat/2.png", "dog/1.png", "owl/5.png")}
    made = tree("out")
    del made["changes.csv"]
    assert made == {new: photos[old] for new, old in moves.items()}
    assert [list(row.values()) for row in table("out/changes.csv")] == [
        ["cat/1.png", "relabel", "cat", "dog", "decision", "dog/1-2.png"],
        ["cat/deep/3.png", "relabel", "cat", "owl", "decision", "owl/deep/3.png"],
        ["dog/4.png", "drop", "dog", "", "decision", ""],
    ]


@pytest.mark.parametrize(
    ("decision", "options", "dropped"),
    [
        ("", "", ["cat/1.png", "dog/4.png"]),
        ("", "--duplicates keep --wrong-labels keep", []),
        ("cat/1.png,keep", "", ["cat/2.png", "dog/4.png"]),
        ("cat/2.png,drop", "", ["cat/2.png", "dog/4.png"]),  # the other copy now stays
        ("dog/4.png,keep", "--allow-empty-classes", ["cat/1.png", "owl/5.png"]),
    ],
)
def test_flags_yield_to_decisions_and_empty_no_class(photos, run, decision, options, dropped):
    rows = "cat/1.png,FALSE,0.7,cat,TRUE,0", "cat/2.png,FALSE,0.9,cat,TRUE,0"
    write("i.csv", FLAGS, *rows, "dog/4.png,TRUE,0.1,cat,FALSE,", "owl/5.png,TRUE,0.1,cat,FALSE,")
    write("d.csv", "id,action", decision or "dog/1.png,keep")
    run(f"clean photos d.csv i.csv -o out {options}")
    assert sorted(photos.keys() - tree("out").keys()) == dropped


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        (["id,action", "owl/5.png,drop"], "leave the class 'owl' empty"),
        (["id,action", "cat/9.png,drop"], "d.csv is about other data"),
        (["id,action,fingerprint", "cat/1.png,drop,1E+20"], "line 2: the fingerprint '1E+20' is"),
        (["id,action", "cat/1.png,drop", "cat/1.png,keep"], "cat/1.png: drop in d.csv, line 2;"),
        (["id,action", "cat/1.png,delete"], "none of keep, relabel and drop"),
        (["id,action", "cat/1.png,relabel"], "only relabel has a new_label"),
        (["id,action,new_label", "cat/1.png,relabel,../x"], "'../x' is no class"),
        (["id,given_label,action", "cat/1.png,dog,drop"], "is about other data"),
        (["id,is_label_issue", "cat/1.png,maybe"], "neither True nor False"),
        (["path,label", "cat/1.png,dog"], "neither an audit's table nor"),
    ],
)
def test_bad_tables(photos, run, lines, message):
    write("d.csv", *lines)
    run("clean photos d.csv -o out", message)
    assert not Path("out").exists()


def test_nothing_is_overwritten_or_left_half_done(photos, run, monkeypatch):
    write("d.csv", "id,action", "cat/1.png,drop")
    os.symlink("photos", "link")
    save_image(Path("mine/a.png"), 0)
    for output in ("photos", "link/new", "photos/list.csv"):
        run(f"clean photos d.csv -o {output}", "is never changed")
    for output in ("mine", "d.csv", "."):
        run(f"clean photos d.csv -o {output}", "nothing is overwritten")
    monkeypatch.setattr("shutil.copy2", lambda *_: open("/no/such/file").close())
    run("clean photos d.csv -o out", "No such file")
    assert not Path("out").exists()


def test_a_list_keeps_its_columns_and_tests_and_tells_namesakes_apart(photos, run, table):
    labels = "007", "007", "=b", "=b", "", "007", "=b"
    splits = ["train"] * 5 + ["test", "train"]
    rows = zip([*FILES, FILES[0]], labels, splits, "abcdefg", strict=True)
    write_csv("photos.csv", ("path", "label", "split", "note"), rows)
    write("d.csv", "id,action", "cat/1.png,drop")
    run("clean photos.csv d.csv -o out", "names several samples")
    write("d.csv", "id,action,new_label,position", "cat/1.png,drop,,5", "cat/2.png,relabel,'=b,")
    run("clean photos.csv d.csv -o deep/er/new.csv")
    got = [(row["note"], row["label"]) for row in table("deep/er/new.csv")]
    assert got == list(zip("abcdef", ["007", "'=b", "'=b", "'=b", "", "007"], strict=True))
    data = load("deep/er/new.csv")
    assert data.tests["test"].path(0).read_bytes() == photos["owl/5.png"]
    assert len(table("deep/er/new.changes.csv")) == 2


def test_split_folders_as_folders_and_as_a_list(run):
    for n, name in enumerate([*(f"train/{name}" for name in FILES), "test/cat/1.png"]):
        save_image(Path("photos", name), n)
    write("d.csv", "id,action", "cat/1.png,drop")
    for output in ("out", "out.csv"):
        run(f"clean photos d.csv -o {output}")
        data = load(output)
        assert (len(data.train), len(data.tests["test"])) == (5, 1)


@pytest.mark.parametrize("names", [[3, 10, -1], ["007", "b", ""]])
def test_archives(run, names):
    x, y = np.arange(12, dtype="f4").reshape(6, 2), np.array(names)[[0, 0, 1, 1, 2, 0]]
    np.savez("d.npz", x_train=x, y_train=y, x_test=x[:2], y_test=y[1:3])
    write("d.csv", "id,action,new_label", "0,drop,", f"5,relabel,{names[1]}")
    run("clean d.npz d.csv -o out")
    made = np.load("out/data.npz")
    assert made["y_train"].tolist() == [names[n] for n in (0, 1, 1, 2, 1)]
    assert np.array_equal(made["x_train"], x[1:]) and np.array_equal(made["y_test"], y[1:3])


def test_own_embeddings(run, table):
    np.save("x.npy", x := np.arange(8, dtype="f4").reshape(4, 2))
    write("y.csv", "id,label", "a,007", "b,007", "c,dog", "d,dog")
    write("d.csv", "id,action,new_label", "a,drop,", "d,relabel,007")
    run("clean x.npy d.csv -o out", "holds no labels")
    run("clean x.npy y.csv d.csv -o new.csv")
    got = [(row["id"], row["label"]) for row in table("new.csv")]
    assert got == [("b", "007"), ("c", "dog"), ("d", "007")]
    run("clean x.npy y.csv d.csv -o out")
    made = np.load("out/data.npz")
    assert np.array_equal(made["x_train"], x[1:]) and [*made["y_train"]] == [y for _, y in got]


def test_shards_become_class_folders(photos, run):
    pytest.importorskip("datasets")
    with tarfile.open("shard.tar", "w") as shard:
        for n, name in enumerate(FILES):
            for kind, blob in (("png", photos[name]), ("cls", b"%d" % (n % 2))):
                entry = tarfile.TarInfo(f"{n}.{kind}")
                entry.size = len(blob)
                shard.addfile(entry, io.BytesIO(blob))
    write("d.csv", "id,action,new_label", "shard.tar/0,drop,", "shard.tar/1,relabel,0")
    run("clean shard.tar d.csv -o out")
    assert load("out").train.labels.tolist() == [0, 0, 0, 1, 1]
