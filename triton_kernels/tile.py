"""The backward pass over B x K: a chunk of cosines becomes G = d(loss)/d(cos), times a scale."""

import triton
import triton.language as tl

from student_ext.triton_kernels import problem as at
from student_ext.triton_kernels import strip as strips
from student_ext.triton_kernels.density import dof_slope
from student_ext.triton_kernels.elementary import (
    LOWEST,
    at_least,
    at_most,
    exp_below,
    inverse_of,
)
from student_ext.triton_kernels.language import add_up, constant, device, greatest, span

GROUP = constant(32)  # blocks of rows that run together, so that both operands stay in L2
TILE_PEAK, FP16_MAX = constant(32768.0), constant(65504.0)
AT_ONCE = constant(1024)


@triton.jit(do_not_specialize=["first", "width", "batch", "classes", "offset"])
def tile(p, g, first, width, batch, classes, offset, C: tl.constexpr, T: tl.constexpr):
    """Classes [first, first + width), both in units of GRAIN.

    Gaps that were not kept go from the product to where their G will be, and come back a few rows
    at a time. In the product's own layout each column sum would cost three shuffles an entry.
    """
    spec = at.read_numbers(p, C)
    first, width = first.to(tl.int64) * at.GRAIN, width.to(tl.int64) * at.GRAIN
    row_block, column_block = own_tile(batch, width, T)
    inside = at.block(column_block, T.columns)
    start, column = row_block * T.rows, first + column_block * T.columns
    in_chunk = (inside < width)[None, :]
    out = g.tile + inside[None, :]
    if p.kept is None:
        product = strips.multiply_gaps(p, start, column, batch, classes, C, T)
        strips.store_gaps(g.tile, product, start, column - first, batch, width, T)
        tl.debug_barrier()
        gaps, pitch = out, width
    else:
        gaps, pitch = p.kept + first + inside[None, :], at.round_up(classes, at.GRAIN)

    columns = strips.read_columns(p, first + inside, classes, offset)
    # RATE is at hand, and INV_DOF would be one more vector in registers.
    delta_per_dof = columns.rate * (C.delta / (spec.scale * at.rest_stretch(spec, C)))
    per_unit = 1 / tile_unit(p, g, C)
    along = tl.full((T.strip, T.columns), 0, C.wide)
    dof_grad = along
    height = tl.minimum(batch - start, T.rows).to(tl.int32)
    for done in span(0, height, T.strip):
        rows = start + done + tl.arange(0, T.strip)
        valid = rows < batch
        exists = valid[:, None] & in_chunk
        rows = tl.minimum(rows, batch - 1)
        gap = tl.load(gaps + rows[:, None] * pitch, exists, 0.0).to(C.wide)
        counted = valid & (tl.load(p.record + rows * C.record + at.COUNTED) != 0)
        factor = tl.where(counted, per_unit, 0.0)
        if C.reduction == "none":
            factor *= tl.load(g.upstream + rows, counted, 0.0)
        strip = strips.read_strip(p, gap, rows, ~counted, columns, classes, spec, C)
        dz, weight = rest_grad(p, strip, columns, factor, batch, spec, C)

        inverse = inverse_of(1 + strip.u, C.half)
        if g.dof is not None:
            w = strip.u * inverse
            dof_grad += dz * dof_slope(columns.peak_slope, delta_per_dof, strip.log1p_u, w, C.half)
        if g.features is not None or g.means is not None:
            grad = dz * inverse * (columns.power * strip.rate)
            if C.weighs:
                grad -= weight * (spec.center_weight * spec.scale)
            if C.half:
                grad = at_most(at_least(grad, -FP16_MAX), FP16_MAX).to(tl.float16)
            tl.store(out + rows[:, None] * width, grad, exists)
            along += grad.to(C.wide) * (1 - gap)  # it cancels against the product of this rounded G

    sums = row_block * 2 * width + inside
    if g.means is not None:
        tl.store(g.column_sums + sums, add_up(along, 0), inside < width)
    if g.dof is not None:
        tl.store(g.column_sums + sums + width, add_up(dof_grad, 0), inside < width)


@device
def own_tile(batch, width, T: tl.constexpr):
    program = tl.program_id(0).to(tl.int64)
    in_group = at.round_up(width, T.columns) // T.columns * GROUP
    first = program // in_group * GROUP
    height = tl.minimum(at.round_up(batch, T.rows) // T.rows - first, GROUP)
    return first + program % in_group % height, program % in_group // height


@device
def tile_unit(p, g, C: tl.constexpr):
    """What 1 stands for in the tile. In fp16, the largest |G| that can occur is TILE_PEAK."""
    if C.half:
        bound = tl.load(g.peak if C.reduction == "none" else p.terms + at.TOTAL_BOUND)
        return at_least(bound * tl.load(p.terms + at.STEEPEST), 1e-20) * (1 / TILE_PEAK)
    else:
        return tl.full((), 1, C.wide)


@device
def shared_upstream(p, g, C: tl.constexpr):
    """The upstream gradient and 1 / B, if all rows have the same. They stay out of the tile."""
    if C.reduction == "none":
        return tl.full((), 1, C.wide)
    else:
        return tl.load(g.upstream) * tl.load(p.terms + at.FACTOR)


@device
def rest_grad(p, strip, columns, factor, batch, spec, C: tl.constexpr):
    """dz and w t, both times `factor`, and 0 in the slots."""
    z = tl.where(strip.slotted, LOWEST, strip.z) if C.weighs else strip.z
    f = exp_below(z, strips.row_field(p, strip, at.TOP, C), C.half)
    coefficients = at.coefficients(p, strip.rows, C)
    dz = (tl.load(coefficients + (C.powers if C.bounded else 1)) * factor)[:, None] * f
    if C.bounded:
        for j in tl.static_range(constant(C.powers - 1), 0, -1):
            dz = (dz + (tl.load(coefficients + j) * factor)[:, None]) * f
    elif C.term == "APL":
        dz += (tl.load(coefficients) * factor)[:, None]

    weight = 0.0
    if C.weighs:
        weight, _, _, slope = strips.apply_base(p, strip, columns, z, f, spec, C)
        weight *= factor[:, None]
        if C.bounded:
            slope *= strips.row_field(p, strip, at.GAIN, C)[:, None] * f
        dz += weight * slope
    if C.term == "JNPL":
        boosted = tl.load(at.boost_classes(p, batch, C) + strip.rows)[:, None] == columns.label
        dz += tl.where(boosted, (strips.row_field(p, strip, at.BOOST, C) * factor)[:, None], 0.0)
    leads = f > strips.row_field(p, strip, at.LEAD_ABOVE, C)[:, None]
    dz = tl.where(leads, (strips.row_field(p, strip, at.LEAD_GRAD, C) * factor)[:, None], dz)
    return tl.where(strip.slotted, 0.0, dz), weight


@triton.jit(do_not_specialize=["batch"])
def find_peak(p, g, batch, C: tl.constexpr):
    """max |upstream| * bound, which scales an fp16 tile when each row has its own upstream."""
    peak = tl.full((1, AT_ONCE), 0, C.wide)
    for first in span(0, batch, AT_ONCE):
        rows = at.columns_from(first, AT_ONCE)
        bound = tl.load(p.record + rows * C.record + at.BOUND, rows < batch, 0.0)
        peak = tl.maximum(peak, tl.abs(tl.load(g.upstream + rows, bound > 0, 0.0)) * bound)
    tl.store(g.peak, greatest(peak, None))
