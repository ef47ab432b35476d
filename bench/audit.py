"""The audit against cleanlab, and its cost at scale: `python -m bench.audit`."""

from __future__ import annotations

import csv
import json
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from importlib.metadata import version
from pathlib import Path
from timeit import timeit
from typing import Any, TextIO

import click
import numpy as np
import torch

from student_ext import StudentLoss
from student_ext.audit import LabelScores, find_label_issues
from student_ext.audit.embeddings import EPOCHS
from student_ext.data import Data, load, noise

CASES = ("given", "given-10", "symmetric-10", "clean")
Verdict = tuple[np.ndarray, np.ndarray]  # flags, and label qualities


def ours(x: np.ndarray, labels: np.ndarray, seed: int) -> Verdict:
    issues = find_label_issues(x, labels, seed=seed, device="cpu")
    return issues.is_label_issue, issues.label_quality


def cleanlab(x: np.ndarray, labels: np.ndarray, seed: int) -> Verdict:
    """cleanlab's defaults, on a 5-fold logistic regression with C chosen on the given labels."""
    from cleanlab import filter, rank
    from sklearn.linear_model import LogisticRegression
    from sklearn.metrics import log_loss
    from sklearn.model_selection import cross_val_predict

    x = x / np.linalg.norm(x, axis=1).mean()
    held = np.random.default_rng(seed).random(len(x)) < 0.2

    def held_out_loss(model: LogisticRegression) -> float:
        p = model.fit(x[~held], labels[~held]).predict_proba(x[held])
        return log_loss(labels[held], p, labels=model.classes_)

    models = (LogisticRegression(C=c, max_iter=200, tol=1e-3) for c in (0.3, 1, 3, 10, 30))
    p = cross_val_predict(min(models, key=held_out_loss), x, labels, cv=5, method="predict_proba")
    return filter.find_label_issues(labels, p, n_jobs=1), rank.get_label_quality_scores(labels, p)


def labels_for(case: str, data: Data, clean: np.ndarray, seed: int) -> np.ndarray:
    given = data.train.labels
    if case == "given-10":  # a random part of the real errors
        share = 0.1 / max(0.1, np.mean(given != clean))
        return np.where(np.random.default_rng(seed).random(len(clean)) < share, given, clean)
    if case == "symmetric-10":
        corrected = replace(data, train=replace(data.train, labels=clean))
        return noise.apply("symmetric:0.1", corrected, seed).train.labels
    return given if case == "given" else clean


def compare(data: Data, cases: tuple[str, ...], seed: int) -> Iterator[dict[str, Any]]:
    from sklearn import metrics

    x, clean = data.train.array, data.train.clean_labels
    if x is None or data.train.has_images or clean is None:
        raise click.UsageError("DATA needs feature vectors in x_train, and y_train_clean")
    for tool in (ours, cleanlab):  # imports are not timed
        tool(x[:500, :8], np.arange(len(x[:500])) % 2, seed)
    for case in cases:
        labels = labels_for(case, data, clean, seed)
        wrong = labels != clean
        for name, tool in (("student-ext", ours), ("cleanlab", cleanlab)):
            start = time.process_time()
            flags, quality = tool(x, labels, seed)
            row = {"case": case, "tool": name, "seconds": time.process_time() - start}
            row.update(wrong=wrong.mean(), flagged=flags.mean())
            if wrong.any():
                row["auroc"] = metrics.roc_auc_score(wrong, -quality)
                row["ap"] = metrics.average_precision_score(wrong, -quality)
                row["f1"] = metrics.f1_score(wrong, flags)
            yield row


def parts(data: Data, size: int, count: int, seed: int) -> Iterator[dict[str, Any]]:
    """Compare the tools on `count` random parts of the training set, each of `size` samples."""
    rng = np.random.default_rng(seed)
    for _ in range(count):
        part = replace(data, train=data.train.subset(rng.permutation(len(data.train))[:size]))
        rows = list(compare(part, ("given", "clean"), seed))
        for given, clean in zip(rows[:2], rows[2:], strict=True):
            yield given | {"on true labels": clean["flagged"]}


@click.group()
def main() -> None:
    """Measure the label audit."""


@main.command("compare")
@click.argument("data", type=click.Path(exists=True, dir_okay=False))
@click.option("--case", "cases", type=click.Choice(CASES), multiple=True, default=CASES)
@click.option("--seed", default=0)
@click.option("--json", "output", type=click.File("w"), help="Also write the figures here.")
def compare_command(data: str, cases: tuple[str, ...], seed: int, output: TextIO | None) -> None:
    """Both tools on an .npz with x_train [N, D], y_train and y_train_clean."""
    versions = {name: version(name) for name in ("torch", "cleanlab", "scikit-learn")}
    click.echo(f"{versions}, threads: {torch.get_num_threads()}\n")
    formats = {"case": "", "tool": "", "wrong": ".1%", "flagged": ".1%"}
    formats |= {"auroc": ".3f", "ap": ".3f", "f1": ".3f", "seconds": ".1f"}
    click.echo("".join(f"{name:<14}" for name in formats).rstrip())
    rows = []
    for row in compare(load(data), cases, seed):
        cells = [format(row[name], spec) if name in row else "-" for name, spec in formats.items()]
        click.echo("".join(f"{cell:<14}" for cell in cells).rstrip())
        rows.append(row)
    if output:
        json.dump({"versions": versions, "threads": torch.get_num_threads(), "rows": rows}, output)


@main.command("parts", context_settings={"show_default": True})
@click.argument("data", type=click.Path(exists=True, dir_okay=False))
@click.option("--size", "sizes", type=int, multiple=True, default=(600, 1000, 1500, 2000, 3000))
@click.option("--count", default=5, help="Parts of each size.")
@click.option("--seed", default=0)
def parts_command(data: str, sizes: tuple[int, ...], count: int, seed: int) -> None:
    """Both tools' mean figures on small random parts of an .npz like that of `compare`."""
    import pandas as pd

    whole = load(data)
    rows = [row | {"size": n} for n in sizes for row in parts(whole, n, count, seed + n)]
    frame, figures = pd.DataFrame(rows), ["wrong", "flagged", "f1", "ap", "on true labels"]
    for keys in (["size", "tool"], ["tool"]):
        click.echo(frame.groupby(keys)[figures].mean().round(3).to_string() + "\n")
    gain = frame["f1"].to_numpy().reshape(-1, 2) @ [1, -1]
    click.echo(f"Parts with a lower F1: {(gain < 0).sum()} of {len(gain)}")
    click.echo(f"The least gain in F1: {gain.min():+.3f}")


@main.command()
def scores() -> None:
    """`LabelScores.update` against an exact forward pass, in the median CPU time of seven runs."""
    for batch, classes in ((512, 100_000), (4096, 1000), (4096, 100)):
        head, x = StudentLoss(classes, 128).eval(), torch.randn(batch, 128)
        labels = torch.randint(classes, (batch,))
        update = partial(LabelScores(labels).update, torch.arange(batch), x, head)
        with torch.no_grad():
            runs = [
                [timeit(call, timer=time.process_time, number=1) for call in calls]
                for calls in [(partial(head, x, labels), update)] * 7
            ]
        forward, scored = np.median(runs, 0)
        click.echo(f"{batch} x {classes:,} x 128: {scored / forward:.2f} x {forward * 1e3:.1f} ms")


@main.command(context_settings={"show_default": True})
@click.option("--samples", default=200_000)
@click.option("--classes", default=5_000)
@click.option("--dim", default=128)
@click.option("--epochs", default=EPOCHS)
def memory(samples: int, classes: int, dim: int, epochs: int) -> None:
    """The peak memory of the whole command, on synthetic clusters with 10% wrong labels."""
    rng = np.random.default_rng(0)
    clean = rng.integers(classes, size=samples)
    wrong = rng.random(samples) < 0.1
    with tempfile.TemporaryDirectory() as folder:
        x, y, table = (Path(folder, name) for name in ("x.npy", "y.npy", "issues.csv"))
        centres = rng.standard_normal((classes, dim), np.float32)
        np.save(x, centres[clean] + rng.standard_normal((samples, dim), np.float32))
        np.save(y, np.where(wrong, (clean + rng.integers(1, classes, samples)) % classes, clean))
        command = ["-m", "student_ext", "audit", x, y, "-o", table, f"--epochs={epochs}"]
        start = time.perf_counter()
        subprocess.run([sys.executable, *map(str, command), "--device=cpu"], check=True)
        seconds = time.perf_counter() - start
        with open(table) as file:
            rows = [
                int(row["id"]) for row in csv.DictReader(file) if row["is_label_issue"] == "True"
            ]
    peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss
    peak *= 1 if sys.platform == "darwin" else 1024
    f1 = 2 * wrong[rows].sum() / (len(rows) + wrong.sum())
    click.echo(f"peak resident memory {peak / 1e9:.2f} GB, {seconds:.0f} s, F1 {f1:.3f}")


if __name__ == "__main__":
    main()
