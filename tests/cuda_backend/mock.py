"""The native backend on the mock GPU of tests/ptx, and what it does there."""

import contextlib
import functools
import inspect
import re
import threading
from concurrent.futures import ThreadPoolExecutor

import torch

from student_ext.backends.interface import Shard
from student_ext.backends.passes import Passes
from student_ext.loss import tempered
from student_ext.loss.classes import Classes
from student_ext.loss.options import Options
from student_ext.loss.targets import Target
from tests.cases import Result, describe, upstream_for
from tests.ptx import device, native_gpu
from tests.ptx.worker import on_mock_gpu

DIMS = {"flash": 64, "kept": 264}  # a width of the features at which each fused design runs


def on_cuda(test, module=None):
    """`on_mock_gpu` for a test whose first argument is an engine. It will live in `module`."""

    @functools.wraps(test)
    def with_engine(**arguments):
        test(native_gpu.engine(), **arguments)

    _, *others = inspect.signature(test).parameters.values()
    with_engine.__signature__ = inspect.Signature(others)
    with_engine.__module__ = module or test.__module__
    return on_mock_gpu(with_engine)


def kernels(launches):
    return [re.search(r"\d([a-z_]+)_kernel", launch.name)[1] for launch in launches]


def assert_fused(launches, dim):
    flashes = dim <= (256 if device.settings().arch == 90 else 128)
    design = {"flash_rows", "flash_classes"} if flashes else {"fused_sweep", "products"}
    assert design <= set(kernels(launches))


@contextlib.contextmanager
def products_by_torch():
    """The shapes of each product's two operands. The list fills when the block ends."""
    products = []
    with torch.profiler.profile(record_shapes=True) as trace:
        yield products
    for event in trace.events():
        ours = event.cpu_parent and event.cpu_parent.name.startswith("student_ext_native")
        if ours and event.name == "aten::mm":
            products.append(event.input_shapes[:2])


def run_twice(run):
    """The second time with blocks and warps in reverse order, which must give the same bits."""
    first = run()
    with device.using(reverse=True):
        assert all(map(torch.equal, first, run()))
    return first


def run_ranks(case, bounds, counts=None, **options):
    """Each rank in a thread. They take turns on the GPU and meet in `gather`."""
    native, ranks, total = native_gpu.backend(), len(bounds) - 1, bounds[-1]
    turn, meeting, messages = threading.Lock(), threading.Barrier(ranks, timeout=600), {}
    prior = None if counts is None else tempered.prior(tempered.tally(counts), slice(None)).float()
    classes = Classes(case.means, case.dof, False, None, total, prior)
    passes = Passes(case.features, classes, Options(**options), case.features.itemsize == 2)
    torch.manual_seed(7)
    whole, spec = describe(passes, Target.parse(case.target, case.features, total))

    def run_rank(rank):
        def gather(message):
            messages[rank] = message.clone()
            turn.release()
            try:
                meeting.wait()
                gathered = torch.stack([messages[other] for other in range(ranks)])
                meeting.wait()
            finally:
                turn.acquire()
            return gathered

        held, shard = slice(*bounds[rank : rank + 2]), Shard(bounds[rank], total, gather)
        inputs = whole._replace(means=whole.means[held], dof=whole.dof[held], prior=None)
        with turn:
            with_prior = inputs._replace(prior=None if prior is None else prior[held])
            loss, *saved = native.forward(with_prior, spec, shard)
            upstream, needs = upstream_for(loss), (True, True, True)
            return loss, *native.backward(upstream, inputs, saved, spec, needs, shard)

    with ThreadPoolExecutor(ranks) as pool:
        losses, features, means, dof = zip(*pool.map(run_rank, range(ranks)), strict=True)
    assert all(torch.equal(losses[0], loss) for loss in losses)
    return Result(losses[0], sum(features), torch.cat(means), torch.cat(dof))
