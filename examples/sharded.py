"""A DDP backbone with the classes split over the ranks, and its checkpoint.

torchrun --standalone --nproc-per-node 2 examples/sharded.py FOLDER
"""

import os
import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from student_ext import ShardedStudentLoss, StudentLoss, distributed

CLASSES, DIM = 101, 32

device = torch.device("cpu")
if torch.cuda.is_available():
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
    torch.cuda.set_device(device)
dist.init_process_group("nccl" if device.type == "cuda" else "gloo")

torch.manual_seed(0)
centers = torch.randn(CLASSES, 64, device=device)
torch.manual_seed(1 + dist.get_rank())


def batch(rows):
    labels = torch.randint(CLASSES, (rows,), device=device)
    return centers[labels] + torch.randn(rows, 64, device=device) / 2, labels


class Model(nn.Module):
    def __init__(self, head):
        super().__init__()
        self.backbone, self.head = nn.Linear(64, DIM), head

    def forward(self, inputs, labels):
        return self.head(self.backbone(inputs), labels)

    def accuracy(self, inputs, labels):
        _, classes = self.head.topk(self.backbone(inputs), 1)
        return 100 * (classes[:, 0] == labels).float().mean()


model = Model(ShardedStudentLoss(CLASSES, DIM)).to(device)
ddp = DistributedDataParallel(distributed.exclude_from_ddp(model))
optimizer = torch.optim.Adam(model.parameters(), 0.02)
for _ in range(60):
    ddp(*batch(64)).backward()
    distributed.clip_grad_norm_(model, 5.0)
    optimizer.step()
    optimizer.zero_grad()
distributed.save(sys.argv[1], model, optimizer, extra={"step": 60})

test = batch(500)
accuracy = model.accuracy(*test)  # on every rank, as all calls of a sharded head
if dist.get_rank() == 0:
    plain = Model(StudentLoss(CLASSES, DIM)).to(device)
    distributed.load(sys.argv[1], plain)
    print(f"sharded head: accuracy {accuracy:.1f}%")
    print(f"plain head from its checkpoint: accuracy {plain.accuracy(*test):.1f}%")
dist.destroy_process_group()
