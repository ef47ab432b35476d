"""From a row's posterior to its loss and the coefficients of its gradient, as in csrc/math/rows.h.

With logits l (v under the bounded link, else z), g_k = d(loss)/d(ln p_k) through column k's own
term, E = d(loss)/d(sum ln p) and R = sum_k g_k + K E:

    dl_k = g_k + E - R p_k        softmax:  dz_k = dl_k
                                  bounded:  dz_k = v_k (dl_k - v_k V),  V = sum_j v_j dl_j

In the rest, dz less its own g is a polynomial in f. The formulas cancel in a column that holds
nearly all the density. Such a column *leads*: as the dz sum to zero, it gets minus the others.
"""

from typing import Any, NamedTuple

import triton.language as tl

from student_ext.triton_kernels.language import add_up, constant, device, greatest
from student_ext.triton_kernels.math.bases import apl_spread, base_loss, miss_of
from student_ext.triton_kernels.math.elementary import LOWEST, at_least, log1p
from student_ext.triton_kernels.math.posterior import logit_of, slot_weights
from student_ext.triton_kernels.math.sums import DenseSums


class Gradient(NamedTuple):
    """d(row's loss)/dz."""

    slots: Any
    coefficient: Any  # of f^j in the rest
    lead_grad: Any  # in a column of the rest that leads
    boost: Any  # JNPL's addend in the rest's top column
    bound: Any  # about the largest |dz| in the rest


@device
def close_rows(post, rest, slots, dense, draw, spec, C: tl.constexpr):
    """Each row's loss and Gradient. `draw` is JNPL's: its slot, and its second uniform."""
    log_p = tl.where(slots.present, post.logit - post.log_partition[:, None], -1.0)
    value, slope = base_loss(log_p, post.sum_log_p[:, None], spec, C, False)
    weight = slot_weights(slots) * (0 if C.term == "confidence" else 1)
    loss = dense.loss + add_up(weight * (value + spec.center_weight * slots.distance), 1)
    g = weight * slope

    spread, grad, grad_v, lead_grad = dense.spread, dense.grad, dense.grad_v, dense.lead_grad
    boost = tl.full(loss.shape, 0, C.wide)
    if C.term == "apl":
        spread += apl_spread(add_up(weight * log_p, 1), post.sum_log_p, spec)
    if C.term == "jnpl":
        drawn_slot, uniform = draw
        whole = dense.weight + add_up(weight, 1)
        extra, top_g = positive_term(post, rest, slots, uniform, spec, C)
        if C.draws:
            negative, slot_g = drawn_negative(log_p, drawn_slot, C)
            extra += negative
            g += whole[:, None] * slot_g
        loss += whole * extra
        top_g *= whole
        g += tl.where(post.leads, top_g[:, None], 0.0)
        lead_grad += tl.where(post.rest_leads, top_g, 0.0)
        boost = tl.where(post.rest_leads | post.slot_leads, 0.0, top_g)
        grad += boost
        if C.bounded:
            boost *= post.gain
            grad_v += boost
    dense = DenseSums(loss, dense.weight, spread, grad, grad_v, lead_grad, dense.largest)
    return loss, differentiate(post, slots, g, log_p, dense, boost, spec, C)


@device
def drawn_negative(log_p, drawn_slot, C: tl.constexpr):
    """JNPL's term for its drawn class: the value, and the slots' g."""
    drawn = tl.arange(0, C.slot_block)[None, :] == drawn_slot[:, None]
    log_p_c = add_up(tl.where(drawn, log_p, 0.0), 1)
    p_c = tl.exp(log_p_c)
    miss = at_least(miss_of(log_p_c, False), 1e-30)
    value = -miss * tl.where(miss > 0.5, log1p(-p_c, False), tl.log(miss))
    return value, tl.where(drawn, p_c[:, None], 0.0)


@device
def positive_term(post, rest, slots, uniform, spec, C: tl.constexpr):
    """JNPL's term for the top column: the value, and that column's g."""
    second = tl.where(post.slot_leads | (rest.ties > 1), rest.top, rest.second)
    second = tl.maximum(second, greatest(tl.where(slots.present & ~post.leads, slots.z, LOWEST), 1))
    alone = logit_of(second, post.top, post.norm, C) - post.log_partition < -tl.log(spec.total)
    log_p = logit_of(post.top, post.top, post.norm, C) - post.log_partition
    p1 = tl.exp(log_p)
    p2 = p1 * p1
    p4 = p2 * p2
    g = -spec.a * (1 + p1) * (1 + p2) * (1 + p4) * (1 + p4 * p4)
    g = tl.where(alone & (uniform < p1), g, 0.0)
    return g * log_p, g


@device
def differentiate(post, slots, g, log_p, dense, boost, spec, C: tl.constexpr):
    """Turns the g, of the slots and in `dense`, into dz: the formulas at the head of this file."""
    e = dense.spread
    r = dense.grad + dense.lead_grad + spec.total * e + add_up(g, 1)
    dz = tl.where(slots.present, g + e[:, None] - r[:, None] * tl.exp(log_p), 0.0)
    if C.bounded:
        pull = r * tl.exp(-post.log_partition)  # R p = pull * Q(v)
        in_rest = dense.grad_v + e * post.moment[0]
        for j in tl.static_range(constant(C.moments)):
            in_rest -= pull * C.q[j] * post.moment[j]
        lead = post.gain * (dense.lead_grad + e - pull * tl.exp(post.gain))
        v_sum = in_rest + tl.where(post.rest_leads, lead, 0.0) + add_up(post.logit * dz, 1)
        dz = post.logit * (dz - post.logit * v_sum[:, None])
        others = in_rest - v_sum * post.moment[1]  # the sum of dz outside the leading column

        factor = post.gain * post.gain
        coefficient = (
            tl.full(e.shape, 0, C.wide),
            (e - pull * C.q[0]) * post.gain,
            (-v_sum - pull * C.q[1]) * factor,
        )
        for j in tl.static_range(2, constant(C.moments)):
            factor *= post.gain
            coefficient += (pull * -C.q[j] * factor,)
    else:
        others = dense.grad + post.rest_count * e - r * post.moment[0]
        coefficient = (e, -r * post.gain)
    others += add_up(tl.where(post.leads, 0.0, dz), 1)
    lead_grad = tl.where(post.rest_leads, -others, 0.0)

    bound = tl.abs(lead_grad) + tl.abs(boost) + dense.largest
    for j in tl.static_range(constant(C.moments + 1)):
        bound += tl.abs(coefficient[j])
    dz = tl.where(post.leads, -others[:, None], dz)
    return Gradient(dz, coefficient, lead_grad, boost, bound)
