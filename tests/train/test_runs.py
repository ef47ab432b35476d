"""`student-ext train`: what a run learns and leaves, and what it refuses."""

import errno
import json
import signal
import subprocess
import sys
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pandas as pd
import pytest
import torch
from filelock import FileLock
from PIL import Image
from sklearn.datasets import load_digits
from torch.overrides import TorchFunctionMode

from student_ext import StudentLoss, bases, progress
from student_ext.calibration import calibration_error
from student_ext.data import Split
from student_ext.loss import rivals
from student_ext.train import load, run
from student_ext.train.architecture.heads import LinearHead
from student_ext.train.architecture.network import Network
from student_ext.train.inputs import augment
from student_ext.train.inputs.preprocessing import Preprocessing
from student_ext.train.loop.optimiser import Optimiser
from student_ext.train.loop.selection import Selection
from student_ext.train.loop.trainer import Trainer
from student_ext.train.settings import Settings
from student_ext.train.world import World
from tests import layouts

NOISY = "--noise symmetric:0.4 --epochs 6 -b 32"


def checkpoint(directory):
    state = torch.load(directory / "checkpoint.pt", weights_only=True)
    return {key: state[key] for key in ("network", "cleaner", "scores") if state[key]}


def interrupted(self, on_step, epoch=Trainer.epoch):
    if self.history:
        raise KeyboardInterrupt
    return epoch(self, on_step)


def test_a_run_learns_through_noise_and_finds_the_wrong_labels(train, blobs, tmp_path):
    metrics = train(blobs, NOISY)
    epochs = pd.read_csv(tmp_path / "run/epochs.csv")
    assert epochs.epoch.tolist() == [1, 2, 3, 4, 5, 6]
    assert metrics["test_accuracy"] == epochs.test_accuracy.iloc[-1] > 95
    assert metrics["test_top5"] == 100
    assert metrics["train_accuracy"] == pytest.approx(100 - metrics["noise_rate"], abs=5)
    issues = pd.read_csv(tmp_path / "run/label_issues.csv")
    assert (issues.is_label_issue == (issues.given_label != issues.id % 4)).mean() > 0.95
    assert (tmp_path / "run/label_issues.html").exists()
    errors = metrics["calibration_error"]
    assert errors["as_saved"] < 5


@pytest.mark.parametrize("test_set", [True, False])
def test_probabilities_are_calibrated_on_a_hard_task_with_wrong_labels(train, tmp_path, test_set):
    rng = np.random.default_rng(0)
    centers, y = rng.normal(size=(30, 16)), np.arange(13_000) % 30
    x = centers[y] + 1.2 * rng.normal(size=(13_000, 16))
    given = np.where(rng.random(10_000) < 0.3, rng.integers(30, size=10_000), y[:10_000])
    tests = {"x_test": x[10_000:], "y_test": y[10_000:]} if test_set else {}
    np.savez(tmp_path / "hard.npz", x_train=x[:10_000], y_train=given, **tests)
    flags = f"--epochs 4 -b 256 --lr 0.01 --hold-out {0.4 * (not test_set)}"
    train(tmp_path / "hard.npz", flags)
    labels, sure = zip(*load(tmp_path / "run").predict(x[10_000:]), strict=True)
    right = torch.tensor(np.array(labels, int) == y[10_000:])
    assert 0.7 < right.float().mean() < 0.85
    assert calibration_error(torch.tensor(sure), right) < 0.05


@pytest.mark.parametrize(
    "flags", ["", "--head linear", "--form bounded --relabel", "--hold-out 0.2"]
)
def test_no_test_label_affects_the_saved_model(train, blobs, tmp_path, flags):
    arrays = dict(np.load(blobs))
    np.savez(tmp_path / "other.npz", **arrays | {"y_test": (arrays["y_test"] + 1) % 4})
    flags += " --noise symmetric:0.4 --epochs 2 -b 32"
    assert train(blobs, flags)["test_accuracy"] > 90
    assert train(tmp_path / "other.npz", flags, name="other")["test_accuracy"] < 10
    torch.testing.assert_close(
        checkpoint(tmp_path / "other"), checkpoint(tmp_path / "run"), rtol=0, atol=0
    )


def test_the_reported_accuracy_is_the_last_and_not_the_best(train, blobs, tmp_path):
    metrics = train(
        blobs, "--head linear --noise symmetric:0.55 --epochs 25 --lr 0.01 --val-interval 1"
    )
    accuracies = pd.read_csv(tmp_path / "run/epochs.csv").test_accuracy
    assert metrics["test_accuracy"] == accuracies.iloc[-1] < accuracies.max() - 5


@pytest.mark.parametrize(
    "flags",
    [f"--head linear --base {name}" for name in bases.NAMES]
    + ["--head gaussian --covariance --mixup 1", "--base sce:6:0.1 --form paper --smoothing 0.1"],
)
def test_each_method_learns(train, blobs, flags):
    assert train(blobs, "--epochs 2 -b 32", flags)["test_accuracy"] > 90


@pytest.mark.parametrize("head", ["student", "linear", "gaussian"])
def test_selection_keeps_the_clean_samples_and_the_thresholds_fire(train, blobs, head):
    metrics = train(blobs, NOISY, "--select-after 2 --relabel --head", head)
    assert metrics["selection_precision"] > 90 and metrics["selection_recall"] > 90
    assert metrics["relabelled"] > 10 and metrics["relabel_accuracy"] > 90
    metrics = train(blobs, NOISY, "--select-after 2 --semi --head", head, name="semi")
    assert metrics["pseudo_labelled"] > 10 and metrics["test_accuracy"] > 90


def test_selection_takes_no_steps_from_a_run(train, blobs, monkeypatch):
    step, times = Optimiser.step, []
    monkeypatch.setattr(Optimiser, "step", lambda *a: (times.append(int(a[2])), step(*a)))
    assert train(blobs, NOISY, "--select")["kept"] < 200
    assert np.bincount(times).tolist() == [9] * 6


@pytest.mark.parametrize("flags", ["", "--select"])
def test_a_default_run_looks_at_few_samples_beside_those_it_trains_on(train, tmp_path, flags):
    """A look takes up to half of a step's time, so 0.5 looks are a quarter of the time."""
    data = layouts.npz(tmp_path / "data.npz", train=4000, test=2000, vectors=True)
    with mock.patch.object(Network, "features", autospec=True, side_effect=Network.features) as spy:
        train(data, "-b 2000 --head student", flags)
    assert 0 < sum(len(call.args[1]) for call in spy.call_args_list) < 0.5 * 20 * 4000


def test_a_tie_between_all_classes_is_no_right_answer(train, blobs, monkeypatch):
    monkeypatch.setattr(LinearHead, "logits", lambda self, x: 0 * self.linear(x))
    metrics = train(blobs, "--epochs 1 --head linear")
    assert metrics["train_accuracy"] < 30 and metrics["test_accuracy"] == 25


@pytest.mark.parametrize("flag", ["--reg-weight", "--warmup-reg-weight"])
def test_each_regulariser_acts_in_its_own_epochs(train, blobs, tmp_path, flag):
    common = "--epochs 2 --select-after 1 --reg-threshold 1 --lr 0 --form paper"
    train(blobs, common, name="plain")
    train(blobs, common, flag, "1")
    plain, ours = (pd.read_csv(tmp_path / name / "epochs.csv").loss for name in ("plain", "run"))
    assert (ours[0] > plain[0]) == (flag == "--warmup-reg-weight")
    assert (ours[1] > plain[1]) == (flag == "--reg-weight")


def test_another_semi_supervised_term_plugs_in(train, blobs, tmp_path, monkeypatch):
    (tmp_path / "my_term.py").write_text(
        "def consistency(network, weak, strong, threshold):\n"
        "    return (network.features(weak) - network.features(strong)).square().mean(), 0.25\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    metrics = train(blobs, "--noise pair:0.2 --epochs 2 --semi --semi-term my_term:consistency")
    assert metrics["pseudo_labelled"] == 25


def test_the_semi_supervised_views_leave_batch_norm_alone(train, blobs, tmp_path):
    flags = "--noise pair:0.3 --epochs 2 --lr 0 --semi --threshold 0"
    with mock.patch.object(augment, "strong", side_effect=lambda x: 1000 * x) as strong:
        train(blobs, flags)
    assert strong.called
    assert checkpoint(tmp_path / "run")["network"]["backbone.3.running_var"].max() < 10


def test_with_no_test_set_samples_are_held_out_and_still_audited(train, blobs, tmp_path):
    arrays = np.load(blobs)
    np.savez(tmp_path / "all.npz", x_train=arrays["x_train"], y_train=arrays["y_train"])
    seen, loss = [], Network.loss
    with mock.patch.object(Network, "loss", lambda *a: (seen.append(a[1]), loss(*a))[1]):
        metrics = train(tmp_path / "all.npz", NOISY)
    classes = pd.read_csv(tmp_path / "run/classes.csv")
    assert len(torch.cat(seen).unique(dim=0)) == metrics["train_size"] == classes.trained.sum()
    assert 24 <= classes.tested.sum() == 260 - metrics["train_size"] <= 28
    assert metrics["test_accuracy"] is None and metrics["held_out_accuracy"] > 90
    assert len(pd.read_csv(tmp_path / "run/label_issues.csv")) == 260
    assert "held_out_accuracy" not in train(
        tmp_path / "all.npz", "--epochs 1 --hold-out 0", name="b"
    )


def test_accuracy_by_class_and_progress_are_in_files(train, blobs, tmp_path, monkeypatch):
    monkeypatch.setattr(progress, "_SILENCE", -1)
    metrics = train(blobs, "--epochs 1 --noise symmetric:0.7")
    predicted = [int(p.label) for p in load(tmp_path / "run").predict(np.load(blobs)["x_test"])]
    wanted = 100 * pd.Series(predicted == np.arange(100) % 4).groupby(np.arange(100) % 4).mean()
    assert pd.read_csv(tmp_path / "run/classes.csv").accuracy.tolist() == pytest.approx(wanted)
    assert metrics["worst_class_accuracy"] == pytest.approx(wanted.min())
    log = (tmp_path / "run/train.log").read_text()
    for text in ("260 train, 100 test", "epoch 0.33/1", "epoch 1/1  loss", "worst first"):
        assert text in log
    assert "scoring the test" in log


def test_python_takes_every_flag_as_a_key(blobs, tmp_path):
    given = {"data": blobs, "epochs": 1, "plots": False, "device": "cpu", "workers": 0}
    metrics = run.train(given, tmp_path / "run")
    assert not list(tmp_path.glob("run/*.png"))
    assert run.train(given | {"resume": True}, tmp_path / "run") == metrics
    with pytest.raises(ValueError, match="no setting 'epoch'"):
        run.train(given | {"epoch": 1}, tmp_path / "other")


def test_no_default_view_turns_a_left_arrow_into_a_right_one(train, tmp_path):
    y = np.arange(200) % 2
    ramp = np.where(y[:, None], np.arange(10), np.arange(10)[::-1])[:, None, :, None]
    x = (20 * ramp + np.random.default_rng(0).integers(40, size=(200, 10, 10, 3))).astype(np.uint8)
    np.savez(
        tmp_path / "arrows.npz", x_train=x[:160], y_train=y[:160], x_test=x[160:], y_test=y[160:]
    )
    assert train(tmp_path / "arrows.npz", "--model mlp --epochs 2 -b 16")["test_accuracy"] == 100


def test_a_column_in_large_units_costs_nothing(train, blobs, tmp_path):
    arrays, rng = dict(np.load(blobs)), np.random.default_rng(0)
    for key in ("x_train", "x_test"):
        arrays[key] = np.c_[arrays[key], rng.normal(5e4, 2e4, len(arrays[key]))]
    np.savez(tmp_path / "income.npz", **arrays)
    assert train(tmp_path / "income.npz", "--epochs 2 -b 32")["test_accuracy"] > 95


def test_all_zero_features_never_agree_with_a_label():
    labels = np.arange(40) % 2
    options = Settings(select_after=1, select_interval=1, epochs=3, relabel=True, threshold=0)
    selection = Selection(options, Split(np.arange(40), labels), 2, np.zeros(40, bool))
    head, features = StudentLoss(2, 2), torch.eye(2)[labels]
    head.init_from_linear(torch.eye(2))
    features[:10] = 0
    selection.observe(head, np.arange(40), features)
    selection.end_epoch(1, World(torch.device("cpu")))
    assert selection.labelled_and_dropped()[1].tolist() == list(range(10))


def test_a_model_that_crashes_in_channels_last_is_kept_out_of_it():
    options = Settings(model="test_resnet", head="linear")
    network = Network(options, Preprocessing((3, 32, 32)), 2, torch.device("cpu"))
    network.backbone.register_forward_pre_hook(lambda _, x: seen.append(x[0].is_contiguous()))
    seen = [parameter.is_contiguous() for parameter in network.parameters()]
    network.features(torch.zeros(2, 32, 32, 3).permute(0, 3, 1, 2))
    assert all(seen)


class Reads(TorchFunctionMode):
    """Counts the trainer's reads of a tensor's values, each of which waits for a GPU."""

    count = 0
    NAMES = ("item", "tolist", "numpy", "cpu", "nonzero", "__bool__", "__float__", "__int__")

    def __torch_function__(self, function, types, args=(), kwargs=None):
        caller = sys._getframe(1).f_globals["__name__"]
        self.count += function.__name__ in self.NAMES and caller.startswith("student_ext.train")
        return function(*args, **kwargs or {})


def test_only_the_end_of_an_epoch_reads_from_the_device(train, tmp_path):
    counts, steps = [], Trainer.train

    def counted(*arguments):
        with Reads() as reads:
            figures = steps(*arguments)
        counts.append(reads.count)
        return figures

    with mock.patch.object(Trainer, "train", counted):
        flags = "--model cnn2 --noise symmetric:0.3 --epochs 2 -b 8 --mixup 1 --semi"
        assert "pseudo_labelled" in train(
            layouts.npz(tmp_path / "images.npz", train=240, size=12), flags
        )
    assert counts == [1, 1]


UNGUARDED = """
import multiprocessing, sys
from student_ext.train.run import train
multiprocessing.set_start_method("spawn", force=True)
flags = {"model": "mlp", "epochs": 1, "batch_size": 4, "plots": False, "device": "cpu"}
train({"data": sys.argv[1], **flags}, sys.argv[2])
"""


@pytest.mark.long
def test_a_script_needs_no_main_guard_where_processes_are_spawned(tmp_path):
    (tmp_path / "script.py").write_text(UNGUARDED)
    data = layouts.class_folders(tmp_path / "data", size=12)
    subprocess.run([sys.executable, tmp_path / "script.py", data, tmp_path / "run"], check=True)
    assert (tmp_path / "run/metrics.json").exists()


def test_a_full_disk_costs_one_line_and_no_checkpoint(cli, train, blobs, tmp_path):
    def save(state, file, save=torch.save):
        def write(content, write=file.write):
            if len(state["history"]) == 2 and file.tell() > 10_000:
                raise OSError(errno.ENOSPC, "No space left on device")
            return write(content)

        save(state, SimpleNamespace(write=write, flush=file.flush))

    with mock.patch.object(torch, "save", save):
        error = cli("train", blobs, "--output", tmp_path / "run", "--epochs 3", fails=True)
    assert "No space left" in error.splitlines()[-1]
    assert train(blobs, "--resume")["epoch"] == 3


@pytest.fixture
def many(tmp_path):
    rng = np.random.default_rng(0)
    centers, y = rng.normal(size=(1000, 32)), np.arange(5000) % 1000
    x = centers[y] + 0.3 * rng.normal(size=(5000, 32))
    path = tmp_path / "many.npz"
    np.savez(path, x_train=x[:4000], y_train=y[:4000], x_test=x[4000:], y_test=y[4000:])
    return path


def test_rare_classes_are_recalled_as_well_as_by_a_linear_head(train, tmp_path):
    x, y = load_digits(return_X_y=True)
    order = np.random.default_rng(0).permutation(len(y))
    x, y = x[order], y[order]
    rows = np.concatenate(
        [np.flatnonzero(y[:1300] == k)[: 15 if k >= 7 else None] for k in range(10)]
    )
    np.savez(
        tmp_path / "rare.npz", x_train=x[rows], y_train=y[rows], x_test=x[1300:], y_test=y[1300:]
    )
    recall = {}
    for head, flag in (("student", "--balanced"), ("linear", "--head linear")):
        train(tmp_path / "rare.npz", flag, name=head)
        recall[head] = pd.read_csv(tmp_path / head / "classes.csv").accuracy[7:].mean()
    assert recall["student"] >= recall["linear"] > 60


def test_sgd_starts_fast_with_many_classes(train, many):
    flags = "--form bounded --opt sgd --epochs 3 --val-interval 3"
    slow = train(many, flags, "--paper-epochs 0", name="bounded")["test_accuracy"]
    assert train(many, flags)["test_accuracy"] > slow + 10


@pytest.mark.parametrize("opt", ["adam", "sgd"])
def test_sampled_classes_learn_and_a_step_moves_no_other(train, many, tmp_path, opt):
    moved, step = [], Optimiser.step

    def observed(self, *arguments):
        before = (means := self.head.param_groups[0]["params"][0]).detach().clone()
        step(self, *arguments)
        moved.append(int((means != before).any(1).sum()))

    search = mock.patch.object(rivals, "nearest", wraps=rivals.nearest)
    with mock.patch.object(Optimiser, "step", observed), search as nearest:
        metrics = train(many, "--negatives 200 --epochs 3 --opt", opt)
    assert nearest.call_count == 2  # between the epochs
    assert max(moved) == 200 and metrics["test_accuracy"] > 95
    assert len(load(tmp_path / "run").predict(np.load(many)["x_test"][:3])) == 3


def test_a_run_with_sampled_classes_resumes_exactly(cli, train, many, tmp_path):
    flags = "--negatives 200 --epochs 2 --train-size 300 -b 32 --mixup 0.2"
    with mock.patch.object(Trainer, "epoch", interrupted):
        cli("train", many, "--output", tmp_path / "again", "--device cpu", flags, fails=True)
    assert train(many, "--resume", name="again")["loss"] == train(many, flags)["loss"]
    torch.testing.assert_close(
        checkpoint(tmp_path / "again"), checkpoint(tmp_path / "run"), rtol=0, atol=0
    )


KILLED_WHILE_SAVING = """
import os, signal, sys, torch
from student_ext.cli import main
save = torch.save
def save_and_die(state, file):
    save(state, file)
    if len(state["history"]) == 4:
        file.truncate(1000)
        os.kill(os.getpid(), signal.SIGKILL)
torch.save = save_and_die
torch.set_num_threads(int(sys.argv[1]))
main(sys.argv[2:])
"""


def test_a_killed_run_ends_where_an_unbroken_one_does(train, tmp_path):
    data = layouts.npz(tmp_path / "images.npz", train=180, size=12)
    flags = (
        "--model cnn2 --base jnpl --noise symmetric:0.3 --epochs 5 -b 16 --cutmix 1 "
        "--select-after 2 --semi --relabel --threshold 0.9"
    )
    command = [sys.executable, "-c", KILLED_WHILE_SAVING, str(torch.get_num_threads()), "train"]
    command += [data, "--output", tmp_path / "killed", "--device", "cpu", *flags.split()]
    assert subprocess.run(command, capture_output=True).returncode == -signal.SIGKILL
    assert not (tmp_path / "killed/metrics.json").exists()
    resumed = train(data, "--resume", name="killed")
    assert resumed["kept"] < 180 and train(data, flags)["loss"] == resumed["loss"]
    torch.testing.assert_close(
        checkpoint(tmp_path / "killed"), checkpoint(tmp_path / "run"), rtol=0, atol=0
    )


def test_streamed_images_resume_exactly_and_broken_ones_are_listed(
    cli, train, tmp_path, monkeypatch
):
    root = layouts.class_folders(tmp_path / "data", size=72)
    (root / "train/cat/broken.jpg").write_bytes(b"<html>404</html>")
    (root / "test/dog/empty.png").touch()
    (root / "train/.DS_Store").touch()
    Image.open(root / "train/dog/0.png").convert("CMYK").save(root / "train/dog/cmyk.jpg")
    flags = "--model test_resnet --img-size 66 --epochs 2 -b 8 --mixup 0.2 -j 1"
    metrics = train(root, flags)
    assert (metrics["unreadable"], metrics["train_size"]) == (2, 20)
    listed = pd.read_csv(tmp_path / "run/unreadable.csv")
    assert [name.split("/")[-1] for name in listed.id] == ["broken.jpg", "empty.png"]

    with monkeypatch.context() as patch:
        patch.setattr(Trainer, "epoch", interrupted)
        cli("train", root, "--output", tmp_path / "again", "--device cpu", flags, fails=True)
    assert train(root, "--resume -j 0", name="again")["unreadable"] == 2
    torch.testing.assert_close(
        checkpoint(tmp_path / "again"), checkpoint(tmp_path / "run"), rtol=0, atol=0
    )


def test_no_run_is_overwritten(cli, train, blobs, tmp_path):
    def refused(*flags, data=blobs, output=tmp_path / "run"):
        return cli("train", data, "--output", output, *flags, fails=True)

    train(blobs, "--epochs 1")
    before = {path: path.read_bytes() for path in (tmp_path / "run").glob("[!.]*")}
    assert "add --resume" in refused()
    assert "--epochs 1, not 2" in refused("--resume --epochs 2")
    assert "not empty" in refused("--resume", output=tmp_path)
    with FileLock(tmp_path / "run/.lock"):
        assert "another process" in refused("--resume")
    arrays = dict(np.load(blobs))
    np.savez(tmp_path / "other.npz", **arrays | {"x_train": arrays["x_train"][::-1]})
    assert "data has changed" in refused("--resume", data=tmp_path / "other.npz")
    assert before == {path: path.read_bytes() for path in (tmp_path / "run").glob("[!.]*")}


@pytest.mark.parametrize(
    "flags, message",
    [
        ("--margin -1", "--margin must be at least 0, got -1"),
        ("--lr nan", "--lr must be"),
        ("--base cce", "'cce'"),
        ("--base gce:2", "--base gce:2: q"),
        ("--noise symmetric:60", "60"),
        ("--preset imagenet", "'imagenet'"),
        ("--train-size 261", "there are 260"),
        ("--model cnn2", "--model mlp"),
        ("--pretrained", "need no encoder"),
        ("--select --epochs 1", "never start"),
        ("--semi --semi-term nowhere:nothing", "--semi-term nowhere:nothing"),
        ("--sharded", "torchrun"),
        ("--robustness 1.5", "--robustness must be in"),
        ("--robustness 0.5 --form bounded", "--robustness needs"),
        ("--balanced --head linear", "--balanced needs"),
        ("--negatives 2 --head linear", "needs the Student head"),
        ("--negatives 2 --preset mnist", "--form tempered"),
        ("--negatives 2 --smoothing 0.1", "--smoothing needs all classes"),
        ("--no-pretrained --fine-tune", "need pretrained weights"),
        ("--device xpu", "no such device"),
    ],
)
def test_a_bad_flag_is_named_and_leaves_the_directory_free(cli, blobs, tmp_path, flags, message):
    assert message in cli("train", blobs, "--output", tmp_path / "run", flags, fails=True)
    cli("train", blobs, "--output", tmp_path / "run", "--epochs 1 --no-plots")


def test_a_diverged_run_stops_and_reports_no_result(cli, blobs, tmp_path):
    flags = "--head linear --opt sgd --lr 1e30 --clip-grad 0 -b 32"
    assert "lower --lr" in cli("train", blobs, "--output", tmp_path / "run", flags, fails=True)
    assert not (tmp_path / "run/metrics.json").exists()


def test_pictures_are_drawn_whatever_the_classes_are_called(train, tmp_path):
    root = layouts.class_folders(tmp_path / "data", classes=("$x^$", "_b", "c"), size=12)
    train(root, "--model cnn2 --epochs 2 --noise pair:0.3 --select --plots")
    for name in ("accuracy", "features", "center_distances", "gradcam"):
        assert np.asarray(Image.open(tmp_path / f"run/{name}.png")).std() > 10
    assert json.loads((tmp_path / "run/settings.json").read_text())["img_size"] == 12
