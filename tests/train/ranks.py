"""What each process does under torchrun in test_ranks.py."""

import sys
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist

from student_ext import SelfFilter, StudentLoss
from student_ext.cli import main
from student_ext.train.trainer import Trainer

data, output = sys.argv[1], Path(sys.argv[2])
dist.init_process_group("gloo")
rank, epoch = dist.get_rank(), Trainer.epoch


def train(name, flags, stop_after=None):
    def observed(self, on_step):
        if len(self.history) == stop_after:
            raise InterruptedError
        figures = epoch(self, on_step)
        seen = {
            "rows": len(self.network.head.means),
            "plain": isinstance(self.network.head, StudentLoss),
            "backbone": self.network.backbone.state_dict(),
            "kept": torch.from_numpy(self.cleaner.labelled()),
        }
        torch.save(seen, output / f"{name}.{rank}.pt")
        return figures

    common = "--device cpu --no-plots --noise symmetric:0.4 --epochs 4 -b 16 --clip-grad 0.5"
    words = ["train", data, "--output", str(output / name), *f"{common} {flags}".split()]
    with mock.patch.object(Trainer, "epoch", observed):
        try:
            main(words, standalone_mode=False)
        except Exception as error:
            if not isinstance(error.__cause__, InterruptedError):
                raise
    dist.barrier()


selector = SelfFilter([0] * 6, 10, warmup=0, quorum=0)
selector.update_ranks([rank, 2 + rank, 4], [0, 3, 3 * rank])
assert selector.end_epoch().tolist() == [True, True, False, False, True, True]

cleaning = "--select-after 2 --semi --relabel --mixup 0.2 --threshold 0.99"
train("ddp", cleaning)
if sys.argv[3] == "sharded":
    train("sgd-ddp", "--opt sgd --epochs 1")
    train("sgd-sharded", "--opt sgd --epochs 1 --sharded")
    train("sharded", f"{cleaning} --sharded")
    train("resumed", f"{cleaning} --sharded", stop_after=3)
    train("resumed", f"{cleaning} --sharded --resume")
dist.destroy_process_group()
