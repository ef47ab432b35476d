import errno
import os

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from student_ext.data import InputError, check_output, read_csv, replacing, write_csv


def test_written_text_is_no_formula(tmp_path):
    write_csv(tmp_path / "out.csv", ["=a"], [["=1+1", " @x", "-a.jpg", "+b", "-1", -0.5, "a=b"]])
    lines = (tmp_path / "out.csv").read_text().splitlines()
    assert lines == ["'=a", "'=1+1,' @x,'-a.jpg,'+b,-1,-0.5,a=b"]


@settings(max_examples=60)
@given(st.lists(st.text("'=+-@1a,;\" \n", max_size=4).map(str.strip), min_size=1, max_size=4))
def test_written_names_come_back(tmp_path_factory, names):
    path = tmp_path_factory.getbasetemp() / "written.csv"
    write_csv(path, ["id", "label"], enumerate(names))
    assert read_csv(path).label.tolist() == names


def test_a_failed_write_keeps_the_old_file(tmp_path):
    (tmp_path / "out.csv").write_text("old")
    with pytest.raises(ZeroDivisionError):
        write_csv(tmp_path / "out.csv", ["a"], ([1 / n] for n in (1, 0)))
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


def test_no_room_inside_torch_save_is_one_line(tmp_path):
    resource = pytest.importorskip("resource")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    with pytest.raises(OSError, match=r"model\.pt'$") as caught:
        try:
            resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, limits[1]))
            with replacing(tmp_path / "model.pt", binary=True) as file:
                torch.save(torch.zeros(100_000), file)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert caught.value.errno == errno.EFBIG and not list(tmp_path.iterdir())


def test_outputs_replace_nothing_unasked_and_never_an_input(tmp_path):
    (photos := tmp_path / "photos").mkdir()
    for path in (labels := tmp_path / "labels.csv", photos / "a.png", photos / "issues.csv"):
        path.touch()
    (tmp_path / "soft.csv").symlink_to(labels)
    os.link(labels, tmp_path / "hard.csv")
    inputs = [labels, photos, None]
    for name in ("new/../labels.csv", "soft.csv", "hard.csv", "photos", "photos/a.png", "."):
        with pytest.raises(InputError, match="is an input"):
            check_output(tmp_path / name, inputs, overwrite=True)
    with pytest.raises(InputError, match="--overwrite"):
        check_output(photos / "issues.csv", inputs)
    check_output(photos / "issues.csv", inputs, overwrite=True)
    check_output(tmp_path / "new.csv", inputs)
