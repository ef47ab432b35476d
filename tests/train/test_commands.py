"""`predict`, `grid` and `demo`."""

import io
import json
import re

import numpy as np
import pandas as pd
import pytest
import torch

from student_ext import StudentLoss
from student_ext.train import load
from student_ext.train.settings import Settings
from tests import layouts


def test_predict_names_the_classes_of_files_and_folders(cli, train, tmp_path):
    root = layouts.class_folders(tmp_path / "data", classes=("=1+1", "cat", "dog"), size=12)
    train(root, "--model mlp --epochs 12 -b 6")
    (root / "test/cat/broken.png").write_text("no picture")
    layouts.save_image(tmp_path / "large.jpg", 2, size=90)
    sources = [tmp_path / "run", root / "test", tmp_path / "large.jpg", "-j 0"]
    table = pd.read_csv(io.StringIO(cli("predict", *sources)))
    assert table.label.tolist() == ["'=1+1"] * 2 + ["cat"] * 2 + ["dog"] * 3
    assert table.id.iloc[-1] == str(tmp_path / "large.jpg")

    files = ["--output", tmp_path / "all.csv", "--gradcam", tmp_path / "cam.png"]
    cli("predict", *sources, *files, "--topk 3")
    sums = pd.read_csv(tmp_path / "all.csv").groupby("id").probability.sum()
    assert sums.tolist() == pytest.approx([1] * 7, abs=1e-4)
    assert (tmp_path / "cam.png").stat().st_size > 1000
    assert "exists" in cli("predict", *sources, *files, fails=True)
    broken = root / "test/cat/broken.png"
    assert "could be read" in cli("predict", tmp_path / "run", broken, fails=True)


@pytest.mark.parametrize("head", ["student", "linear", "gaussian"])
def test_predict_gives_the_accuracy_that_the_run_reported(cli, train, blobs, tmp_path, head):
    metrics = train(blobs, "--epochs 1 --noise symmetric:0.7 --head", head)
    np.save(tmp_path / "x.npy", np.load(blobs)["x_test"])
    printed = cli("predict", tmp_path / "run", blobs, "--device cpu")
    assert printed == cli("predict", tmp_path / "run", tmp_path / "x.npy", "--device cpu")
    table = pd.read_csv(io.StringIO(printed))
    assert (table.label == np.load(blobs)["y_test"]).sum() == metrics["test_accuracy"] < 100


def test_predict_refuses_what_it_cannot_use(cli, train, blobs, tmp_path):
    def refused(source=blobs):
        return cli("predict", tmp_path / "run", source, fails=True)

    assert "no checkpoint.pt" in refused()
    train(blobs, "--epochs 1")
    assert "vectors of size 16" in refused(layouts.npz(tmp_path / "short.npz", vectors=True))
    assert "got images" in refused(layouts.npz(tmp_path / "images.npz"))
    path = tmp_path / "run/checkpoint.pt"
    path.write_bytes(path.read_bytes()[:5000])
    assert "damaged" in refused()
    torch.save({"format": 1, "object": Settings()}, path)  # only an unrestricted load reads this
    assert "damaged" in refused()
    torch.save({"format": 99}, path)
    assert "format 99" in refused()


def test_predict_refuses_values_beyond_its_range(cli, train, blobs, tmp_path):
    train(blobs, "--epochs 1")
    np.save(tmp_path / "x.npy", x := np.full((2, 16), 1e45) * [[0], [1]])
    assert "row 1" in cli("predict", tmp_path / "run", tmp_path / "x.npy", fails=True)
    with pytest.raises(ValueError, match="sample 1 has no finite probabilities"):
        load(tmp_path / "run").predict(x)


def test_predict_replaces_a_file_only_when_asked_and_never_an_input(cli, train, blobs, tmp_path):
    train(blobs, "--epochs 1")
    (mine := tmp_path / "mine.csv").write_text("mine")
    command = ["predict", tmp_path / "run", blobs, "--output"]
    assert "--overwrite" in cli(*command, mine, fails=True) and mine.read_text() == "mine"
    cli(*command, mine, "--overwrite")
    assert len(pd.read_csv(mine)) == 100
    for source in (blobs, tmp_path / "run/checkpoint.pt"):
        assert "is an input" in cli(*command, source, "--overwrite", fails=True)


def test_a_grid_averages_over_seeds_and_resumes(cli, blobs, tmp_path):
    output = tmp_path / "grid"
    command = ["grid", blobs, "--output", output, "--preset mnist --model mlp --epochs 1"]
    command += ["--no-plots --noise symmetric:0.6 --head student,linear --margin 0.1,0.3"]
    cli(*command, "--seed 0")
    finished = {path: path.stat().st_mtime_ns for path in output.glob("*/metrics.json")}
    assert len(finished) == 3  # a linear head has no margin
    assert "add --resume" in cli(*command, "--seed 0,1", fails=True)
    assert "another --lr" in cli(*command, "--seed 0,1 --resume --lr 0.1", fails=True)
    printed = cli(*command, "--seed 0,1 --resume")
    assert finished == {path: path.stat().st_mtime_ns for path in finished}

    linear = [json.loads(p.read_text())["test_accuracy"] for p in output.glob("*linear*/metrics*")]
    mean, std = np.mean(linear), np.std(linear, ddof=1)
    assert re.search(rf"linear .* 2 +{mean:.2f} +{std:.2f} +-", printed)
    assert pd.read_csv(output / "results.csv").published.isna().all()  # this is not MNIST


def test_a_grid_checks_every_run_before_the_first(cli, blobs, tmp_path):
    assert "'gc'" in cli("grid", blobs, "--output", tmp_path / "grid", "--base ce,gc", fails=True)
    assert not (tmp_path / "grid").exists()


def test_the_demo_names_its_backend_and_the_student_head_wins(cli):
    printed = cli("demo --epochs 50")  # enough for the linear head to learn the wrong labels
    linear, student = map(float, re.findall(r"(\d+\.\d)%", printed))
    assert student > max(90, linear + 5)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    backend = StudentLoss(10, 128, device=device).backend_for(torch.zeros(2, 128, device=device))
    assert f"({backend} backend)" in printed
