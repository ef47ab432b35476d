"""A tile of rows and classes on its way from the product to z, as all three B x K passes see it."""

from typing import Any, NamedTuple

import triton.language as tl

from student_ext.triton_kernels import problem as at
from student_ext.triton_kernels.bases import base_loss
from student_ext.triton_kernels.elementary import at_least, at_most, exp, log1p
from student_ext.triton_kernels.language import constant, device


class Columns(NamedTuple):
    """Some classes and their terms, each [1, N]. The compiler drops the loads that go unused."""

    k: Any
    label: Any  # k among all ranks' classes, in 32 bits
    peak: Any  # LOWEST past the last class
    power: Any
    rate: Any
    peak_slope: Any
    weight: Any


class Strip(NamedTuple):
    rows: Any  # [M]; those past the batch repeat its last row
    target: Any  # smoothed t
    rate: Any  # u / (1 - cos)
    u: Any
    log1p_u: Any
    z: Any  # not to be used in the slots
    slotted: Any


@device
def lanes(column, SIZE: tl.constexpr):
    """arange(SIZE), plus a zero that the compiler cannot see through.

    Else it computes each row's address once for all tiles, and holds them all in registers.
    """
    return tl.arange(0, SIZE) + (column >> 62).to(tl.int32)


@device
def multiply_gaps(p, row, column, batch, classes, C: tl.constexpr, T: tl.constexpr):
    """1 - cos for the tile that starts at `row` and `column`, from the tensor cores."""
    rows, columns, depth = lanes(column, T.rows), lanes(column, T.columns), tl.arange(0, T.depth)
    features = p.unit_features + row * C.pitch + (rows[:, None] * C.pitch + depth[None, :])
    means = p.unit_means + column * C.pitch + (columns[None, :] * C.pitch + depth[:, None])
    is_row = (rows < (batch - row).to(tl.int32))[:, None]
    is_class = (columns < (classes - column).to(tl.int32))[None, :]
    cos = tl.full((T.rows, T.columns), 0, C.wide)
    for first in range(0, C.pitch, T.depth):
        if C.pitch % T.depth == 0:
            x, mu = tl.load(features + first, is_row, 0.0), tl.load(means + first, is_class, 0.0)
        else:
            inside = depth < C.pitch - first
            x = tl.load(features + first, is_row & inside[None, :], 0.0)
            mu = tl.load(means + first, is_class & inside[:, None], 0.0)
        cos = tl.dot(x, mu, cos, input_precision=C.precision, out_dtype=C.wide)
    return at_least(1 - cos, 0.0)


@device
def store_gaps(matrix, gaps, row, column, batch, pitch, T: tl.constexpr):
    rows, columns = lanes(column, T.rows)[:, None], tl.arange(0, T.columns)[None, :]
    exists = (rows < (batch - row).to(tl.int32)) & (columns < (pitch - column).to(tl.int32))
    start = matrix + (row * pitch + column)
    tl.store(start + rows.to(tl.int64) * pitch + columns, gaps.to(matrix.dtype.element_ty), exists)


@device
def cut(x, T: tl.constexpr):
    """A product's result in strips of T.strip columns. It moves no data, and saves registers."""
    pieces = (x,)
    for level in tl.static_range(constant(T.halvings)):
        halves = ()
        for j in tl.static_range(len(pieces)):
            pairs = tl.reshape(pieces[j], (T.rows, 2, T.columns >> (level + 1)))
            left, right = tl.split(tl.permute(pairs, (0, 2, 1)))
            halves += (left, right)
        pieces = halves
    return pieces


@device
def read_columns(p, columns, classes, offset):
    k = columns[None, :]
    terms, padded = p.terms + at.HEAD + k, at.round_up(classes, at.CLASS_BLOCK)
    return Columns(
        k=k,
        label=(k + offset).to(tl.int32),
        peak=tl.load(terms + at.PEAK * padded),
        power=tl.load(terms + at.POWER * padded),
        rate=tl.load(terms + at.RATE * padded),
        peak_slope=tl.load(terms + at.PEAK_SLOPE * padded),
        weight=tl.load(terms + at.WEIGHT * padded),
    )


@device
def read_strip(p, gap, rows, skipped, columns, classes, spec, C: tl.constexpr):
    """All columns of a `skipped` row count as slots; None skips no row."""
    if C.target == "dense":
        t = tl.load(p.weights + rows[:, None] * classes + columns.k, columns.k < classes, 0.0)
        target = at.smoothed(t.to(C.wide), spec)
        rate = columns.rate * (1 + spec.margin * target)
    else:
        target = spec.smoothing / spec.total
        rate = columns.rate
    u = gap * rate
    log1p_u = log1p(u, C.half)

    labels = at.slot_labels(p) + rows * C.slots
    slotted = tl.load(labels)[:, None] == columns.label
    for j in tl.static_range(1, constant(C.slots)):
        slotted |= tl.load(labels + j)[:, None] == columns.label
    if skipped is not None:
        slotted |= skipped[:, None]
    return Strip(rows, target, rate, u, log1p_u, columns.peak - columns.power * log1p_u, slotted)


@device
def row_field(p, strip, FIELD: tl.constexpr, C: tl.constexpr):
    return tl.load(p.record + strip.rows * C.record + FIELD)


@device
def apply_base(p, strip, columns, z, f, spec, C: tl.constexpr):
    """w t, ln p, and the base loss with its slope. Columns outside the rest get no weight."""
    if C.term == "confidence":
        ratio = exp(at_most(z - row_field(p, strip, at.LABEL_Z, C)[:, None], 0.0), C.half)
        target = at_least(spec.a - ratio, 0.0) * (1 / spec.total)
    else:
        target = strip.target
    weight = tl.where(strip.slotted, 0.0, columns.weight * target)
    if C.bounded:
        logit = row_field(p, strip, at.GAIN, C)[:, None] * f
    else:
        logit = z - row_field(p, strip, at.TOP, C)[:, None]
    log_p = logit - row_field(p, strip, at.LOG_NORM, C)[:, None]
    sum_log_p = row_field(p, strip, at.SUM_LOG_P, C)[:, None]
    value, slope = base_loss(log_p, sum_log_p, spec, C, C.half)
    return weight, log_p, value, slope
