"""A duplicate needs evidence from the whole sample, whatever the encoder makes of it."""

import io
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageDraw, ImageEnhance, ImageFont
from sklearn.datasets import load_sample_image

from student_ext.audit import neighbours
from student_ext.audit.duplicates import Duplicates, Known
from student_ext.audit.duplicates.pictures import same_picture
from student_ext.audit.rows import Rows
from student_ext.data import Split, write_csv
from student_ext.data.split import strings
from tests.layouts import save_image

OPENING = "Thank you for writing to our support desk. We read every message that you send. " * 30
ENDINGS = [
    f"{who} {what} {when}"
    for who in ("I", "We", "My aunt")
    for what in ("lost a parcel", "paid twice", "cannot log in")
    for when in ("today", "on day 1", "on day 2")
]
THAI = [a + b for a in ("พ่อ", "แม่", "ฉัน", "เขา") for b in ("ทำพัสดุหาย", "ลืมรหัสผ่าน", "จ่ายสองครั้ง")]
STORY = (
    "The harbour stayed closed on Monday, as a storm with winds of 90 knots drove three ferries"
    " back to the mainland, and left some two hundred visitors to wait on the island for a night."
)


def rows_of(x):
    return Rows(x, np.zeros(x.shape[1]), np.ones(x.shape[1]), torch.device("cpu"))


def blind_groups(labels=None, **samples):
    """The groups that are found with an encoder that gives every sample the same embedding."""
    count = len(*samples.values())
    split = Split(np.arange(count), np.array(labels or [0] * count), **samples)
    known = Known(split, rows_of(np.zeros((count, 4))), np.zeros((count, 3), np.uint8))
    groups = Duplicates(known, neighbours.nearest(known.rows)).groups()
    return [np.flatnonzero(groups == n).tolist() for n in range(groups.max() + 1)]


@pytest.mark.parametrize(
    "texts",
    [
        THAI,
        [OPENING + ending for ending in ENDINGS],
        [ending + OPENING for ending in ENDINGS],
        [OPENING + STORY[:40], OPENING + STORY[-40:], STORY],
        [":)", ":(", "2+3", "2-3", "-5", "5", "C", "C#", "so?", "so"],
    ],
    ids=["thai", "opening", "closing", "two-share-an-opening", "signs"],
)
def test_only_the_copies_among_similar_texts_are_duplicates(texts):
    copies = [texts[0], f" {texts[2].upper()} .".replace(" ", "\n ")]
    count = len(texts)
    assert blind_groups(texts=strings(texts + copies)) == [[0, count], [2, count + 1]]


def test_a_slip_makes_no_other_text_unless_the_labels_differ():
    texts = strings([STORY, STORY.replace("stayed", "is not"), *ENDINGS[:3]])
    assert blind_groups([0, 0, 0, 1, 1], texts=texts) == [[0, 1]]
    assert blind_groups([0, 1, 0, 1, 1], texts=texts) == []


@settings(max_examples=30)
@given(st.lists(st.text("ab中", min_size=1, max_size=4), min_size=2, max_size=40))
def test_short_texts_are_duplicates_just_if_they_are_equal(texts):
    equal = {tuple(n for n, other in enumerate(texts) if other == text) for text in texts}
    assert blind_groups(texts=strings(texts)) == sorted(list(g) for g in equal if len(g) > 1)


def jpeg(picture, quality):
    picture.save(file := io.BytesIO(), "JPEG", quality=quality)
    return Image.open(file)


def screenshot(last, size=(640, 150)):
    picture = Image.new("RGB", size, "white")
    text = f"Solve the equation\nFind the sum of its roots\n{last}"
    ImageDraw.Draw(picture).text((8, 8), text, "black", ImageFont.load_default(16))
    return picture


def scratched(picture):
    ImageDraw.Draw(picture := picture.copy()).line((4, 4, 10, 8), "black", 3)
    return picture


@pytest.mark.parametrize(
    ("change", "same"),
    [
        pytest.param(lambda p: jpeg(p, 30), True, id="compressed"),
        pytest.param(lambda p: jpeg(p.resize((160, 107)), 80), True, id="scaled"),
        pytest.param(lambda p: p.crop((20, 3, 300, 200)), True, id="trimmed"),
        pytest.param(lambda p: ImageEnhance.Brightness(p).enhance(0.85), True, id="darker"),
        pytest.param(lambda p: ImageEnhance.Brightness(p).enhance(0.4), False, id="night"),
        pytest.param(lambda p: p.crop((0, 0, 160, 213)), False, id="half"),
        pytest.param(lambda p: p.transpose(Image.FLIP_LEFT_RIGHT), False, id="mirrored"),
        pytest.param(lambda p: Image.merge("RGB", p.split()[::-1]), False, id="other-colours"),
        pytest.param(lambda p: p.resize((6, 4)), False, id="speck"),
        pytest.param(scratched, False, id="scratched"),
    ],
)
def test_what_makes_a_copy_of_a_photo(change, same):
    photo = Image.fromarray(load_sample_image("china.jpg")).resize((320, 213))
    assert same_picture(photo, change(photo)) == same_picture(change(photo), photo) == same


@pytest.mark.parametrize("size", [(640, 150), (150, 640), (1920, 1080)])
def test_one_digit_makes_another_screenshot(size):
    shot = screenshot("x + 3", size)
    assert not same_picture(shot, screenshot("x + 8", size))
    assert same_picture(shot, jpeg(shot.resize((size[0] * 4 // 5, size[1] * 4 // 5)), 80))


def test_fine_textures_plain_colours_and_dark_masks_are_told_apart():
    noise = np.random.default_rng(0).integers(0, 12, (2, 128, 128)) + np.arange(128)
    assert not same_picture(*map(Image.fromarray, noise.astype(np.uint8)))
    assert not same_picture(*(Image.new("L", (32, 32), grey) for grey in (100, 110)))
    masks = np.zeros((2, 64, 64), np.uint8)
    masks[0, :9], masks[1, :, :9] = 1, 1
    assert not same_picture(*map(Image.fromarray, masks))


def test_a_slow_drift_forms_no_single_group():
    ramp = np.linspace(0, 1, 32)[:, None, None] * np.ones((32, 3))
    frames = np.stack([ramp * 100 * 1.1**n for n in range(9)]).astype(np.uint8)
    groups = blind_groups(array=frames)
    assert groups and not any({0, 8} <= set(group) for group in groups)


@pytest.mark.parametrize("exact", [8192, 100], ids=["every-pair", "cut-cells"])
def test_queries_find_their_copies(monkeypatch, exact):
    monkeypatch.setattr(neighbours, "_EXACT", exact)
    monkeypatch.setattr(neighbours, "_CELL", 64)
    torch.manual_seed(0)
    x = np.random.default_rng(0).normal(size=(1000, 16))
    found = neighbours.nearest(rows_of(x), rows_of(x[::7]))
    assert np.mean(found.others[:, 0] == np.arange(0, 1000, 7)) > 0.98
    assert (neighbours.nearest(rows_of(x)).others != np.arange(1000)[:, None]).all()


def copies_in(rows):
    return {row["id"]: row["test_copies"] for row in rows if row["test_copies"]}


def test_test_vectors_that_copy_training_ones_are_reported_and_kept(run, table, clusters):
    x, _, y = clusters([60] * 3, dim=48)
    test = np.concatenate([x[1::3], x[[0, 0, 90]] + 0.01])
    np.savez("a.npz", x_train=x[::3], y_train=y[::3], x_test=test, y_test=y[: len(test)])
    assert "copy a training sample: 3" in run("audit a.npz -o issues.csv")
    assert copies_in(table()) == {"0": "test:60; test:61", "30": "test:62"}
    assert "Kept 60 of 60" in run("clean a.npz issues.csv -o b.npz")


def test_test_pictures_that_copy_training_ones_are_reported(run, table, vit):
    for n in range(24):
        split = "train" if n < 20 else "test"
        save_image(Path("photos", split, "ab"[n % 2], f"{n}.png"), 2 * (n % 2), seed=n)
    shutil.copy("photos/train/b/7.png", "photos/test/a/copy.png")
    for split in ("train", "test"):
        Path("photos", split, "a/broken.png").write_text("404")
    assert "copy a training sample: 1" in run(f"audit photos -o issues.csv --encoder {vit}")
    ((original, copy),) = copies_in(table()).items()
    assert original.endswith("b/7.png") and copy.endswith("a/copy.png")


def test_texts_that_the_encoder_cannot_read_are_kept_and_their_copies_found(run, table, bert):
    rows = [(f"{'ab'[n % 2]}0 {text}", "ab"[n % 2], "train") for n, text in enumerate(THAI)]
    rows += [("a0 ไม่ซ้ำ", "a", "test"), (rows[9][0].upper(), "b", "test")]
    write_csv("texts.csv", ("text", "label", "split"), rows)
    run(f"audit texts.csv -o issues.csv --encoder {bert}")
    assert copies_in(table()) == {"9": "test:13"}
    assert "Kept 12 of 12" in run("clean texts.csv issues.csv -o clean.csv")
