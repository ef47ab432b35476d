"""How the backward pass cuts the classes into chunks that fit the workspace, and their buffers.

The partial sums of the features' gradient take up to an eighth of it. A chunk may take the rest.
"""

from dataclasses import replace

import torch

from student_ext.triton_kernels.launch import ceil_div, per_plan, round_up
from student_ext.triton_kernels.plan import GRAIN, SPARE, Plan
from student_ext.triton_kernels.problem import COLUMN_FIELDS, Chunk, Gradients, Problem
from student_ext.triton_kernels.tuning import Blocking

_MOST_SPLITS = 64  # the last launch adds them up one after another
_MOST_BYTES = 1 << 30  # of a chunk that is not kept: a wider one gains nothing


def chunked(plan: Plan, p: Problem, g: Gradients) -> tuple[Gradients, list[Chunk]]:
    """`g` with the buffers that the chunks share, and the chunks."""
    stored, empty = plan.route == "stored", p.record.new_empty
    row_blocks, splits, width, chunks = _cut(plan, g.features is not None)
    dtype = torch.bfloat16 if stored else plan.operand
    by_class, scales = g.means is not None or g.dof is not None, stored and g.means is not None
    return g._replace(
        tile=p.kept if stored and plan.kept else empty(plan.batch * width, dtype=dtype),
        column_sums=empty(row_blocks, int(COLUMN_FIELDS), width) if by_class else None,
        feature_sums=empty(splits, plan.batch, plan.pitch) if splits else None,
        scaled_features=empty(2, plan.batch, plan.pitch, dtype=dtype) if scales else None,
    ), chunks


@per_plan
def _cut(plan: Plan, for_features: bool) -> tuple[int, int, int, list[Chunk]]:
    """The blocks of rows, the splits of the features' product, a chunk's width, and the chunks."""
    stored, splits = plan.route == "stored", _splits(plan) if for_features else 0
    blocking = plan.blocking("columns" if stored else "weighted tile" if plan.weighs else "tile")
    row_blocks, grain = ceil_div(plan.batch, blocking.rows), SPARE if stored else GRAIN
    taken = max(splits - 1, 0) * plan.batch * plan.pitch * plan.wide.itemsize
    room = plan.spec.workspace - taken - plan.kept * plan.operand.itemsize
    sums = int(COLUMN_FIELDS) * row_blocks * plan.wide.itemsize
    fits = min(room, _MOST_BYTES) // (plan.batch * plan.operand.itemsize + sums)
    width = _even_width(plan.classes, fits, grain, max(blocking.columns, grain))
    if stored and plan.kept:
        width = round_up(plan.classes, grain)
    chunks = [
        Chunk(first // GRAIN, round_up(min(width, plan.classes - first), grain) // GRAIN)
        for first in range(0, plan.classes, width)
    ]
    return row_blocks, splits, width, chunks


@per_plan
def product_blocking(plan: Plan) -> Blocking:
    blocking = plan.blocking("products")
    return replace(blocking, columns=min(blocking.columns, max(plan.config.padded, 64)))


def _splits(plan: Plan) -> int:
    """Into how many parts the features' product cuts a chunk: one wave, of 4 steps or more."""
    blocking = product_blocking(plan)
    programs = ceil_div(plan.batch, blocking.rows) * ceil_div(plan.pitch, blocking.columns)
    wanted = min(blocking.resident * plan.chip.processors // programs, _MOST_SPLITS)
    room = plan.spec.workspace // 8 // (plan.batch * plan.pitch * plan.wide.itemsize)
    return max(min(wanted, room, plan.classes // (4 * blocking.depth)), 1)


def _even_width(classes: int, fits: int, grain: int, block: int) -> int:
    """The classes in a chunk: whole blocks if one fits, and so many that no sliver is left."""
    step = block if fits >= block else grain
    steps = ceil_div(classes, step)
    chunks = ceil_div(steps, max(fits // step, 1))
    return min(ceil_div(steps, chunks) * step, round_up(classes, grain))
