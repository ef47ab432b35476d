"""Runs on a pretrained encoder, of pictures and of texts."""

import json
import shutil
from unittest import mock

import pandas as pd
import pytest
import torch
from click.testing import CliRunner
from PIL import Image
from safetensors.torch import load_file

from student_ext import progress
from student_ext.cli import main
from student_ext.encoders import embedding
from student_ext.train import load
from student_ext.train.loop.trainer import Trainer
from tests import layouts


@pytest.fixture
def photos(tmp_path):
    root = layouts.class_folders(tmp_path / "photos", per_class=10, test=0, size=72)
    (root / "cat/broken.jpg").touch()
    return root


def weights(run):
    return torch.load(run / "checkpoint.pt", weights_only=True)["network"]


def test_a_frozen_encoder_sees_each_picture_once_and_each_is_tested_once(
    train, photos, encoder, tmp_path, monkeypatch
):
    monkeypatch.setattr(progress, "_SILENCE", -1)
    with mock.patch.object(embedding, "_encode", wraps=embedding._encode) as encode:
        metrics = train(photos, "--encoder", encoder, "--img-size 32 --epochs 5 -b 8")
    assert sum(len(call.args[1]) for call in encode.call_args_list) == 30
    assert (metrics["held_out_accuracy"], metrics["unreadable"]) == (100, 1)
    assert pd.read_csv(tmp_path / "run/classes.csv").tested.tolist() == [10, 10, 10]
    assert "embedded 31/31" in (tmp_path / "run/train.log").read_text()
    assert not any("encoder" in key for key in weights(tmp_path / "run"))

    shutil.rmtree(encoder)
    model, picture = load(tmp_path / "run"), Image.open(photos / "dog/0.png").resize((81, 50))
    assert [p.label for p in model.predict([photos / "dog/0.png"])] == ["dog"]
    torch.testing.assert_close(model.transform(picture), model.network.encoder.transform(picture))


def test_a_frozen_run_saves_the_same_model_with_a_test_set(train, photos, encoder, tmp_path):
    flags = ["--encoder", encoder, "--img-size 32 --epochs 2 -b 8"]
    tests = layouts.class_folders(tmp_path / "new", per_class=2, test=0, size=72)
    assert train(photos, *flags, "--test-data", tests, name="tested")["temperature"] != 1
    train(photos, *flags)
    torch.testing.assert_close(weights(tmp_path / "tested"), weights(tmp_path / "run"))


def test_fine_tuning_starts_from_the_frozen_fit_and_resumes_without_the_hub(
    cli, train, photos, encoder, tmp_path
):
    flags = ["--model", f"local-dir:{encoder}", "--pretrained --img-size 32 --epochs 2 -b 8"]
    assert train(photos, *flags)["held_out_accuracy"] == 100
    published, tuned = load_file(encoder / "model.safetensors"), weights(tmp_path / "run")
    moved = {
        key: float((tuned[f"backbone.encoder.model.{key}"] - value).abs().max())
        for key, value in published.items()
        if not key.startswith("fc.")
    }
    assert 0 < moved["conv1.0.weight"] <= max(moved.values()) < 0.01
    assert moved["bn1.running_mean"] == 0

    def interrupted(self, on_step, epoch=Trainer.epoch):
        if self.history and self.settings.fine_tune:
            raise KeyboardInterrupt
        return epoch(self, on_step)

    with mock.patch.object(Trainer, "epoch", interrupted):
        cli(
            "train", photos, "--output", tmp_path / "again", "--device cpu -j 0", *flags, fails=True
        )
    shutil.rmtree(encoder)
    train(photos, "--resume", name="again")
    torch.testing.assert_close(weights(tmp_path / "again"), tuned, rtol=0, atol=0)


def test_decay_is_decoupled_and_spares_norms_and_biases(train, photos, encoder, tmp_path):
    flags = "--fine-tune --img-size 32 --epochs 1 --lr 1e-7 --weight-decay 1e6"
    train(photos, "--encoder", encoder, flags, "-b 8")
    published, tuned = load_file(encoder / "model.safetensors"), weights(tmp_path / "run")
    ratio = tuned["backbone.encoder.model.conv1.0.weight"] / published["conv1.0.weight"]
    assert 0.5 < ratio.median() < 0.95
    assert tuned["backbone.encoder.model.bn1.weight"].min() > 0.9999


def test_offline_the_error_names_both_ways_out(cli, photos, tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    error = cli("train", photos, "--output", tmp_path / "run", fails=True)
    assert "hf download" in error and "--no-pretrained" in error


@pytest.mark.parametrize("flag", ["--frozen", "--fine-tune"])
def test_texts_train_and_predict(cli, train, texts, text_encoder, tmp_path, flag):
    metrics = train(texts, "--encoder", text_encoder, flag, "--epochs 3 -b 8")
    assert (metrics["held_out_accuracy"], metrics["unreadable"]) == (100, 0)
    assert json.loads((tmp_path / "run/settings.json").read_text())["fine_tune"] == (
        flag != "--frozen"
    )
    shutil.rmtree(text_encoder)
    assert [p.label for p in load(tmp_path / "run").predict(["a bark", "purr"])] == ["dog", "007"]
    (tmp_path / "new.csv").write_text("id,text\nfirst,the tweet\n")
    printed = CliRunner().invoke(main, ["predict", f"{tmp_path}/run", f"{tmp_path}/new.csv"])
    assert "first,bird," in printed.stdout and "text = 'text'" in printed.stderr


def test_predict_remembers_the_text_column(cli, train, texts, text_encoder, tmp_path):
    table = pd.read_csv(texts, dtype=str).rename(columns={"text": "review"})
    table.to_csv(texts, index=False, encoding="utf-16")
    train(texts, "--encoder", text_encoder, "--text-column review --encoding utf-16 --epochs 3")
    (tmp_path / "new.csv").write_text("author,review\nbark,the tweet\n")
    assert "0,bird," in cli("predict", tmp_path / "run", tmp_path / "new.csv")
