"""A DDP backbone with the classes split over the ranks, and its checkpoint.

torchrun --standalone --nproc-per-node 2 examples/sharded.py FOLDER
"""

import os
import sys

import noisy_digits
import torch
import torch.distributed as dist
from noisy_digits import CLASSES, LinearLoss
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler

from student_ext import ShardedStudentLoss, StudentLoss, distributed

device = torch.device("cpu")
if torch.cuda.is_available():
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
    torch.cuda.set_device(device)
dist.init_process_group("nccl" if device.type == "cuda" else "gloo")

train, _, test = noisy_digits.load()
images, labels = (tensor.to(device) for tensor in test.tensors)


class Model(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.backbone, self.head = noisy_digits.backbone(32), kind(CLASSES, 32)

    def forward(self, inputs, target):
        return self.head(self.backbone(inputs), target)


def fit(kind):
    torch.manual_seed(0)
    model, sampler = Model(kind).to(device), DistributedSampler(train)
    ddp = DistributedDataParallel(distributed.exclude_from_ddp(model))
    optimizer = torch.optim.Adam(model.parameters(), 1e-3)
    for epoch in range(20):
        sampler.set_epoch(epoch)
        for inputs, target in DataLoader(train, 50, sampler=sampler):
            ddp(inputs.to(device), target.to(device)).backward()
            distributed.clip_grad_norm_(model, 5.0)
            optimizer.step()
            optimizer.zero_grad()
    return model.eval(), optimizer


def report(name, answers):
    if dist.get_rank() == 0:
        print(f"{name}: accuracy {(answers == labels).float().mean():.1%}")


model, optimizer = fit(ShardedStudentLoss)
distributed.save(sys.argv[1], model, optimizer, extra={"epoch": 20})
features = model.backbone(images)
_, classes = model.head.topk(features, 1)  # every rank makes every call of the head
report("sharded head", classes[:, 0])

plain = Model(StudentLoss).to(device).eval()
distributed.load(sys.argv[1], plain)
report("plain head from its checkpoint", plain.head.logits(features).argmax(1))

linear, _ = fit(LinearLoss)
report("linear head", linear.head.logits(linear.backbone(images)).argmax(1))
dist.destroy_process_group()
