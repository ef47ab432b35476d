"""What each process does under torchrun in test_ranks.py: DATA OUTPUT JOB..."""

import gc
import json
import resource
import shutil
import sys
import time
from datetime import timedelta
from pathlib import Path
from unittest import mock

import click
import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.distributed.distributed_c10d import _set_pg_timeout

from student_ext import SelfFilter, StudentLoss
from student_ext.cli import main
from student_ext.data import Data, Split
from student_ext.train import run
from student_ext.train.architecture import heads, network
from student_ext.train.loop.trainer import Trainer
from student_ext.train.settings import Runtime
from student_ext.train.world import joined

data, output, jobs = sys.argv[1], Path(sys.argv[2]), sys.argv[3:]
dist.init_process_group("gloo")
rank, epoch = dist.get_rank(), Trainer.epoch


def train(name, flags, stop_after=None, data=data):
    def observed(self, on_step):
        if len(self.history) == stop_after:
            raise InterruptedError
        figures = epoch(self, on_step)
        seen = {
            "rows": len(self.network.head.means),
            "plain": isinstance(self.network.head, StudentLoss),
            "backbone": self.network.backbone.state_dict(),
            "robustness": self.network.head.robustness,
            "kept": torch.from_numpy(self.selection.labelled_and_dropped()[0]),
        }
        torch.save(seen, output / f"{name}.{rank}.pt")
        return figures

    words = ["train", str(data), "--output", str(output / name), "--device", "cpu", "--no-plots"]
    with mock.patch.object(Trainer, "epoch", observed):
        try:
            main(words + flags.split(), standalone_mode=False)
        except Exception as error:
            if not isinstance(error.__cause__, InterruptedError):
                raise
    dist.barrier()


def same_start(settings, classes, dim, device):
    """A sharded head draws its own means; this gives it those of the plain one."""
    head = heads.build_head(settings, classes, dim, device)
    torch.manual_seed(1)
    head.load_state_dict(StudentLoss(classes, dim).state_dict())
    return head


def memory():
    """This rank's peak memory above a tiny run's, in whole means, after each of some runs."""

    def peak(name, classes, **given):
        split = Split(np.arange(17), np.arange(17), array=np.eye(17, dtype=np.float32))
        given |= {"sharded": True, "epochs": 1, "feature_dim": 1024, "plots": False}
        whole = Data(split, [str(k) for k in range(classes)], "npz", {"test": split})
        run.train(given, output / name, Runtime(resume=True, device="cpu"), whole)
        gc.collect()
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024

    before, many = max(peak("few", 20) for _ in range(2)), 65_536
    peaks = [peak("sampled", many, negatives=many // 10)] if "sampled" in jobs else []
    peaks += [peak("exact", many), peak("exact", many)]
    growth = [(after - before) / (many * 1024 * 4) for after in peaks]
    (output / f"memory.{rank}").write_text(json.dumps(growth))
    dist.barrier()
    if rank == 0:
        shutil.rmtree(output / "sampled", ignore_errors=True)
        shutil.rmtree(output / "exact")


def outwait_the_default_group():
    """Rank 0 works for longer than the group of the gradients, on GPUs NCCL's, would wait."""
    with joined("cpu") as world:
        _set_pg_timeout(timedelta(seconds=0.1))
        assert world.on_main(lambda: time.sleep(0.5) or "done") == "done"
        world.main_first(lambda: time.sleep(0.5))
        _set_pg_timeout(dist.default_pg_timeout)


def fill_the_disk(flags):
    """Rank 1's disk fills after the first epoch's checkpoint."""
    train("full", flags, stop_after=1)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    words = ["train", data, "--output", str(output / "full"), "--device", "cpu", "--resume"]
    if rank == 1:
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
    with pytest.raises(click.ClickException, match=r"^cannot write \S+; is the disk full.*$"):
        main(words, standalone_mode=False)
    resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    train("full", "--resume")


common = "--noise symmetric:0.4 --epochs 4 -b 16 --clip-grad 0.5"
cleaning = f"{common} --select-after 2 --semi --relabel --mixup 0.2 --threshold 0.99"
sampled, many = "--negatives 24 --epochs 2 -b 8", output / "many.npz"
if "memory" in jobs:
    memory()
if "ddp" in jobs:
    selector = SelfFilter([0] * 6, 10, warmup=0, quorum=0)
    selector.update_ranks([rank, 2 + rank, 4], [0, 3, 3 * rank])
    assert selector.end_epoch().tolist() == [True, True, False, False, True, True]
    outwait_the_default_group()
    train("ddp", cleaning)
    train("dial", "--epochs 3 -b 256 --lr 0.01", data=output / "hard.npz")
    train("sampled-ddp", sampled, data=many)
if "sharded" in jobs:
    with mock.patch.object(network, "build_head", same_start):
        train("sgd-ddp", f"{common} --opt sgd --lr 0.01 --epochs 1")
        train("sgd-sharded", f"{common} --opt sgd --lr 0.01 --epochs 1 --sharded")
    train("sampled-sharded", f"{sampled} --sharded", data=many)
    train("sampled-resumed", f"{sampled} --sharded", stop_after=1, data=many)
    train("sampled-resumed", "--resume", data=many)
    train("stored", "--resume", data=output / "stored.npz")
    fill_the_disk("--sharded --epochs 2")
    train("sharded", f"{cleaning} --sharded")
    train("resumed", f"{cleaning} --sharded", stop_after=3)
    train("resumed", f"{cleaning} --sharded --resume")
dist.destroy_process_group()
