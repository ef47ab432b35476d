import csv
import json
from pathlib import Path

import numpy as np
import pytest
import torch
from click.testing import CliRunner
from safetensors.torch import save_file

from student_ext.audit import find_label_issues

AUDIT = "audit --epochs=2 -o issues.csv"


def write_labels(rows):
    with open("y.csv", "w", encoding="utf-8-sig", newline="") as file:
        csv.writer(file, delimiter=";").writerows(rows)


@pytest.mark.parametrize("files", [("x.npy", "y.npy"), ("x.safetensors", "y.txt")])
def test_table(clusters, files, run, table):
    x, given, true = clusters()
    np.save("x.npy", x)
    np.save("y.npy", given * 10)
    save_file(
        {"embeddings": torch.from_numpy(x).bfloat16(), "ids": torch.arange(120)}, "x.safetensors"
    )
    np.savetxt("y.txt", given * 10)
    output = run(f"{AUDIT} {files[0]} {files[1]}")
    assert "12 of 120 labels (10.0%) look wrong" in output
    assert "Warning" not in output and "rows: 120 train" in output
    rows = table()
    assert list(rows[0]) == [
        "id",
        "is_label_issue",
        "label_quality",
        "given_label",
        "predicted_label",
        "is_near_duplicate_issue",
        "near_duplicate_group",
        "is_outlier_issue",
        "outlier_score",
        "fingerprint",
    ]
    quality = [float(row["label_quality"]) for row in rows]
    assert quality == sorted(quality)
    got = {
        int(r["id"]): (r["is_label_issue"], r["given_label"], r["predicted_label"]) for r in rows
    }
    pairs = enumerate(zip(given, true, strict=True))
    assert got == {i: (str(g != t), str(10 * g), str(10 * t)) for i, (g, t) in pairs}


def test_clean_labels(clusters, run, table):
    x, given, _ = clusters(noise=0)
    np.save("x.npy", x)
    write_labels([("id", "mine", "label"), *((f"{i:04d}", y, "same") for i, y in enumerate(given))])
    assert "0 of 120" in run(f"{AUDIT} x.npy y.csv --label-column mine")
    assert sorted(row["id"] for row in table())[:2] == ["0000", "0001"]


def test_a_heading_of_the_users_own(tmp_path, run, table):
    np.save("x.npy", np.eye(3))
    (tmp_path / "y.csv").write_text("Dog breed\npug\nlab\npug\n")
    run(f"{AUDIT} x.npy y.csv")
    assert {row["id"]: row["given_label"] for row in table()} == {
        "0": "pug",
        "1": "lab",
        "2": "pug",
    }


def test_labels_in_another_order(clusters, run):
    x, given, _ = clusters([200] * 3)
    np.save("x.npy", x)
    np.save("y.npy", np.random.default_rng(0).permutation(given))
    assert "Are the rows in the same order?" in run(f"{AUDIT} x.npy y.npy")


@pytest.mark.parametrize(
    ("x", "labels", "message"),
    [
        (np.eye(4), "0\n1\n0\n", "row 3 (from 0) has no label"),
        (np.eye(2), "0\n1\n0\n1\n", "row 2 (from 0), on line 3, has no features"),
        (np.eye(2), "Dogs\nbreed\na\nb\n", "start on line 2, with 'breed'"),
        (np.array([[0, 1], [1, 0], [1, np.nan]]), "0\n1\n0\n", "x.npy: row 2 holds NaN"),
        (np.array([[0, 1], [-np.inf, 0]]), "0\n1\n", "x.npy: row 1 holds NaN or infinity"),
        (np.ones((2, 3, 4)), "0\n1\n", "expected numbers [N, D]"),
        (np.array([{}, {}]), "0\n1\n", "not a plain .npy array"),
        (np.eye(2), "a\na\n", "one class"),
        (np.ones((4, 3)), "0\n1\n0\n1\n", "every row is the same"),
    ],
)
def test_bad_input(tmp_path, run, x, labels, message):
    np.save("x.npy", x)
    (tmp_path / "y.txt").write_text(labels)
    run(f"{AUDIT} x.npy y.txt", message)
    assert not (tmp_path / "issues.csv").exists()


@pytest.mark.parametrize("name", ["x.npy", "x.safetensors"])
@pytest.mark.parametrize("content", [b"", b"1,2\n3,4\n"])
def test_features_in_another_format(tmp_path, run, name, content):
    (tmp_path / name).write_bytes(content)
    np.save("y.npy", [0, 1])
    run(f"{AUDIT} {name} y.npy", f"Error: {name} is not a")


def test_a_fault_of_the_program_keeps_its_traceback(run, monkeypatch):
    np.save("x.npy", np.eye(2))
    monkeypatch.setattr("student_ext.audit.cli.load_features", lambda *_, **__: int("bug"))
    with pytest.raises(ValueError, match="bug"):
        run("audit x.npy x.npy")


def test_nothing_is_replaced_unasked_and_an_input_never(run):
    np.save("x.npy", np.eye(2))
    for name in ("y.csv", "issues.html"):
        Path(name).write_text("0\n1\n")
    run(f"{AUDIT} x.npy y.csv", "issues.html exists")
    run("audit x.npy y.csv -o new/../y.csv --overwrite", "y.csv is an input")
    assert Path("y.csv").read_text() == Path("issues.html").read_text() == "0\n1\n"
    run(f"{AUDIT} x.npy y.csv --overwrite")
    with pytest.raises(ValueError, match="issues.csv exists"):
        find_label_issues(np.eye(2), [0, 1], epochs=1).save("issues.csv")


def test_names_stay_as_typed_and_unlabelled_rows_get_one(clusters, run, table):
    x, given, true = clusters(noise=0)
    np.save("x.npy", x)
    names = np.array(["007", "=1+1", "cat, 豹", ""])
    given[::10] = -1
    write_labels([("id", "label"), *((f"n{row}", names[y]) for row, y in enumerate(given))])
    assert "108 train, 12 unlabelled" in run(f"{AUDIT} x.npy y.csv")
    got = {row["id"]: (row["given_label"], row["predicted_label"]) for row in table()}
    names[1] = "'=1+1"
    assert got == {f"n{row}": (names[given[row]], names[true[row]]) for row in range(120)}


def test_comparison_with_cleanlab(clusters, tmp_path):
    pytest.importorskip("cleanlab")
    from bench.audit import main as bench

    x, given, true = clusters()
    np.savez("data.npz", x_train=x, y_train=given, y_train_clean=true)
    result = CliRunner().invoke(bench, ["compare", "data.npz", "--json", "out.json"])
    assert result.exit_code == 0, result.output
    rows = json.loads((tmp_path / "out.json").read_text())["rows"]
    assert [row["tool"] for row in rows] == ["student-ext", "cleanlab"] * 4
    assert all(row["auroc"] > 0.95 if row["wrong"] else row["flagged"] < 0.02 for row in rows)
