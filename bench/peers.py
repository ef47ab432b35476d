"""Other projects' fused linear cross-entropy, each at the fastest setting that it offers."""

import contextlib
import functools
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from bench import contenders, measure
from bench.contenders import Contender, Entry, Unavailable, plain
from bench.problem import Problem, Setting, Shape


def fastest_chunks(problem: Problem, loss_of: Callable[[int, Tensor], Tensor]) -> Entry:
    """By default these projects spare memory, with chunks of two rows at a large K."""
    batch, timed = problem.shape.batch, []
    for chunks in (1, 4, 16):
        rows = -(-batch // chunks)
        entry = plain(problem, functools.partial(loss_of, rows), f"chunks of {rows} rows")
        with contextlib.suppress(torch.OutOfMemoryError):
            entry.step()
            timed.append((measure.seconds_of(entry.step, 2, problem.setting.device), entry))
        measure.release(problem)
    return min(timed, key=lambda pair: pair[0])[1] if timed else entry


def torch_chunked(problem: Problem) -> Entry:
    if not hasattr(F, "linear_cross_entropy"):
        raise Unavailable(f"torch {torch.__version__} has no linear_cross_entropy")

    def loss_of(rows: int, labels: Tensor) -> Tensor:
        x, options = problem.features, nn.LinearCrossEntropyOptions(batch_chunk_size=rows)
        return F.linear_cross_entropy(x, problem.means.to(x.dtype), labels, options=options)

    return fastest_chunks(problem, loss_of)


def liger(problem: Problem) -> Entry:
    _need_gpu(problem)
    from liger_kernel.transformers.functional import liger_fused_linear_cross_entropy

    batch, classes, dim = problem.shape

    def loss_of(rows: int, labels: Tensor) -> Tensor:
        room = -(-rows * classes // (batch * dim))  # for a chunk's logits, in copies of [B, D]
        return liger_fused_linear_cross_entropy(
            problem.features, problem.means, labels, chunk_mem_const=room
        )

    return fastest_chunks(problem, loss_of)


def cut_cross_entropy(problem: Problem) -> Entry:
    _need_gpu(problem)
    from cut_cross_entropy import linear_cross_entropy

    x, note = problem.features, "leaves out small gradients"
    return plain(problem, lambda y: linear_cross_entropy(x, problem.means.to(x.dtype), y), note)


def quack(problem: Problem) -> Entry:
    _need_gpu(problem)
    from quack.linear_cross_entropy import chunked_linear_cross_entropy, scaled_exp_lce_supported

    x, means, rows = problem.features, problem.means, 4096
    with problem.setting.precision():
        fast = scaled_exp_lce_supported(x, means, rows, "mean")
    loss_of = functools.partial(chunked_linear_cross_entropy, x, means, chunk_size=rows)
    return plain(problem, loss_of, "its fast path" if fast else "its general path")


def _need_gpu(problem: Problem) -> None:
    if problem.setting.device != "cuda":
        raise Unavailable("needs a GPU")


def peers(shape: Shape, setting: Setting) -> dict[str, Contender]:
    return {
        **contenders.backends(shape, setting),
        "torch-chunked": torch_chunked,
        "liger": liger,
        "cut-cross-entropy": cut_cross_entropy,
        "quack": quack,
        "floor": contenders.floor,
    }
