import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from student_ext.data import Data, InputError, Split, load, noise
from tests import layouts

# Each CIFAR-100 class's superclass, as the data set's coarse labels give it.
COARSE = np.fromstring(
    """4 1 14 8 0 6 7 7 18 3 3 14 9 18 7 11 3 9 7 11 6 11 5 10 7 6 13 15 3 15 0 11 1 10 12 14 16 9
    11 5 5 19 8 8 15 13 14 17 18 10 16 4 17 4 2 0 17 4 18 17 10 3 2 12 12 16 12 1 9 19 2 10 0 1 16
    12 9 13 15 13 16 19 2 4 6 19 5 5 8 19 18 1 2 15 6 0 17 8 14 13""",
    int,
    sep=" ",
)


def make(classes=10, size=20_000, kind="npz", x=None):
    x = np.random.default_rng(0).normal(size=(size, 4)) if x is None else x
    train = Split(np.arange(size), np.arange(size) % classes, array=x)
    return Data(train, [str(label) for label in range(classes)], kind, {"test": train})


def transitions(spec, data):
    train = noise.apply(spec, data, 0).train
    counts = np.zeros((len(data.classes),) * 2)
    np.add.at(counts, (train.clean_labels, train.labels), 1)
    return counts / counts.sum(1, keepdims=True)


def test_symmetric_noise_moves_to_the_other_classes():
    want = np.where(np.eye(10), 0.4, 0.6 / 9)
    assert np.abs(transitions("symmetric:0.6", make()) - want).max() < 0.04


def test_pair_noise():
    want = 0.6 * np.eye(10) + 0.4 * np.roll(np.eye(10), 1, 1)
    assert np.abs(transitions("pair:0.4", make()) - want).max() < 0.04


@pytest.mark.parametrize(
    ("spec", "kind", "targets"),
    [
        ("asymmetric:0.4", "mnist", [0, 1, 7, 8, 4, 6, 5, 1, 8, 9]),
        ("asymmetric-mnist:0.4", "npz", [0, 1, 7, 8, 4, 6, 5, 1, 8, 9]),
        ("asymmetric:0.4", "cifar10", [0, 1, 0, 5, 7, 3, 6, 7, 8, 1]),
    ],
)
def test_asymmetric_noise_is_drawn_from_the_original_labels(spec, kind, targets):
    want = 0.6 * np.eye(10) + 0.4 * np.eye(10)[targets]
    got = transitions(spec, make(kind=kind))
    assert np.array_equal(got > 0, want > 0)
    assert np.abs(got - want).max() < 0.04


def test_cifar100_noise_circles_within_the_real_superclasses():
    moved = noise.apply("asymmetric:1", make(100, 100, "cifar100"), 0).train.labels
    assert np.array_equal(COARSE[moved], COARSE)
    orbit = [np.arange(100)]
    for _ in range(5):
        orbit.append(moved[orbit[-1]])
    assert [(step == orbit[0]).sum() for step in orbit[1:]] == [0, 0, 0, 0, 100]


@pytest.mark.parametrize("features", [4, 400])  # more and fewer flipped samples than features
def test_instance_noise_follows_the_sample(features):
    kinds = np.arange(4000) // 10 % 2
    x = 1e4 * np.random.default_rng(0).normal(size=(2, features))[kinds]
    train = noise.apply("instance:0.4", make(size=4000, x=x), 0).train
    wrong = train.labels != train.clean_labels
    assert wrong.mean() == pytest.approx(0.4, abs=0.03)
    # Equal samples of a class go to one wrong class, and different samples to different ones.
    moves = np.stack([train.clean_labels, kinds, train.labels], 1)[wrong]
    assert len(np.unique(moves, axis=0)) == 20
    assert len(np.unique(moves[:, ::2], axis=0)) > 10


def test_instance_noise_on_files_with_a_broken_one(tmp_path):
    (layouts.class_folders(tmp_path) / "train/cat/0.png").write_text("")
    train = noise.apply("instance:1", load(tmp_path), 0).train
    assert (train.labels != train.clean_labels).mean() > 0.7


def test_instance_noise_on_texts_is_refused(tmp_path):
    (tmp_path / "t.csv").write_text("text,label\na,x\nb,y\n")
    with pytest.raises(InputError, match="not texts"):
        noise.apply("instance:0.4", load(tmp_path / "t.csv"), 0)


@settings(max_examples=40)
@given(
    st.sampled_from(["symmetric", "pair", "instance"]),
    st.floats(0, 1),
    st.integers(2, 12),
    st.integers(0, 2**32),
)
def test_noise_is_seeded_and_touches_only_training_labels(kind, rate, classes, seed):
    data = make(classes, 50)
    first, second = (noise.apply(f"{kind}:{rate}", data, seed) for _ in range(2))
    assert np.array_equal(first.train.labels, second.train.labels)
    assert set(first.train.labels) <= set(range(classes))
    for labels in (first.train.clean_labels, first.tests["test"].labels, data.train.labels):
        assert np.array_equal(labels, np.arange(50) % classes)


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("flip:0.1", "one of symmetric"),
        ("symmetric:60", "from 0 to 1"),
        ("pair", "from 0 to 1"),
        ("asymmetric:0.4", "asymmetric-mnist:RATE"),
        ("asymmetric-cifar100:0.4", "needs 100 classes"),
    ],
)
def test_bad_specs(spec, message):
    with pytest.raises(ValueError, match=message):
        noise.apply(spec, make(size=10), 0)
