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
    tile_density,
    tile_inverse,
)
from student_ext.triton_kernels.language import add_up, constant, device, greatest, span

GROUP = constant(32)  # blocks of rows that run together, so that both operands stay in L2
TILE_PEAK, FP16_MAX = constant(32768.0), constant(65504.0)
AT_ONCE = constant(1024)


@triton.jit(do_not_specialize=["first", "width", "batch", "classes", "offset"])
def tile(p, g, first, width, batch, classes, offset, C: tl.constexpr, T: tl.constexpr):
    """Classes [first, first + width), both in units of GRAIN."""
    spec = at.read_numbers(p, C)
    width = width.to(tl.int64) * at.GRAIN
    row_block, column_block = own_tile(batch, width, T)
    rows, inside = at.block(row_block, T.rows), at.block(column_block, T.columns)
    valid = rows < batch
    rows = tl.minimum(rows, batch - 1)
    columns = inside + first.to(tl.int64) * at.GRAIN

    gap = strips.gaps_again(p, rows, columns, classes, C, T)
    strip = strips.read_strip(p, gap, rows, columns, classes, offset, spec, C)
    factor = row_factors(p, g, strip, valid, C)
    dz, weight = rest_grad(p, strip, factor, (columns + offset).to(tl.int32), batch, spec, C)

    inverse = tile_inverse(1 + strip.u, C)
    sums = row_block * 2 * width + inside
    if g.dof is not None:
        # RATE is at hand, and INV_DOF would be one more vector in registers.
        per_rate = C.delta / (spec.scale * at.rest_stretch(spec, C))
        delta_per_dof = tl.load(strip.terms + at.RATE * strip.padded) * per_rate
        peak_slope = tl.load(strip.terms + at.PEAK_SLOPE * strip.padded)
        dz_dn = dof_slope(peak_slope, delta_per_dof, strip.log1p_u, strip.u * inverse, C.half)
        tl.store(g.column_sums + sums + width, add_up(dz * dz_dn, 0), inside < width)
    if g.tile is not None:
        grad = dz * inverse * (tl.load(strip.terms + at.POWER * strip.padded) * strip.rate)
        if C.weighs:
            grad -= weight * (spec.center_weight * spec.scale)
        if C.half:
            grad = at_most(at_least(grad, -FP16_MAX), FP16_MAX).to(tl.float16)
        exists = valid[:, None] & (inside < width)[None, :]
        tl.store(g.tile + rows[:, None] * width + inside[None, :], grad, exists)
        if g.means is not None:
            # This cancels against the product, so it takes G as rounded.
            tl.store(g.column_sums + sums, add_up(grad.to(C.wide) * (1 - gap), 0), inside < width)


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
def row_factors(p, g, strip, valid, C: tl.constexpr):
    factor = 1 / tile_unit(p, g, C)
    if C.reduction == "none":
        factor *= tl.load(g.upstream + strip.rows)
    return tl.where(valid & (strips.row_field(p, strip, at.COUNTED, C) != 0), factor, 0.0)


@device
def rest_grad(p, strip, factor, column_class, batch, spec, C: tl.constexpr):
    """dz and w t, both times `factor`, and 0 in the slots."""
    z = tl.where(strip.slotted, LOWEST, strip.z) if C.weighs else strip.z
    f = tile_density(z, strips.row_field(p, strip, at.TOP, C), C)
    coefficients = at.coefficients(p, strip.rows, C)
    dz = (tl.load(coefficients + (C.powers if C.bounded else 1)) * factor)[:, None] * f
    if C.bounded:
        for j in tl.static_range(C.powers - 1, 0, -1):
            dz = (dz + (tl.load(coefficients + j) * factor)[:, None]) * f
    elif C.term == "APL":
        dz += (tl.load(coefficients) * factor)[:, None]

    weight = 0.0
    if C.weighs:
        weight, _, _, slope = strips.apply_base(p, strip, z, f, spec, C)
        weight *= factor[:, None]
        if C.bounded:
            slope *= strips.row_field(p, strip, at.GAIN, C)[:, None] * f
        dz += weight * slope
    if C.term == "JNPL":
        boosted = tl.load(at.boost_classes(p, batch, C) + strip.rows)[:, None] == column_class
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
