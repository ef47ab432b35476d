"""The reference: the Student loss in plain PyTorch. docs/loss.md gives the same formulas.

It runs on any device and is twice differentiable, at the price of several [B, K] tensors.
"""

import torch
from torch import Tensor

from student_ext.loss import density, precision, tempered
from student_ext.loss.classes import Classes
from student_ext.loss.options import Options
from student_ext.loss.targets import Target


def student_loss(
    features: Tensor,  # [B, D]
    classes: Classes,
    target: Target,
    options: Options,
    uniforms: Tensor | None = None,  # [B, 2], JNPL's draws
) -> Tensor:
    dtype, dim = precision.accumulator(features, classes.means, classes.dof), features.shape[1]
    base, c = options.base_for(classes.total), classes.constants(options)
    with precision.no_autocast(features):
        features = target.without_ignored(features.to(dtype), options.ignore_index)
        t = target.dense(classes.means.shape[0], options, dtype)  # [B, K]
        d = density.distances(features, classes.means.to(dtype), c)  # [B, K]
        z = density.log_density(d * (1 + c.margin * t), classes.n(options).to(dtype), dim)

        if options.form == "tempered":
            prior = classes.shares(dtype)
            posterior = log_posterior(c.order * z + prior.log())
            log_p, lift = tempered.temper(posterior, c.robustness), prior**-c.robustness
        else:
            posterior = log_p = log_posterior(z, bounded=options.form == "bounded")
            lift = t.new_ones(())
        terms = base.loss(log_p, t) + base.row_loss(posterior, t, uniforms) + c.center_weight * d
        weights = t if classes.weight is None else torch.where(t == 0, 0, classes.weight * t)
        return target.reduce((weights * lift * terms).sum(1), classes.weight, options)


def log_posterior(z: Tensor, bounded: bool = False) -> Tensor:
    # No form sees a shift of z. With the largest entry pinned to 0, its gradient is minus the sum
    # of the others, and 1 - p keeps its digits as p approaches 1.
    top = z.argmax(1, keepdim=True)
    z = (z - z.gather(1, top)).scatter(1, top, 0.0)
    f = z.exp()
    if bounded:
        return (f * f.square().sum(1, keepdim=True).rsqrt()).log_softmax(1)
    return z - f.scatter(1, top, 0.0).sum(1, keepdim=True).log1p()
