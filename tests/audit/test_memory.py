"""The audit's memory, and what happens when there is too little of it."""

import sys
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from student_ext.audit import find_label_issues
from student_ext.data.images import read_image


@contextmanager
def room(megabytes):
    import resource

    used = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    limits = resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(resource.RLIMIT_AS, (used + (megabytes << 20), limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_AS, limits)


def read_with_little_room(_, names):
    for name in names:
        for megabytes in range(10, 110, 30):
            with pytest.raises(MemoryError, match=f"cannot decode {name}"), room(megabytes):
                read_image(name)
    assert {read_image(name).size for name in names} == {(4000, 4000)}


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_a_sound_picture_is_never_called_unreadable():
    # The decoders of progressive JPEG and of WebP report a failed allocation as a broken file.
    names = ["a.png", "a.jpg", "a.webp"]
    for name in names:
        Image.new("RGB", (4000, 4000)).save(name, progressive=True, subsampling=0, method=0)
    # A new process has no freed memory that it could use past the limit.
    torch.multiprocessing.start_processes(read_with_little_room, (names,), start_method="spawn")


@pytest.mark.parametrize("allocate", [np.empty, torch.empty, bytearray])
@pytest.mark.parametrize("place", ["PIL.ImageFile.ImageFile.load", "timm.create_model"])
def test_the_audit_stops_in_one_line(run, monkeypatch, vit, place, allocate):
    for name in ("a", "b"):
        Path("photos", name).mkdir(parents=True)
        Image.new("RGB", (32, 32)).save(f"photos/{name}/0.png")
    monkeypatch.setattr(place, lambda *_, **__: allocate(1 << 58))
    output = run(f"audit photos -o issues.csv --encoder {vit}", error="out of memory")
    assert output.splitlines()[-1].startswith("Error: out of memory")
    assert not Path("issues.csv").exists()


@pytest.mark.long
@pytest.mark.skipif(sys.platform != "linux", reason="other systems count memory in other units")
def test_half_a_million_rows_take_memory_in_proportion():
    torch.multiprocessing.start_processes(audit_many_rows, start_method="spawn")


def audit_many_rows(_):
    import resource

    rng = np.random.default_rng(0)
    labels = rng.integers(100, size=500_000)
    x = rng.standard_normal((len(labels), 64), "f4")
    x += rng.standard_normal((100, 64), "f4")[labels]
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    find_label_issues(x, labels, epochs=1, device="cpu")
    assert (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) << 10 < 4 * x.nbytes
