"""The general route's backward pass over B x K: cosines become G = d(loss)/d(cos), times a scale.

The classes are on the first axis here. In a product's result a thread then has few classes and
many rows, so a class's terms stay in its registers, and so do the sums over the rows.
"""

import triton
import triton.language as tl
from torch import Tensor

from student_ext.triton_kernels import problem as at
from student_ext.triton_kernels.language import (
    add_up,
    constant,
    device,
    greatest,
    saturated,
    span,
)
from student_ext.triton_kernels.launch import ceil_div
from student_ext.triton_kernels.math import strip as strips
from student_ext.triton_kernels.math.elementary import LOWEST, at_least, exp_below
from student_ext.triton_kernels.plan import GRAIN, Plan
from student_ext.triton_kernels.problem import Chunk, Gradients, Problem

GROUP = constant(32)  # blocks of rows that run together, so that both operands stay in L2
LARGEST_ENTRY = constant(32768.0)
AT_ONCE = constant(1024)


def tile(plan: Plan, p: Problem, g: Gradients, chunk: Chunk) -> None:
    blocking = plan.blocking("weighted tile" if plan.weighs else "tile")
    programs = ceil_div(plan.batch, blocking.rows) * ceil_div(chunk.width * GRAIN, blocking.columns)
    plan.launch(tile_kernel, programs, blocking, p, g, *chunk)


def find_largest(plan: Plan, p: Problem, g: Gradients) -> Tensor:
    """max |upstream| * bound, which scales G when each row has its own upstream gradient."""
    largest = p.record.new_empty(1)
    plan.launch(find_largest_kernel, 1, None, p, g.upstream, largest)
    return largest


@triton.jit(do_not_specialize=["first", "width", "batch", "classes", "offset"])
def tile_kernel(p, g, first, width, batch, classes, offset, C: tl.constexpr, T: tl.constexpr):
    first, width = first.to(tl.int64) * at.GRAIN, width.to(tl.int64) * at.GRAIN
    row_block, column_block = own_tile(batch, width, T)
    start, column = row_block * T.rows, first + column_block * T.columns
    lean = C.lean and strips.is_lean(p, column, classes, T)
    cos = 0.0  # if they were kept, they are read strip by strip
    if p.kept is None:
        means, features = p.unit_means + column * C.pitch, p.unit_features + start * C.pitch
        cos = strips.multiply(means, tl.arange(0, T.columns), features, tl.arange(0, T.rows), C, T)

    columns = strips.read_columns(p, column, 0, classes, offset, T.columns, 0)
    corner = g.tile + (start * width + column - first)
    room = (width - (column - first)).to(tl.int32)  # classes from here to the chunk's end
    place = (corner, start, room, width, batch, classes)
    if C.lean and lean:
        along, dof_grad = write_strips(p, g, cos, columns, place, C, T, True)
    else:
        along, dof_grad = write_strips(p, g, cos, columns, place, C, T, False)
    lane = tl.arange(0, T.columns)
    sums = row_block * at.COLUMN_FIELDS * width + column - first
    if g.means is not None:
        tl.store(g.column_sums + sums + at.ALONG * width + lane, along, lane < room)
    if g.dof is not None:
        tl.store(g.column_sums + sums + at.DOF_SUM * width + lane, dof_grad, lane < room)


@device
def own_tile(batch, width, T: tl.constexpr):
    """The divisions are in 32 bits, as a grid is."""
    program = tl.program_id(0).to(tl.uint32)
    in_group = (at.round_up(width, T.columns) // T.columns * GROUP).to(tl.uint32)
    first = (program // in_group).to(tl.int64) * GROUP
    height = tl.minimum(at.round_up(batch, T.rows) // T.rows - first, GROUP).to(tl.uint32)
    place = program % in_group
    return first + (place % height).to(tl.int64), (place // height).to(tl.int64)


@device
def write_strips(p, g, cos, columns, place, C: tl.constexpr, T: tl.constexpr, LEAN: tl.constexpr):
    """Stores G. Returns each class's sum of G * cos, and of d(loss)/dn."""
    _, start, room, _, batch, classes = place
    spec = at.read_numbers(p, C)
    per_unit = 1 / tile_unit(p, g, C)
    zero = tl.full((T.columns, T.strip), 0, C.wide)
    sums, height = (zero, zero), (batch - start).to(tl.int32)
    if p.kept is None:
        pieces = strips.cut(cos, constant(T.strip))
        for j in tl.static_range(len(pieces)):
            # The branch also keeps the compiler from mixing strips, which would spill. The first
            # strip has none, so that the others can use the classes' terms as it has laid them out.
            if j == 0 or j * T.strip < height:
                sums = write_strip(
                    sums, p, g, pieces[j], j * T.strip, columns, place, per_unit, spec, C, LEAN
                )
    else:
        pitch = at.round_up(classes, at.GRAIN)
        for done in span(0, tl.minimum(height, T.rows), T.strip):
            local = (tl.arange(0, T.strip) + done)[None, :]
            kept = p.kept + (start + local) * pitch + columns.k
            exists = (local < height) & (tl.arange(0, T.columns)[:, None] < room)
            piece = 1 + tl.load(kept, exists, 0.0).to(C.wide)
            sums = write_strip(sums, p, g, piece, done, columns, place, per_unit, spec, C, LEAN)
    return add_up(sums[0], 1), add_up(sums[1], 1)


@device
def write_strip(
    sums, p, g, cos, done, columns, place, per_unit, spec, C: tl.constexpr, LEAN: tl.constexpr
):
    corner, start, room, width, batch, classes = place
    along, dof_grad = sums
    STRIP: tl.constexpr = cos.shape[1]
    rows = strips.read_rows(p, start, done, batch, STRIP, 1, C)
    found = strips.density(p, cos, rows, columns, classes, spec, C, LEAN, True)
    slotted = strips.is_slot(rows, columns, C)
    counted = strips.field(rows, at.COUNTED) != 0
    if C.weighs:  # else it is enough that an ignored row's coefficients are zero
        slotted |= ~counted
    dz, weight = rest_grad(rows, columns, found, slotted, spec, C)
    if C.reduction == "none":
        upstream = tl.load(g.upstream + rows.index, counted, 0.0)
        dz, weight = dz * upstream, weight * upstream

    if g.dof is not None:
        dof_grad += dz * found.dof_slope
    if g.features is not None or g.means is not None:
        grad = dz * found.inverse * (columns.power * per_unit * found.rate)
        if C.weighs:
            grad -= weight * (spec.center_weight * spec.scale * per_unit)
        if C.half:
            grad = saturated(grad)
        row, k = tl.arange(0, STRIP)[None, :], tl.arange(0, cos.shape[0])[:, None]
        exists = (row < (batch - start).to(tl.int32) - done) & (k < room)
        tl.store(corner + (row * width + k) + done * width, grad, exists)
        along += grad.to(C.wide) * cos  # it cancels against the product of this rounded G
    return along, dof_grad


@device
def rest_grad(rows, columns, found, slotted, spec, C: tl.constexpr):
    """dz and w t, which are 0 in the slots."""
    z = tl.where(slotted, LOWEST, found.z) if C.weighs else found.z
    top = strips.field(rows, at.TOP)
    f = exp_below(z, top, 1.0, C.half)
    FIRST: tl.constexpr = at.ROW_FIELDS + at.SLOT_FIELDS * C.slots  # coefficient
    dz = strips.field(rows, FIRST + C.moments) * f
    for j in tl.static_range(constant(C.moments - 1), 0, -1):
        dz = (dz + strips.field(rows, FIRST + j)) * f
    if C.term == "apl" and not C.bounded:
        dz += strips.field(rows, FIRST)

    weight = 0.0
    if C.weighs:
        weight, _, _, slope, own_slope = strips.apply_base(
            rows, columns, found.target, z, f, slotted, spec, C
        )
        dz += weight * slope * own_slope
    if C.term == "jnpl":
        boosted = strips.class_in(rows, at.BOOST_CLASS) == columns.label
        dz += tl.where(boosted, strips.field(rows, at.BOOST), 0.0)
    leads = f > strips.field(rows, at.LEAD_ABOVE)
    dz = tl.where(leads, strips.field(rows, at.LEAD_GRAD), dz)
    return tl.where(slotted, 0.0, dz), weight


@device
def tile_unit(p, g, C: tl.constexpr):
    """What 1 stands for in G. In half precision, the largest that can occur is LARGEST_ENTRY."""
    if C.half:
        bound = tl.load(g.largest if C.reduction == "none" else p.terms + at.TOTAL_BOUND)
        return at_least(bound * tl.load(p.terms + at.STEEPEST), 1e-20) * (1 / LARGEST_ENTRY)
    else:
        return tl.full((), 1, C.wide)


@device
def shared_upstream(p, g, C: tl.constexpr):
    """The upstream gradient and 1 / B, if all rows have the same. They stay out of the tile."""
    if C.reduction == "none":
        return tl.full((), 1, C.wide)
    else:
        return tl.load(g.upstream) * tl.load(p.terms + at.FACTOR)


@triton.jit(do_not_specialize=["batch", "classes", "offset"])
def find_largest_kernel(p, upstream, out, batch, classes, offset, C: tl.constexpr):
    largest = tl.full((1, AT_ONCE), 0, C.wide)
    for first in span(0, batch, AT_ONCE):
        rows = at.columns_from(first, AT_ONCE)
        bound = tl.load(p.record + rows * C.record + at.BOUND, rows < batch, 0.0)
        largest = tl.maximum(largest, tl.abs(tl.load(upstream + rows, bound > 0, 0.0)) * bound)
    tl.store(out, greatest(largest, None))
