"""Real processes under torchrun: gloo over loopback, and NCCL where there are GPUs."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from student_ext import backends
from tests.distributed.job import CHECKS

ROOT = Path(__file__).parents[2]


def torchrun(ranks, *arguments, **environment):
    command = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
    command += ["--local-addr=127.0.0.1", f"--nproc-per-node={ranks}", *map(str, arguments)]
    environment = {**os.environ, "OMP_NUM_THREADS": "1", **environment}
    if sys.platform == "linux":
        environment["GLOO_SOCKET_IFNAME"] = "lo"
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen(command, cwd=ROOT, env=environment, **pipes) as process:
        try:
            return process.communicate(timeout=600)[0], process.returncode
        finally:
            process.terminate()  # torchrun passes this on to the ranks


def need_kernels(device):
    if backends.fastest(device) == "eager":
        pytest.skip(f"no fused backend on {device}")


@pytest.mark.parametrize(
    "ranks, transport, device, fault",
    [
        (2, "gloo", "cpu", "label"),
        (3, "gloo", "cpu", "death"),
        (1, "nccl", "cuda", "label"),
        (2, "nccl", "cuda", "label"),
        (3, "nccl", "cuda", "death"),
        (2, "gloo", "cuda", "death"),  # two ranks can share one GPU, for the kernels' sake
    ],
)
def test_ranks_match_one_process_and_a_fault_ends_the_job(
    tmp_path, ranks, transport, device, fault
):
    if device == "cuda" and torch.cuda.device_count() < (ranks if transport == "nccl" else 1):
        pytest.skip("not enough GPUs")
    need_kernels(device)
    absent = [name for name in ("native", "triton") if backends.why_missing(name, device)]
    names = ["native", "triton"] if (transport, device) == ("gloo", "cuda") else CHECKS
    names = [name for name in names if name not in absent]

    job = "-m", "tests.distributed.job", tmp_path, transport, device, fault
    output, status = torchrun(ranks, *job, *names)

    for rank in range(ranks):
        assert (tmp_path / f"rank{rank}.json").exists(), output[:6000]
        found = json.loads((tmp_path / f"rank{rank}.json").read_text())
        assert [name for name in found if found[name]["compared"]] == names
        failures = [f"{name}: {what}" for name in found for what in found[name]["failures"]]
        assert not failures, f"rank {rank}\n" + "\n".join(failures)
    assert status != 0
    causes = {"label": "label 99|device-side assert", "death": "Connection (closed|reset)|NCCL"}
    assert re.search(causes[fault], output), output


def test_the_example_learns_and_its_checkpoint_loads(tmp_path):
    need_kernels("cpu")
    output, status = torchrun(2, "examples/sharded.py", tmp_path, CUDA_VISIBLE_DEVICES="")
    assert status == 0, output
    sharded, plain, linear = map(float, re.findall(r"accuracy (\S+)%", output))
    assert sharded == plain > max(85, linear)
