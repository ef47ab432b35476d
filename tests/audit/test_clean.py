import os
import signal
from pathlib import Path

import numpy as np
import pytest

from student_ext.data import load, write_csv
from tests import layouts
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
        (["id,given_label,action", "cat/1.png,02-Jan,keep"], "'02-Jan' is no class"),
        (["id,action,fingerprint", f"cat/1.png,drop,s{0:016}"], "needs its given_label too"),
        (["id,is_label_issue,predicted_label", "cat/1.png,1,fox"], "predicted_label of cat/1.png"),
        (["id,is_label_issue", "cat/1.png,maybe"], "neither True nor False"),
        (["path,label", "cat/1.png,dog"], "neither an audit's table nor"),
    ],
)
def test_bad_tables(photos, run, lines, message):
    write("d.csv", *lines)
    run("clean photos d.csv -o out --wrong-labels relabel", message)
    assert not Path("out").exists()


def test_nothing_is_overwritten_or_left_half_done(photos, run, monkeypatch):
    write("d.csv", "id,action", "cat/1.png,drop")
    os.symlink("photos", "link")
    save_image(Path("mine/a.png"), 0)
    for output in ("photos", "link/new", "photos/list.csv"):
        run(f"clean photos d.csv -o {output}", "is never changed")
    for output in ("mine", "d.csv", "."):
        run(f"clean photos d.csv -o {output}", "nothing is overwritten")
    monkeypatch.setattr("shutil.copy2", lambda *_, **__: open("/no/such/file").close())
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
    assert table("deep/er/new.csv")[0]["path"] == FILES[0]
    assert len(table("deep/er/new.changes.csv")) == 2


def test_an_output_in_a_linked_class_folder_is_refused(photos, run):
    os.mkdir("linked")
    for name in ("cat", "dog"):
        os.symlink(f"../photos/{name}", f"linked/{name}")
    write("d.csv", "id,action", "cat/1.png,drop")
    for output in ("linked/cat/new", "photos/dog/new.csv"):
        run(f"clean linked d.csv -o {output}", "is never changed")
    run("clean linked d.csv -o out")
    assert not Path("out/cat").is_symlink() and tree("out")["dog/4.png"] == photos["dog/4.png"]


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("exists", [False, True])
def test_a_killed_command_runs_again(photos, run, monkeypatch, exists):
    write("d.csv", "id,action", "cat/1.png,drop")
    if exists:
        os.mkdir("out")
    if not (child := os.fork()):
        try:
            monkeypatch.setattr("shutil.copystat", lambda *_, **__: signal.raise_signal(9))
            run("clean photos d.csv -o out")
        finally:
            os._exit(0)
    assert os.waitpid(child, 0)[1] == 9 and list(Path().rglob("*.partial"))
    run("clean photos d.csv -o out")
    assert sorted(tree("out")) == sorted([*FILES[1:], "changes.csv"])
    assert not list(Path().rglob("*.partial"))


def test_cleaning_a_cleaned_copy_keeps_its_record(photos, run, table):
    write("d.csv", "id,action", "cat/1.png,drop")
    write("e.csv", "id,action", "cat/2.png,drop")
    run("clean photos d.csv -o out")
    assert "changes-2.csv" in run("clean out e.csv -o again")
    assert [table(f"again/changes{n}.csv")[0]["id"] for n in ("", "-2")] == FILES[:2]


def test_what_cannot_be_kept_whole_is_refused(run):
    x, y = np.eye(4), np.arange(4) % 2
    np.savez("d.npz", x_train=x, y_train=y, notes=np.array([{}] * 4))
    write("d.csv", "id,action", "0,drop")
    run("clean d.npz d.csv -o out", "notes.npy holds pickled objects")
    run("clean d.npz d.csv -o out.parquet", "no .parquet form; name a folder or a .npz file")


def test_folders_and_other_tables_as_a_csv_list(run, table):
    for n, name in enumerate([*(f"train/{name}" for name in FILES), "test/cat/1.png"]):
        save_image(Path("photos", name), n)
    write("d.csv", "id,action", "cat/1.png,drop")
    run("clean photos d.csv -o lists/out.csv")
    data = load("lists/out.csv")
    assert (len(data.train), len(data.tests["test"])) == (5, 1)

    write("t.tsv", "text\tlabel\tnote", "a, b\tx\t1", "c\tx\t2", "d\ty\t3")
    write("d.csv", "id,action", "1,drop")
    run("clean t.tsv d.csv -o new.csv")
    assert [[*row.values()] for row in table("new.csv")] == [["a, b", "x", "1"], ["d", "y", "3"]]


def test_own_embeddings_as_a_list_and_as_an_archive(run, table):
    np.save("x.npy", x := np.arange(8, dtype="f4").reshape(4, 2))
    write("y.csv", "id,label", "a,007", "b,007", "c,dog", "d,dog")
    write("d.csv", "id,action,new_label", "a,drop,", "d,relabel,007")
    run("clean x.npy d.csv -o out", "holds no labels")
    run("clean x.npy y.csv d.csv -o new.csv")
    got = [(row["id"], row["label"]) for row in table("new.csv")]
    assert got == [("b", "007"), ("c", "dog"), ("d", "007")]
    run("clean x.npy y.csv d.csv -o out.npz")
    made = np.load("out.npz")
    assert np.array_equal(made["x_train"], x[1:]) and [*made["y_train"]] == [y for _, y in got]


@pytest.mark.parametrize("layout", ["webvision", "clothing1m", "food101n", "animal10n", "mnist"])
def test_published_sets(run, layout):
    source = getattr(layouts, layout)(Path("data"))
    old = load(source)

    def samples(split):
        pictures = (split.image(n).tobytes() for n in range(len(split)))
        return list(zip(pictures, split.labels.tolist(), strict=True))

    ids, label = [str(id) for id in old.train.ids], int(old.train.labels[0])
    write_csv("same.csv", ("id", "action"), [(ids[0], "keep")])
    run(f"clean {source} same.csv -o same")
    if layout != "mnist":  # which becomes an archive
        assert tree("same") == tree(source) | {"changes.csv": tree("same")["changes.csv"]}

    rows = [(ids[0], "drop", ""), (ids[-1], "relabel", old.classes[label])]
    write_csv("d.csv", ("id", "action", "new_label"), rows)
    output = source.with_name("out")
    run(f"clean {source} d.csv -o {output} --allow-empty-classes")
    new = load(output / "data.npz" if layout == "mnist" else output, classes=old.classes)
    want = samples(old.train)
    assert new.kind == old.kind.replace("mnist", "npz")
    assert sorted(samples(new.train)) == sorted([*want[1:-1], (want[-1][0], label)])
    assert {n: samples(s) for n, s in new.tests.items()} == {
        n: samples(s) for n, s in old.tests.items()
    }
