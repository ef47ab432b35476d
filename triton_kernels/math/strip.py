"""A tile of rows and classes on its way from the product to z, as all B x K passes see it.

What belongs to rows and what belongs to classes have two dimensions each, and broadcast. The sweeps
have the rows on the first axis, and `tile` has them on the second.
"""

from typing import Any, NamedTuple

import triton.language as tl

from student_ext.triton_kernels import problem as at
from student_ext.triton_kernels.language import constant, device, rough_inverse, rough_log2
from student_ext.triton_kernels.math.bases import base_loss
from student_ext.triton_kernels.math.density import dof_slope
from student_ext.triton_kernels.math.elementary import (
    LN2,
    at_least,
    at_most,
    exp,
    inverse_of,
    log1p,
)


class Rows(NamedTuple):
    index: Any  # past the batch, its last row
    record: Any  # flat; past the batch, a spare one


class Columns(NamedTuple):
    """Some classes and their terms. The compiler drops the loads that go unused."""

    k: Any
    label: Any  # k among all ranks' classes, in 32 bits
    peak: Any  # LOWEST past the last class
    power: Any
    rate: Any
    peak_slope: Any
    weight: Any


class Density(NamedTuple):
    target: Any  # smoothed t
    rate: Any  # u / (1 - cos)
    z: Any  # not to be used in the slots
    inverse: Any  # 1 / (1 + u)
    dof_slope: Any


@device
def lanes(column, SIZE: tl.constexpr):
    """arange(SIZE), plus a zero that the compiler cannot see through.

    Else it computes each row's address once for all tiles, and holds them all in registers.
    """
    return tl.arange(0, SIZE) + (column >> 62).to(tl.int32)


@device
def multiply(a, down, b, across, C: tl.constexpr, T: tl.constexpr):
    """cos of the unit rows `down` from `a` on, with those `across` from `b` on."""
    depth = tl.arange(0, T.depth)
    a += down[:, None] * C.pitch + depth[None, :]
    b += across[None, :] * C.pitch + depth[:, None]
    cos = tl.full((down.shape[0], across.shape[0]), 0, C.wide)
    for first in range(0, C.pitch, T.depth):
        if C.pitch % T.depth == 0:
            x, y = tl.load(a + first), tl.load(b + first)
        else:
            inside = depth < C.pitch - first
            x, y = (
                tl.load(a + first, inside[None, :], 0.0),
                tl.load(b + first, inside[:, None], 0.0),
            )
        cos = tl.dot(x, y, cos, input_precision=C.precision, out_dtype=C.wide)
    return cos


@device
def cut(x, WIDTH: tl.constexpr):
    """A product's result in strips of its second axis. It moves no data, and saves registers."""
    pieces = (x,)
    for level in tl.static_range(1, 6):
        if x.shape[1] >> level >= WIDTH:
            halves = ()
            for j in tl.static_range(len(pieces)):
                pairs = tl.reshape(pieces[j], (x.shape[0], 2, x.shape[1] >> level))
                left, right = tl.split(tl.permute(pairs, (0, 2, 1)))
                halves += (left, right)
            pieces = halves
    return pieces


@device
def read_rows(p, start, done, batch, SIZE: tl.constexpr, AXIS: tl.constexpr, C: tl.constexpr):
    """SIZE rows from `start` + `done` on. A constant `done` costs no address of its own."""
    lane = tl.arange(0, SIZE)
    record = p.record + start * C.record + lane * C.record + done * C.record
    return Rows(tl.expand_dims(tl.minimum(start + done + lane, batch - 1), 1 - AXIS), record)


@device
def of_rows(rows, values):
    """Vectors are loaded flat. Else the compiler would bring the tile into their layout."""
    return values[None, :] if rows.index.shape[0] == 1 else values[:, None]


@device
def field(rows, FIELD: tl.constexpr):
    return of_rows(rows, tl.load(rows.record + FIELD))


@device
def class_in(rows, FIELD: tl.constexpr):
    return of_rows(rows, tl.load(at.integers(rows.record + FIELD)))


@device
def class_term(p, place, FIELD: tl.constexpr, AXIS: tl.constexpr):
    """A field of some classes, along the given axis. A constant `done` costs no address."""
    first, done, lane, classes = place
    start = p.terms + (at.HEAD + first) + FIELD * at.round_up(classes, at.CLASS_BLOCK)
    return tl.expand_dims(tl.load(start + lane + done), 1 - AXIS)


@device
def read_columns(p, first, done, classes, offset, SIZE: tl.constexpr, AXIS: tl.constexpr):
    """SIZE classes from `first` + `done` on."""
    lane = tl.arange(0, SIZE)
    place = (first, done, lane, classes)
    return Columns(
        k=tl.expand_dims(first + done + lane, 1 - AXIS),
        label=tl.expand_dims((first + offset).to(tl.int32) + done + lane, 1 - AXIS),
        peak=class_term(p, place, at.PEAK, AXIS),
        power=class_term(p, place, at.POWER, AXIS),
        rate=class_term(p, place, at.RATE, AXIS),
        peak_slope=class_term(p, place, at.PEAK_SLOPE, AXIS),
        weight=class_term(p, place, at.WEIGHT, AXIS),
    )


@device
def is_lean(p, column, classes, T: tl.constexpr):
    """Whether the LEAN density serves the tile at `column`, which may lie in two blocks."""
    last = tl.minimum(column + T.columns, classes) - 1
    return extreme(p, column, classes) + extreme(p, last, classes) == 0


@device
def extreme(p, k, classes):
    """EXTREME of the block that has class k."""
    number = (k.to(tl.uint64) // at.CLASS_BLOCK).to(tl.int64)
    return tl.load(at.block_field(p, number, at.EXTREME, classes))


@device
def is_slot(rows, columns, C: tl.constexpr):
    FIRST: tl.constexpr = at.ROW_FIELDS + at.LABEL * C.slots
    slotted = class_in(rows, FIRST) == columns.label
    for j in tl.static_range(1, constant(C.slots)):
        slotted |= class_in(rows, FIRST + j) == columns.label
    return slotted


@device
def density(
    p, cos, rows, columns, classes, spec, C: tl.constexpr, LEAN: tl.constexpr, SLOPES: tl.constexpr
):
    target, rate = spec.smoothing / spec.total, columns.rate
    delta_per_dof = rate * (C.delta / (spec.scale * at.rest_stretch(spec, C)))
    if C.target == "dense":
        t = tl.load(p.dense + rows.index * classes + columns.k, columns.k < classes, 0.0)
        target = at.smoothed(t.to(C.wide), spec)
        rate *= 1 + spec.margin * target
    inverse, slope = cos, cos  # unused
    if LEAN:
        y = (1 + rate) - rate * cos
        log2_y = rough_log2(y)
        z = columns.peak - (columns.power * LN2) * log2_y
        if SLOPES:
            inverse, of_w = rough_inverse(y), delta_per_dof + 0.5
            slope = (columns.peak_slope + of_w) - (LN2 / 2) * log2_y - of_w * inverse
    else:
        u = at_least(1 - cos, 0.0) * rate
        log1p_u = log1p(u, C.half)
        z = columns.peak - columns.power * log1p_u
        if SLOPES:
            inverse = inverse_of(1 + u, C.half)
            slope = dof_slope(columns.peak_slope, delta_per_dof, log1p_u, u * inverse, C.half)
    return Density(target, rate, z, inverse, slope)


@device
def apply_base(rows, columns, target, z, f, slotted, spec, C: tl.constexpr):
    """w t (0 outside the rest), ln p, the base loss, its slope, and what carries that into dz."""
    if C.term == "confidence":
        ratio = exp(at_most(z - field(rows, at.LABEL_Z), 0.0), C.half)
        target = at_least(spec.a - ratio, 0.0) * (1 / spec.total)
    if C.target == "dense":
        slotted |= target == 0  # w may be inf
    weight = tl.where(slotted, 0.0, columns.weight * target)
    top, gain = field(rows, at.TOP), field(rows, at.GAIN)
    own_slope = gain * f if C.bounded else 1.0
    log_p = (own_slope if C.bounded else z - top) - field(rows, at.LOG_NORM)
    value, slope = base_loss(log_p, field(rows, at.SUM_LOG_P), spec, C, C.half)
    return weight, log_p, value, slope, own_slope
