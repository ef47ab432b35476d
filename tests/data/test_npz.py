import numpy as np
import pytest

from student_ext.data import load
from tests import layouts

LABELS = np.arange(6) % 3
IMAGES = layouts.pixels(LABELS, 8)


def saved(tmp_path, **changes):
    arrays = {"x_train": IMAGES, "y_train": LABELS, **changes}
    np.savez(tmp_path / "data.npz", **{k: v for k, v in arrays.items() if v is not None})
    return load(tmp_path / "data.npz")


@pytest.mark.parametrize(
    "x", [IMAGES, IMAGES / 255, IMAGES.astype(np.int64), IMAGES.transpose(0, 3, 1, 2) / 1.0]
)
def test_image_arrays(tmp_path, x):
    data = saved(tmp_path, x_train=x, x_test=x[:1], y_test=LABELS[:1])
    assert data.train.array.dtype == np.uint8
    assert np.array_equal(data.train.array, IMAGES)
    assert np.array_equal(data.tests["test"].image(0), IMAGES[0])


def test_standardised_images_share_one_scale(tmp_path):
    x = (IMAGES[..., :1] - 100.0) / 30
    data = saved(tmp_path, x_train=x, x_test=x[:1], y_test=LABELS[:1])
    assert (data.train.array.shape, np.ptp(data.train.array)) == ((6, 8, 8), 255)
    assert np.array_equal(data.tests["test"].array[0], data.train.array[0])


@pytest.mark.parametrize(
    "y", [LABELS[:, None], LABELS / 1, np.eye(3)[LABELS], LABELS * 5 + 2, np.array(list("abcabc"))]
)
def test_label_arrays(tmp_path, y):
    assert saved(tmp_path, y_train=y).train.labels.tolist() == LABELS.tolist()


@pytest.mark.parametrize("stray", [1.001, 1.5, 300, -0.001, -9999])
def test_a_stray_pixel_changes_no_other(tmp_path, stray):
    x = IMAGES / 255
    x[0, 0, 0, 0] = stray
    assert np.array_equal(saved(tmp_path, x_train=x).train.array.ravel()[1:], IMAGES.ravel()[1:])


@pytest.mark.parametrize("gain", [1e-4, 0.008, 16, 257])
def test_any_range_keeps_its_levels(tmp_path, gain):
    got = saved(tmp_path, x_train=IMAGES * float(gain)).train.array
    assert len(np.unique(got)) == len(np.unique(IMAGES))


@pytest.mark.parametrize("none", [-1, np.nan])
def test_unlabelled_rows(tmp_path, none):
    data = saved(tmp_path, y_train=np.where(LABELS == 2, none, 2 * LABELS))
    assert (data.classes, data.unlabelled.ids.tolist()) == (["0", "2"], [2, 5])
    assert np.array_equal(data.train.array, IMAGES[LABELS != 2])


def test_vectors_and_clean_labels(tmp_path):
    x = np.arange(12, dtype=np.int8).reshape(6, 2)
    train = saved(tmp_path, x_train=x, y_train_clean=LABELS[::-1]).train.subset([5, 0])
    assert (train.has_images, train.array.dtype) == (False, np.float32)
    assert (train.ids.tolist(), train.clean_labels.tolist()) == ([5, 0], [0, 2])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"y_train": None}, "no y_train; it holds x_train"),
        ({"x_test": IMAGES}, "no y_test"),
        ({"y_train": LABELS[:5]}, "y_train 5 labels"),
        ({"y_train": LABELS / 2}, "row 1: the label 0.5"),
        ({"y_train": LABELS + 1, "x_test": IMAGES, "y_test": LABELS}, "no class '0'"),
        ({"x_train": np.eye(6) * 1e45}, "row 0 holds NaN or infinity, or over 3e38"),
        ({"x_train": np.where(np.eye(6)[:, 4:], np.nan, 0)}, "row 4 holds NaN"),
        ({"x_train": np.zeros((6, 8, 8, 5))}, "1 or 3 channels"),
        ({"x_test": IMAGES[:, :4], "y_test": LABELS}, "but x_test"),
    ],
)
def test_bad_archives(tmp_path, changes, message):
    with pytest.raises(ValueError, match=message):
        saved(tmp_path, **changes)


def test_a_download_that_was_cut_short(tmp_path):
    path = layouts.npz(tmp_path / "data.npz")
    path.write_bytes(path.read_bytes()[:1000])
    with pytest.raises(ValueError, match=r"not an \.npz archive"):
        load(path)


def test_arrays_and_other_test_data_do_not_mix(tmp_path):
    archive, table = layouts.npz(tmp_path / "data.npz"), layouts.image_list(tmp_path)
    for source, test in ((archive, table), (table, archive)):
        with pytest.raises(ValueError, match="from their own files"):
            load(source, test=test)
