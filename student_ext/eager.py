"""The reference: the Student loss in plain PyTorch. docs/loss.md gives the same formulas.

It runs on any device and is twice differentiable, at the price of several [B, K] tensors.
"""

from torch import Tensor

from student_ext import density, precision
from student_ext.options import Options
from student_ext.targets import Target


def student_loss(
    features: Tensor,  # [B, D]
    means: Tensor,  # [K, D]
    dof: Tensor,  # [K]
    target: Target,
    weight: Tensor | None,  # [K]
    options: Options,
) -> Tensor:
    classes, dim = means.shape
    dtype = precision.accumulator(features, means, dof)
    with precision.no_autocast(features):
        dof = dof.to(dtype)
        t = target.dense(classes, options, dtype)  # [B, K]
        d = density.distances(features.to(dtype), means.to(dtype), options.scale)  # [B, K]
        z = density.log_density(d * (1 + options.margin * t), dof, dim)
        log_p = log_posterior(z, options.form)

        terms = options.base_for(classes).loss(log_p, t) + options.center_weight * d
        losses = ((t if weight is None else weight * t) * terms).sum(1)  # [B]
        if options.regularizer is not None:
            losses = losses + options.regularizer(density.log_density(d, dof, dim), t.argmax(1))
        return target.reduce(losses, weight, options)


def log_posterior(z: Tensor, form: str) -> Tensor:
    # Neither form sees a shift of z. With the largest entry pinned to 0, its gradient is minus
    # the sum of the others, and 1 - p keeps its digits as p approaches 1.
    top = z.argmax(1, keepdim=True)
    z = (z - z.gather(1, top)).scatter(1, top, 0.0)
    f = z.exp()
    if form == "bounded":
        return (f * f.square().sum(1, keepdim=True).rsqrt()).log_softmax(1)
    return z - f.scatter(1, top, 0.0).sum(1, keepdim=True).log1p()
