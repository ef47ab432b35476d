"""Heads, augmentation, the temperature and Grad-CAM, each against an independent account."""

import multiprocessing
import pickle

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from student_ext import MixedTarget, regularizers
from student_ext.data import load
from student_ext.train.architecture import heads
from student_ext.train.architecture.network import Network
from student_ext.train.inputs import augment, holdout
from student_ext.train.inputs.feed import Feed
from student_ext.train.inputs.preprocessing import Preprocessing
from student_ext.train.loop.temperature import confidence, fit_through_noise
from student_ext.train.loop.verdicts import judge
from student_ext.train.report.gradcam import grad_cam
from student_ext.train.semi import fixmatch
from student_ext.train.settings import Settings
from student_ext.train.world import World
from tests import layouts

CPU = torch.device("cpu")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def build_head(options, classes, dim):
    return heads.build_head(options, classes, dim, CPU)


def verdicts(head, x, labels):
    return judge(head, [(np.arange(len(x)), x)], labels.numpy(), World(CPU))


def grey(side):
    return Preprocessing((1, side, side), (0.0,), (1.0,))


def test_the_gaussian_head_is_the_gm_loss():
    options = Settings(head="gaussian", margin=0.3, center_weight=0.2, covariance=True)
    head, x, y = build_head(options, 5, 3), torch.randn(9, 3), torch.randint(5, (9,))
    nn.init.normal_(head.log_variance, std=0.3)
    variance = head.log_variance.exp()
    d = ((x[:, None] - head.means).square() / variance).sum(2) / 2
    log_scale = variance.prod(1).sqrt().log()
    logits = -d * (1 + 0.3 * F.one_hot(y, 5)) - log_scale
    wanted = F.cross_entropy(logits, y) + 0.2 * (d + log_scale)[range(9), y].mean()
    torch.testing.assert_close(head(x, y), wanted)
    torch.testing.assert_close(head.center_distance(x, y), d[range(9), y])


def test_the_linear_head_is_cross_entropy_plus_the_regulariser():
    head, x = build_head(Settings(head="linear"), 5, 3), 5 * torch.randn(4, 3)
    head.regularizer, y = regularizers.Confidence(0.9, 2.0), torch.tensor([0, 3, -100, 1])
    logits = head.logits(x)
    extra = 2 * regularizers.confidence(logits, y, 0.9).sum() / 3
    assert extra > 0.1
    torch.testing.assert_close(head(x, y), F.cross_entropy(logits, y) + extra)


@pytest.mark.parametrize("kind", ["mixup", "cutmix"])
def test_mixed_targets_weigh_each_label_by_its_share_of_the_pixels(kind):
    labels = torch.tensor([3, 0, 7, 1])
    x = labels.float()[:, None, None, None].expand(4, 1, 16, 16)
    mixed, target = augment.mix(x, labels, Settings(**{kind: 5.0}))
    assert isinstance(target, MixedTarget) and target.weights.min() > 0
    torch.testing.assert_close(mixed.mean((1, 2, 3)), (target.labels * target.weights).sum(1))


@settings(max_examples=15, deadline=None, derandomize=True)
@given(st.sampled_from([1, 3]), st.integers(8, 40))
def test_a_shift_is_a_crop_of_the_image_padded_with_its_edge(channels, side):
    x = torch.randn(1, channels, side, side)
    crops = F.pad(x, [5] * 4, "replicate").unfold(2, side, 1).unfold(3, side, 1)[0]
    shifted = augment.shift(x.expand(8, -1, -1, -1))
    assert all((crops == one[:, None, None]).all((0, 3, 4)).any() for one in shifted)
    assert len(shifted.unique(dim=0)) > 1


@pytest.mark.parametrize("kind, least", [("paper-cifar10", 28 * 28), ("paper-cifar100", 650)])
def test_the_papers_views_fill_with_black(kind, least):
    inputs = Preprocessing((1, 32, 32), (0.5,), (0.25,))
    views = augment.weak(torch.ones(200, 1, 32, 32), kind, inputs)
    assert views.unique().tolist() == [-2, 1]
    assert least <= (views == 1).sum((1, 2, 3)).min() <= 28 * 28


@pytest.mark.parametrize("rate", [0.0, 0.6])
def test_confidence_matches_the_true_accuracy_through_label_noise(rate):
    head, x = build_head(Settings(head="linear"), 10, 10), 3 * torch.randn(20_000, 10)
    truth = (head.logits(x) / 0.2).softmax(1).multinomial(1)[:, 0]
    labels = torch.where(torch.rand(20_000) < rate, torch.randint(10, (20_000,)), truth)
    head.temperature.fill_(fit_through_noise(verdicts(head, x, labels), 10))
    sure, predicted = head.topk(x, 1)
    accuracy = (predicted[:, 0] == truth).float().mean().item()
    assert sure.mean().item() == pytest.approx(accuracy, abs=0.04)


def test_a_thousand_mostly_wrong_labels_do_not_make_a_good_model_unsure():
    head, gaps = build_head(Settings(head="linear"), 100, 10), []
    for x in 3 * torch.randn(12, 1000, 10):
        truth = (head.logits(x) / 0.05).softmax(1).multinomial(1)[:, 0]
        labels = torch.where(torch.rand(1000) < 0.6, torch.randint(100, (1000,)), truth)
        found = verdicts(head, x, labels)
        sure = confidence(found.best, 100, fit_through_noise(found, 100))
        gaps.append(verdicts(head, x, truth).right.mean() - sure.mean())
    assert max(gaps) < 0.04


@pytest.mark.parametrize("count", [20, 2000])
def test_a_model_that_guesses_gets_no_confidence(count):
    head, x = build_head(Settings(form="bounded", margin=0.1), 10, 10), torch.randn(count, 10)
    head.temperature.fill_(fit_through_noise(verdicts(head, x, torch.randint(10, (count,))), 10))
    assert head.topk(x, 1)[0].mean() < 0.5


def test_fixmatch_learns_from_the_confident_samples_alone():
    options = Settings(model="mlp", head="linear", amp=False)
    network = Network(options, Preprocessing((6,), (0.0,), (1.0,)), 3, CPU).eval()
    weak, strong = torch.randn(2, 11, 6)
    sure, predicted = network.head.logits(network.features(weak)).softmax(1).max(1)
    threshold = sure.sort().values[6:8].mean().item()
    rows = F.cross_entropy(
        network.head.logits(network.features(strong)), predicted, reduction="none"
    )
    loss, used = fixmatch(network, weak, strong, threshold)
    assert used.item() == pytest.approx(4 / 11)
    torch.testing.assert_close(loss, (rows * (sure >= threshold)).mean())
    assert fixmatch(network, weak, strong, 1.0)[0] == 0


def test_grad_cam_lights_up_the_evidence_and_not_the_rest():
    network = Network(Settings(model="cnn2", head="linear", amp=False), grey(16), 2, CPU)
    find = nn.Conv2d(1, 2, 1, bias=False)  # channel 0 sees bright pixels, channel 1 dark ones
    find.weight.data = torch.tensor([1.0, -1.0]).view(2, 1, 1, 1)
    network.backbone = nn.Sequential(find, nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten())
    network.head.linear = nn.Identity()
    x = torch.zeros(1, 1, 16, 16)
    x[..., :4, :4], x[..., 10:, 10:] = 1, -1
    heat, predicted = grad_cam(network, x)
    assert predicted.item() == 1
    assert torch.equal(heat, (x[:, 0] < 0).float())


def test_a_spawned_worker_is_sent_nothing_from_the_device(tmp_path):
    """On macOS and Windows, such a tensor cannot be sent."""
    own, split = grey(8), load(layouts.class_folders(tmp_path)).train
    own.normalise(torch.zeros(1, 8, 8, device="meta"))
    sent = pickle.dumps(Feed(split, own, CPU)._loader(2)[1].dataset)
    assert b"_rebuild_meta_tensor" not in sent and b"_rebuild_meta_tensor" in pickle.dumps(own)
    assert pickle.loads(sent)[np.arange(2), 0][0].shape == (2, 1, 8, 8)


def test_the_same_workers_serve_every_pass(tmp_path):
    own = Preprocessing((3, 8, 8), resize=8)
    feed, workers = Feed(load(layouts.class_folders(tmp_path)).train, own, CPU, 1), []
    others = set(multiprocessing.active_children())
    for _ in range(2):
        for _ in feed.batches([np.arange(2), np.arange(2, 4)]):
            workers.append(set(multiprocessing.active_children()) - others)
    assert len(workers[0]) == 1 and workers == workers[:1] * 4


def test_a_transformer_from_timm_takes_the_size_and_channels_of_the_data():
    network = Network(Settings(model="test_vit", feature_dim=2, head="linear"), grey(32), 3, CPU)
    x = torch.randn(2, 1, 32, 32)
    assert network.features(x).shape == (2, 2)
    assert grad_cam(network, x)[0].shape == (2, 32, 32)


@pytest.mark.parametrize("temperature", [0.3, 1.0])
def test_the_best_classes_stand_for_all_in_a_confidence(temperature):
    head, x = build_head(Settings(head="linear"), 500, 10), 4 * torch.randn(50, 10)
    best = verdicts(head, x, torch.zeros(50, dtype=torch.int64)).best
    wanted = (head.logits(x) / temperature).softmax(1).amax(1).detach()
    np.testing.assert_allclose(confidence(best, 500, temperature), wanted, atol=0.003)


@given(st.lists(st.integers(1, 40), min_size=2, max_size=6), st.sampled_from([0.1, 0.2, 0.5]))
def test_folds_take_each_row_once_and_leave_every_class_a_sample(sizes, share):
    labels = np.random.default_rng(0).permutation(np.repeat(np.arange(len(sizes)), sizes))
    masks, sizes = list(holdout.folds(labels, share, 0)), np.array(sizes)
    assert (sum(masks) == (sizes[labels] > 1)).all()
    for mask in masks:
        held = np.bincount(labels[mask], minlength=len(sizes))
        assert (held < sizes).all() and (abs(held - share * sizes) <= 1).all()
