"""The files that Excel and pandas write, and the way from a sample back to its place."""

import subprocess
import sys

import pandas as pd
import pytest

from student_ext.data import InputError, load, load_samples
from tests import layouts

ROWS = pd.DataFrame({"text": ["café", 'a "b"\nc', "1.50", "NA"], "label": ["été", "007"] * 2})


def pairs(data, split=None):
    split = split or data.train
    return [[text, data.classes[y]] for text, y in zip(split.texts, split.labels, strict=True)]


def book(path, **sheets):
    with pd.ExcelWriter(path) as writer:
        for name, sheet in sheets.items():
            sheet.to_excel(writer, sheet_name=name, index=False)
    return path


@pytest.mark.parametrize(
    ("name", "options", "format", "places"),
    [
        ("t.csv", {"sep": ";", "encoding": "cp1252"}, "csv", [2, 3, 5, 6]),
        ("t.TXT", {"sep": "\t", "encoding": "utf-16"}, "csv", [2, 3, 5, 6]),
        ("t.xlsx", {"startrow": 2, "startcol": 1}, "excel", [4, 5, 6, 7]),
        ("t.json", {"orient": "records", "indent": 2}, "json", [0, 1, 2, 3]),
        ("t.json", {"orient": "columns"}, "json", [0, 1, 2, 3]),
        ("t.json", {"orient": "records", "lines": True}, "jsonl", [1, 2, 3, 4]),
        ("t.parquet", {}, "parquet", [0, 1, 2, 3]),
    ],
)
def test_each_format_gives_the_same_rows_and_their_places(tmp_path, name, options, format, places):
    index = {} if "json" in format else {"index": False}
    getattr(ROWS, f"to_{format.removesuffix('l') if 'json' in format else format}")(
        tmp_path / name, **options, **index
    )
    data = load(tmp_path / name)
    assert pairs(data) == ROWS.values.tolist()
    assert load_samples(tmp_path / name).texts.tolist() == ROWS.text.tolist()
    assert [data.train.origin(row)[1] for row in range(4)] == places
    source, place = data.train.subset([3]).origin(0)
    assert (source.path, source.format, place) == (tmp_path / name, format, places[3])
    assert source.columns == {"label": "label", "text": "text"}
    if format == "csv":
        assert (source.separator, source.encoding) == (options["sep"], options["encoding"])
        assert f"encoding = {options['encoding']}" in data.summary()


def test_pictures_and_arrays_know_their_source(tmp_path):
    root = layouts.class_folders(tmp_path / "photos")
    source, place = load(root).tests["test"].origin(0)
    assert (source.path / place, source.format) == (root / "test/bird/0.png", "folder")
    source, place = load(layouts.npz(tmp_path / "a.npz")).tests["test"].origin(4)
    assert (source.path.name, source.columns["label"], place) == ("a.npz", "y_test", 4)


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("não é possível, coração", "cp1252"),
        ("blåbær på øya", "cp1252"),
        ("It’s £5 – “fine”", "cp1252"),
        ("Příliš žluťoučký kůň úpěl ďábelské ódy", "cp1250"),
        ("Это очень хороший фильм и хорошие актёры", "cp1251"),
        ("胯舶魂败", "utf-8"),
    ],
)
def test_encodings_are_detected(tmp_path, text, encoding):
    ROWS.assign(text=text, label=["a", "b"] * 2).to_csv(tmp_path / "t.csv", encoding=encoding)
    assert load(tmp_path / "t.csv").train.texts[0] == text


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("A film első fele gyönyörű volt, de a vége előtt már unatkoztam", "cp1250"),
        ("Bu filmi çok beğendim, oyuncuların hepsi başarılıydı", "cp1254"),
        ("Это очень хороший фильм и хорошие актёры", "cp1251"),
        ("não é possível, coração", "cp1252"),
    ],
)
def test_a_few_rows_among_plain_ones_tell_the_encoding(tmp_path, text, encoding):
    rows = pd.DataFrame({"text": ["a plain row"] * 2000 + [text] * 2, "label": ["a", "b"] * 1001})
    rows.to_csv(tmp_path / "t.csv", encoding=encoding)
    assert load(tmp_path / "t.csv").train.texts[-1] == text


def test_a_named_encoding_outranks_detection(tmp_path):
    ROWS.to_csv(path := tmp_path / "t.csv", encoding="mac-roman")
    assert pairs(load(path, encoding="mac-roman")) == ROWS.values.tolist()
    with pytest.raises(InputError, match="line 2 is not utf-8 text"):
        load(path, encoding="utf8")
    with pytest.raises(InputError, match="unknown encoding: latin-99"):
        load(path, encoding="latin-99")


def test_sheets_are_read_or_counted(tmp_path):
    notes = pd.DataFrame({"Notes": list("abcdefgh")})
    data = load(book(tmp_path / "a.xlsx", notes=notes, old=ROWS[:2], rows=ROWS))
    assert pairs(data) == ROWS.values.tolist() and "sheet = 'rows'" in data.summary()
    assert "9 rows on the sheet 'notes', 3 rows on the sheet 'old'" in data.summary()
    data = load(book(tmp_path / "b.xlsx", Test=ROWS[:1], Train=ROWS))
    assert (len(data.train), pairs(data, data.tests["test"])) == (4, [["café", "été"]])
    assert data.train.origin(0)[0].sheet == "Train"


def test_tabs_with_quotes_that_are_text(tmp_path):
    texts = ['"Great" is too kind', '"so', 'a 5" nail', 'ok"']
    lines = [f"{text}\t{row % 2}\n" for row, text in enumerate(texts)]
    (tmp_path / "t.tsv").write_text("sentence\tlabel\n" + "".join(lines))
    train = load(tmp_path / "t.tsv").train
    assert train.texts.tolist() == texts and not train.origin(0)[0].quoted


def test_a_class_within_another(tmp_path):
    (tmp_path / "t.csv").write_text("text,label\n" + "a,Home\nb,Home | Kitchen\nc,Toys\n" * 2)
    assert load(tmp_path / "t.csv").classes == ["Home", "Home | Kitchen", "Toys"]


def test_minus_one_beside_zero_and_one_is_asked_about(tmp_path):
    (path := tmp_path / "t.csv").write_text("text,label,split\na,0,train\nb,1,train\nc,-1,test\n")
    assert load(path).classes == ["0", "1"]
    path.write_text("text,label\na,0\nb,1\nc,-1\n")
    with pytest.raises(InputError, match="--unlabelled none if it is a class"):
        load(path)
    assert load(path, unlabelled="none").classes == ["-1", "0", "1"]
    assert len(load(path, unlabelled="-1").unlabelled) == 1
    assert len(load(path, classes=["0", "1"]).unlabelled) == 1


@pytest.mark.parametrize("form", ["text,label\n{},a\nb,b\n", '[{{"text": "{}", "label": 1}}]'])
def test_a_cell_past_the_limit(tmp_path, form):
    (tmp_path / "t.txt").write_text(form.format("x" * 17_000_000))
    with pytest.raises(InputError, match="the text has over 16,777,216 characters"):
        load(tmp_path / "t.txt")


@pytest.mark.parametrize("name", ["t.xlsx", "t.parquet", "t.json", "t.csv.gz", "t.tgz", "t.tar"])
def test_a_file_that_is_not_what_its_name_says(tmp_path, name):
    (tmp_path / name).write_text("<html>Not found</html>")
    with pytest.raises(InputError, match=f"^cannot read .*{name}: .*$"):
        load(tmp_path / name)


def test_the_columns_of_training_apply_where_a_table_has_them(tmp_path):
    usual = {"text_column": "review"}
    (path := tmp_path / "t.csv").write_text("review,text\na,b\n")
    assert load_samples(path, usual=usual).texts.tolist() == ["a"]
    assert load_samples(path, usual=usual, text_column="text").texts.tolist() == ["b"]
    path.write_text("text,note\nc,d\n")
    assert load_samples(path, usual=usual).texts.tolist() == ["c"]


def test_no_setting_of_another_library_changes(tmp_path):
    script = f"""
import csv, PIL.Image
before = PIL.Image.MAX_IMAGE_PIXELS, csv.field_size_limit()
from student_ext.data import load
load({str(layouts.image_list(tmp_path))!r}).train.image(0)
assert (PIL.Image.MAX_IMAGE_PIXELS, csv.field_size_limit()) == before
"""
    subprocess.run([sys.executable, "-c", script], check=True)
