"""From a row's sums to its loss and to the coefficients of its gradient, as in csrc/math/rows.h.

With logits l (v in the bounded form, z in the paper's), g_k = d(loss)/d(ln p_k) through column
k's own term, E = d(loss)/d(sum ln p) and R = sum_k g_k + K E:

    dl_k = g_k + E - R p_k        paper:    dz_k = dl_k
                                  bounded:  dz_k = v_k (dl_k - v_k V),  V = sum_j v_j dl_j

In the rest, dz less its g is a polynomial in f. Both formulas cancel in a column that holds nearly
all the density. Such a column *leads*: as the dz sum to zero, it gets minus the others.

What belongs to a row is [R] here, and what belongs to a slot is [R, slot_block].
"""

from typing import Any, NamedTuple

import triton.language as tl

from student_ext.triton_kernels.bases import apl_spread, base_loss, complement
from student_ext.triton_kernels.elementary import LOWEST, at_least, expm1, log1p
from student_ext.triton_kernels.language import add_up, constant, device, greatest
from student_ext.triton_kernels.sums import DenseSums


class Slots(NamedTuple):
    present: Any
    target: Any  # t
    # What only the rank that holds the class knows. The other ranks have zeros.
    distance: Any
    z: Any
    class_weight: Any


class Posterior(NamedTuple):
    """In the rest f = exp(z - rest.top), v = gain * f, ln p = (v or z - rest.top) - log_norm."""

    top: Any  # max z of the whole row
    leads: Any  # the slot that leads, if one does
    slot_leads: Any
    rest_leads: Any
    norm: Any
    gain: Any
    log_total: Any
    log_norm: Any
    sum_log_p: Any
    logit: Any  # of each slot; 0 if it is absent
    power: Any  # sums of v^(j + 1), or of p^(j + 1), over the rest without its leading column
    rest_count: Any  # how many columns that is


class Gradient(NamedTuple):
    """d(row's loss)/dz."""

    slots: Any
    coefficient: Any  # of f^j in the rest
    lead_grad: Any  # in a column of the rest that leads
    boost: Any  # JNPL's addend in the rest's top column
    bound: Any  # about the largest |dz| in the rest


@device
def logit_of(z, top, norm, C: tl.constexpr):
    if C.bounded:
        return tl.exp(z - top) * norm
    else:
        return z - top


@device
def settle_rows(rest, slots, spec, C: tl.constexpr):
    slot = tl.arange(0, C.slot_block)[None, :]
    z = tl.where(slots.present, slots.z, LOWEST)
    top = tl.maximum(rest.top, greatest(z, 1))
    lead_slot = greatest(tl.where(slots.present & (z >= top[:, None]), slot, -1), 1)
    leads, slot_leads = slot == lead_slot[:, None], lead_slot >= 0
    # The backward pass knows a leader of the rest by its f, so the runner-up must be far behind.
    rest_leads = ~slot_leads & (rest.ties == 1) & (rest.power[1] < 1 / 16)

    # The sum of f^2 (of f, in the paper form), less the 1 that the top column brings.
    ratio = tl.exp(rest.top - top)
    ties = tl.where(slot_leads, rest.ties, rest.ties - 1)
    f = tl.where(leads, 0.0, tl.exp(z - top[:, None]))
    if C.bounded:
        excess = (rest.power[1] + ties) * ratio * ratio + add_up(f * f, 1)
        norm = 1 / tl.sqrt(1 + excess)
    else:
        excess = (rest.power[0] + ties) * ratio + add_up(f, 1)
        norm = 1 / (1 + excess)
    gain = ratio * norm
    logit = tl.where(slots.present, logit_of(z, top[:, None], norm[:, None], C), 0.0)

    rest_count = spec.total - add_up(slots.present.to(C.wide), 1)
    followers = tl.where(rest_leads, 0.0, rest.ties)
    grown = add_up(
        expm1(logit, False), 1
    )  # the sum of expm1(v); in the rest, from the integral of Q
    power = ()
    factor = gain
    for j in tl.static_range(constant(C.powers)):
        power += ((rest.power[j] + followers) * factor,)
        grown += (rest.power[j] + rest.ties) * factor * (C.q[j] / (j + 1))
        factor *= gain
    if C.bounded:
        logits = (rest.power[0] + rest.ties) * gain
        log_total = tl.log(spec.total + grown)
        log_norm = log_total
    else:
        logits = rest.z_sum - rest_count * top
        log_total = log1p(excess, False)
        log_norm = log_total + (top - rest.top)
    sum_log_p = logits + add_up(logit, 1) - spec.total * log_total
    rest_count -= rest_leads.to(C.wide)
    return Posterior(
        top=top,
        leads=leads,
        slot_leads=slot_leads,
        rest_leads=rest_leads,
        norm=norm,
        gain=gain,
        log_total=log_total,
        log_norm=log_norm,
        sum_log_p=sum_log_p,
        logit=logit,
        power=power,
        rest_count=rest_count,
    )


@device
def close_rows(post, rest, slots, dense, draw, spec, C: tl.constexpr):
    """Each row's loss and Gradient. `draw` is JNPL's: its slot, and its second uniform."""
    log_p = tl.where(slots.present, post.logit - post.log_total[:, None], -1.0)
    value, slope = base_loss(log_p, post.sum_log_p[:, None], spec, C, False)
    weight = slots.class_weight * slots.target * (0 if C.term == "confidence" else 1)
    loss = dense.loss + add_up(weight * (value + spec.center_weight * slots.distance), 1)
    g = weight * slope

    spread, grad, grad_v, lead_grad = dense.spread, dense.grad, dense.grad_v, dense.lead_grad
    boost = tl.full(loss.shape, 0, C.wide)
    if C.term == "APL":
        spread += apl_spread(add_up(weight * log_p, 1), post.sum_log_p, spec)
    if C.term == "JNPL":
        mass = dense.mass + add_up(weight, 1)
        extra, slot_g, top_g = jnpl(post, rest, slots, log_p, draw, spec, C)
        loss += mass * extra
        g += mass[:, None] * slot_g
        lead_grad += tl.where(post.rest_leads, mass * top_g, 0.0)
        boost = tl.where(post.rest_leads, 0.0, mass * top_g)
        grad += boost
        if C.bounded:
            boost *= post.gain
            grad_v += boost
    dense = DenseSums(loss, dense.mass, spread, grad, grad_v, lead_grad, dense.peak)
    return loss, differentiate(post, slots, g, log_p, dense, boost, spec, C)


@device
def jnpl(post, rest, slots, log_p, draw, spec, C: tl.constexpr):
    """JNPL's two terms: their value, the slots' g, and the g of a top column in the rest."""
    drawn_slot, uniform = draw
    drawn = tl.arange(0, C.slot_block)[None, :] == drawn_slot[:, None]
    log_p_c = add_up(tl.where(drawn, log_p, 0.0), 1)
    p_c = tl.exp(log_p_c)
    others = at_least(complement(log_p_c, False), 1e-30)
    value = -others * tl.where(others > 0.5, log1p(-p_c, False), tl.log(others))

    second = tl.where(post.slot_leads | (rest.ties > 1), rest.top, rest.second)
    second = tl.maximum(second, greatest(tl.where(slots.present & ~post.leads, slots.z, LOWEST), 1))
    alone = logit_of(second, post.top, post.norm, C) - post.log_total < -tl.log(spec.total)
    log_p_h = logit_of(post.top, post.top, post.norm, C) - post.log_total
    p1 = tl.exp(log_p_h)
    p2 = p1 * p1
    p4 = p2 * p2
    g = -spec.a * (1 + p1) * (1 + p2) * (1 + p4) * (1 + p4 * p4)
    g = tl.where(alone & (uniform < p1), g, 0.0)
    slot_g = tl.where(drawn, p_c[:, None], 0.0) + tl.where(post.leads, g[:, None], 0.0)
    return value + g * log_p_h, slot_g, tl.where(post.slot_leads, 0.0, g)


@device
def differentiate(post, slots, g, log_p, dense, boost, spec, C: tl.constexpr):
    """Turns the g, of the slots and in `dense`, into dz: the formulas at the head of this file."""
    e = dense.spread
    r = dense.grad + dense.lead_grad + spec.total * e + add_up(g, 1)
    dz = tl.where(slots.present, g + e[:, None] - r[:, None] * tl.exp(log_p), 0.0)
    if C.bounded:
        pull = r * tl.exp(-post.log_total)  # R p = pull * Q(v)
        in_rest = dense.grad_v + e * post.power[0]
        for j in tl.static_range(constant(C.powers)):
            in_rest -= pull * C.q[j] * post.power[j]
        lead = post.gain * (dense.lead_grad + e - pull * tl.exp(post.gain))
        v_sum = in_rest + tl.where(post.rest_leads, lead, 0.0) + add_up(post.logit * dz, 1)
        dz = post.logit * (dz - post.logit * v_sum[:, None])
        others = in_rest - v_sum * post.power[1]  # the sum of dz outside the leading column

        factor = post.gain * post.gain
        coefficient = (
            tl.full(e.shape, 0, C.wide),
            (e - pull * C.q[0]) * post.gain,
            (-v_sum - pull * C.q[1]) * factor,
        )
        for j in tl.static_range(2, constant(C.powers)):
            factor *= post.gain
            coefficient += (pull * -C.q[j] * factor,)
    else:
        others = dense.grad + post.rest_count * e - r * post.power[0]
        coefficient = (e, -r * post.gain, tl.full(e.shape, 0, C.wide))
    others += add_up(tl.where(post.leads, 0.0, dz), 1)
    lead_grad = tl.where(post.rest_leads, -others, 0.0)

    bound = tl.abs(lead_grad) + tl.abs(boost) + dense.peak
    for j in tl.static_range(constant(C.powers + 1)):
        bound += tl.abs(coefficient[j])
    dz = tl.where(post.leads, -others[:, None], dz)
    return Gradient(dz, coefficient, lead_grad, boost, bound)
