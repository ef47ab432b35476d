"""The formulas of docs/loss.md, typed in as printed. In float64 they need no numerical care.

Nothing here is shared with the package, so that a mistake in `eager` cannot hide.
"""

import math

import torch
import torch.nn.functional as F

from student_ext import MixedTarget, bases, regularizers

A = -math.log(1e-4)


def unit(rows):
    norm = rows.norm(dim=-1, keepdim=True)
    return torch.where(norm > 0, rows / torch.where(norm > 0, norm, 1), 0)


def log_density(d, n, dim):
    big_l = math.log(dim)
    constant = torch.lgamma((n + big_l) / 2) - torch.lgamma(n / 2) - big_l / 2 * n.log()
    return constant - (n + big_l) / 2 * torch.log1p(d / n)


def distances(x, means, form):
    if form != "tempered":
        return (2 if form == "paper" else 1) * (1 - unit(x) @ unit(means).T)
    x = x - x.mean(-1, keepdim=True) if x.shape[-1] >= 8 else x
    return 1 - unit(x) @ (means / means.square().sum(1, keepdim=True).clamp(min=4e-4).sqrt()).T


def order(classes, dim=1):
    a = 4.25 + 0.9 * (math.log(classes) - math.log(1000)) if classes > 1000 else 4.25
    return a * (8 / math.log2(dim)) ** (4 / 3) if dim > 256 else a


def memorises(classes, dim):
    return max(1 - abs(math.log2(classes / 10)), 0) * min(max(math.log(384 / dim, 384 / 224), 0), 1)


def surprise(classes):
    q = min(0.35, 1.6 / order(classes))
    return max(1, (1 - classes**-q) / q)


def sharpness(classes, dim, form):
    if form != "tempered":
        return 1
    return max(5, math.log(classes)) * (1 - memorises(classes, dim) / 2)


def logits(x, means, n, form="tempered"):
    x, means, n = (tensor.detach().cpu().double() for tensor in (x, means, n))
    return sharpness(*means.shape, form) * log_density(distances(x, means, form), n, x.shape[-1])


def prior(counts):
    return 0.99 * (counts.double() + 1) / (counts.double() + 1).sum() + 0.01 / len(counts)


def dense(target, classes, ignore_index):
    """t, and which rows count."""
    if isinstance(target, MixedTarget):
        labels, weights = target
    elif target.is_floating_point():
        return target.double(), torch.ones(len(target), dtype=torch.bool)
    else:
        labels, weights = target[:, None], torch.ones(len(target), 1)
    live = labels != ignore_index
    return (F.one_hot(labels.long() * live, classes) * (weights.double() * live)[..., None]).sum(
        1
    ), live.any(1)


def jensen_shannon(p, pi):
    m = pi + (1 - pi) * p
    from_p = p * (p / m).log() - (1 - p) * math.log(1 - pi)
    return (-pi * m.log() + (1 - pi) * from_p) / (-(1 - pi) * math.log(1 - pi))


def jnpl(p, t, weight, uniforms, draws):
    classes, rows = p.shape[1], []
    for row, y, (pick, accept) in zip(p, t.argmax(1).tolist(), uniforms, strict=True):
        c = [k for k in range(classes) if k != y][min(int(pick * (classes - 1)), classes - 2)]
        loss = -(1 - row[c]).detach() * torch.log1p(-row[c]) if draws else 0 * row[c]
        top = row.max()
        if (row >= 1 / classes).sum() == 1 and accept < top:
            loss = loss - weight * math.prod(1 + top.item() ** 2**j for j in range(4)) * top.log()
        rows.append(loss)
    return torch.stack(rows)[:, None]


# Adding a base loss means adding a row here.
FORMULAS = {
    bases.CE: lambda base, p: -p.log(),
    bases.GCE: lambda base, p: (1 - p**base.q) / base.q,
    bases.SCE: lambda base, p: -base.alpha * p.log() + base.beta * A * (1 - p),
    bases.MAE: lambda base, p: base.scale * (1 - p),
    bases.Focal: lambda base, p: -((1 - p) ** base.gamma) * p.log(),
    bases.APL: lambda base, p: (
        base.alpha * p.log() / p.log().sum(1, keepdim=True) + base.beta * A * (1 - p)
    ),
    bases.JS: lambda base, p: jensen_shannon(p, base.pi),
}


def named(name, k, form):
    """The table of docs/loss.md: the tempered, the bounded and the paper form's weights."""
    s = surprise(k)
    table = {
        "ce": [bases.CE()] * 3,
        "gce": map(bases.GCE, [0.7 / s, 0.01 if k < 100 else 0.001, min(0.7, 1.62 / math.log(k))]),
        "sce": map(
            bases.SCE, [0.5, 0.5, 0.1 if k < 100 else 6], [s / A, k / 4 / A, 1 if k < 100 else 0.1]
        ),
        "mae": map(bases.MAE, [2 * s, k / 2, max(2, k / 10)]),
        "focal": [bases.Focal(0.5)] * 3,
        "apl": map(
            bases.APL, [k / 4, k * math.log(k) / 2, max(1, k / 10)], [1.5 * s / A, k / 4 / A, 1]
        ),
        "js": map(bases.JS, [0.1, min(0.1, 1 / k), min(0.1, 1 / k)]),
        "jnpl": map(bases.JNPL, [0.01, 0.1, 0.01]),
    }
    return list(table[name])[["tempered", "bounded", "paper"].index(form)]


def tempered(z, a, t, base, q, pi, uniforms):
    classes = z.shape[1]
    log_posterior = (a * z + pi.log()).log_softmax(1)
    log_p = ((q * log_posterior).exp() - 1) / q if q else log_posterior
    p = log_p.exp()
    if isinstance(base, bases.JNPL):
        positive = jnpl(log_posterior.exp(), t, base.weight, uniforms, draws=False)
        return 2 * surprise(classes) * (1 - p) + positive
    if isinstance(base, bases.APL):
        return base.alpha * log_p / -classes + base.beta * A * (1 - p)
    return FORMULAS[type(base)](base, p)


def regularize(regularizer, p, y):
    if isinstance(regularizer, regularizers.Confidence):
        alpha = (regularizer.threshold - p / p.gather(1, y[:, None])).clamp(min=0).detach()
        return -regularizer.weight * (alpha * p.log()).mean(1)
    first, second = p.sort(1, descending=True).values.T[:2]
    alpha = (regularizer.threshold - second / first).clamp(min=0).detach()
    return -regularizer.weight * alpha * second.log()


def loss(x, means, n, target, uniforms=None, **options):
    """`options` are the keywords of `student_loss`."""
    get, classes = options.get, len(means)
    form, smoothing = get("form", "tempered"), get("label_smoothing", 0.0)
    base, q = (
        get("base", "ce"),
        get("robustness", min(0.35, 1.6 / order(classes)) + 0.6 * memorises(*means.shape)),
    )
    center = get(
        "center_weight", 0.12 * memorises(*means.shape) * q if form == "tempered" else 0.05
    )
    base = named(base, classes, form) if isinstance(base, str) else base
    w = torch.ones(classes).double() if get("weight") is None else get("weight").double()
    t, counted = dense(target, classes, get("ignore_index", -100))
    plain = not isinstance(target, MixedTarget) and not target.is_floating_point()
    denominator = (t @ w).sum() if plain else counted.sum()
    t = (1 - smoothing) * t + smoothing / classes

    d = distances(x, means, form)
    z = log_density(d * (1 + get("margin", 0 if form == "tempered" else 0.1) * t), n, x.shape[1])
    p = (z.exp() / z.exp().norm(dim=1, keepdim=True) if form == "bounded" else z).softmax(1)
    if form == "tempered":
        pi = prior(get("counts", torch.zeros(classes)))
        terms = pi**-q * (tempered(z, order(*means.shape), t, base, q, pi, uniforms) + center * d)
    elif isinstance(base, bases.JNPL):
        terms = jnpl(p, t, base.weight, uniforms, draws=True) + center * d
    else:
        terms = FORMULAS[type(base)](base, p) + center * d
    losses = (w * t * terms).sum(1)
    if get("regularizer"):
        p = (sharpness(*means.shape, form) * log_density(d, n, x.shape[1])).softmax(1)
        losses = losses + regularize(get("regularizer"), p, t.argmax(1))
    losses = losses * counted
    if get("reduction", "mean") == "mean":
        return losses.sum() / denominator if denominator else losses.sum() * 0
    return losses.sum() if get("reduction") == "sum" else losses
