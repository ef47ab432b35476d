"""Runs tests in a process that has a mock GPU, and whose Triton is not the interpreter."""

import functools
import importlib
import multiprocessing
import os
import sys
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool

import pytest
import torch

from tests.ptx import device

ARCHITECTURES = (80, 90)
_pools = {}


def on_mock_gpu(test):
    """The test's `arch` argument, or else 90, chooses the GPU. Its arguments must pickle."""

    @functools.wraps(test)
    def remote(**arguments):
        if sys.platform != "linux":
            pytest.skip("the mock driver needs Linux")
        arch = arguments.get("arch", 90)
        if arch not in _pools:  # one for each, so that no cache of kernels mixes them
            _pools[arch] = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        try:
            job = _pools[arch].submit(_run, arch, test.__module__, test.__name__, arguments)
            outcome, reason = job.result()
        except BrokenProcessPool:
            del _pools[arch]
            raise
        if outcome:
            getattr(pytest, outcome)(reason)

    return remote


@functools.cache
def _start(arch):
    os.environ.pop("TRITON_INTERPRET", None)
    torch.set_num_threads(1)
    device.start(arch)


def _run(arch, module, name, arguments):
    try:
        _start(arch)
        torch.manual_seed(0)
        getattr(importlib.import_module(module), name).__wrapped__(**arguments)
    except pytest.skip.Exception as outcome:  # these two do not pickle
        return "skip", outcome.msg
    except pytest.fail.Exception as outcome:
        return "fail", outcome.msg
    return None, None
