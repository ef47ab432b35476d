"""What every kernel is given, and where things lie in memory. The names are csrc/problem.h's.

Each row has a few *slots*: its labels (for a dense target, the strongest one) and JNPL's drawn
class. Slots are computed exactly, from the difference of two unit rows. All other columns, the
*rest*, come from a matrix product, one tile at a time.

SPARE rows follow the records and both matrices of unit rows, so that a tile reads them with no
mask. They hold zeros, but for a TOP that makes f = 0.
"""

from collections import namedtuple
from typing import Any, NamedTuple

import triton.language as tl

from student_ext.backends.interface import INTEGERS, Spec
from student_ext.triton_kernels.language import constant, device

# The real options, and K over all ranks. They are run-time values, so a change compiles nothing.
Numbers = namedtuple("Numbers", (*Spec._fields[INTEGERS:], "total"))  # type: ignore[misc]


class Problem(NamedTuple):
    """Tensors on the host and pointers in a kernel. What is absent is None."""

    features: Any
    means: Any
    dof: Any
    dense: Any  # a dense target
    uniforms: Any
    numbers: Any  # Numbers in fp32; for fp64 three of them, which add up to the 64-bit values
    record: Any  # wide [B + SPARE, Config.record]
    index: Any  # int32: the ticket; each slot's label; the slots by class
    terms: Any  # wide: the totals; CLASS_FIELDS vectors; each block's BLOCK_FIELDS; flash's rows
    unit_features: Any  # [B + SPARE, pitch]
    unit_means: Any  # [K + SPARE, pitch]
    # On the route "stored" the pushes, [B, K rounded up to SPARE]. On the general one the gaps
    # cos - 1, [B, K rounded up to GRAIN], in the operands' dtype. On the route "flash" each part's
    # sum of E mu over its sum of f, [parts, B, pitch].
    kept: Any


class Gradients(NamedTuple):
    """The backward pass. A gradient that is not needed is None, as is what only it would use."""

    upstream: Any
    features: Any
    means: Any
    dof: Any
    largest: Any = None  # max |upstream| * bound, for `tile_unit` under reduction="none"
    tile: Any = None  # [B, chunk]: the pushes, or G = d(loss)/d(cos), scaled. It is 0 in the slots
    column_sums: Any = None  # [row blocks, COLUMN_FIELDS, chunk]
    feature_sums: Any = None  # [splits, B, pitch]: tile * unit_means over the chunks so far
    scaled_features: Any = None  # [2, B, pitch]: see backward/columns.py
    by_class: Any = None  # the slots in the order of their classes, if `close` has not listed them
    runs: Any = None  # with `by_class`: see backward/slots.py


class Chunk(NamedTuple):
    """Some classes, counted in units of GRAIN, so that a kernel knows that they are aligned."""

    first: int
    width: int


GRAIN = constant(32)  # chunks start at, and tiles are padded to, multiples of this
SPARE = constant(128)  # no tile has more rows or classes
NO_CLASS = constant(2**31 - 1)

# A row's record. It goes on with the SLOT_FIELDS of each slot, and ends with the coefficients.
INV_NORM, COUNTED, DRAWN, TOP, GAIN, LOG_NORM, SUM_LOG_P, LABEL_Z = map(constant, range(8))
CENTRE, LEAD_ABOVE, LEAD_GRAD, BOOST, BOOST_CLASS, BOUND = map(constant, range(8, 14))
# A stored push is E / 2^REFERENCE, and RESCALE turns it into exp(-TOP) E.
# EXCESS is the length that rounding to fp16 has added to the unit row.
REFERENCE, RESCALE, EXCESS, ROW_FIELDS = map(constant, range(14, 18))
# PULL is scale * d(row's loss)/dd, and DOF_GRAD is d(row's loss)/dn.
# LABEL and BOOST_CLASS are int32. LABEL repeats `index`, which saves a tile an address a row.
LABEL, TARGET, DISTANCE, PULL, DOF_GRAD, SLOT_FIELDS = map(constant, range(6))

# The classes' vectors, padded to whole blocks with classes of no density and no weight. In the
# rest, u = RATE * (1 - cos), before a dense target's margin. PEAK and POWER give the logit z: they
# include the order and the prior. A tile may read past a vector's end, into the next one.
# WEIGHT is w prior^-q, and SHARE is w. SHORT is 1 for a mean whose gradient is not projected.
PEAK, POWER, RATE, PEAK_SLOPE, WEIGHT, SHARE, SHORT, MEAN_INV_NORM = map(constant, range(8))
# See math/pushes.py. In place of the last three, the route "flash" has two vectors of pairs: the
# origin and tilt of the Line with s = INV_SLOPE, and its height and DECAY.
MEAN_EXCESS, HEIGHT, DECAY, INV_SLOPE = map(constant, range(8, 12))
LINE, POWER_LAW, CLASS_FIELDS = map(constant, range(9, 14, 2))
CLASS_BLOCK = constant(256)
# Of a block: its steepest dz/dd; 1 if some n is too large or too small for the LEAN density; and
# the bounds of log2 E.
SLOPE, EXTREME, LEAST_PUSH, MOST_PUSH, BLOCK_FIELDS = map(constant, range(5))
# A class's sums over some rows, of G cos and of d(loss)/dn; 1 if a row lies next to a mean.
ALONG, DOF_SUM, NEAR, COLUMN_FIELDS = map(constant, range(4))

# What the reduction multiplies each row's loss by; the largest BOUND; the largest dz/d(cos).
# The last is the REFERENCE of all rows, wherever a block of classes is not EXTREME.
FACTOR, TOTAL_BOUND, STEEPEST, SHARED_REFERENCE = map(constant, range(4))
HEAD = constant(4)  # entries before the vectors of `terms` and `index`, which keeps them aligned


@device
def read_numbers(p, C: tl.constexpr):
    values = ()
    for j in tl.static_range(len(p.numbers[0])):
        value = tl.full((), p.numbers[0][j], C.wide)
        for piece in tl.static_range(1, len(p.numbers)):
            value += tl.full((), p.numbers[piece][j], C.wide)
        values += (value,)
    return Numbers(*values)


@device
def smoothed(t, spec):
    return (1 - spec.smoothing) * t + spec.smoothing / spec.total


@device
def rest_stretch(spec, C: tl.constexpr):
    """The 1 + margin * t that is part of RATE."""
    if C.target == "dense":
        return tl.full((), 1, C.wide)
    else:
        return 1 + spec.margin * (spec.smoothing / spec.total)


@device
def block(number, SIZE: tl.constexpr):
    """The indices of a block. All offsets descend from these, so all have 64 bits."""
    return tl.cast(number, tl.int64) * SIZE + tl.arange(0, SIZE).to(tl.int64)


@device
def round_up(size, STEP: tl.constexpr):
    return (size.to(tl.int64) + (STEP - 1)) // STEP * STEP


@device
def class_field(p, k, FIELD: tl.constexpr, classes):
    return p.terms + (HEAD + FIELD * round_up(classes, CLASS_BLOCK)) + k


@device
def class_pairs(p, k, FIELD: tl.constexpr, classes):
    return class_field(p, 0, FIELD, classes).to(tl.pointer_type(tl.int64)) + k


@device
def block_field(p, number, FIELD: tl.constexpr, classes):
    return class_field(p, number * BLOCK_FIELDS + FIELD, CLASS_FIELDS, classes)


@device
def row_levels(p, classes):
    """[B + SPARE], on the route "flash": log2 |G / E|, but for the upstream gradient."""
    return block_field(p, round_up(classes, CLASS_BLOCK) // CLASS_BLOCK, 0, classes)


@device
def part_tops(p, batch, classes):
    """[parts, B], on the route "flash": the logarithm of each part's sum of f."""
    return row_levels(p, classes) + (batch + SPARE)


@device
def slot_field(p, rows, slot, FIELD: tl.constexpr, C: tl.constexpr):
    return p.record + rows * C.record + (ROW_FIELDS + FIELD * C.slots) + slot


@device
def slot_labels(p):
    """[B, S]: the class among all ranks', or -1 if ignored or merged into an earlier slot."""
    return p.index + HEAD


@device
def slot_order(p, batch, C: tl.constexpr):
    return p.index + HEAD + batch.to(tl.int64) * C.slots


@device
def integers(pointer):
    return pointer.to(tl.pointer_type(tl.int32))


@device
def columns_from(first, SIZE: tl.constexpr):
    return (tl.arange(0, SIZE).to(tl.int64) + first)[None, :]


@device
def load_rows(matrix, rows, wanted, columns, C: tl.constexpr):
    """Part of a [.., D] matrix, wide, with zeros past D and in the rows that are not wanted."""
    inside = wanted[:, None] & (columns < C.dim)
    return tl.load(matrix + rows[:, None] * C.dim + columns, inside, 0.0).to(C.wide)


@device
def load_centred(matrix, rows, wanted, columns, centre, C: tl.constexpr):
    """`load_rows`, less each row's centre."""
    x = load_rows(matrix, rows, wanted, columns, C)
    return tl.where(wanted[:, None] & (columns < C.dim), x - centre[:, None], 0.0)


@device
def unit_features(p, rows, wanted, columns, C: tl.constexpr):
    """Part of the unit features, in full precision."""
    centre = tl.load(p.record + rows * C.record + CENTRE, wanted, 0.0)
    inv_norm = tl.load(p.record + rows * C.record + INV_NORM, wanted, 0.0)
    return load_centred(p.features, rows, wanted, columns, centre, C) * inv_norm[:, None]
