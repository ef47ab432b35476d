import io
import sys
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F

from student_ext import StudentLoss, backends
from student_ext.audit import LabelScores
from student_ext.backends import choice
from student_ext.distributed import ShardedStudentLoss

CLASSES = list("abcde")
LABELS = torch.arange(20) % 5
ROWS = torch.arange(20)


def setup(form="bounded"):
    torch.manual_seed(0)
    head = StudentLoss(5, 8, form=form)
    head.raw_dof.data.fill_(1)  # so that the densities rank classes as the cosines do
    return head, torch.randn(3, 20, 8)


def scored(head, epochs, rows=ROWS, scores=None):
    scores = scores or LabelScores(LABELS)
    for features in epochs:
        for batch in rows.split(6):
            scores.update(batch, features[batch], head)
        scores.end_epoch()
    return scores


@pytest.mark.parametrize("form", ["bounded", "paper", "tempered"])
def test_quality_follows_the_mean_margin(form):
    head, epochs = setup(form)
    head.means.data = F.normalize(head.means.data)
    centred = epochs - (form == "tempered") * epochs.mean(2, keepdim=True)
    cos = F.normalize(centred, dim=2) @ F.normalize(head.means.detach()).T
    own = F.one_hot(LABELS).bool()
    best, rivals = cos.masked_fill(own, -2).max(2)
    margin = (cos[:, own] - best).mean(0)
    issues = scored(head, epochs).issues(CLASSES)
    usual = margin.abs().quantile(0.5)
    quality = 0.5 + margin / (4 * margin**2 + usual**2).sqrt()
    np.testing.assert_allclose(issues.label_quality, quality, atol=1e-5)
    assert np.array_equal(issues.predicted_label, torch.where(margin < 0, rivals[-1], LABELS))


def test_scores_take_one_fused_sweep(monkeypatch):
    if reason := backends.why_missing("native", "cpu"):
        pytest.skip(reason)
    kernels, sweeps = choice.kernels("native"), []
    best = kernels.best
    monkeypatch.setattr(kernels, "best", lambda *given: sweeps.append(best(*given)) or sweeps[-1])
    head, epochs = setup()
    LabelScores(LABELS).update(ROWS, epochs[0], head)
    assert len(sweeps) == 1 and sweeps[0] is not None


def test_resuming_changes_nothing():
    head, epochs = setup()
    with torch.inference_mode():
        torch.save(scored(head, epochs[:2]).state_dict(), file := io.BytesIO())
    state = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    resumed = LabelScores(LABELS)
    resumed.load_state_dict(state)
    got, want = scored(head, epochs[2:], scores=resumed), scored(head, epochs)
    torch.testing.assert_close(got.state_dict(), want.state_dict(), rtol=0, atol=0)
    with pytest.raises(ValueError, match="20 labels, not 3"):
        LabelScores(LABELS[:3]).load_state_dict(state)
    with pytest.raises(ValueError, match="format 2"):
        resumed.load_state_dict({**state, "format": 2})


def test_unseen_and_overflowed_samples_are_not_flagged():
    head, epochs = setup()
    shown = LABELS.where(ROWS % 6 != 1, (LABELS + 1) % 5)  # four labels are wrong
    epochs = head.means.detach()[shown] + epochs / 100
    epochs[:, 0] = torch.inf
    issues = scored(head, epochs, ROWS[:-1]).issues(CLASSES)
    assert issues.label_quality[[0, -1]].tolist() == [0.5, 0.5]
    assert np.flatnonzero(issues.is_label_issue).tolist() == [1, 7, 13]


def rank_main(rank, folder):
    dist.init_process_group("gloo", init_method=f"file://{folder}/store", rank=rank, world_size=2)
    # The ranks overlap, as a padded sampler makes them.
    scores = scored(*setup(), (ROWS[:13], ROWS[11:])[rank])
    states = [scores.state_dict()]
    if not backends.why_missing("native", "cpu"):
        head, epochs = setup()
        sharded = ShardedStudentLoss(5, 8)
        sharded.load_state_dict(head.state_dict())
        states.append(scored(sharded, epochs, ROWS[rank::2]).state_dict())
    torch.save(states, folder / f"{rank}.pt")
    dist.destroy_process_group()


def test_ranks_merge_with_plain_and_sharded_heads(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    torch.multiprocessing.start_processes(rank_main, (tmp_path,), 2, start_method="spawn")
    for rank in range(2):
        for state in torch.load(tmp_path / f"{rank}.pt"):
            torch.testing.assert_close(state, scored(*setup()).state_dict())


@pytest.mark.parametrize("config, device", [("cuda:nccl", "cuda"), ("cpu:gloo,cuda:nccl", "cpu")])
def test_ranks_merge_on_a_device_that_a_group_with_no_named_backend_serves(config, device):
    scores, moves = LabelScores(LABELS), []
    group = {
        "is_initialized": lambda: True,
        "get_backend": lambda: "undefined",
        "get_backend_config": lambda: config,
        "all_reduce": lambda *_: moves.append("reduce"),
    }
    with (
        mock.patch.multiple(dist, **group),
        mock.patch("torch.Tensor.to", lambda tensor, to: moves.append(to) or tensor),
    ):
        scores.end_epoch()
    assert moves == [device, device, "reduce", "reduce"]
