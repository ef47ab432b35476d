"""The first launch: class terms, unit means, and each row's slots and unit features."""

import triton
import triton.language as tl

from student_ext.triton_kernels import problem as at
from student_ext.triton_kernels.density import dof_from_raw, inverse_norm, log_peak
from student_ext.triton_kernels.elementary import LOWEST
from student_ext.triton_kernels.language import add_up, device, greatest, least, span


@triton.jit(do_not_specialize=["batch", "classes", "offset", "total", "ignore_index"])
def prepare(p, batch, classes, offset, total, ignore_index, C: tl.constexpr):
    """Programs take, in this order, a block of rows, of class terms, or of means."""
    program = tl.program_id(0).to(tl.int64)
    padded = at.round_up(classes, at.CLASS_BLOCK)
    row_programs = at.round_up(batch, C.whole_rows) // C.whole_rows
    term_programs = padded // at.CLASS_BLOCK
    if program < row_programs:
        rows = at.block(program, C.whole_rows)
        label, counted = write_slots(p, rows, batch, total, ignore_index, C)
        write_features(p, rows, rows < batch, counted, label - offset, classes, C)
    elif program < row_programs + term_programs:
        write_terms(p, program - row_programs, classes, padded, C)
    else:
        k = at.block(program - row_programs - term_programs, C.whole_rows)
        inv_norm = inverse_norms(p.means, k, k < classes, C)
        tl.store(p.terms + at.HEAD + at.MEAN_INV_NORM * padded + k, inv_norm, k < classes)
        write_units(p.unit_means, p.means, k, k < classes, k < classes, inv_norm, C)


@device
def write_terms(p, number, classes, padded, C: tl.constexpr):
    spec = at.read_numbers(p, C)
    k = at.block(number, at.CLASS_BLOCK)
    real = k < classes
    n, _ = dof_from_raw(tl.load(p.dof + k, real, 1.0), C)
    peak, peak_slope = log_peak(n, C)
    power = tl.where(real, n * 0.5 + C.delta, 0.0)
    inv_dof = 1 / n
    weight = real.to(C.wide) if p.class_weight is None else tl.load(p.class_weight + k, real, 0.0)
    terms = p.terms + at.HEAD + k
    tl.store(terms + at.PEAK * padded, tl.where(real, peak, LOWEST))
    tl.store(terms + at.POWER * padded, power)
    tl.store(terms + at.RATE * padded, inv_dof * (spec.scale * at.rest_stretch(spec, C)))
    tl.store(terms + at.PEAK_SLOPE * padded, peak_slope)
    tl.store(terms + at.WEIGHT * padded, weight)
    tl.store(terms + at.INV_DOF * padded, inv_dof)
    tl.store(terms + at.MEAN_INV_NORM * padded, 0.0, k >= classes)

    # Half-precision products cannot resolve a d below 2^-12, so the slope there need not fit.
    steepest = greatest(power / (n / (1 + spec.margin) + 1 / 4096), 0)
    tl.store(p.terms + at.HEAD + at.CLASS_FIELDS * padded + number, steepest)
    if number == 0:
        tl.store(p.terms + tl.arange(0, at.HEAD), 0.0)
        tl.store(p.index + tl.arange(0, at.HEAD), 0)


@device
def write_slots(p, rows, batch, total, ignore_index, C: tl.constexpr):
    """Stores each slot's label and smoothed t. Returns the labels and which rows count."""
    spec = at.read_numbers(p, C)
    valid = rows < batch
    slot = tl.arange(0, C.slot_block).to(tl.int64)[None, :]
    if C.target == "dense":
        y, t = strongest_columns(p.weights, rows, valid, total, C)
        label = tl.where((slot == 0) & valid[:, None], y[:, None], -1)
        target = tl.where(slot == 0, t[:, None], 0.0)
    else:
        label, target = read_labels(p, rows, valid, slot, total, ignore_index, C)
    counted = greatest(label, 1) >= 0

    record = p.record + rows * C.record
    drawn = tl.full(rows.shape, 0, tl.int64)
    if C.term == "JNPL":
        c = draw_class(p, rows, valid, label, target, total, spec)
        drawn = least(tl.where(label == c[:, None], slot, C.given), 1)
        fresh = (slot == C.given) & (counted & (drawn == C.given))[:, None]
        label = tl.where(fresh, c[:, None], label)
        if C.target == "dense":
            t_c = tl.load(p.weights + rows * total + c, valid, 0.0).to(C.wide)
            target = tl.where(fresh, t_c[:, None], target)
    tl.store(record + at.DRAWN, drawn.to(C.wide), valid)
    tl.store(record + at.COUNTED, counted.to(C.wide), valid)

    exists = valid[:, None] & (slot < C.slots)
    target = tl.where(label >= 0, at.smoothed(target, spec), 0.0)
    tl.store(at.slot_labels(p) + rows[:, None] * C.slots + slot, label.to(tl.int32), exists)
    tl.store(at.slot_field(p, rows[:, None], slot, at.TARGET, C), target, exists)
    return label, counted


@device
def read_labels(p, rows, valid, slot, total, ignore_index, C: tl.constexpr):
    """Labels and t, with equal labels merged into the first. A bad label counts as ignored."""
    given = valid[:, None] & (slot < C.given)
    position = rows[:, None] * C.given + slot
    label = tl.load(p.labels + position, given, 0)
    given &= label != ignore_index
    good = (label >= 0) & (label < total)
    tl.device_assert(good | ~given, "target holds a label outside [0, num_classes)")
    label = tl.where(given & good, label, -1)
    if C.target == "plain":
        return label, (label >= 0).to(C.wide)
    else:
        weight = tl.load(p.weights + position, label >= 0, 0.0)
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
    inv_norm = inverse_norms(p.features, rows, counted, C)
    tl.store(p.record + rows * C.record + at.INV_NORM, inv_norm, valid)
    write_units(p.unit_features, p.features, rows, valid, counted, inv_norm, C)

    slot = tl.arange(0, C.slot_block)[None, :]
    for j in range(C.slots):
        k = add_up(tl.where(slot == j, local, 0), 1)
        held = (k >= 0) & (k < classes)
        mean_inv_norm = inverse_norms(p.means, k, held, C)
        square = (inv_norm == 0).to(C.wide) + (mean_inv_norm == 0).to(C.wide)
        for first in range(0, C.dim, C.whole_columns):
            columns = at.columns_from(first, C.whole_columns)
            x = at.load_rows(p.features, rows, held, columns, C) * inv_norm[:, None]
            difference = x - at.load_rows(p.means, k, held, columns, C) * mean_inv_norm[:, None]
            square += add_up(difference * difference, 1)
        distance = tl.where(held, square * (scale * 0.5), 0.0)
        tl.store(at.slot_field(p, rows, j, at.DISTANCE, C), distance, valid)


@device
def inverse_norms(matrix, rows, wanted, C: tl.constexpr):
    square = tl.full(rows.shape, 0, C.wide)
    for first in range(0, C.dim, C.whole_columns):
        x = at.load_rows(matrix, rows, wanted, at.columns_from(first, C.whole_columns), C)
        square += add_up(x * x, 1)
    return inverse_norm(square)


@device
def write_units(units, matrix, rows, valid, wanted, inv_norm, C: tl.constexpr):
    for first in range(0, C.dim, C.whole_columns):
        columns = at.columns_from(first, C.whole_columns)
        unit = at.load_rows(matrix, rows, wanted, columns, C) * inv_norm[:, None]
        inside = valid[:, None] & (columns < C.pitch)
        tl.store(units + rows[:, None] * C.pitch + columns, unit.to(units.dtype.element_ty), inside)
