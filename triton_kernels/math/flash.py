"""What the loops of both flash kernels share.

A tile goes from the first product to the second in registers, in fp16. So each of its rows has a
*reference*, and the tile and its sums are held over 2^reference. The reference rises when an entry
would not fit, and by so much that this is rare.

Few tiles hold a slot. A program finds those steps of its loop beforehand, and *marks* them in the
bits of one integer. Steps that lie a multiple of MARKS apart share a bit, which costs only time.
"""

import triton.language as tl

from student_ext.triton_kernels import problem as at
from student_ext.triton_kernels.language import constant, device, greatest, scaled
from student_ext.triton_kernels.math import strip as strips

# A raised reference puts the row's highest entry at the first power of 2, and holds to the second.
RAISED_LEVEL, HIGHEST_LEVEL = constant(7.0), constant(15.0)
MARKS = constant(32)
STRIP = constant(32)  # columns of a result that are written at a time. Whole rows would spill
PARTIAL_SUMS = constant(16)  # for each row of a tile. Threads share them out, and exchange nothing


@device
def whole_units(matrix, first, SIZE: tl.constexpr, C: tl.constexpr):
    """SIZE unit rows from `first` on, padded with zeros to a power of two."""
    columns = tl.arange(0, C.padded)[None, :]
    entries = matrix + first * C.pitch + (at.block(0, SIZE)[:, None] * C.pitch + columns)
    if C.padded == C.pitch:
        return tl.load(entries)
    else:
        return tl.load(entries, columns < C.pitch, 0.0)


@device
def marks_of(steps, wanted):
    return (wanted.to(tl.int64) << (steps & (MARKS - 1))).to(tl.int32)


@device
def is_marked(marks, step):
    return (marks >> (tl.cast(step, tl.int32) & (MARKS - 1))) & 1 != 0


@device
def under_reference(log2_tile, reference, total, pushed):
    """The tile over 2^reference, that reference, and both sums over it."""
    highest = greatest(log2_tile, 1)
    raised = tl.where(highest > reference + HIGHEST_LEVEL, highest - RAISED_LEVEL, reference)
    change = (reference - raised)[:, None]
    tile = tl.exp2(log2_tile - raised[:, None])
    return tile, raised, scaled(total, change), scaled(pushed, change)


@device
def add_weighted(total, tile, weight):
    pieces = strips.cut(tile * weight, PARTIAL_SUMS)
    for j in tl.static_range(len(pieces)):
        total += pieces[j]
    return total
