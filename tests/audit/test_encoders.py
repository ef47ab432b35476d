import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from PIL import Image

from student_ext import encoders
from student_ext.data import Split, load_samples
from student_ext.data.split import strings
from student_ext.encoders.texts import ENGLISH_ENCODER, MULTILINGUAL_ENCODER


@pytest.fixture(params=["test_vit", "test_resnet"])
def model(request, tmp_path):
    timm.models.save_for_hf(timm.create_model(request.param), tmp_path / "model", None, None, True)
    return str(tmp_path / "model")


@pytest.fixture
def pictures(tmp_path):
    (folder := tmp_path / "pictures").mkdir()
    for n, pixels in enumerate(np.random.default_rng(0).integers(0, 256, (5, 40, 50, 3), np.uint8)):
        Image.fromarray(pixels).save(folder / f"{n}.png")
    return folder


def test_a_stored_encoder_is_whole_and_shares_the_cache(model, pictures, tmp_path):
    split = load_samples(pictures)
    encoder = encoders.encoder_for(split, model, 64)
    first = encoders.embed(encoder, split, progress=(done := []).append)
    assert done == [5]
    encoder.save(tmp_path / "stored")
    shutil.rmtree(model)
    again = encoders.load_encoder(tmp_path / "stored")
    assert (first.cached, again.size, encoders.embed(again, split).cached) == (0, 64, 5)
    direct = again(torch.stack([again.transform(split.image(row)) for row in range(5)]))
    np.testing.assert_allclose(first.features, direct, atol=1e-5)


def test_the_cache_follows_content_size_and_weights(model, pictures):
    encoder = encoders.ImageEncoder(model, 32)
    first = encoders.embed(encoder, load_samples(pictures))
    (pictures / "0.png").rename(pictures / "9.png")
    Image.new("RGB", (40, 40), "red").save(pictures / "1.png")
    (pictures / "2.png").write_text("not found")
    split = load_samples(pictures)
    second = encoders.embed(encoder, split)
    assert second.cached == 3 and list(second.unreadable) == [1]
    assert np.array_equal(second.features[4], first.features[0])
    assert not np.allclose(second.features[0], first.features[1])
    assert encoders.embed(encoders.ImageEncoder(model, 64), split).cached == 0
    next(encoder.parameters()).add_(1)
    assert encoders.embed(encoder, split).cached == 0


def test_offline_the_error_says_what_to_do(monkeypatch, tmp_path):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    with pytest.raises(ValueError, match="Without a network, download"):
        encoders.ImageEncoder()
    with pytest.raises(ValueError, match="timm has no such model"):
        encoders.ImageEncoder("resnet19")


def of_texts(*texts):
    return Split(np.arange(len(texts)), np.zeros(len(texts), int), texts=strings(texts))


def edited(folder, file, **changes):
    """A copy of a saved encoder, with other values in one of its JSON files."""
    path = Path(shutil.copytree(folder, f"{folder}+"), file)
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    return f"{folder}+"


@pytest.fixture
def saved(bert):
    encoders.TextEncoder(bert).model.save("saved", create_model_card=False)
    return "saved"


@pytest.mark.parametrize(
    ("file", "changes"),
    [
        ("1_Pooling/config.json", {"pooling_mode": "cls"}),
        ("config.json", {"num_attention_heads": 2}),
        ("config.json", {"hidden_act": "relu"}),
        ("tokenizer_config.json", {"do_lower_case": False}),
        ("config_sentence_transformers.json", {"truncate_dim": 8}),
    ],
)
def test_text_encoders_with_the_same_weights_do_not_share_the_cache(saved, file, changes):
    split = of_texts("A0 b1", "c2")
    assert [encoders.embed(encoders.TextEncoder(saved), split).cached for _ in "12"] == [0, 2]
    assert encoders.embed(encoders.TextEncoder(edited(saved, file, **changes)), split).cached == 0


def test_picture_encoders_that_pool_otherwise_do_not_share_the_cache(model, pictures):
    encoder = encoders.ImageEncoder(model, 32)
    encoders.embed(encoder, load_samples(pictures))
    encoder.model.reset_classifier(0, "max")
    assert encoders.embed(encoder, load_samples(pictures)).cached == 0


def test_a_prompt_is_treated_as_the_model_says_and_old_runs_stay_as_they_were(saved):
    prompt = {"prompts": {"query": "c0 c1 "}, "default_prompt_name": "query", "truncate_dim": 8}
    folder = edited(saved, "config_sentence_transformers.json", **prompt)
    folder = edited(folder, "1_Pooling/config.json", include_prompt=False)
    texts, encoder = ["a0 a1 a2", "b0"], encoders.TextEncoder(folder)
    encoder.save("stored")
    for each in (encoder, encoders.load_encoder("stored")):
        got = encoders.embed(each, of_texts(*texts), cache=False).features
        np.testing.assert_allclose(got, encoder.model.encode(texts), atol=1e-5)
    # Earlier releases wrote a folder like this one, and gave the model nothing but tokens.
    before = encoder.model(encoder.transform(texts))["sentence_embedding"]
    got = encoders.embed(encoders.load_encoder(folder), of_texts(*texts)).features
    np.testing.assert_allclose(got, before, atol=1e-5)


@pytest.mark.parametrize("opening", [70, 5000])
def test_a_long_text_is_embedded_whole_or_by_its_start(bert, opening):
    encoder = encoders.TextEncoder(bert)
    split = of_texts("a0 " * opening + "b0 b1", "a0 " * opening + "c0 c1", "b2")
    start, whole = (encoders.embed(encoder, split, whole=whole) for whole in (False, True))
    np.testing.assert_allclose(start.features[0], start.features[1], atol=1e-6)
    assert not np.allclose(whole.features[0], whole.features[1], atol=1e-4)
    assert whole.cached == 1 and np.array_equal(whole.features[2], start.features[2])
    assert np.array_equal(encoders.embed(encoder, split).features, start.features)


@pytest.mark.parametrize("shape", [(32, 160), (160, 32)])
def test_a_wide_or_tall_picture_is_embedded_whole(model, shape):
    array = np.zeros((3, *shape, 3), np.uint8)
    array[1, :16, :16] = array[2, -16:, -16:] = 255
    encoder, split = encoders.ImageEncoder(model, 32), Split(*[np.arange(3)] * 2, array=array)
    centre, whole = (encoders.embed(encoder, split, whole=w).features for w in (False, True))
    assert len(np.unique(centre, axis=0)) == 1 and len(np.unique(whole, axis=0)) == 3


@pytest.mark.parametrize(
    "foreign",
    [
        "我的包裹丢了，请尽快处理",
        "พัสดุของฉันหายไป",
        "Mein Paket ist nicht angekommen",
        "Где посылка?",
    ],
)
def test_the_default_text_encoder_follows_the_language(foreign):
    pytest.importorskip("py3langid")
    english = ["WHERE IS MY PARCEL", "refund", "ok :)", "12345", "", "the app crashes on login"] * 8
    assert encoders.default_encoder(of_texts(*english)) == ENGLISH_ENCODER
    assert encoders.default_encoder(of_texts(*english, foreign)) == MULTILINGUAL_ENCODER
