import csv
import gzip

import numpy as np
import pandas as pd
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from student_ext.audit.inputs import load_features
from student_ext.data import InputError, load, load_samples, read_csv
from student_ext.data.layouts.tables import read_table
from student_ext.data.split import strings

PATHS = ["a 1.jpg", "b.jpg", "c.jpg"]
NAMES = ["café", "big dog", "café"]
CLEAN = "path,label\na 1.jpg,café\nb.jpg,big dog\nc.jpg,café\n"
BODY = CLEAN.partition("\n")[2]


def saved(folder, text, name="labels.csv"):
    (folder / name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return folder / name


def read(folder, text, name="labels.csv", **options):
    """Each row's id or path, and its label or None."""
    table = read_table(saved(folder, text, name), options, samples=False)
    labels = table.labels(options.get("unlabelled"))
    keys = [table.keys(role).tolist() for role in ("id", "path") if role in table.columns]
    return keys[0] if keys else None, [name or None for name in labels]


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        BODY,
        CLEAN.encode("cp1252"),
        CLEAN.replace(",", "\t").encode("utf-16"),
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r").rstrip(),
        CLEAN.replace(",", ";"),
        CLEAN.replace(",", "|"),
        BODY.replace(",", "\t"),
        CLEAN.replace(",", "\t") + "\t\t\n",
        CLEAN.replace(",", " , "),
        CLEAN.replace("\n", ",\n") + ",,\n \n\n",
        CLEAN.replace("é", "e\u0301", 1),
        CLEAN.replace("b.jpg", "\ufeffpath,label\nb.jpg"),
        "sep=;\n" + CLEAN.replace(",", ";"),
        "sep=;\n" + BODY.replace(",", ";"),
        "My labels,\nExported,2026-01-01\n,\n" + CLEAN,
        "File Name,Species\n" + BODY,
        "Tiere,\nBild,Tier\n" + BODY.replace("b.jpg", "Bild,Tier\nb.jpg"),
        'Label,note,Photo\n"café","x, y",a 1.jpg\nbig dog,,b.jpg\ncafé,"two\nlines",c.jpg\n',
        "café,a 1.jpg\nbig dog,b.jpg\ncafé,c.jpg\n",
        ",file,kind\n0,a 1.jpg,café\n1,b.jpg,big dog\n2,c.jpg,café\n",
        '"path" "label"\n"1" "a 1.jpg" "café"\n"2" "b.jpg" "big dog"\n"3" "c.jpg" "café"\n',
        "path\tlabel\n1\ta 1.jpg\tcafé\n2\tb.jpg\tbig dog\n5\tc.jpg\tcafé\n",
        '"path","label"\n' + BODY.replace("\n", ",\n"),
        "0,1\n" + BODY,
        ",Unnamed: 0,file,kind\n0,0,a 1.jpg,café\n1,1,b.jpg,big dog\n2,2,c.jpg,café\n",
        pd.DataFrame({"path": PATHS, "label": NAMES}).to_json(orient="records", lines=True),
    ],
)
def test_tables_as_people_save_them(tmp_path, text):
    assert read(tmp_path, text) == (PATHS, NAMES)


@pytest.mark.parametrize(
    ("text", "keys", "labels"),
    [
        (BODY.replace(",", "  "), PATHS, NAMES),
        (CLEAN.replace(",", " "), PATHS, NAMES),
        ("a.jpg tench, Tinca\nb.jpg ox, Bos\n", ["a.jpg", "b.jpg"], ["tench, Tinca", "ox, Bos"]),
        ("1/2,3.jpg 3\n1/4,5.jpg 0\n", ["1/2,3.jpg", "1/4,5.jpg"], ["3", "0"]),
        ("a.jpg old train\nb.jpg red bus\n", ["a.jpg", "b.jpg"], ["old train", "red bus"]),
        ("s1 0\ns2 1\ns3 0\n", ["s1", "s2", "s3"], ["0", "1", "0"]),
        ("big dog\nbig cat\n" * 2, None, ["big dog", "big cat"] * 2),
        ("label\nfile box\nox, Bos\nelk, Alces\n", None, ["file box", "ox, Bos", "elk, Alces"]),
        ("label\nlabel\nbox\n", None, ["label", "box"]),
        ("target\nother\ntarget\n", None, ["target", "other", "target"]),
        ("0,cat\n1,label\n", ["0", "1"], ["cat", "label"]),
        ("doc,type\nd0,text\nd1,image\nd2,text\n", ["d0", "d1", "d2"], ["text", "image", "text"]),
        ("1.000000000000000000e+01\n2.0\n2\n", None, ["10", "2", "2"]),
        ("label\n007\n07\n7\n+7\n", None, ["007", "07", "7", "+7"]),
        ("label\n1.1\n1.10\n2.0\n", None, ["1.1", "1.10", "2.0"]),
        ("a\nA\na\nNa\nnone\n", None, ["a", "A", "a", "Na", "none"]),
        ('"x"\n"1" "cat"\n"2" "dog"\n', ["1", "2"], ["cat", "dog"]),
        ("digit\n3\n4\n", None, ["3", "4"]),
        ("# made today\ncat\ndog\ncat\n", None, ["cat", "dog", "cat"]),
        (",0\n0,5\n1,7\n", ["0", "1"], ["5", "7"]),
        ("path,id,label\na.jpg,007,1\nb.jpg,008,2\n", ["007", "008"], ["1", "2"]),
        ('label\n0\n-1\n""\nNA\n#N/A\n2.0\n', None, ["0", None, None, None, None, "2"]),
        ("label\ncat\n-1\n", None, ["cat", None]),
        ("label\n1\n-1\n", None, ["1", "-1"]),
        ("label\n-2\n-1\n0\n", None, ["-2", "-1", "0"]),
    ],
)
def test_text_files(tmp_path, text, keys, labels):
    assert read(tmp_path, text, "labels.txt") == (keys, labels)


def test_flags_settle_what_is_ambiguous(tmp_path):
    text = "id,label,Second Opinion\n1,NA,x\n2,-1,y\n3,EU,y\n"
    assert read(tmp_path, text, label_column="second opinion")[1] == ["x", "y", "y"]
    assert read(tmp_path, text, unlabelled="NA")[1] == [None, "-1", "EU"]
    assert read(tmp_path, text, unlabelled="none")[1] == ["NA", "-1", "EU"]
    assert read(tmp_path, "a.jpg,x,1\nb.jpg,y,2\n", label_column="column3")[1] == ["1", "2"]
    with pytest.raises(InputError, match="named 'third'"):
        read(tmp_path, text, label_column="third")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "no rows"),
        ("id,label\n", "no rows"),
        ("id,label\n1,0\n,1\n", "line 3: the id is missing"),
        ("id,label\n1,0\n2,0\n\n3;1\n", "line 5: the row ends before its label"),
        ("id,label\n1,0\n2,1\n3,1.000\n", "line 4: the label '1.000' may have a thousands"),
        ("id,label\n1,dog\n2,Dog\n3,dog\n", "line 3: the label 'Dog' is spelled 'dog'"),
        ("id,label\n1,1\n2,1.0\n3,x\n", "line 3: the label '1.0' is spelled '1'"),
        ('id,label\n1,"1,200"\n2,1200\n', "line 2: the label '1,200' may have a thousands"),
        ("a.jpg 0\nb.jpg 1\nmy c.jpg\n", "line 3: the row ends before its label"),
        ("id,label\n1,cat\n2,NA\n", "line 3: the label 'NA' .* --unlabelled"),
        ('id,label\n1,"[1, 2]"\n2,[1]\n', "line 2: .* is a list"),
        ("id,label\n1,cat\n2,dog\n3,cat|dog\n", "line 4: .* is a list"),
        ("a.jpg 0 1\nb.jpg 1 1\n", "line 1: .* is a list"),
        ("a.jpg cat 0\nb.jpg dog 1\n", "line 1: 'cat 0' is a list, several columns"),
        ("a.jpg cat\nb.jpg dog\nc.jpg cat test\n", "line 3: 'cat test' is a list, several columns"),
        ("id,label\n1,cat;dog\n2,dog\n", "line 2: .* is a list"),
        ('id,label\n1,1\n2,"c(1, 2)"\n3,"c(1, 2)"\n', "line 3: .* is a list"),
        ("id,label\n1,0\n2,None\n3,None\n4,1\n", "line 3: the label 'None' .* --unlabelled"),
        ("id,label\n1,0\n2,-100.0\n3,1\n", "line 3: the label '-100.0' .* --unlabelled"),
        ("id,label\n1,1.23457E+11\n2,5\n", "line 2: .* has lost digits"),
        ("text,label\nhi,cat\nlabel,text\ndog,ho\n", "line 3 looks like a header"),
        ("a.jpg,cat\nFile,Class\nb.jpg,dog\n", "line 2 looks like a header"),
        ("hi,cat\nho,dog\ntext,label\nhu,cat\nha,dog\n", "line 3 looks like a header"),
        ("id\tlabel\n1\tcat\t0.9\n2\tdog\t0.8\n", "line 2 has more than 2 fields"),
        ("id,label\n1,cat, big\n", "line 2 has more than 2 fields"),
        ('id,label,note\n1,a,\n2,b,"dim\n3,a,\n', "line 3: a stray quote"),
        ('id,label,note\n1,a,"dim\n2,b,\n3,a,"dark\n4,b,\n', "line 2: a stray quote"),
        ('id,label,note\n1,a,"dim\n2,b,\n3,a,5"\n4,b,\n', "line 2: a stray quote"),
        ('text,label\n"so,a\nbig,b\n5",a\nok,b\n', "line 2: a stray quote"),
        ("id,label\n1,2\n2,3\nTotal,5\n", "line 4: a row of totals"),
        ("id,x,y,species\n0,1.5,7,crow\n", "--label-column one of 'id', 'x', 'y', 'species'"),
        ("path,class,species\na.jpg,Aves,crow\n", "--label-column"),
        ("path,set\na.jpg,train\nb.jpg,test\n", "--label-column"),
        ("id,label,label\n1,a,b\n", "--label-column"),
        pytest.param("id,label\n1,a\n2,b" + ",x" * 2000, "line 3 has 2,002 fields", id="wide"),
        ('"id"\t"label"\n"1"\t"a"\n"2"\t"b""\n', "line 3: a stray quote"),
        ('{"label": "a"}\nlabel\n', "one JSON object a line"),
        (CLEAN.encode() + "d.jpg,café".encode("cp1252"), "line 5 is not utf-8 text"),
    ],
)
def test_errors_name_the_line(tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        read(tmp_path, text)


AWKWARD = ["007", "7", "1e5", "True", "None", "label", "id", "=A1", "a, b", "x;y", '5" nail', "#1"]
WORDS = st.sampled_from(AWKWARD) | st.text("ab ,;|'\"\té豹", max_size=5).map("<{}>".format)


@settings(max_examples=100, phases=[Phase.generate])
@given(
    st.lists(WORDS, min_size=1, max_size=5, unique_by=str.casefold),
    st.permutations(["id", "label", "text"]),
    st.sampled_from(",;\t|"),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL, csv.QUOTE_NONNUMERIC]),
    st.sampled_from(["\n", "\r\n"]),
    st.sampled_from(["utf-8", "utf-8-sig"]),
    st.booleans(),
    st.data(),
)
def test_random_tables_come_back(
    tmp_path_factory, names, order, separator, quoting, ending, encoding, index, data
):
    labels = data.draw(st.permutations([*names, *names, "other", "other", "cat", "cat", ""]))
    texts = [
        data.draw(WORDS) + data.draw(st.sampled_from(["", "\nmore", ", a, b\nc, d, e"]))
        for _ in labels
    ]
    ids = [f"r{row}" for row in range(len(labels))]
    path = tmp_path_factory.getbasetemp() / "random.csv"
    frame = pd.DataFrame({"id": ids, "label": labels, "text": texts})[order]
    frame.to_csv(
        path, sep=separator, quoting=quoting, lineterminator=ending, encoding=encoding, index=index
    )
    got = load(path)
    rows = [
        (split.rows[i], split.ids[i], [*got.classes, ""][split.labels[i]], split.texts[i])
        for split in (got.train, got.unlabelled)
        for i in range(len(split))
    ]
    assert sorted(rows) == list(zip(range(len(ids)), ids, labels, texts, strict=True))


def test_texts_with_splits_and_gaps(tmp_path):
    long = "word " * 40_000 + "end"
    rows = [("Good, very", "pos", "Train"), (long, "neg", "train"), ("", "pos", "train")]
    rows += [("Hm", "", "train"), ("Fine", "pos", "dev"), ("So so", "", "dev")]
    text = pd.DataFrame(rows, columns=["review", "mood", "part"]).to_csv(index=False)
    path = saved(tmp_path, gzip.compress(text.encode()), "reviews.csv.gz")
    with pytest.raises(InputError, match="--text-column or --path-column"):
        load(path)
    data = load(path, text_column="review")
    assert data.train.texts.tolist() == ["Good, very", long] and not data.train.has_images
    assert data.summary().splitlines() == [
        f"Read {path} as text",
        "  columns: label = 'mood', text = 'review', split = 'part'",
        "  rows: 2 train, 1 test, 1 unlabelled",
        "  2 classes: neg (1), pos (1)",
        "  left out: 1 rows without a text, 1 dev rows without a label",
    ]
    assert data.unlabelled.origin(0)[1] == 5
    assert len(load_samples(path, text_column="review")) == 6


def test_a_row_without_a_sample_makes_no_class(tmp_path):
    data = load(saved(tmp_path, "text,label\na,x\nb,y\n,z\n"))
    assert (data.classes, data.left_out["rows without a text"]) == (["x", "y"], 1)


def test_a_column_of_flags_may_be_the_split(tmp_path):
    path = saved(tmp_path, "text,label,is_valid\na,x,False\nb,y,False\nc,x,True\n")
    with pytest.raises(InputError, match="--split-column"):
        load(path)
    assert load(path, split_column="is_valid").tests["test"].texts.tolist() == ["c"]
    assert len(load(path, split_column="none").train) == 3


def test_an_unknown_split_is_not_trained_on(tmp_path):
    with pytest.raises(InputError, match="line 2: the split 'query'"):
        load(saved(tmp_path, "text,label,part\na,x,query\nb,y,query\nc,x,train\n"))


def test_other_names_of_splits(tmp_path):
    path = saved(tmp_path, "text,label,from\na,x,train2017\nb,y,train2017\nc,x,val2017\n")
    assert load(path).tests["test"].texts.tolist() == ["c"]
    for column in ("partition", "is_training_img"):
        with pytest.raises(InputError, match="--split-column"):
            load(saved(tmp_path, f"text,label,{column}\na,x,1\nb,y,1\nc,x,0\n"))


def test_json_that_is_not_a_table(tmp_path):
    with pytest.raises(InputError, match="cannot read .* line 2"):
        read(tmp_path, '["a", 1]\n["b", 2]\n', "labels.jsonl")


def test_real_texts(shared_data):
    path = shared_data("agnews_train.csv.gz")
    data, want = load(path), pd.read_csv(path)
    assert data.train.texts.tolist() == want.text.str.strip().tolist()
    assert [data.classes[label] for label in data.train.labels] == want.label.tolist()


def test_a_stored_run_keeps_its_classes(tmp_path):
    path = saved(tmp_path, "text,label\na,010\nb,02\nc,-1\nd,2\n")
    data = load(path, classes=["-1", "2", "10"])
    assert (data.classes, data.train.labels.tolist()) == (["-1", "2", "10"], [2, 1, 0, 1])
    with pytest.raises(InputError, match="has changed"):
        load(path, classes=["-1", "2"])


@pytest.mark.parametrize(
    ("labels", "classes", "want"),
    [("1 NaN -1", ["-1", "1"], [1, 0]), ("0 -100 1", ["-100", "0", "1"], [1, 0, 2])],
)
def test_a_stored_run_has_settled_what_is_unlabelled(tmp_path, labels, classes, want):
    path = saved(tmp_path, "text,label\n" + "".join(f"a,{label}\n" for label in labels.split()))
    assert load(path, classes=classes).train.labels.tolist() == want


def test_ids_that_are_row_numbers_in_another_order(tmp_path):
    with pytest.raises(InputError, match=r"line 3: .* another order.* --id-column 'idx'"):
        load_features(np.eye(3), saved(tmp_path, "idx,label,note\n0.0,a,\n2.0,b,\n1.0,a,\n"))
    path = saved(tmp_path, "id,label\n0,a\n2,b\n1,a\n")
    with pytest.raises(InputError, match="line 3: the ids are row numbers in another order"):
        load_features(np.eye(3), path)
    assert load_features(np.eye(3), path, id_column="id").train.ids.tolist() == ["0", "2", "1"]


def test_an_empty_line_in_one_column_is_an_unlabelled_row(tmp_path):
    data = load_features(np.eye(4), saved(tmp_path, "label\na\n\nb\na\n"))
    assert (data.train.rows.tolist(), data.unlabelled.rows.tolist()) == ([0, 2, 3], [1])
    assert np.array_equal(data.unlabelled.array, np.eye(4)[[1]])


def test_a_heading_is_never_a_class(tmp_path):
    path = saved(tmp_path, "name,species\nrex,dog\ntom,cat\nfido,dog\n")
    assert load_features(np.eye(3), path).classes == ["cat", "dog"]
    with pytest.raises(InputError, match="if 'species' on line 1 is a label"):
        load_features(np.eye(4), path)


@pytest.mark.parametrize("labels", [[[0], [1, 0], [1]], pd.Series([[0], [1], [1]])])
def test_lists_of_labels(labels):
    with pytest.raises(InputError, match="list"):
        load_features(np.eye(3), labels)


def test_missing_values_in_memory():
    data = load_features(np.eye(5), pd.Series(["a", None, np.nan, pd.NA, "b"], dtype=object))
    assert (data.classes, data.unlabelled.ids.tolist()) == (["a", "b"], [1, 2, 3])


def test_any_table_keeps_its_lines(tmp_path):
    frame = read_csv(saved(tmp_path, 'id;decision\n\n"a\nb";keep\nc;drop\n'))
    assert frame.decision.to_dict() == {3: "keep", 5: "drop"}


@settings(max_examples=30)
@given(st.lists(st.binary().map(lambda name: name.decode("utf-8", "surrogateescape"))))
def test_packed_strings_hold_any_file_name(names):
    assert strings(names).tolist() == names
