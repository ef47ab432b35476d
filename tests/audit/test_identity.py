"""Verdicts and decisions follow their samples when the data, or the table, has changed."""

import os
import shutil
from pathlib import Path

import numpy as np
import pytest

from student_ext.audit import find_label_issues
from student_ext.data import load, write_csv
from tests.layouts import CLASSES, class_folders, save_image

STORED = Path(__file__).parent / "stored"  # written in format 2, by commit 909f03e
TEXTS = [(f"{label} text {n}", label) for label in ("neg", "pos") for n in range(4)]


def texts(rows, name="t.csv"):
    write_csv(name, ("text", "label"), rows)
    return name


def changes(table):
    return {row["id"]: row["action"] for row in table("out/changes.csv")}


def kept_texts(table):
    (name,) = {*Path("out").glob("*.csv")} - {Path("out/changes.csv")}
    return [(row["text"], row["label"]) for row in table(name)]


@pytest.mark.parametrize("seed", range(5))
def test_flags_follow_rows_that_are_added_removed_and_shuffled(audit, run, table, seed):
    rng = np.random.default_rng(seed)
    rows = [(f"text {n}", "ab"[n % 2]) for n in range(30)]
    wrong = rng.choice(30, 8, replace=False)
    audit(texts(rows), wrong)
    now = [*rows, ("new", "a"), ("newer", "b")]
    now = [now[n] for n in rng.permutation(32)[:26]]
    run(f"clean {texts(now)} issues.csv -o out")
    assert kept_texts(table) == [row for row in now if row not in [rows[n] for n in wrong]]
    skipped = [row["id"] for row in table("out/changes.csv") if row["action"] == "skip"]
    assert set(map(int, skipped)) == {n for n in wrong if rows[n] not in now}


@pytest.mark.parametrize(("copies", "left"), [(1, 1), (2, 1), (3, 2)])
def test_a_verdict_on_one_copy_never_takes_the_last(audit, run, table, copies, left):
    audit(texts([TEXTS[0], *TEXTS]), wrong=[0])
    run(f"clean {texts([*[TEXTS[0]] * copies, *TEXTS[1:]])} issues.csv -o out")
    assert kept_texts(table).count(TEXTS[0]) == left


def test_copies_with_different_labels_stay_apart(audit, run, table):
    audit(texts(rows := [("same", "neg"), ("same", "pos"), *TEXTS]), wrong=[0])
    run(f"clean {texts(rows[::-1])} issues.csv -o out")
    assert kept_texts(table) == rows[:0:-1]


def test_photos_that_are_renamed_replaced_moved_and_deleted(audit, run, table):
    class_folders(Path("photos"), test=0)
    shutil.copy("photos/dog/0.png", "photos/dog/twin.png")
    audit("photos", wrong=[*(f"cat/{n}.png" for n in range(5)), "dog/0.png"])
    os.rename("photos/cat/0.png", "photos/cat/renamed.png")
    save_image(Path("photos/cat/1.png"), 1, seed=99)
    os.rename("photos/cat/2.png", "photos/bird/moved.png")
    os.remove("photos/cat/3.png")
    os.remove("photos/dog/0.png")
    assert "cat/1.png, cat/2.png, cat/3.png, dog/0.png" in run("clean photos issues.csv -o out")
    skipped = dict.fromkeys(["cat/1.png", "cat/2.png", "cat/3.png", "dog/0.png"], "skip")
    assert changes(table) == {"cat/renamed.png": "drop", "cat/4.png": "drop"} | skipped


def test_other_data_with_the_same_ids_and_labels_is_refused(audit, run):
    audit(texts(TEXTS), wrong=[0])
    other = texts([(text.upper(), label) for text, label in TEXTS], "other.csv")
    run(f"clean {other} issues.csv -o out", "issues.csv is about other data")


def test_an_audit_of_embeddings_applies_to_their_texts(clusters, run, table):
    x, given, true = clusters()
    np.save("x.npy", x)
    texts([(f"text {n}", "abc"[label]) for n, label in enumerate(given)])
    find_label_issues("x.npy", "t.csv").save("issues.csv")
    assert table()[0]["fingerprint"].startswith("v")
    run("clean t.csv issues.csv -o out")
    assert changes(table) == {str(n): "drop" for n in np.flatnonzero(given != true)}


def test_row_numbers_alone_need_a_sign_that_no_row_has_moved(run, table):
    texts(TEXTS[1:])
    Path("d.csv").write_text("id,given_label,action\n2,neg,drop\n")
    os.utime("d.csv", (0, 0))
    run("clean t.csv d.csv -o out", "t.csv was written later")
    run("clean t.csv d.csv -o trusted --trust-ids")
    os.utime("d.csv", (2e9, 2e9))
    run("clean t.csv d.csv -o out")
    assert changes(table) == {"2": "drop"}
    Path("d.csv").write_text("id,given_label,action\n2,neg,drop\n3,neg,drop\n")
    run("clean t.csv d.csv -o again", "line 3: the given_label 'neg' is not that row's label now")


@pytest.mark.parametrize("name", ["vectors", "photos"])
def test_audits_and_decisions_of_format_2(run, table, name):
    for path in sorted(STORED.iterdir()):  # the archive is now the newest file
        shutil.copy(path, ".")
    for n in range(30):
        save_image(Path("photos", CLASSES[n % 3], f"{n}.png"), 0, seed=n)
    for extra in ("cat/misfiled.png", "dog/copy.png"):
        save_image(Path("photos", extra), 0)
    Path("photos/dog/broken.png").write_text("404")
    source = {"vectors": "vectors.npz", "photos": "photos"}[name]
    run(f"clean {source} {name}.csv {name}.decisions.csv -o out")
    assert table("out/changes.csv") == table(f"{name}.changes.csv")


def test_a_picture_that_was_fetched_again_is_not_dropped_as_unreadable(run, table):
    class_folders(Path("photos"), test=0)
    Path("photos/cat/1.png").write_text("404")
    Path("i.csv").write_text("id,is_unreadable\ncat/0.png,True\ncat/1.png,True\n")
    run("clean photos i.csv -o out")
    assert changes(table) == {"cat/1.png": "drop"}


def test_a_label_that_a_spreadsheet_made_a_date_is_refused(audit, run):
    audit(texts([(text, label.replace("neg", "1-2")) for text, label in TEXTS]), wrong=[0])
    Path("issues.csv").write_text(Path("issues.csv").read_text().replace("1-2", "02-Jan"))
    run("clean t.csv issues.csv -o out", "line 2: the given_label '02-Jan' is no class")


def german(text):
    text = text.replace(",", ";").replace("0.", "0,")
    return text.replace("True", "WAHR").replace("False", "FALSCH")


@pytest.mark.parametrize(
    "resave",
    [
        lambda blob: german(blob.decode()).encode(),
        lambda blob: blob.replace(b"True", "ИСТИНА".encode()).replace(b"False", "ЛОЖЬ".encode()),
        lambda blob: blob.replace(b"\n00", b"\n").replace(b",007", b",7"),
        lambda blob: blob.decode("utf-8-sig").encode().decode("cp1252").encode("utf-8-sig"),
    ],
    ids=["German", "Russian", "without leading zeros", "opened as cp1252"],
)
def test_the_table_through_excel(audit, run, table, resave):
    rows = [(f"00{n}", f"text {n // 2}", ["007", "thé"][n // 2 % 2]) for n in range(8)]
    write_csv("t.csv", ("id", "text", "label"), rows)
    audit("t.csv", wrong=["001", "002"], groups=[["005", "004"]])
    blob = Path("issues.csv").read_bytes()
    assert blob.startswith(b"\xef\xbb\xbfid,")  # or Excel would garble the names
    Path("issues.csv").write_bytes(resave(blob))
    run("clean t.csv issues.csv -o new.csv --wrong-labels relabel")
    made = [(row["id"], row["new_label"]) for row in table("new.changes.csv")]
    assert made == [("001", "thé"), ("002", "007"), ("004", "")]
    assert len(load("new.csv").train) == 7
