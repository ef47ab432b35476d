"""The classes of a sampled step, as `draw` in loss/sampling.py picks them.

One program lists the batch's distinct classes in `own`. After that, each place of the result and
each label needs only a binary search in that list.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from student_ext.loss import sampling
from student_ext.loss.checks import checked_labels
from student_ext.loss.sampling import Draw, Drawn
from student_ext.triton_kernels.language import add_up, constant, device, span
from student_ext.triton_kernels.launch import ASSERTING, ceil_div, on_device
from student_ext.triton_kernels.math.density import prior_from_tally
from student_ext.triton_kernels.problem import block

LISTED, PLACES = constant(1024), constant(256)  # how many a program takes at a time
IGNORED = constant(sampling.IGNORED)
SIZES = ["size", "count", "first", "held", "total", "ignore_index"]


def draw(labels: Tensor, key: Tensor, tally: Tensor, draw: Draw) -> Drawn:
    if labels.is_cpu:
        checked_labels(labels, draw.total, draw.ignore_index)
    size, numbers = labels.numel(), (draw.first, draw.held, draw.total, draw.ignore_index)
    ordered, own = labels.flatten().sort().values, labels.new_empty(size + 1)
    rows, prior = labels.new_empty(draw.count), labels.new_empty(draw.count, dtype=draw.wide)
    drawn = Drawn(rows, prior, torch.empty_like(labels))
    with on_device(labels.device):
        list_own_kernel[(1,)](ordered, own, size, *numbers, **ASSERTING)
        fill_places_kernel[(ceil_div(draw.count, int(PLACES)),)](
            labels, key, tally, own, *drawn, size, draw.count, *numbers
        )
    return drawn


@triton.jit(do_not_specialize=SIZES)
def list_own_kernel(ordered, own, size, first, held, total, ignore_index: tl.int64):
    """`own` gets the distinct held labels less `first`, and own[size] gets their number."""
    present = tl.full((), 0, tl.int64)
    for done in span(0, size, LISTED):
        j = block(0, LISTED) + done
        label = tl.load(ordered + j, j < size, 0)
        given = (j < size) & (label != ignore_index)
        good = (label >= 0) & (label < total)
        tl.device_assert(good | ~given, "target holds a label outside [0, num_classes)")
        before = tl.load(ordered + j - 1, (j < size) & (j > 0), -1)
        new = given & (label >= first) & (label - first < held) & (label != before)
        tl.store(own + present + tl.cumsum(new.to(tl.int32), 0) - 1, label - first, new)
        present += add_up(new.to(tl.int32), 0)
    tl.store(own + size, present)


@triton.jit(do_not_specialize=SIZES, do_not_specialize_on_alignment=["labels", "key", "tally"])
def fill_places_kernel(
    labels, key, tally, own, rows, prior, places, size, count, first, held, total,
    ignore_index: tl.int64,
):  # fmt: skip
    """There are more places than labels, so the same programs serve both."""
    place, present = block(tl.program_id(0), PLACES), tl.load(own + size)
    run, others, runs = tl.maximum(place - present, 0), held - present, count - present
    start = run * others // runs
    length = tl.maximum((run + 1) * others // runs - start, 1)
    rank = start + mixed_bits(mixed_bits(run) + tl.load(key)) % length  # among the others
    is_own = place < present
    row = tl.where(is_own, tl.load(own + place, is_own, 0), rank + below(own, present, rank + 1, 1))
    share = prior_from_tally(tally, row + first, place < count, total, prior.dtype.element_ty)
    tl.store(rows + place, row, place < count)
    tl.store(prior + place, tl.where(is_own, 1, length).to(share.dtype) * share, place < count)

    label = tl.load(labels + place, place < size, 0)
    is_held = (label >= first) & (label - first < held)
    moved = tl.where(is_held, first + below(own, present, label - first, 0), label)
    tl.store(places + place, tl.where(label == ignore_index, IGNORED, moved), place < size)


@device
def below(own, present, limit, SLOPE: tl.constexpr):
    """How many j have own[j] - SLOPE * j < limit. With a slope of 1, that counts the gaps."""
    low = tl.full(limit.shape, 0, tl.int64)
    high, left = low + present, present
    while left > 0:
        middle = (low + high) >> 1
        unsettled = low < high
        passes = unsettled & (tl.load(own + middle, unsettled, 0) - SLOPE * middle < limit)
        low, high = tl.where(passes, middle + 1, low), tl.where(passes, high, middle)
        left = left >> 1
    return low


@device
def mixed_bits(x):
    for _ in tl.static_range(3):
        x = x & 0xFFFFFFFF
        x = (x ^ (x >> 16)) * 0x45D9F3B
    return (x >> 8) & 0xFFFFFFFF
