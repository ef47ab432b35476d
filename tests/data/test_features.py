import numpy as np
import pytest
from sklearn.datasets import load_breast_cancer, load_digits, load_wine
from sklearn.decomposition import PCA

from student_ext.data import InputError, column_scale


def clusters(width=10, count=600):
    rng = np.random.default_rng(0)
    y = rng.integers(4, size=count)
    return rng.normal(size=(4, width))[y] + 0.7 * rng.normal(size=(count, width)), y


def spreads(x, y):
    centre, scale = column_scale(x, y)
    scaled = (x - centre) / scale
    assert np.abs(scaled.mean(0)).max() < 1e-6 and np.mean(scaled**2) == pytest.approx(1)
    return scaled.std(0)


@pytest.mark.parametrize("table", [load_wine, load_breast_cancer])
def test_columns_in_different_units(table):
    found = spreads(*table(return_X_y=True))
    assert found.max() < 3 * np.median(found)


@pytest.mark.parametrize(("width", "unit"), [(10, 20), (10, 2e4), (256, 2e4)])
def test_one_large_column_leaves_the_others_their_geometry(width, unit):
    x, y = clusters(width)
    found = spreads(np.c_[x, np.random.default_rng(1).normal(5e4, unit, len(x))], y)
    assert np.allclose(found[:-1] / x.std(0), found[0] / x[:, 0].std())
    assert found[-1] < found.max()


def test_tiny_columns_count_too():
    x, y = clusters()
    found = spreads(np.c_[x[:, :4] * 1e-4, np.random.default_rng(1).normal(size=(len(x), 9))], y)
    assert np.allclose(found, 1)


def test_embeddings_keep_one_scale():
    x, y = load_digits(return_X_y=True)
    for embedding in (x, PCA(40).fit_transform(x), np.maximum(clusters(64)[0] - 1.5, 0)):
        labels = y if len(embedding) == len(y) else clusters(64)[1]
        assert np.ptp(column_scale(embedding, labels)[1]) == 0


@pytest.mark.parametrize("name", ["cifar100n", "agnews", "trec", "banking77"])
def test_real_embeddings_keep_one_scale(shared_data, name):
    data = np.load(shared_data(f"{name}_features.npz"))
    assert np.ptp(column_scale(data["x_train"], data["y_train"].astype(int))[1]) == 0


@pytest.mark.parametrize(("rows", "value"), [([7], 999999), ([7, 90, 300], -9999)])
def test_an_absurd_cell_is_named(rows, value):
    x, y = clusters()
    x[rows, 3] = value
    with pytest.raises(InputError, match=f"column 3, row 7 .*: {value} is"):
        column_scale(x[2:], y[2:], rows=np.arange(2, len(x)))


def test_long_tails_and_rare_flags_are_not_absurd():
    x, y = clusters()
    rng = np.random.default_rng(1)
    spreads(np.c_[x, rng.lognormal(0, 3, len(x)), 5000 * (rng.random(len(x)) < 0.01)], y)


def test_constant_features():
    with pytest.raises(InputError, match="every row is the same"):
        column_scale(np.full((6, 3), 0.1), np.arange(6) % 2)
