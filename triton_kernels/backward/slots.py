"""The slots' share of the gradients of the means and of n, summed by class in a fixed order.

With c = upstream * PULL, a slot gives its mean c ((mu - x) - (1 - cos) mu) / |mu|. A short
mean gets -c x over the shortest length.

The slots are listed by class. A class belongs to the program that has its first slot. In a long
list that program goes no further than the end of its *run* of RUN places. An earlier launch has
summed, for each run, the slots of the class that the run starts with.
"""

import triton
import triton.language as tl

from student_ext.triton_kernels import problem as at
from student_ext.triton_kernels.backward.tile import shared_upstream
from student_ext.triton_kernels.language import add_up, constant, device, greatest, store_rounded
from student_ext.triton_kernels.launch import ceil_div
from student_ext.triton_kernels.math.density import dof_from_raw
from student_ext.triton_kernels.plan import HEAD, Plan
from student_ext.triton_kernels.problem import Gradients, Problem

SLOTS, COLUMNS = constant(16), constant(128)  # a program's block
RUN = constant(256)


def programs_across(plan: Plan, g: Gradients) -> int:
    """How many programs share a block of slots. It is 0 if neither gradient is needed."""
    return int(g.dof is not None) if g.means is None else ceil_div(plan.dim, int(COLUMNS))


def sum_runs(plan: Plan, p: Problem, g: Gradients) -> Gradients:
    """`g` with the list of slots and the sums of its runs, for more slots than `close` sorts."""
    slots = plan.batch * plan.slots
    runs, by_class = ceil_div(slots, int(RUN)), p.index[HEAD : HEAD + slots].argsort(stable=True)
    g = g._replace(by_class=by_class, runs=p.record.new_empty(runs, plan.dim + 1))
    plan.launch(sum_runs_kernel, runs * programs_across(plan, g), None, p, g, num_warps=8)
    return g


@triton.jit(do_not_specialize=["batch", "classes", "offset"])
def sum_runs_kernel(p, g, batch, classes, offset, C: tl.constexpr):
    """Fills g.runs, [runs, D + 1], whose last column is for n."""
    batch = batch.to(tl.int64)
    run, columns, is_first = own_block(g, tl.program_id(0).to(tl.int64), C)
    _, k = listed(p, g, run * RUN, batch, offset, C)
    mean_total = tl.full((SLOTS, COLUMNS), 0, C.wide)
    dof_total = tl.full((SLOTS,), 0, C.wide)
    for first in range(0, RUN, SLOTS):
        slot, theirs = listed(p, g, at.block(0, SLOTS) + (run * RUN + first), batch, offset, C)
        held = (theirs == k) & (k >= 0) & (k < classes)
        mean_share, dof_share = shares(p, g, slot, theirs, held, columns, classes, C)
        mean_total += mean_share
        dof_total += dof_share
    out = g.runs + run * (C.dim + 1)
    tl.store(out + columns, add_up(mean_total, 0)[None, :], columns < C.dim)
    tl.store(out + C.dim, add_up(dof_total, 0), is_first)


@device
def add_slots(p, g, program, batch, classes, offset, C: tl.constexpr):
    number, columns, is_first = own_block(g, program, C)
    places = at.block(number, SLOTS)
    slot, k = listed(p, g, places, batch, offset, C)
    _, before = listed(p, g, places - 1, batch, offset, C)
    owned = (k >= 0) & (k < classes) & (k != before)
    last = greatest(tl.where(owned, k, -1), 0)

    mean_total = tl.full((SLOTS, COLUMNS), 0, C.wide)
    dof_total = tl.full((SLOTS,), 0, C.wide)
    next_run = number * SLOTS // RUN + 1
    theirs = k
    going = last >= 0
    while going:
        held = (theirs >= 0) & (theirs <= last)
        member = owned[:, None] & (k[:, None] == theirs[None, :])
        mean_share, dof_share = shares(p, g, slot, theirs, held, columns, classes, C)
        if g.dof is not None:
            dof_total += add_up(tl.where(member, dof_share[None, :], 0.0), 1)
        if g.means is not None:
            ones = member.to(C.wide)
            mean_total = tl.dot(
                ones, mean_share, mean_total, input_precision=C.precision, out_dtype=C.wide
            )
        places += SLOTS
        slot, theirs = listed(p, g, places, batch, offset, C)
        more = theirs == last
        if g.runs is not None:
            more &= places < next_run * RUN
        going = greatest(more.to(tl.int32), 0) > 0

    if g.runs is not None:
        mean_rest, dof_rest = later_runs(p, g, next_run, last, columns, batch, offset, C)
        mean_total += tl.where((k == last)[:, None], mean_rest[None, :], 0.0)
        dof_total += tl.where(k == last, dof_rest, 0.0)
    if g.means is not None:
        mean_total += at.load_rows(g.means, k, owned, columns, C)
        tl.debug_barrier()  # another thread may be the one that read an entry
        exists = owned[:, None] & (columns < C.dim)
        store_rounded(g.means + k[:, None] * C.dim + columns, mean_total, exists)
    if g.dof is not None:
        owned &= is_first
        dof_total = tl.load(g.dof + k, owned, 0.0) + dof_total * raw_slope(p, k, owned, C)
        tl.debug_barrier()
        tl.store(g.dof + k, dof_total, owned)


@device
def later_runs(p, g, first, k, columns, batch, offset, C: tl.constexpr):
    """The sums of the runs, from `first` on, that start with class k."""
    mean_total = tl.full((SLOTS, COLUMNS), 0, C.wide)
    dof_total = tl.full((SLOTS,), 0, C.wide)
    runs = at.block(0, SLOTS) + first
    going = k >= 0
    while going:
        _, theirs = listed(p, g, runs * RUN, batch, offset, C)
        sums, same = g.runs + runs * (C.dim + 1), theirs == k
        mean_total += tl.load(sums[:, None] + columns, same[:, None] & (columns < C.dim), 0.0)
        dof_total += tl.load(sums + C.dim, same, 0.0)
        runs += SLOTS
        going = greatest((~same).to(tl.int32), 0) == 0
    return add_up(mean_total, 0), add_up(dof_total, 0)


@device
def own_block(g, program, C: tl.constexpr):
    """The number of a program's slots, its columns, and whether those are the first."""
    ACROSS: tl.constexpr = (C.dim + COLUMNS - 1) // COLUMNS if g.means is not None else 1
    return program // ACROSS, at.block(program % ACROSS, COLUMNS)[None, :], program % ACROSS == 0


@device
def listed(p, g, places, batch, offset, C: tl.constexpr):
    """The slots at `places` of the list, and their classes as counted on this rank."""
    by_class = at.slot_order(p, batch, C) if g.by_class is None else g.by_class
    exists = (places >= 0) & (places < batch * C.slots)
    slot = tl.load(by_class + places, exists, 0).to(tl.int64)
    return slot, tl.load(at.slot_labels(p) + slot, exists, -1).to(tl.int64) - offset


@device
def shares(p, g, slot, k, held, columns, classes, C: tl.constexpr):
    """What the slots give to their means and to their n; 0 where that is not needed."""
    rows, j = slot // C.slots, slot % C.slots
    upstream = upstream_of(p, g, rows, held, C)
    mean_share, dof_share = 0.0, 0.0
    if g.dof is not None:
        dof_share = tl.load(at.slot_field(p, rows, j, at.DOF_GRAD, C), held, 0.0) * upstream
    if g.means is not None:
        scale = at.read_numbers(p, C).scale
        inv_norm = tl.load(at.class_field(p, k, at.MEAN_INV_NORM, classes), held, 0.0)
        short = tl.load(at.class_field(p, k, at.SHORT, classes), held, 0.0) != 0
        gap = tl.load(at.slot_field(p, rows, j, at.DISTANCE, C), held, 0.0) / scale
        pull = tl.load(at.slot_field(p, rows, j, at.PULL, C), held, 0.0) * upstream * inv_norm
        mu = at.load_rows(p.means, k, held, columns, C) * inv_norm[:, None]
        x = at.unit_features(p, rows, held, columns, C)
        mean_share = pull[:, None] * tl.where(short[:, None], -x, (mu - x) - gap[:, None] * mu)
    return mean_share, dof_share


@device
def upstream_of(p, g, rows, wanted, C: tl.constexpr):
    if C.reduction == "none":
        return tl.load(g.upstream + rows, wanted, 0.0)
    else:
        return tl.where(wanted, shared_upstream(p, g, C), 0.0)


@device
def raw_slope(p, k, held, C: tl.constexpr):
    """What turns a class's sum of dz * dof_slope into the gradient of p.dof."""
    spec = at.read_numbers(p, C)
    _, slope = dof_from_raw(tl.load(p.dof + k, held, 1.0), spec, C)
    return slope * spec.order
