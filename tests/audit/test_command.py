import csv
import json
import os
import shutil
import subprocess
from html.parser import HTMLParser

import numpy as np
import pytest
import torch
from click.testing import CliRunner
from safetensors.torch import save_file

from student_ext.cli import main
from tests.layouts import save_image

NAMES = ("=1+1", '<b class="x">&amp; 豹</b>', "cat, {{ 7 * 7 }}")


@pytest.fixture(autouse=True)
def in_scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def audit(*arguments):
    return CliRunner().invoke(main, ["audit", "--epochs=2", "-o", "issues.csv", *arguments])


def table():
    with open("issues.csv", encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def write_labels(rows):
    with open("y.csv", "w", encoding="utf-8-sig", newline="") as file:
        csv.writer(file, delimiter=";").writerows(rows)


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.texts = [], []
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.texts += [data] if data.strip() else []


@pytest.mark.parametrize("files", [("x.npy", "y.npy"), ("x.safetensors", "y.txt")])
def test_table(clusters, files):
    x, given, true = clusters()
    np.save("x.npy", x)
    np.save("y.npy", given * 10)
    save_file(
        {"embeddings": torch.from_numpy(x).bfloat16(), "ids": torch.arange(120)}, "x.safetensors"
    )
    np.savetxt("y.txt", given * 10)
    result = audit(*files)
    assert "12 of 120 labels (10.0%) look wrong" in result.output
    assert "Warning" not in result.output
    rows = table()
    assert list(rows[0]) == [
        "id",
        "is_label_issue",
        "label_quality",
        "given_label",
        "predicted_label",
    ]
    quality = [float(row["label_quality"]) for row in rows]
    assert quality == sorted(quality)
    got = {
        int(r["id"]): (r["is_label_issue"], r["given_label"], r["predicted_label"]) for r in rows
    }
    pairs = enumerate(zip(given, true, strict=True))
    assert got == {i: (str(g != t), str(10 * g), str(10 * t)) for i, (g, t) in pairs}


@pytest.fixture
def report(clusters, tmp_path):
    """An audit of images with awkward names. One suspect's file is missing."""
    x, given, true = clusters()
    np.save("x.npy", x)
    paths = [f'-<i>"{row}.png' for row in range(len(x))]
    for row in [0, *np.flatnonzero(given != true)[1:]]:
        save_image(tmp_path / "images" / paths[row], true[row])
    write_labels([("file", "label"), *zip(paths, (NAMES[label] for label in given), strict=True)])
    assert audit("x.npy", "y.csv").exit_code == 0
    return given, true


def check_page(page, given, true):
    assert not {"b", "i", "script", "link"} & {tag for tag, _ in page.tags}
    sources = [attributes["src"] for _, attributes in page.tags if "src" in attributes]
    assert len(sources) == 11 and all(source.startswith("data:image/") for source in sources)
    assert page.texts.count("unreadable") == 1
    text = "|".join(page.texts)
    for label, name in enumerate(NAMES):
        size, wrong = (given == label).sum(), ((given == label) & (true != label)).sum()
        assert f"|{name}|{size}|{wrong}|{wrong / size:.1%}|" in text
    for a, b in zip(given[given != true], true[given != true], strict=True):
        assert f"|{NAMES[a]}|{NAMES[b]}|{((given == a) & (true == b)).sum()}|" in text


def test_names_stay_text(report, tmp_path):
    check_page(Page((tmp_path / "issues.html").read_text("utf-8")), *report)
    assert {row["given_label"] for row in table()} == {"'=1+1", *NAMES[1:]}
    assert all(row["id"].startswith("'-<i>") for row in table())


def test_report_in_a_browser(report, tmp_path):
    if not (browser := shutil.which("chromium")):
        pytest.skip("chromium is not on PATH")
    flags = "--headless --disable-gpu --disable-quic --no-first-run --disable-sync"
    flags += " --disable-background-networking --disable-component-update --enable-logging=stderr"
    flags += " --no-sandbox" if hasattr(os, "geteuid") and os.geteuid() == 0 else ""
    command = [browser, *flags.split(), f"--user-data-dir={tmp_path / 'profile'}", "--dump-dom"]
    page = (tmp_path / "issues.html").as_uri()
    shown = subprocess.run([*command, page], capture_output=True, encoding="utf-8", timeout=120)
    assert "CONSOLE" not in shown.stderr
    check_page(Page(shown.stdout), *report)


def test_clean_labels(clusters, tmp_path):
    x, given, _ = clusters(noise=0)
    np.save("x.npy", x)
    write_labels([("id", "mine", "label"), *((f"{i:04d}", y, "same") for i, y in enumerate(given))])
    assert "0 of 120" in audit("x.npy", "y.csv", "--label-column", "mine").output
    assert sorted(row["id"] for row in table())[:2] == ["0000", "0001"]
    assert "<figure>" not in (tmp_path / "issues.html").read_text()


def test_a_heading_of_the_users_own(tmp_path):
    np.save("x.npy", np.eye(3))
    (tmp_path / "y.csv").write_text("Dog breed\npug\nlab\npug\n")
    assert audit("x.npy", "y.csv").exit_code == 0
    assert {row["id"]: row["given_label"] for row in table()} == {
        "0": "pug",
        "1": "lab",
        "2": "pug",
    }


def test_labels_in_another_order(clusters):
    x, given, _ = clusters([200] * 3)
    np.save("x.npy", x)
    np.save("y.npy", np.random.default_rng(0).permutation(given))
    assert "Are the rows in the same order?" in audit("x.npy", "y.npy").output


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
    ],
)
def test_bad_input(tmp_path, x, labels, message):
    np.save("x.npy", x)
    (tmp_path / "y.txt").write_text(labels)
    result = audit("x.npy", "y.txt")
    assert result.exit_code == 1 and message in result.output
    assert not (tmp_path / "issues.csv").exists()


@pytest.mark.parametrize("name", ["x.npy", "x.safetensors"])
@pytest.mark.parametrize("content", [b"", b"1,2\n3,4\n"])
def test_features_in_another_format(tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    np.save("y.npy", [0, 1])
    assert f"Error: {name} is not a" in audit(name, "y.npy").output


def test_the_labels_are_never_overwritten(tmp_path):
    np.save("x.npy", np.eye(2))
    (tmp_path / "issues.csv").write_text("0\n1\n")
    assert "would be overwritten" in audit("x.npy", "issues.csv").output
    assert (tmp_path / "issues.csv").read_text() == "0\n1\n"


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
