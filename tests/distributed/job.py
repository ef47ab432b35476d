"""One rank: run the checks, write down what they found, then end in the fault that was asked for.

Starting ranks is what these tests cost, so one job does all of that.
"""

import json
import os
import sys
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist

from tests.distributed import check_checkpoints, check_parallel, check_sharded
from tests.distributed.harness import Job

CHECKS = {
    check.__name__: check
    for module in (check_sharded, check_parallel, check_checkpoints)
    for check in module.CHECKS
}


def main(folder, transport, device_type, fault, *names):
    device = torch.device("cpu")
    if device_type == "cuda":
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
        torch.cuda.set_device(device)
    # Gloo notices a closed connection, so its timeout outlasts the test's. NCCL may need its own.
    dist.init_process_group(
        transport, timeout=timedelta(seconds=3600 if transport == "gloo" else 120)
    )
    found = {}
    for name in names:
        job = Job(device, Path(folder))
        CHECKS[name](job)
        found[name] = {"compared": job.compared, "failures": job.failures}
    Path(folder, f"rank{job.rank}.json").write_text(json.dumps(found))

    case = job.case(37)
    head = job.heads(case)[1]
    dist.barrier()
    if job.rank == job.size - 1:
        if fault == "death":
            os._exit(0)  # torchrun sees no failure, so the other ranks must notice by themselves
        case.target[0] = 99
    head(case.features, case.target).item()


if __name__ == "__main__":
    main(*sys.argv[1:])
