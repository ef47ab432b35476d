"""`load` and `export`, of today's runs and of those in earlier formats."""

import io
import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import ExifTags, Image

from student_ext.data import load_samples
from student_ext.train import load
from student_ext.train.inputs.preprocessing import Preprocessing
from student_ext.train.serving.resize import Pictures
from tests import layouts

# Each holds a run stopped after epoch 2 of 4, and its predictions then. Commit 9c29393 wrote the
# first, with the figures of the same run left unbroken. Commit 909f03e wrote the second, whose
# tempered head sampled its classes under SparseAdam.
V1, V2 = (Path(__file__).with_name("stored") / name for name in ("v1", "v2"))


def shipped(cli, run, path):
    """The exported model as a function of arrays, and what its file says beside the graph."""
    if path.suffix == ".onnx":
        runtime = pytest.importorskip("onnxruntime")
    cli("export", run, "--output", path)
    if path.suffix == ".pt2":
        about = {"classes": "", "tokenizer": ""}
        module = torch.export.load(path, extra_files=about).module()
        return lambda *inputs: module(*map(torch.tensor, inputs)).detach().numpy(), about
    session = runtime.InferenceSession(path)
    names = [given.name for given in session.get_inputs()]
    about = session.get_modelmeta().custom_metadata_map
    return lambda *inputs: session.run(None, dict(zip(names, inputs, strict=True)))[0], about


def assert_agrees(probabilities, about, predictions):
    classes = json.loads(about["classes"])
    assert [classes[k] for k in probabilities.argmax(1)] == [p.label for p in predictions]
    np.testing.assert_allclose(
        probabilities.max(1), [p.probability for p in predictions], atol=1e-4
    )


@settings(max_examples=30)
@given(
    st.tuples(st.integers(1, 120), st.integers(4, 120)),
    st.sampled_from([1, 3]),
    st.integers(24, 31),
    st.booleans(),
    st.sampled_from(["bilinear", "bicubic"]),
)
def test_the_exported_resizing_is_pillows(size, channels, resize, squash, interpolation):
    own = Preprocessing((channels, 24, 24), (0.4,), (0.2,), resize, squash, interpolation)
    pixels = torch.randint(256, (max(size[0], size[1] // 32), size[1], 3), dtype=torch.uint8)
    wanted = own.normalise(own.pixels()(Image.fromarray(pixels.numpy())))
    assert torch.equal(Pictures(own)(pixels[None])[0], wanted)


@pytest.mark.parametrize("suffix", ["onnx", "pt2"])
def test_an_export_takes_pictures_of_any_size(cli, train, encoder, tmp_path, suffix):
    photos = layouts.class_folders(tmp_path / "photos", classes=("a", "é"), size=72)
    train(photos, "--encoder", encoder, "--img-size 32 --epochs 1")
    model, path = load(tmp_path / "run"), tmp_path / f"model.{suffix}"
    run, about = shipped(cli, tmp_path / "run", path)
    for count, *size in [(1, 50, 91), (3, 64, 20)]:
        pixels = np.random.default_rng(0).integers(0, 90, (count, *size, 3), np.uint8)
        Image.fromarray(pixels[0]).save(tmp_path / "new.png")
        assert_agrees(run(pixels), about, model.predict(pixels))
        assert_agrees(run(pixels[:1]), about, model.predict(tmp_path / "new.png"))
        direct = model(model.transform(Image.open(tmp_path / "new.png"))[None])
        np.testing.assert_allclose(run(pixels[:1]), direct, atol=1e-4)
    assert "--overwrite" in cli("export", tmp_path / "run", "--output", path, fails=True)


def test_an_opened_picture_is_seen_as_its_file_is(train, tmp_path):
    train(layouts.class_folders(tmp_path / "data", size=12), "--model mlp --epochs 1")
    model, exif = load(tmp_path / "run"), Image.Exif()
    exif[ExifTags.Base.Orientation] = 6  # a phone held upright
    pixels = np.random.default_rng(0).integers(256, size=(9, 14, 4), dtype=np.uint8)
    Image.fromarray(pixels).save(path := tmp_path / "turned.png", exif=exif)
    ((x, _),) = model.feed(load_samples(path)).batches([np.arange(1)])
    assert torch.equal(model.transform(Image.open(path)), x[0])


@pytest.mark.parametrize("head", ["student", "linear", "gaussian"])
def test_an_export_of_vectors_has_their_scale_and_the_temperature(
    cli, train, blobs, tmp_path, head
):
    assert train(blobs, "--epochs 1 --hold-out 0.2 --head", head)["temperature"] != 1
    run, about = shipped(cli, tmp_path / "run", tmp_path / "model.pt2")
    x = np.load(blobs)["x_test"].astype(np.float32) / 4
    assert_agrees(run(x), about, load(tmp_path / "run").predict(x))


def test_an_export_of_texts_holds_its_tokenizer(cli, train, texts, text_encoder, tmp_path):
    from tokenizers import Tokenizer

    train(texts, "--encoder", text_encoder, "--epochs 1 --hold-out 0")
    run, about = shipped(cli, tmp_path / "run", tmp_path / "model.onnx")
    new = ["A Bark", "the purr " * 20]
    tokens = Tokenizer.from_str(about["tokenizer"]).encode_batch(new)
    ids, mask = np.array([t.ids for t in tokens]), np.array([t.attention_mask for t in tokens])
    assert_agrees(run(ids, mask), about, load(tmp_path / "run").predict(new))


@pytest.mark.parametrize("stored", [V1, V2], ids=["v1", "v2"])
def test_a_stored_run_predicts_and_exports_and_says_that_it_is_unfinished(cli, tmp_path, stored):
    wanted = pd.read_csv(stored / "predictions.csv")
    table = pd.read_csv(io.StringIO(cli("predict", stored / "run", stored / "data.npz")))
    pd.testing.assert_frame_equal(table, wanted, atol=1e-5)
    with pytest.warns(UserWarning, match="unfinished, at epoch 2 of 4"):
        load(stored / "run")
    run, _ = shipped(cli, stored / "run", tmp_path / "model.pt2")
    pictures = np.load(stored / "data.npz")["x_test"][..., None].repeat(3, 3)
    np.testing.assert_allclose(run(pictures).max(1), wanted.probability, atol=1e-4)


def test_a_stored_run_ends_as_its_release_would_have_ended_it(train, tmp_path):
    shutil.copytree(V1 / "run", tmp_path / "run")
    train(V1 / "data.npz", "--resume")
    got, wanted = (
        pd.read_csv(p) for p in (tmp_path / "run/epochs.csv", V1 / "unbroken_epochs.csv")
    )
    columns = ["kept", "loss", "test_accuracy"]
    pd.testing.assert_frame_equal(got[columns], wanted[columns], rtol=1e-3)


def test_a_stored_run_with_sampled_classes_trains_on_from_its_optimisers_state(train, tmp_path):
    def head_steps(run):
        optimiser = torch.load(run / "checkpoint.pt")["optimisers"]["head"]
        return torch.as_tensor(optimiser["state"][0]["step"])

    shutil.copytree(V2 / "run", tmp_path / "run")
    assert train(V2 / "data.npz", "--resume")["test_accuracy"] > 95
    gained = head_steps(tmp_path / "run") - head_steps(V2 / "run")
    assert gained.min() > 0 and gained.sum() == 2 * 18 * 12  # epochs, steps, and classes a step
    head = load(tmp_path / "run").network.head
    assert head.steep and not head.use_prior
