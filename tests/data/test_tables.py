import csv

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from student_ext.data import write_csv
from student_ext.data.strings import Strings
from student_ext.data.tables import read_table

PATHS = ["a 1.jpg", "b.jpg", "c.jpg"]
NAMES = ["café", "big dog", "café"]
CLEAN = "path,label\na 1.jpg,café\nb.jpg,big dog\nc.jpg,café\n"
BODY = CLEAN.partition("\n")[2]


def read(tmp_path, text, name="labels.csv", **options):
    (tmp_path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
    table = read_table(tmp_path / name, **options)
    labels = [table.labels.classes[index] for index in table.labels.indices]
    return table.keys and table.keys.tolist(), labels


@pytest.mark.parametrize("paths", [False, True])
@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        BODY,
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r").rstrip(),
        CLEAN.replace(",", ";"),
        BODY.replace(",", "\t"),
        CLEAN.replace(",", " , "),
        CLEAN.replace("\n", ",\n") + ",,\n \n\n",
        CLEAN.replace("é", "e\u0301", 1),
        "sep=;\n" + CLEAN.replace(",", ";"),
        "sep=;\n" + BODY.replace(",", ";"),
        "My labels,\nExported,2026-01-01\n,\n" + CLEAN,
        "File Name,Species\n" + BODY,
        "Bild,Tier\n" + BODY,
        'Class,note,Photo\n"café","x, y",a 1.jpg\nbig dog,,b.jpg\ncafé,"two\nlines",c.jpg\n',
        "café,a 1.jpg\nbig dog,b.jpg\ncafé,c.jpg\n",
    ],
)
def test_tables_as_people_save_them(tmp_path, text, paths):
    assert read(tmp_path, text, paths=paths) == (PATHS, NAMES)


@pytest.mark.parametrize(
    ("text", "keys", "labels"),
    [
        (BODY.replace(",", "  "), PATHS, NAMES),
        (CLEAN.replace(",", " "), PATHS, NAMES),
        ("a.jpg tench, Tinca\nb.jpg ox, Bos\n", ["a.jpg", "b.jpg"], ["tench, Tinca", "ox, Bos"]),
        ("s1 0\ns2 1\ns3 0\n", ["s1", "s2", "s3"], ["0", "1", "0"]),
        ("big dog\nbig cat\n" * 2, None, ["big dog", "big cat"] * 2),
        ("red fox\nblue jay\nred fox\n", None, ["red fox", "blue jay", "red fox"]),
        ("label\nbig dog\nbig cat\n", None, ["big dog", "big cat"]),
        ("target\nother\ntarget\n", None, ["target", "other", "target"]),
        ("1.000000000000000000e+01\n2.0\n+2\n", None, ["10", "2", "2"]),
        ("a\nA\na\nNA\nnone\n", None, ["a", "A", "a", "NA", "none"]),
        ("digit\n3\n4\n", None, ["3", "4"]),
        ("# made today\ncat\ndog\n", None, ["cat", "dog"]),
        (",0\n0,5\n1,7\n", ["0", "1"], ["5", "7"]),
        (",label\n8,5\n9,7\n", ["8", "9"], ["5", "7"]),
        ("path,id,label\na.jpg,007,1\nb.jpg,008,2\n", ["007", "008"], ["1", "2"]),
    ],
)
def test_text_files(tmp_path, text, keys, labels):
    assert read(tmp_path, text, "labels.txt") == (keys, labels)


def test_a_named_column(tmp_path):
    text = "id,label,Second Opinion\n1,a,x\n2,b,y\n"
    assert read(tmp_path, text, column="second opinion")[1] == ["x", "y"]
    with pytest.raises(ValueError, match="no column named 'third'"):
        read(tmp_path, text, column="third")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "no labels"),
        ("id,label\n", "no labels"),
        ("id,label\n1,0\n2,\n", "line 3: the label is missing"),
        ("id,label\n1,0\n\n2,#N/A\n", "line 4: the label is missing"),
        ("id,label\n1,0\n,1\n", "line 3: the id or path is missing"),
        ("id,label\n1,0\n2,1\n3,1.000\n", "line 4: the label '1.000' is not a whole number"),
        ("id,label\n1,dog\n2,Dog\n3,dog\n", "line 3: the label 'Dog' is spelled 'dog'"),
        ("id,label\n1,cat, big\n", "line 2: 3 fields"),
        ('id,label\n1,"cat\n2,dog\n', "line 2: a line break or an open quote"),
        ("id,label\n1,2\n2,3\nTotal,5\n", "line 4: a row of totals"),
        ("a.jpg,cat\nb.jpg,\nc.jpg,\n", "path and its label on each line"),
        ("NaN\n1\n2\n", "line 1: the label is missing"),
        ("a,b,c\n1,2,3\n4,5,6\n", "name its column 'label'"),
        (CLEAN.encode("utf-16"), "not UTF-8"),
        (CLEAN.encode("cp1252"), "not UTF-8"),
    ],
)
def test_errors_name_the_line(tmp_path, text, message):
    with pytest.raises(ValueError, match=message):
        read(tmp_path, text)


@settings(max_examples=60)
@given(
    st.lists(st.text('ab ,;"\té豹', max_size=5).map("<{}>".format), min_size=1, max_size=6),
    st.sampled_from(",;\t"),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
)
def test_any_names_come_back(tmp_path_factory, names, separator, quoting):
    path = tmp_path_factory.getbasetemp() / "any-names.csv"
    with open(path, "w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file, delimiter=separator, quoting=quoting)
        writer.writerows([("id", "label"), *enumerate(names)])
    labels = read_table(path).labels
    assert [labels.classes[index] for index in labels.indices] == names


@settings(max_examples=30)
@given(st.lists(st.binary().map(lambda name: name.decode("utf-8", "surrogateescape"))))
def test_packed_strings_hold_any_file_name(names):
    assert Strings(names).tolist() == names


def test_written_text_is_no_formula(tmp_path):
    write_csv(tmp_path / "out.csv", ["a"], [["=1+1", " @x", "-a.jpg", "+b", "-1", -0.5, "a=b"]])
    row = (tmp_path / "out.csv").read_text().splitlines()[1]
    assert row == "'=1+1,' @x,'-a.jpg,'+b,-1,-0.5,a=b"


def test_a_failed_write_keeps_the_old_file(tmp_path):
    (tmp_path / "out.csv").write_text("old")
    with pytest.raises(ZeroDivisionError):
        write_csv(tmp_path / "out.csv", ["a"], ([1 / n] for n in (1, 0)))
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]
