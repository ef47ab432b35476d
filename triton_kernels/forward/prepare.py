"""The first launch: class terms, unit means, and each row's slots and unit features."""

import triton
import triton.language as tl
from torch import Tensor

from student_ext.backends.interface import Inputs
from student_ext.triton_kernels import problem as at
from student_ext.triton_kernels.language import (
    add_up,
    constant,
    device,
    greatest,
    least,
    paired,
    span,
)
from student_ext.triton_kernels.launch import ASSERTING, ceil_div
from student_ext.triton_kernels.math import pushes
from student_ext.triton_kernels.math.density import dof_from_raw, log_peak, prior_from_tally
from student_ext.triton_kernels.math.elementary import LN2, LOWEST, log1p
from student_ext.triton_kernels.plan import CLASS_BLOCK, SPARE, Plan
from student_ext.triton_kernels.problem import Problem

BLANKS = constant(4096)  # entries that a program of spares writes
# Where RATE, about 1 / n, needs neither a series nor a clamp. Above the first, an error of 2^-22 in
# log(1 + u) costs dz/dn less than 1e-3. Below the second, a cos of 1 + 2^-10 leaves 1 + u >= 3/4.
LEAST_RATE, MOST_RATE = constant(1 / 32), constant(256.0)
# Next to a mean, fp16 unit rows leave an error of 3e-4 / sqrt(D) in cos, nearly all from their
# lengths. Up to this slope, times sqrt(D), a push is right to 0.4% without a correction.
MOST_SLOPE = constant(12.0)


def prepare(plan: Plan, p: Problem, inputs: Inputs, temperature: Tensor | None = None) -> None:
    programs = (
        ceil_div(plan.batch, plan.config.whole_rows)
        + ceil_div(plan.classes, CLASS_BLOCK)
        + ceil_div(plan.classes, plan.config.whole_rows)
        + ceil_div(SPARE * max(plan.pitch, plan.config.record), int(BLANKS))
    )
    target = (None, None) if inputs.labels is None else (inputs.labels, inputs.weights)
    vectors = (*target, inputs.class_weight, inputs.prior, inputs.tally, temperature)
    numbers = (plan.total, plan.spec.ignore_index)
    plan.launch(prepare_kernel, programs, None, p, *vectors, *numbers, **ASSERTING)


# Only this launch reads the vectors that follow `p`. They may be slices that start anywhere.
@triton.jit(
    do_not_specialize=["batch", "classes", "offset", "total", "ignore_index"],
    do_not_specialize_on_alignment=[
        "labels",
        "weights",
        "class_weight",
        "prior",
        "tally",
        "temperature",
    ],
)
def prepare_kernel(
    p,
    labels,
    weights,
    class_weight,
    prior,
    tally,
    temperature,
    total,
    ignore_index: tl.int64,
    batch,
    classes,
    offset,
    C: tl.constexpr,
):
    """Programs take, in this order, a block of rows, of class terms, of means, or of spares."""
    program = tl.program_id(0).to(tl.int64)
    row_programs = at.round_up(batch, C.whole_rows) // C.whole_rows
    term_programs = at.round_up(classes, at.CLASS_BLOCK) // at.CLASS_BLOCK
    mean_programs = at.round_up(classes, C.whole_rows) // C.whole_rows
    if program < row_programs:
        rows = at.block(program, C.whole_rows)
        label, counted = write_slots(p, labels, weights, rows, batch, total, ignore_index, C)
        write_features(p, rows, rows < batch, counted, label - offset, classes, C)
    elif program < row_programs + term_programs:
        vectors = (class_weight, prior, tally, temperature)
        write_terms(p, vectors, program - row_programs, classes, C)
    elif program < row_programs + term_programs + mean_programs:
        k = at.block(program - row_programs - term_programs, C.whole_rows)
        inv_norm, deficit = mean_norms(p, k, k < classes, C)
        tl.store(at.class_field(p, k, at.MEAN_INV_NORM, classes), inv_norm, k < classes)
        tl.store(at.class_field(p, k, at.SHORT, classes), (deficit > 0).to(C.wide), k < classes)
        zero = tl.full(k.shape, 0, C.wide)
        excess = write_units(p.unit_means, p.means, k, k < classes, k < classes, zero, inv_norm, C)
        if C.route != "general":
            tl.store(at.class_field(p, k, at.MEAN_EXCESS, classes), excess, k < classes)
    else:
        write_spares(p, program - row_programs - term_programs - mean_programs, batch, classes, C)


@device
def write_spares(p, number, batch, classes, C: tl.constexpr):
    i = number.to(tl.int32) * BLANKS + tl.arange(0, BLANKS)
    tl.store(p.unit_features + batch.to(tl.int64) * C.pitch + i, 0.0, i < at.SPARE * C.pitch)
    tl.store(p.unit_means + classes.to(tl.int64) * C.pitch + i, 0.0, i < at.SPARE * C.pitch)
    blank = tl.where(i % C.record == at.TOP, -LOWEST, 0.0)
    tl.store(p.record + batch.to(tl.int64) * C.record + i, blank, i < at.SPARE * C.record)
    if C.route == "flash":
        tl.store(at.row_levels(p, classes) + batch + i, LOWEST, i < at.SPARE)


@device
def write_terms(p, vectors, number, classes, C: tl.constexpr):
    class_weight, prior, tally, temperature = vectors[0], vectors[1], vectors[2], vectors[3]
    spec = at.read_numbers(p, C)
    k = at.block(number, at.CLASS_BLOCK)
    real = k < classes
    n, _ = dof_from_raw(tl.load(p.dof + k, real, 1.0), spec, C)
    peak, peak_slope = log_peak(n, C)
    log_prior = tl.log(read_prior(prior, tally, k, real, classes, spec, C))
    peak = spec.order * peak + log_prior
    power = tl.where(real, spec.order * (n * 0.5 + C.delta), 0.0)
    if temperature is not None:
        coolness = 1 / tl.load(temperature).to(C.wide)
        peak, power = peak * coolness, power * coolness
    peak = tl.where(real, peak, LOWEST)
    rate = spec.scale * at.rest_stretch(spec, C) / n
    weight = real.to(C.wide) if class_weight is None else tl.load(class_weight + k, real, 0.0)
    terms, padded = p.terms + at.HEAD + k, at.round_up(classes, at.CLASS_BLOCK)
    tl.store(terms + at.PEAK * padded, peak)
    tl.store(terms + at.POWER * padded, power)
    tl.store(terms + at.RATE * padded, rate)
    tl.store(terms + at.PEAK_SLOPE * padded, peak_slope)
    tl.store(terms + at.WEIGHT * padded, weight * tl.exp(-spec.robustness * log_prior))
    tl.store(terms + at.SHARE * padded, weight)
    tl.store(terms + at.MEAN_INV_NORM * padded, 0.0, k >= classes)
    if C.route != "general":
        write_curves(p, number, peak, power, rate, classes, C)

    # Half-precision products cannot resolve a d below 2^-12, so the slope there need not fit.
    steepest = greatest(power / (n / (1 + spec.margin) + 1 / 4096), 0)
    tl.store(at.block_field(p, number, at.SLOPE, classes), steepest)
    extreme = (rate < LEAST_RATE) | (rate > MOST_RATE)
    if C.route != "general":
        extreme |= power * rate > MOST_SLOPE * C.dim**0.5
    tl.store(at.block_field(p, number, at.EXTREME, classes), greatest(extreme.to(C.wide), 0))
    if number == 0:
        tl.store(p.terms + tl.arange(0, at.HEAD), 0.0)
        tl.store(p.index + tl.arange(0, at.HEAD), 0)


@device
def write_curves(p, number, peak, power, rate, classes, C: tl.constexpr):
    """The terms of math/pushes.py."""
    k = at.block(number, at.CLASS_BLOCK)
    real = k < classes
    height, decay, inv_slope = pushes.curve_of(peak, power, rate)
    tl.store(at.class_field(p, k, at.MEAN_EXCESS, classes), 0.0, k >= classes)
    if C.route == "flash":
        line = pushes.line_of(height, decay, rate, inv_slope, tl.log2(inv_slope))
        tl.store(at.class_pairs(p, k, at.LINE, classes), paired(line.origin, line.tilt))
        tl.store(at.class_pairs(p, k, at.POWER_LAW, classes), paired(line.height, decay))
    else:
        tl.store(at.class_field(p, k, at.HEIGHT, classes), height)
        tl.store(at.class_field(p, k, at.DECAY, classes), decay)
        tl.store(at.class_field(p, k, at.INV_SLOPE, classes), inv_slope)
        opposite = height - (power + 1) * log1p(2 * rate, False) * (1 / LN2)
        tl.store(
            at.block_field(p, number, at.LEAST_PUSH, classes),
            least(tl.where(real, opposite, -LOWEST), 0),
        )
        tl.store(at.block_field(p, number, at.MOST_PUSH, classes), greatest(height, 0))


@device
def read_prior(prior, tally, k, real, classes, spec, C: tl.constexpr):
    if tally is not None:
        return prior_from_tally(tally, k, real, classes, C.wide)
    elif prior is None:
        return tl.full(k.shape, 1, C.wide) / (spec.total if C.tempered else 1)
    else:
        return tl.load(prior + k, real, 1.0)


@device
def write_slots(p, labels, weights, rows, batch, total, ignore_index, C: tl.constexpr):
    """Stores each slot's label and smoothed t. Returns the labels and which rows count."""
    spec = at.read_numbers(p, C)
    valid = rows < batch
    slot = tl.arange(0, C.slot_block).to(tl.int64)[None, :]
    if C.term == "best":
        label = tl.full((C.whole_rows, 1), -1, tl.int64)
        target = tl.full(label.shape, 0, C.wide)
    elif C.target == "dense":
        y, t = strongest_columns(p.dense, rows, valid, total, C)
        label = tl.where((slot == 0) & valid[:, None], y[:, None], -1)
        target = tl.where(slot == 0, t[:, None], 0.0)
    else:
        label, target = read_labels(labels, weights, rows, valid, slot, total, ignore_index, C)
    counted = valid if C.term == "best" else greatest(label, 1) >= 0

    record = p.record + rows * C.record
    drawn = tl.full(rows.shape, 0, tl.int64)
    if C.draws:
        c = draw_class(p, rows, valid, label, target, total, spec)
        drawn = least(tl.where(label == c[:, None], slot, C.given), 1)
        fresh = (slot == C.given) & (counted & (drawn == C.given))[:, None]
        label = tl.where(fresh, c[:, None], label)
        if C.target == "dense":
            t_c = tl.load(p.dense + rows * total + c, valid, 0.0).to(C.wide)
            target = tl.where(fresh, t_c[:, None], target)
    tl.store(record + at.DRAWN, drawn.to(C.wide), valid)
    tl.store(record + at.COUNTED, counted.to(C.wide), valid)
    if C.route == "stored":
        tl.store(record + at.REFERENCE, LOWEST / 2, valid)

    exists = valid[:, None] & (slot < C.slots)
    target = tl.where(label >= 0, at.smoothed(target, spec), 0.0)
    tl.store(at.slot_labels(p) + rows[:, None] * C.slots + slot, label.to(tl.int32), exists)
    copy = at.integers(at.slot_field(p, rows[:, None], slot, at.LABEL, C))
    tl.store(copy, label.to(tl.int32), exists)
    tl.store(at.slot_field(p, rows[:, None], slot, at.TARGET, C), target, exists)
    return label, counted


@device
def read_labels(labels, weights, rows, valid, slot, total, ignore_index, C: tl.constexpr):
    """Labels and t, with equal labels merged into the first. A bad label counts as ignored."""
    given = valid[:, None] & (slot < C.given)
    position = rows[:, None] * C.given + slot
    label = tl.load(labels + position, given, 0)
    given &= label != ignore_index
    good = (label >= 0) & (label < total)
    tl.device_assert(good | ~given, "target holds a label outside [0, num_classes)")
    label = tl.where(given & good, label, -1)
    if C.target == "plain":
        return label, (label >= 0).to(C.wide)
    else:
        weight = tl.load(weights + position, label >= 0, 0.0)
        target = tl.full(weight.shape, 0, C.wide)
        merged = label
        for j in range(C.given):
            same = label == add_up(tl.where(slot == j, label, 0), 1)[:, None]
            target += tl.where(same, add_up(tl.where(slot == j, weight, 0.0), 1)[:, None], 0.0)
            merged = tl.where(same & (slot > j), -1, merged)
        return merged, target


@device
def strongest_columns(dense, rows, valid, classes, C: tl.constexpr):
    """argmax t, lowest index first, and t there."""
    start = dense + rows * classes
    best = tl.full((C.whole_rows, C.whole_columns), float("-inf"), C.wide)
    found = tl.full(best.shape, 0, tl.int32)
    for first in span(0, classes, C.whole_columns, loop_unroll_factor=4):
        k = (tl.arange(0, C.whole_columns) + first)[None, :]
        inside = valid[:, None] & (k < classes)
        t = tl.load(start[:, None] + k, inside, 0.0).to(C.wide)
        better = inside & (t > best)
        found = tl.where(better, k, found)
        best = tl.where(better, t, best)
    y = least(tl.where(best == greatest(best, 1)[:, None], found, at.NO_CLASS), 1).to(tl.int64)
    return y, tl.load(start + y, valid, 0.0).to(C.wide)


@device
def draw_class(p, rows, valid, label, target, total, spec):
    """JNPL's c: any class but y = argmax t."""
    target = tl.where(label >= 0, target, 0.0)
    strongest = greatest(target, 1)
    y = least(tl.where((label >= 0) & (target == strongest[:, None]), label, at.NO_CLASS), 1)
    y = tl.where(strongest * (1 - spec.smoothing) > 0, y, 0)  # else t is flat
    uniform = tl.load(p.uniforms + 2 * rows, valid, 0.0)
    c = tl.minimum((uniform * (total - 1).to(tl.float32)).to(tl.int64), total - 2)
    return c + (c >= y).to(tl.int64)


@device
def write_features(p, rows, valid, counted, local, classes, C: tl.constexpr):
    """The unit rows, and d of the slots whose class, `local`, is held here."""
    scale = at.read_numbers(p, C).scale
    centre = centres(p.features, rows, counted, C)
    inv_norm = inverse_norms(p.features, rows, counted, centre, C)
    tl.store(p.record + rows * C.record + at.CENTRE, centre, valid)
    tl.store(p.record + rows * C.record + at.INV_NORM, inv_norm, valid)
    excess = write_units(p.unit_features, p.features, rows, valid, counted, centre, inv_norm, C)
    if C.route != "general":
        tl.store(p.record + rows * C.record + at.EXCESS, excess, valid)

    slot = tl.arange(0, C.slot_block)[None, :]
    for j in range(C.slots):
        k = add_up(tl.where(slot == j, local, 0), 1)
        held = (k >= 0) & (k < classes)
        mean_inv_norm, deficit = mean_norms(p, k, held, C)
        square = (inv_norm == 0).to(C.wide) + deficit
        for first in range(0, C.dim, C.whole_columns):
            columns = at.columns_from(first, C.whole_columns)
            x = at.load_centred(p.features, rows, held, columns, centre, C) * inv_norm[:, None]
            difference = x - at.load_rows(p.means, k, held, columns, C) * mean_inv_norm[:, None]
            square += add_up(difference * difference, 1)
        distance = tl.where(held, square * (scale * 0.5), 0.0)
        tl.store(at.slot_field(p, rows, j, at.DISTANCE, C), distance, valid)


@device
def centres(features, rows, wanted, C: tl.constexpr):
    """Each row's average. It is taken around the first entry, so that equal entries give zeros."""
    centre = tl.full(rows.shape, 0, C.wide)
    if C.centred:
        origin = tl.load(features + rows * C.dim, wanted, 0.0).to(C.wide)
        for first in range(0, C.dim, C.whole_columns):
            columns = at.columns_from(first, C.whole_columns)
            centre += add_up(at.load_centred(features, rows, wanted, columns, origin, C), 1)
        centre = origin + centre / C.dim
    return centre


@device
def mean_norms(p, k, held, C: tl.constexpr):
    """What normalises each mean, and 1 - |unit mean|^2, which is above 0 if it is short or zero."""
    shortest = at.read_numbers(p, C).shortest
    inverse = inverse_norms(p.means, k, held, tl.full(k.shape, 0, C.wide), C)
    short = (inverse == 0) | (inverse * shortest > 1)
    length = tl.where(inverse == 0, 0.0, 1 / (inverse * shortest))
    inv_norm = tl.where(short, tl.where(shortest > 0, 1 / shortest, 0.0), inverse)
    return inv_norm, tl.where(short, 1 - length * length, 0.0)


@device
def inverse_norms(matrix, rows, wanted, centre, C: tl.constexpr):
    """1 / |row| at any scale, and 0 for a zero row, which then has cos = 0 and no gradient."""
    square = tl.full(rows.shape, 0, C.wide)  # in units of the largest entry so far
    largest = tl.full(rows.shape, 1e-300 if C.wide == tl.float64 else 1e-30, C.wide)
    for first in range(0, C.dim, C.whole_columns):
        x = at.load_centred(
            matrix, rows, wanted, at.columns_from(first, C.whole_columns), centre, C
        )
        before, largest = largest, tl.maximum(largest, greatest(tl.abs(x), 1))
        shrink = 1 / largest
        x *= shrink[:, None]
        square = square * (before * shrink) * (before * shrink) + add_up(x * x, 1)
    return tl.where(square == 0, 0.0, 1 / tl.sqrt(square) / largest)


@device
def write_units(units, matrix, rows, valid, wanted, centre, inv_norm, C: tl.constexpr):
    """Returns the length that rounding has added to each row."""
    excess = tl.full(rows.shape, 0, C.wide)
    for first in range(0, C.dim, C.whole_columns):
        columns = at.columns_from(first, C.whole_columns)
        unit = at.load_centred(matrix, rows, wanted, columns, centre, C) * inv_norm[:, None]
        inside = valid[:, None] & (columns < C.pitch)
        rounded = unit.to(units.dtype.element_ty)
        tl.store(units + rows[:, None] * C.pitch + columns, rounded, inside)
        excess += add_up((rounded.to(C.wide) - unit) * unit, 1)
    return excess
