"""From the first sweep's sums and the slots to a row's posterior, as in csrc/math/posterior.h.

What belongs to a row is [R] here, and what belongs to a slot is [R, slot_block].
"""

from typing import Any, NamedTuple

import triton.language as tl

from student_ext.triton_kernels.language import add_up, constant, device, greatest
from student_ext.triton_kernels.math.elementary import LOWEST, expm1, log1p


class Slots(NamedTuple):
    present: Any
    target: Any  # t
    # What only the rank that holds the class knows. The other ranks have zeros.
    distance: Any
    z: Any
    class_weight: Any  # w prior^-q
    share: Any  # w


class Posterior(NamedTuple):
    """In the rest f = exp(z - rest.top), v = gain * f, ln p = (v or z - rest.top) - log_norm."""

    top: Any  # max z of the whole row
    leads: Any  # the slot that leads, if one does
    slot_leads: Any
    rest_leads: Any
    norm: Any
    gain: Any
    log_partition: Any
    log_norm: Any
    sum_log_p: Any
    logit: Any  # of each slot; 0 if it is absent
    moment: Any  # sums of v^(j + 1), or of p, over the rest without its leading column
    rest_count: Any  # how many columns that is


@device
def slot_weights(slots):
    return tl.where(slots.target == 0, 0.0, slots.class_weight * slots.target)  # w may be inf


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

    # The sum of f^2 (of f, under the other links), less the 1 that the top column brings.
    ratio = tl.exp(rest.top - top)
    ties = tl.where(slot_leads, rest.ties, rest.ties - 1)
    f = tl.where(leads, 0.0, tl.exp(z - top[:, None]))
    if C.bounded:
        excess = (rest.moment[1] + ties) * ratio * ratio + add_up(f * f, 1)
        norm = 1 / tl.sqrt(1 + excess)
        far_behind = rest.moment[1] < 1 / 16
    else:
        excess = (rest.moment[0] + ties) * ratio + add_up(f, 1)
        norm = 1 / (1 + excess)
        far_behind = rest.moment[0] < 1 / 4
    # The backward pass knows a leader of the rest by its f, so the runner-up must be far behind.
    rest_leads = ~slot_leads & (rest.ties == 1) & far_behind
    gain = ratio * norm
    logit = tl.where(slots.present, logit_of(z, top[:, None], norm[:, None], C), 0.0)

    rest_count = spec.total - add_up(slots.present.to(C.wide), 1)
    followers = tl.where(rest_leads, 0.0, rest.ties)
    if C.bounded:
        grown = add_up(expm1(logit, False), 1)  # the sum of expm1(v); in the rest, by Q's integral
        moment = ()
        factor = gain
        for j in tl.static_range(constant(C.moments)):
            moment += ((rest.moment[j] + followers) * factor,)
            grown += (rest.moment[j] + rest.ties) * factor * (C.q[j] / (j + 1))
            factor *= gain
        logits = (rest.moment[0] + rest.ties) * gain
        log_partition = tl.log(spec.total + grown)
        log_norm = log_partition
    else:
        moment = ((rest.moment[0] + followers) * gain,)
        logits = rest.z_sum - rest_count * top
        log_partition = log1p(excess, False)
        log_norm = log_partition + (top - rest.top)

    return Posterior(
        top=top,
        leads=leads,
        slot_leads=slot_leads,
        rest_leads=rest_leads,
        norm=norm,
        gain=gain,
        log_partition=log_partition,
        log_norm=log_norm,
        sum_log_p=logits + add_up(logit, 1) - spec.total * log_partition,
        logit=logit,
        moment=moment,
        rest_count=rest_count - rest_leads.to(C.wide),
    )
