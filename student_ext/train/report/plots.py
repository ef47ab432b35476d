"""The pictures of a run."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
import torch
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from torch import Tensor

from student_ext.data import replacing
from student_ext.train.architecture.network import Network

from .gradcam import grad_cam

if TYPE_CHECKING:
    from student_ext.train.start import Run

_POINTS, _DISTANCES = 1000, 5000  # the samples behind each picture
_CURVES = {
    "train_accuracy": "training set, against the given labels",
    "test_accuracy": "test set",
    "held_out_accuracy": "held-out samples",
    "imagenet_accuracy": "ImageNet validation set",
}
_SELECTION = {f"selection_{name.lower()}": name for name in ("precision", "recall", "F1")}


@torch.no_grad()
def draw_run(run: Run) -> None:
    """Every rank calls this, and rank 0 draws."""
    trainer, output, classes = run.trainer, run.output, run.data.classes
    split, world, network = trainer.split, trainer.world, trainer.network
    truth = split.labels if split.clean_labels is None else split.clean_labels
    wrong = truth != split.labels
    right_share = None if split.clean_labels is None else 1 - float(wrong.mean())

    def collect(rows: np.ndarray, measure: Callable[[np.ndarray, Tensor], Tensor]) -> list:
        found = [(part, measure(part, x).cpu()) for part, x in trainer.features("train", rows)]
        return world.join(*map(np.concatenate, zip(*found, strict=True)))

    rows, largest = trainer.probe(len(split)), np.argsort(-np.bincount(truth), kind="stable")[:10]
    shown, points = collect(rows[np.isin(truth[rows], largest)][:_POINTS], lambda _, x: x)
    if distance := getattr(network.head, "center_distance", None):
        labels = torch.as_tensor(split.labels, device=network.device)
        rows, values = collect(rows[:_DISTANCES], lambda part, x: distance(x, labels[part]))
    if not world.main:
        return
    accuracy(trainer.history, right_share, output / "accuracy.png")
    if len(shown) > 1:
        features(points, truth[shown], wrong[shown], classes, output / "features.png")
    if distance:
        distances(values, wrong[rows], output / "center_distances.png")
    feed = trainer.feeds.get("test", trainer.feeds["train"])
    if feed.preprocessing.kind == "images" and not trainer.settings.sharded:
        for x, readable in feed.batches(
            [np.random.default_rng(0).permutation(len(feed.split))[:8]]
        ):
            if readable.any():
                draw_grad_cam(network, x[readable], classes, output / "gradcam.png")


def _save(figure: Figure, path: Path) -> None:
    with replacing(path, binary=True) as file:
        figure.savefig(file, format=path.suffix[1:] or "png", dpi=120)


def _plain(name: str) -> str:
    """A class name as matplotlib should show it: not as a formula, and not hidden."""
    return " " * name.startswith("_") + name[:30].replace("$", r"\$")


def accuracy(history: list[dict[str, float]], right_share: float | None, path: Path) -> None:
    frame = pd.DataFrame(history).set_index("epoch")
    panels = [("Accuracy", _CURVES)] + [("Selection", _SELECTION)] * ("selection_f1" in frame)
    figure = Figure((6 * len(panels), 4), layout="constrained")
    for axes, (title, curves) in zip(
        figure.subplots(1, len(panels), squeeze=False)[0], panels, strict=True
    ):
        for column, label in curves.items():
            if column in frame:
                axes.plot(frame[column].dropna(), ".-", label=label)
        if curves is _CURVES and right_share is not None:
            axes.axhline(100 * right_share, color="grey", ls="--", label="share of right labels")
        axes.set(title=title, xlabel="epoch", ylabel="%", ylim=(0, 101))
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        axes.grid(alpha=0.3)
        axes.legend()
    _save(figure, path)


def features(
    points: np.ndarray, labels: np.ndarray, wrong: np.ndarray, names: Sequence[str], path: Path
) -> None:
    """Features of up to ten classes: as they are in two dimensions, else through t-SNE."""
    title = "Training features"
    if points.shape[1] != 2:
        from sklearn.manifold import TSNE

        perplexity = min(30, (len(points) - 1) / 3)
        tsne = TSNE(perplexity=perplexity, metric="cosine", init="random", random_state=0)
        points = tsne.set_params(max_iter=400).fit_transform(points)
        title += " (t-SNE of their directions)"
    figure = Figure((7, 5.5), layout="constrained")
    axes = figure.subplots()
    for position, label in enumerate(np.unique(labels)):
        colour, mine = f"C{position}", labels == label
        dots, crosses = points[mine & ~wrong].T, points[mine & wrong].T
        axes.scatter(dots[0], dots[1], 12, colour, alpha=0.7, label=_plain(names[label]))
        axes.scatter(crosses[0], crosses[1], 16, colour, alpha=0.7, marker="x", linewidths=0.8)
    if wrong.any():
        axes.scatter([], [], 16, marker="x", color="black", label="mislabelled")
    axes.set(title=title, aspect="equal", adjustable="datalim")
    figure.legend(title="true class" if wrong.any() else "label", loc="outside right center")
    _save(figure, path)


def distances(values: np.ndarray, wrong: np.ndarray, path: Path) -> None:
    figure = Figure((6, 4), layout="constrained")
    axes = figure.subplots()
    bins = np.histogram_bin_edges(values, 60).tolist()
    axes.hist(values[~wrong], bins, alpha=0.7, label="clean")
    if wrong.any():
        axes.hist(values[wrong], bins, alpha=0.7, label="mislabelled")
        axes.legend()
    axes.set(title="Center distances", xlabel="distance to the label's mean", ylabel="samples")
    axes.set_yscale("symlog", linthresh=10)  # shows the few samples between the two peaks
    axes.yaxis.set_major_formatter("{x:,.0f}")
    _save(figure, path)


def draw_grad_cam(network: Network, x: Tensor, classes: Sequence[str], path: Path) -> None:
    """Each image under its predicted class and above its heat map."""
    heat, predicted = grad_cam(network, x)
    low, high = x.amin((1, 2, 3), keepdim=True), x.amax((1, 2, 3), keepdim=True)
    images, names = (
        (x - low) / (high - low).clamp_min(1e-6),
        [classes[k] for k in predicted.tolist()],
    )
    columns = min(8, len(images))
    rows = 2 * -(-len(images) // columns)
    figure = Figure((1.5 * columns, 1.65 * rows), layout="constrained")
    grid = figure.subplots(rows, columns, squeeze=False)
    for axes in grid.flat:
        axes.set_axis_off()
    pictures = images.expand(-1, 3, -1, -1).permute(0, 2, 3, 1).cpu().numpy()
    for index, (picture, name) in enumerate(zip(pictures, names, strict=True)):
        row, column = divmod(index, columns)
        above, below = grid[2 * row : 2 * row + 2, column]
        above.set_title(_plain(name), fontsize=9)
        above.imshow(picture)
        below.imshow(picture)
        below.imshow(heat[index].cpu().numpy(), cmap="jet", alpha=0.5, vmin=0, vmax=1)
    _save(figure, path)
