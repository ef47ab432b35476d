"""Checkpoint folders that are damaged, foreign or from another release."""

import pickle
from fractions import Fraction

import pytest
import torch
import torch.distributed.checkpoint as dcp

from student_ext import ShardedStudentLoss, StudentLoss, distributed
from student_ext.distributed import checkpoint

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


def test_a_sharded_head_needs_a_process_group():
    with pytest.raises(RuntimeError, match="init_process_group"):
        ShardedStudentLoss(10, 4)


def test_an_unfinished_folder_is_not_loaded_and_can_be_written_again(tmp_path):
    head = StudentLoss(10, 4)
    distributed.save(tmp_path, head)
    (tmp_path / ".metadata").unlink()
    with pytest.raises(FileNotFoundError, match="no finished checkpoint"):
        distributed.load(tmp_path, head)
    distributed.save(tmp_path, head, extra=[torch.arange(3)])
    assert distributed.load(tmp_path, head)[0].tolist() == [0, 1, 2]


@pytest.mark.parametrize(
    "content, words", [(pickle.dumps(Fraction(1)), "fractions.Fraction"), (b"", "metadata")]
)
def test_metadata_holds_only_what_a_checkpoint_needs(tmp_path, content, words):
    (tmp_path / ".metadata").write_bytes(content)
    with pytest.raises(ValueError, match=words):
        distributed.load(tmp_path, StudentLoss(10, 4))


def test_other_objects_are_neither_saved_nor_loaded(tmp_path):
    head = StudentLoss(10, 4)
    with pytest.raises(TypeError, match="extra may hold only"):
        distributed.save(tmp_path, head, extra=Fraction(1))
    dcp.save({"version": 1, "extra": Fraction(1)}, checkpoint_id=tmp_path)
    with pytest.raises(ValueError, match="fractions.Fraction"):
        distributed.load(tmp_path, head)


def test_a_later_format_is_refused(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(checkpoint, "FORMAT_VERSION", 2)
        distributed.save(tmp_path, StudentLoss(10, 4))
    with pytest.raises(ValueError, match="format version 2"):
        distributed.load(tmp_path, StudentLoss(10, 4))


def test_a_checkpoint_that_does_not_fit_is_refused(tmp_path):
    head = StudentLoss(10, 4)
    distributed.save(tmp_path, head)
    with pytest.raises(ValueError, match="Size mismatch.*means"):
        distributed.load(tmp_path, StudentLoss(11, 4))
    with pytest.raises(ValueError, match="optimizer"):
        distributed.load(tmp_path, head, torch.optim.Adam(head.parameters()))


def test_a_parameter_without_optimiser_state_stays_without(tmp_path):
    model = torch.nn.ModuleList([StudentLoss(10, 4), torch.nn.Linear(2, 2)])
    optimizer = torch.optim.Adam(model.parameters())
    model[0](torch.randn(3, 4), torch.arange(3)).backward()
    optimizer.step()
    distributed.save(tmp_path, model, optimizer)
    fresh = torch.optim.Adam(model.parameters())
    distributed.load(tmp_path, model, fresh)
    assert len(fresh.state) == 2
    torch.testing.assert_close(fresh.state[model[0].means], optimizer.state[model[0].means])


def test_saving_before_the_first_step_changes_nothing(tmp_path):
    head = StudentLoss(10, 4)
    optimizer, before = torch.optim.AdamW(head.parameters(), 0.1), head.means.clone()
    distributed.save(tmp_path, head, optimizer)
    assert not optimizer.state and torch.equal(head.means, before)
    distributed.load(tmp_path, head, optimizer)
    head(torch.randn(3, 4), torch.arange(3)).backward()
    optimizer.step()
    assert optimizer.state[head.means]["step"] == 1
