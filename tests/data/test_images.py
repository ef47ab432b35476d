import struct
import zlib
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from PIL import Image

from student_ext.data import UnreadableImage
from student_ext.data.images import read_image

RED = Image.new("RGB", (16, 8), (200, 30, 30))
CLEAR = Image.new("P", (16, 8), 0)
CLEAR.info["transparency"] = 0


@pytest.mark.parametrize(
    ("image", "name", "colour"),
    [
        (Image.new("L", (16, 8), 90), "grey.jpg", (90, 90, 90)),
        (Image.new("1", (16, 8), 1), "bits.png", (255, 255, 255)),
        (RED.convert("CMYK"), "cmyk.jpg", (200, 30, 30)),
        (RED.quantize(4), "palette.gif", (200, 30, 30)),
        (CLEAR, "clear.png", (255, 255, 255)),
        (Image.new("RGBA", (16, 8), (0, 0, 0, 128)), "alpha.png", (127, 127, 127)),
        (Image.new("LA", (16, 8), (0, 0)), "grey-alpha.png", (255, 255, 255)),
        (Image.new("I;16", (16, 8), 90 * 257), "deep.png", (90, 90, 90)),
        (Image.new("I;16", (16, 8), 90 * 257), "deep.tif", (90, 90, 90)),
        (Image.new("F", (16, 8), 0.2), "float.tif", (51, 51, 51)),
        (RED, "red.webp", (200, 30, 30)),
    ],
)
def test_modes(tmp_path, image, name, colour):
    image.save(tmp_path / name)
    got = read_image((tmp_path / name).rename(tmp_path / "any suffix.jpg"))
    assert (got.mode, got.size) == ("RGB", (16, 8))
    assert np.abs(np.asarray(got) - np.array(colour)).max() <= 3


RAMP = np.arange(1024).reshape(32, 32) / 1023


def assert_ramp(path):
    got = np.asarray(read_image(path))[..., 0].ravel()[1:]
    assert len(np.unique(got)) >= 64 and np.corrcoef(got, RAMP.ravel()[1:])[0, 1] > 0.999


@pytest.mark.parametrize(
    ("kind", "low", "high"),
    [("u2", 0, 1023), ("u2", 0, 4095), ("u2", 30000, 30200), ("i4", -1000, 3000)]
    + [("f4", 0, 1.02), ("f4", 0, 1e-3), ("f4", -1, 1), ("f4", 600, 3300)],
)
@pytest.mark.parametrize("hot", [False, True])
def test_deep_pictures_keep_their_content(tmp_path, kind, low, high, hot):
    pixels = (low + (high - low) * RAMP).astype(kind)
    pixels[0, 0] = 65535 if hot else low
    Image.fromarray(pixels).save(tmp_path / "a.tif")
    assert_ramp(tmp_path / "a.tif")


@pytest.mark.parametrize("gap", [np.nan, -9999, -3.4e38])
def test_gaps_in_a_map_leave_the_rest(tmp_path, gap):
    Image.fromarray(np.where(RAMP < 0.1, gap, 500 + RAMP).astype("f4")).save(tmp_path / "a.tif")
    got = np.asarray(read_image(tmp_path / "a.tif"))[..., 0]
    assert len(np.unique(got)) > 250 and not got[RAMP < 0.1].any()


def test_twelve_bits_in_colour(tmp_path):
    def chunk(name, body):
        return struct.pack(">I", len(body)) + name + body + zlib.crc32(name + body).to_bytes(4)

    rows = b"".join(b"\0" + row.repeat(3).astype(">u2").tobytes() for row in RAMP * 4095)
    chunks = chunk(b"IHDR", struct.pack(">2I5B", 32, 32, 16, 2, 0, 0, 0))
    chunks += chunk(b"IDAT", zlib.compress(rows)) + chunk(b"IEND", b"")
    (tmp_path / "a.png").write_bytes(b"\x89PNG\r\n\x1a\n" + chunks)
    assert_ramp(tmp_path / "a.png")


@pytest.mark.parametrize("ink", [0, 255])
def test_a_drawing_on_nothing_stays_visible(tmp_path, ink):
    image = Image.new("LA", (32, 32), (ink, 0))
    image.putalpha(Image.fromarray((255 * RAMP).astype("u1")))
    image.save(tmp_path / "a.png")
    assert np.ptp(read_image(tmp_path / "a.png")) == 255


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
def test_sizes(tmp_path):
    Image.new("L", (1, 3000)).save(tmp_path / "sliver.png")
    assert read_image(tmp_path / "sliver.png").size == (64, 2048)
    Image.new("L", (16, 16), 90).save(path := tmp_path / "a.jpg")
    blob, header = path.read_bytes(), struct.Struct(">B2H").pack
    path.write_bytes(blob.replace(header(8, 16, 16), header(8, 12240, 16320)))
    assert read_image(path).size == (4080, 3060)
    path.write_bytes(blob.replace(header(8, 16, 16), header(8, 25000, 25000)))
    with pytest.raises(UnreadableImage, match="over 500,000,000 pixels"):
        read_image(path)


@pytest.mark.parametrize(
    "name", ["a.jpg", "a.png", "a.bmp", "a.webp", "a.avif", "raw.tif", "tiff_lzw.tif"]
)
def test_pillows_own_limit_does_not_apply(tmp_path, monkeypatch, name):
    path = tmp_path / name
    RED.save(path, compression=path.stem)
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 10)
    assert np.abs(np.asarray(read_image(path)) - np.array((200, 30, 30))).max() <= 3
    assert Image.MAX_IMAGE_PIXELS == 10


def test_pillows_own_limit_outlasts_threads_and_broken_headers(tmp_path, monkeypatch):
    RED.save(path := tmp_path / "a.jpg")
    blobs = [path.read_bytes(), path.read_bytes()[:30]] * 500
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 10)
    with ThreadPoolExecutor(8) as pool:
        reads = [pool.submit(read_image, path, blob.__bytes__) for blob in blobs]
    assert [read.exception() is None for read in reads] == [True, False] * 500
    assert Image.MAX_IMAGE_PIXELS == 10


@pytest.mark.parametrize("name", ["photo.jpg", "photo.tif"])
def test_exif_rotation(tmp_path, name):
    image = Image.new("RGB", (32, 16))
    image.paste("white", (0, 0, 16, 16))
    exif = Image.Exif()
    exif[0x0112] = 6  # the left of the stored picture is its top
    image.save(tmp_path / name, exif=exif)
    got = np.asarray(read_image(tmp_path / name))
    assert got.shape == (32, 16, 3)
    assert got[:14].min() > 240 and got[18:].max() < 15


@pytest.mark.filterwarnings("ignore:Corrupt EXIF")
def test_broken_exif(tmp_path):
    RED.save(tmp_path / "a.png", exif=b"Exif\0\0not a TIFF header")
    assert read_image(tmp_path / "a.png").getpixel((0, 0)) == (200, 30, 30)


@pytest.mark.parametrize(
    ("name", "share", "readable"),
    [("a.jpg", 0.999, True), ("a.jpg", 0.97, True), ("a.jpg", 0.5, False), ("a.png", 0.5, False)],
)
def test_truncated_files(tmp_path, name, share, readable):
    path = tmp_path / name
    Image.fromarray(np.random.default_rng(0).integers(0, 256, (256, 32, 3), np.uint8)).save(path)
    whole, blob = np.asarray(read_image(path)), path.read_bytes()
    path.write_bytes(blob[: int(len(blob) * share)])
    if readable:
        assert np.array_equal(np.asarray(read_image(path))[:200], whole[:200])
    else:
        with pytest.raises(UnreadableImage, match="truncated"):
            read_image(path)


@pytest.mark.parametrize("content", [b"", b"<html>", b"\xff\xd8\xff\xe0", b"P5 99999 99999 255 "])
def test_files_without_a_picture(tmp_path, content):
    (tmp_path / "a.jpg").write_bytes(content)
    with pytest.raises(UnreadableImage, match=r"a\.jpg"):
        read_image(tmp_path / "a.jpg")
