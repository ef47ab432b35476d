"""A tile of rows and classes on its way from the product to z, as all three B x K passes see it."""

from typing import Any, NamedTuple

import triton.language as tl

from student_ext.triton_kernels import problem as at
from student_ext.triton_kernels.bases import base_loss
from student_ext.triton_kernels.elementary import at_least, at_most, tile_log1p
from student_ext.triton_kernels.language import device


class Strip(NamedTuple):
    rows: Any  # [M]; those past the batch repeat its last row
    terms: Any  # [1, N] pointers to the classes' first vector
    padded: Any  # from one such vector to the next
    target: Any  # smoothed t
    rate: Any  # u / (1 - cos)
    u: Any
    log1p_u: Any
    z: Any  # LOWEST past the last class; in the slots it is not to be used
    slotted: Any


@device
def multiply_gaps(p, rows, columns, classes, C: tl.constexpr, T: tl.constexpr):
    """1 - cos, from the tensor cores. Columns past the last class repeat it."""
    depth = tl.arange(0, T.depth).to(tl.int64)
    features = p.unit_features + rows[:, None] * C.pitch + depth[None, :]
    means = p.unit_means + tl.minimum(columns, classes - 1)[None, :] * C.pitch + depth[:, None]
    cos = tl.full((T.rows, T.columns), 0, C.wide)
    for first in range(0, C.pitch, T.depth):
        if C.pitch % T.depth == 0:
            x, mu = tl.load(features + first), tl.load(means + first)
        else:
            inside = depth + first < C.pitch
            x = tl.load(features + first, inside[None, :], 0.0)
            mu = tl.load(means + first, inside[:, None], 0.0)
        cos = tl.dot(x, mu, cos, input_precision=C.precision, out_dtype=C.wide)
    return at_least(1 - cos, 0.0)


@device
def kept_gaps(p, rows, columns, classes):
    """Where the tile lies among the kept gaps, and which of its columns do."""
    pitch = at.round_up(classes, at.GRAIN)
    return p.kept + rows[:, None] * pitch + columns[None, :], (columns < pitch)[None, :]


@device
def gaps_again(p, rows, columns, classes, C: tl.constexpr, T: tl.constexpr):
    if p.kept is None:
        return multiply_gaps(p, rows, columns, classes, C, T)
    else:
        kept, inside = kept_gaps(p, rows, columns, classes)
        return tl.load(kept, inside, 1.0).to(C.wide)


@device
def read_strip(p, gap, rows, columns, classes, offset, spec, C: tl.constexpr):
    padded = at.round_up(classes, at.CLASS_BLOCK)
    terms = p.terms + at.HEAD + columns[None, :]
    rate = tl.load(terms + at.RATE * padded)
    if C.target == "dense":
        dense = p.weights + rows[:, None] * classes + columns[None, :]
        target = at.smoothed(tl.load(dense, (columns < classes)[None, :], 0.0).to(C.wide), spec)
        rate = rate * (1 + spec.margin * target)
    else:
        target = spec.smoothing / spec.total
    u = gap * rate
    log1p_u = tile_log1p(u, C)
    z = tl.load(terms + at.PEAK * padded) - tl.load(terms + at.POWER * padded) * log1p_u

    labels = at.slot_labels(p) + rows * C.slots
    column_class = (columns + offset).to(tl.int32)[None, :]
    slotted = tl.load(labels)[:, None] == column_class
    for j in tl.static_range(1, C.slots):
        slotted |= tl.load(labels + j)[:, None] == column_class
    return Strip(rows, terms, padded, target, rate, u, log1p_u, z, slotted)


@device
def row_field(p, strip, FIELD: tl.constexpr, C: tl.constexpr):
    return tl.load(p.record + strip.rows * C.record + FIELD)


@device
def apply_base(p, strip, z, f, spec, C: tl.constexpr):
    """w t, ln p, and the base loss with its slope. Columns outside the rest get no weight."""
    if C.term == "confidence":
        ratio = tl.exp(at_most(z - row_field(p, strip, at.LABEL_Z, C)[:, None], 0.0))
        target = at_least(spec.a - ratio, 0.0) * (1 / spec.total)
    else:
        target = strip.target
    weight = tl.where(strip.slotted, 0.0, tl.load(strip.terms + at.WEIGHT * strip.padded) * target)
    if C.bounded:
        logit = row_field(p, strip, at.GAIN, C)[:, None] * f
    else:
        logit = z - row_field(p, strip, at.TOP, C)[:, None]
    log_p = logit - row_field(p, strip, at.LOG_NORM, C)[:, None]
    value, slope = base_loss(log_p, row_field(p, strip, at.SUM_LOG_P, C)[:, None], spec, C)
    return weight, log_p, value, slope
