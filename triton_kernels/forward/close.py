"""The O(B) launches of the forward pass: a rank's message, the posterior, and the loss.

`parts` holds `count` parts of the first sweep: a rank's own, or the messages of all ranks. A
message is one part, followed by each slot's distance, z, class weight and share.
"""

import triton
import triton.language as tl
from torch import Tensor

from student_ext.triton_kernels import problem as at
from student_ext.triton_kernels.language import add_up, constant, device, greatest, span
from student_ext.triton_kernels.launch import ceil_div
from student_ext.triton_kernels.math.density import dof_slope
from student_ext.triton_kernels.math.elementary import LN2, LOWEST, at_least, log1p
from student_ext.triton_kernels.math.posterior import Slots, settle_rows, slot_weights
from student_ext.triton_kernels.math.rows import close_rows
from student_ext.triton_kernels.math.sums import MOMENT, merged_dense_sums, merged_sums, store_sums
from student_ext.triton_kernels.plan import Plan
from student_ext.triton_kernels.problem import Problem

ROWS = constant(32)  # or slots, for a program that sorts
AT_ONCE = constant(256)
FOUND = constant(4)  # numbers for each slot in a message
SIZES = ["count", "dense_count", "batch", "classes", "offset"]
GATHERED = ["parts", "dense"]  # the plan does not know where a shard's `gather` puts them
# Up to this many slots, `close` sorts them by counting, which costs their square but no launch.
COUNTING_SORT = 4096


def summarise(plan: Plan, p: Problem, parts: Tensor) -> Tensor:
    """This rank's message."""
    message = parts.new_zeros(parts.shape[1] + int(FOUND) * plan.slots, plan.batch)
    programs = ceil_div(plan.batch, int(ROWS))
    plan.launch(summarise_kernel, programs, None, p, message, parts, len(parts))
    return message


def settle(plan: Plan, p: Problem, parts: Tensor) -> None:
    """Records the posterior, which the second sweep needs."""
    plan.launch(settle_kernel, ceil_div(plan.batch, int(ROWS)), None, p, parts, len(parts))


def close(plan: Plan, p: Problem, loss: Tensor, parts: Tensor, dense: Tensor | None) -> None:
    """Writes the loss, and records all that the backward pass needs."""
    programs = ceil_div(plan.batch, int(ROWS))
    subtotals = parts.new_empty(3, programs)  # each program's loss, share of the mean, and bound
    if sorts_slots(plan):
        programs += ceil_div(plan.batch * plan.slots, int(ROWS))
    sums = (parts, parts.shape[0], dense, 0 if dense is None else dense.shape[0])
    plan.launch(close_kernel, programs, None, p, loss, subtotals, *sums)


def sorts_slots(plan: Plan) -> bool:
    return plan.batch * plan.slots <= COUNTING_SORT


@triton.jit(do_not_specialize=SIZES)
def summarise_kernel(p, message, parts, count, batch, classes, offset, C: tl.constexpr):
    spec = at.read_numbers(p, C)
    batch = batch.to(tl.int64)
    rows, valid, slot = own_rows(batch, C)
    block = at.block(tl.program_id(0), ROWS)
    rest = merged_sums(parts, count, MOMENT + C.moments, block, batch, C)
    store_sums(message + rows, rest, valid, batch, C)
    slots, _, _ = own_slots(p, rows, slot, classes, offset, spec, C)
    found = message + (MOMENT + C.moments + FOUND * slot) * batch + rows[:, None]
    exists = valid[:, None] & (slot < C.slots)
    tl.store(found, slots.distance, exists)
    tl.store(found + batch, slots.z, exists)
    tl.store(found + 2 * batch, slots.class_weight, exists)
    tl.store(found + 3 * batch, slots.share, exists)


@triton.jit(do_not_specialize=SIZES, do_not_specialize_on_alignment=GATHERED)
def settle_kernel(p, parts, count, batch, classes, offset, C: tl.constexpr):
    spec = at.read_numbers(p, C)
    batch = batch.to(tl.int64)
    rows, valid, slot = own_rows(batch, C)
    slots, _, _ = own_slots(p, rows, slot, classes, offset, spec, C)
    rest, slots = whole_rows(parts, count, slots, rows, slot, batch, C)
    store_posterior(p, rows, valid, settle_rows(rest, slots, spec, C), rest, slots, C)


@triton.jit(do_not_specialize=SIZES, do_not_specialize_on_alignment=GATHERED)
def close_kernel(
    p, loss, subtotals, parts, count, dense, dense_count, batch, classes, offset, C: tl.constexpr
):
    """Programs past the rows sort the slots."""
    batch = batch.to(tl.int64)
    program = tl.program_id(0).to(tl.int64)
    programs = at.round_up(batch, ROWS) // ROWS
    if program >= programs:
        sort_slots(p, program - programs, batch, C)
    else:
        spec = at.read_numbers(p, C)
        rows, valid, slot = own_rows(batch, C)
        slots, dz_dd, dz_dn = own_slots(p, rows, slot, classes, offset, spec, C)
        rest, slots = whole_rows(parts, count, slots, rows, slot, batch, C)
        sums = merged_dense_sums(dense, dense_count, at.block(program, ROWS), batch, C)
        counted = valid & (tl.load(p.record + rows * C.record + at.COUNTED) != 0)
        if C.term == "rank":
            losses, bound = sums.loss, sums.largest
        else:
            post = settle_rows(rest, slots, spec, C)
            draw = read_draw(p, rows, C)
            losses, dz = close_rows(post, rest, slots, sums, draw, spec, C)
            bound = tl.where(counted, dz.bound, 0.0)
            if not C.weighs:
                store_posterior(p, rows, valid, post, rest, slots, C)
            store_gradient(p, rows, valid, counted, dz, C)
            if C.route == "flash":
                store_levels(p, rows, valid, counted, dz.coefficient[1], rest.top, classes)
            if C.term == "jnpl":
                boosted = at.integers(p.record + rows * C.record + at.BOOST_CLASS)
                tl.store(boosted, rest.top_class, valid)
            pull = dz.slots * dz_dd + spec.center_weight * slot_weights(slots)
            exists = valid[:, None] & (slot < C.slots)
            tl.store(at.slot_field(p, rows[:, None], slot, at.PULL, C), pull * spec.scale, exists)
            tl.store(
                at.slot_field(p, rows[:, None], slot, at.DOF_GRAD, C), dz.slots * dz_dn, exists
            )

        losses = tl.where(counted, losses, 0.0)
        if C.reduction == "none":
            tl.store(loss + rows, losses, valid)
        share = first_slot(slots.share, C) if C.target == "plain" else 1.0
        tl.store(subtotals + program, add_up(losses, 0))
        tl.store(subtotals + programs + program, add_up(tl.where(counted, share, 0.0), 0))
        tl.store(subtotals + 2 * programs + program, greatest(bound, 0))
        # Whichever program ends last adds up all of them, always in the same order.
        tl.debug_barrier()
        if tl.atomic_add(p.index, 1, sem="acq_rel") == programs - 1:
            reduce_rows(p, loss, subtotals, programs, classes, spec, C)


@device
def own_rows(batch, C: tl.constexpr):
    rows = at.block(tl.program_id(0), ROWS)
    slot = tl.arange(0, C.slot_block).to(tl.int64)[None, :]
    return tl.minimum(rows, batch - 1), rows < batch, slot


@device
def first_slot(x, C: tl.constexpr):
    return add_up(tl.where(tl.arange(0, C.slot_block)[None, :] == 0, x, 0.0), 1)


@device
def own_slots(p, rows, slot, classes, offset, spec, C: tl.constexpr):
    """The slots as this rank knows them, with dz/dd and dz/dn."""
    exists = slot < C.slots
    label = tl.load(at.slot_labels(p) + rows[:, None] * C.slots + slot, exists, -1).to(tl.int64)
    target = tl.load(at.slot_field(p, rows[:, None], slot, at.TARGET, C), exists, 0.0)
    distance = tl.load(at.slot_field(p, rows[:, None], slot, at.DISTANCE, C), exists, 0.0)
    k = label - offset
    held = (k >= 0) & (k < classes)
    terms, padded = p.terms + at.HEAD + k, at.round_up(classes, at.CLASS_BLOCK)
    power = tl.load(terms + at.POWER * padded, held, 0.0)
    inv_dof = tl.load(terms + at.RATE * padded, held, 0.0)
    inv_dof /= spec.scale * at.rest_stretch(spec, C)
    peak_slope = tl.load(terms + at.PEAK_SLOPE * padded, held, 0.0)
    class_weight = tl.load(terms + at.WEIGHT * padded, held, 0.0)
    share = tl.load(terms + at.SHARE * padded, held, 0.0)

    rate = (1 + spec.margin * target) * inv_dof
    u = distance * rate
    log1p_u, inverse = log1p(u, False), 1 / (1 + u)
    z = tl.load(terms + at.PEAK * padded, held, 0.0) - power * log1p_u
    dz_dn = dof_slope(peak_slope, C.delta * inv_dof, log1p_u, u * inverse, False)
    slots = Slots(label >= 0, target, distance, z, class_weight, share)
    return slots, -power * rate * inverse, dz_dn


@device
def whole_rows(parts, count, slots, rows, slot, batch, C: tl.constexpr):
    """The rest's sums and the slots, over all classes of all ranks."""
    FIELDS: tl.constexpr = MOMENT + C.moments + (FOUND * C.slots if C.sharded else 0)
    if C.sharded:
        distance = tl.full(slots.z.shape, 0, C.wide)
        z, class_weight, share = distance, distance, distance
        for rank in span(0, count):
            found = (
                parts
                + (FOUND * slot + (MOMENT + C.moments) + tl.cast(rank, tl.int64) * FIELDS) * batch
                + rows[:, None]
            )
            distance += tl.load(found, slots.present, 0.0)
            z += tl.load(found + batch, slots.present, 0.0)
            class_weight += tl.load(found + 2 * batch, slots.present, 0.0)
            share += tl.load(found + 3 * batch, slots.present, 0.0)
        slots = Slots(slots.present, slots.target, distance, z, class_weight, share)
    block = at.block(tl.program_id(0), ROWS)
    return merged_sums(parts, count, FIELDS, block, batch, C), slots


@device
def read_draw(p, rows, C: tl.constexpr):
    if C.term == "jnpl":
        drawn = tl.load(p.record + rows * C.record + at.DRAWN).to(tl.int32)
        return drawn, tl.load(p.uniforms + 2 * rows + 1).to(C.wide)
    else:
        return rows, rows  # unused


@device
def store_posterior(p, rows, valid, post, rest, slots, C: tl.constexpr):
    record = p.record + rows * C.record
    tl.store(record + at.TOP, at_least(rest.top, LOWEST / 2), valid)  # so that padding has f = 0
    tl.store(record + at.GAIN, post.gain, valid)
    tl.store(record + at.LOG_NORM, post.log_norm, valid)
    tl.store(record + at.SUM_LOG_P, post.sum_log_p, valid)
    tl.store(record + at.LABEL_Z, first_slot(slots.z, C), valid)
    tl.store(record + at.LEAD_ABOVE, tl.where(post.rest_leads, 0.5, 3e38), valid)
    if C.route == "stored":  # the limit keeps it finite in a row with no rest
        exponent = tl.load(record + at.REFERENCE) - rest.top * (1 / LN2)
        tl.store(record + at.RESCALE, tl.exp2(tl.minimum(exponent, 120.0)), valid)


@device
def store_gradient(p, rows, valid, counted, dz, C: tl.constexpr):
    record = p.record + rows * C.record
    tl.store(record + at.LEAD_GRAD, tl.where(counted, dz.lead_grad, 0.0), valid)
    tl.store(record + at.BOOST, tl.where(counted, dz.boost, 0.0), valid)
    tl.store(record + at.BOUND, tl.where(counted, dz.bound, 0.0), valid)
    coefficients = record + (at.ROW_FIELDS + at.SLOT_FIELDS * C.slots)
    for j in tl.static_range(constant(C.moments + 1)):
        tl.store(coefficients + j, tl.where(counted, dz.coefficient[j], 0.0), valid)


@device
def store_levels(p, rows, valid, counted, factor, top, classes):
    level = at_least((tl.log(tl.abs(factor)) - top) * (1 / LN2), LOWEST)
    has_rest = counted & (top != LOWEST)
    tl.store(at.row_levels(p, classes) + rows, tl.where(has_rest, level, LOWEST), valid)


@device
def reduce_rows(p, loss, subtotals, programs, classes, spec, C: tl.constexpr):
    losses = tl.full((1, AT_ONCE), 0, C.wide)
    shares, bound, steepest = losses, losses, losses
    for first in span(0, programs, AT_ONCE):
        i = at.columns_from(first, AT_ONCE)
        losses += tl.load(subtotals + i, i < programs, 0.0, volatile=True)
        shares += tl.load(subtotals + programs + i, i < programs, 0.0, volatile=True)
        more = tl.load(subtotals + 2 * programs + i, i < programs, 0.0, volatile=True)
        bound = tl.maximum(bound, more)
    factor = tl.full((), 1, C.wide)
    if C.reduction == "mean":
        share = add_up(shares, None)
        factor = tl.where(share == 0, 0.0, 1 / share)
    if C.reduction != "none":
        tl.store(loss, add_up(losses, None) * factor)
    tl.store(p.terms + at.FACTOR, factor)

    if C.half:
        blocks = at.round_up(classes, at.CLASS_BLOCK) // at.CLASS_BLOCK
        for first in span(0, blocks, AT_ONCE):
            i = at.columns_from(first, AT_ONCE)
            more = tl.load(at.block_field(p, i, at.SLOPE, classes), i < blocks, 0.0)
            steepest = tl.maximum(steepest, more)
        # The center term's slope in d is 1.
        tl.store(p.terms + at.STEEPEST, (greatest(steepest, None) + 1) * spec.scale)
        tl.store(p.terms + at.TOTAL_BOUND, greatest(bound, None))


@device
def sort_slots(p, number, batch, C: tl.constexpr):
    """A stable sort by label, for a batch small enough to count the slots before each slot."""
    slots = batch * C.slots
    own = at.block(number, ROWS)
    key = tl.load(at.slot_labels(p) + own, own < slots, 0).to(tl.int64) * slots + own
    place = tl.full((ROWS, AT_ONCE), 0, tl.int32)
    for first in span(0, slots, AT_ONCE):
        other = at.columns_from(first, AT_ONCE)
        label = tl.load(at.slot_labels(p) + other, other < slots, at.NO_CLASS).to(tl.int64)
        place += (label * slots + other < key[:, None]).to(tl.int32)
    tl.store(at.slot_order(p, batch, C) + add_up(place, 1), own.to(tl.int32), own < slots)
