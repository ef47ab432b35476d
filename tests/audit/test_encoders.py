import shutil

import numpy as np
import pytest
import timm
import torch
from PIL import Image

from student_ext import encoders
from student_ext.data import find_images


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
    split = find_images(pictures)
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
    first = encoders.embed(encoder, find_images(pictures))
    (pictures / "0.png").rename(pictures / "9.png")
    Image.new("RGB", (40, 40), "red").save(pictures / "1.png")
    (pictures / "2.png").write_text("not found")
    split = find_images(pictures)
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
