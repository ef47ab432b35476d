"""From pictures or texts, through an encoder, to a cleaned copy."""

import shutil
import zipfile
from pathlib import Path

import numpy as np
import pytest
from sklearn.metrics import f1_score

from student_ext import encoders
from student_ext.data import load, write_csv
from student_ext.encoders.texts import MULTILINGUAL_ENCODER
from tests.layouts import CLASSES, label_of, save_image


def test_photos(run, table, vit):
    for n in range(60):
        save_image(Path("photos", CLASSES[n % 3], f"{n}.png"), 2 * (n % 3), seed=n)
    save_image(Path("photos/cat/misfiled.png"), 0, seed=60)
    save_image(Path("photos/unlabelled/new.png"), 4, seed=61)
    shutil.copy("photos/dog/2.png", "photos/dog/copy.png")
    Path("photos/dog/broken.png").write_text("404")
    output = run("audit photos -o issues.csv --encoder vit --img-size 32")
    assert "broken.png" in output and "1 unlabelled" in output
    assert "Embedding: 64/64" in output and "\r" not in output

    def marked(column):
        return {row["id"] for row in table() if row[column] == "True"}

    assert marked("is_label_issue") == {"cat/misfiled.png"}
    assert marked("is_near_duplicate_issue") == {"dog/2.png", "dog/copy.png"}
    assert marked("is_unreadable") == {"dog/broken.png"}
    assert "Kept 62 of 64" in run(
        "clean photos issues.csv -o out --wrong-labels relabel --fill-unlabelled"
    )
    cleaned = load("out").train
    assert [label_of(cleaned.image(n)) for n in range(62)] == (2 * cleaned.labels).tolist()
    assert encoders.embed(encoders.ImageEncoder(vit, 32), cleaned).cached == 62


def test_texts(run, table, bert):
    words = [f"{topic}{n}" for topic in "abc" for n in range(6)]
    rng = np.random.default_rng(0)
    texts = [" ".join(rng.choice(words[n % 3 * 6 :][:6], 20 + n % 4)) for n in range(60)]
    labels = "bbc" + "abc" * 19
    write_csv("texts.csv", ("text", "label"), zip(texts, labels, strict=True))
    run("audit texts.csv -o issues.csv --encoder bert")
    flagged = [(r["id"], r["predicted_label"]) for r in table() if r["is_label_issue"] == "True"]
    assert flagged == [("0", "a")] and texts[0] in Path("issues.html").read_text("utf-8")

    split, encoder = load("texts.csv").train, encoders.TextEncoder(bert)
    encoder.save("stored")
    stored = encoders.embed(encoders.load_encoder("stored"), split)
    assert stored.cached == 60
    np.testing.assert_allclose(stored.features, encoder.model.encode(texts), atol=1e-5)


@pytest.mark.long
def test_scenes(shared_data, run, table):
    zipfile.ZipFile(shared_data("scenes.zip")).extractall()
    try:
        encoders.ImageEncoder()
    except ValueError as error:
        pytest.skip(str(error))
    run("audit photos -o issues.csv")
    truth, rows = {row["id"]: row for row in table("truth.csv")}, table()

    def f1(column, rule):
        return f1_score([rule(truth[r["id"]]) for r in rows], [r[column] == "True" for r in rows])

    assert f1("is_label_issue", lambda row: row["given"] != row["true"]) >= 0.9
    assert f1("is_outlier_issue", lambda row: row["kind"] == "ood") >= 0.8
    # The truth names only the copy in each pair.
    copies = [r["near_duplicate_group"] for r in rows if truth[r["id"]]["kind"].startswith("dup")]
    found = {row["near_duplicate_group"] for row in rows} - {""}
    assert 2 * len(found & set(copies)) / (len(found) + len(copies)) >= 0.97


@pytest.mark.long
@pytest.mark.parametrize(
    ("starts", "topics"),
    [
        ("我的 妈妈的 同事的 朋友的", ["包裹丢了 快递没到 货物破损", "密码忘了 软件崩溃 账号被锁"]),
        ("พ่อ แม่ ฉัน เพื่อน", ["ทำพัสดุหาย รอพัสดุนาน ได้พัสดุผิด", "ลืมรหัสผ่าน ใช้แอปไม่ได้ ถูกล็อกบัญชี"]),
    ],
    ids=["chinese", "thai"],
)
def test_the_default_encoder_finds_a_wrong_label_in_other_languages(run, table, starts, topics):
    try:
        encoders.TextEncoder(MULTILINGUAL_ENCODER)
    except ValueError as error:
        pytest.skip(str(error))
    rows = [
        [start + what, label]
        for label, topic in enumerate(topics)
        for what in topic.split()
        for start in starts.split()
    ]
    rows[0][1] = 1
    write_csv("texts.csv", ("text", "label"), rows)
    run("audit texts.csv -o issues.csv")
    assert [row["id"] for row in table() if row["is_label_issue"] == "True"] == ["0"]
    assert "Kept 23 of 24" in run("clean texts.csv issues.csv -o cleaned.csv")
