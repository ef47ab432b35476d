"""The rows of the table: the file that each needs, and how its problem is made from that."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

from bench.accuracy import pictures, texts, vectors
from bench.accuracy.glyphs import CLASSES
from bench.accuracy.problem import Problem

Case = tuple[str, Callable[[Path], Problem]]

GLYPHS = "glyphs.npz"


def _glyphs(classes: int, wrong: float, epochs: int, **options: int) -> Case:
    return GLYPHS, partial(vectors.glyphs, classes=classes, wrong=wrong, epochs=epochs, **options)  # type: ignore[arg-type]


def _embeddings(name: str, balanced: bool = False, **options: int) -> Case:
    def make(file: Path) -> Problem:
        problem = vectors.embeddings(file, **options)  # type: ignore[arg-type]
        return vectors.balanced(problem) if balanced else problem

    return f"{name}_features.npz", make


TABLE: dict[str, Case] = {
    "resnet-clean": ("cifar100.npz", partial(pictures.resnet, labels="clean")),
    "resnet-human": ("cifar100.npz", partial(pictures.resnet, labels="human")),
    "intents": ("finetune.json.gz", partial(texts.fine_tune, task="intents")),
    "tags": ("finetune.json.gz", partial(texts.fine_tune, task="tags")),
    "tags-crowd": ("finetune.json.gz", partial(texts.fine_tune, task="tags", labels="crowd")),
    "background": ("cifar10n_features.npz", vectors.background),
    "long-tail": _embeddings("cifar10n", tail=50),
    "cifar10-tail": _embeddings("cifar10n", balanced=True, tail=50),
    "banking77-clean": _embeddings("banking77"),
    "cifar100-sgd": _embeddings("cifar100n", by_sgd=True),
    "cifar100n-sgd": _embeddings("cifar100n", noisy=True, by_sgd=True),
    "cifar10-60": ("cifar10n_features.npz", vectors.mostly_wrong),
    "mnist-60": ("mnist.npz", pictures.mnist),
    "1000-clean": _glyphs(1000, 0, 10),
    "1000-noisy": _glyphs(1000, 0.4, 20),
    "8000-clean": _glyphs(8000, 0, 8),
    "8000-noisy": _glyphs(8000, 0.4, 8),
}
CASES: dict[str, Case] = TABLE | {
    "20902-clean": _glyphs(CLASSES, 0, 6),
    "20902-noisy": _glyphs(CLASSES, 0.4, 6),
    "1000-clean-d512": _glyphs(1000, 0, 10, dim=512),
    "1000-noisy-d512": _glyphs(1000, 0.4, 20, dim=512),
    "2000-clean": _glyphs(2000, 0, 8),
    "2000-noisy": _glyphs(2000, 0.4, 16),
    "2000-clean-sgd": _glyphs(2000, 0, 8, by_sgd=True),
    "2000-noisy-sgd": _glyphs(2000, 0.4, 16, by_sgd=True),
    "cifar10n-tail-sgd": _embeddings("cifar10n", balanced=True, noisy=True, by_sgd=True, tail=50),
    "cifar100n-tail": _embeddings("cifar100n", balanced=True, noisy=True, tail=20),
    "majority-50": ("cifar10n_features.npz", partial(vectors.majority, share=0.5)),
    "majority-90": ("cifar10n_features.npz", partial(vectors.majority, share=0.9)),
    "agnews-noisy": _embeddings("agnews", noisy=True),
    "trec-noisy": _embeddings("trec", noisy=True),
    "retrieval-clean": ("omniglot.npz", partial(pictures.retrieval, wrong=0)),
    "retrieval-noisy": ("omniglot.npz", partial(pictures.retrieval, wrong=0.4)),
}
