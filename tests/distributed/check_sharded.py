"""The sharded head against one process on the joined batch."""

import copy
import itertools
from unittest import mock

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.optim.swa_utils import AveragedModel

from student_ext import MixedTarget, ShardedStudentLoss, backends, bases, regularizers
from tests import cases
from tests.distributed.harness import DIM, held, part

OPTIONS = [
    {},
    *({"base": name} for name in bases.NAMES[1:]),
    {"weight": True},
    {"label_smoothing": 0.1, "weight": True, "base": "apl"},
    {"reduction": "sum", "margin": 0.4, "center_weight": 0.3},
    {"reduction": "none", "weight": True},
    {"regularizer": regularizers.Confidence(0.9), "weight": True},
    {"regularizer": regularizers.WarmupConfidence(0.9), "reduction": "none"},
    {"workspace": 1},
]
# 37 divides by no number of ranks; of three ranks, one holds none of 4 classes.
LAYOUTS = [(37, "uneven"), (4, "uneven"), (37, "empty"), (2, "even"), (150, "uneven")]


def dense(parameter):
    return parameter.grad.to_dense()


def compare(job, backend, case, split, own_target=None, **options):
    what = f"{backend}, {len(case.means)} classes, {split}, {type(case.target).__name__}, {options}"
    if options.get("weight"):
        options["weight"] = torch.linspace(0.5, 2, len(case.means))
    whole, sharded = job.heads(case, backend, **options)
    rows = job.rows(len(case.features), split)
    joined, own = (x.clone().requires_grad_() for x in (case.features, case.features[rows]))

    torch.manual_seed(0)
    want = whole(joined, case.target)
    torch.manual_seed(job.rank)  # JNPL must not depend on the ranks' seeds agreeing
    kernels = backends.kernels(backend)
    with mock.patch.object(kernels, "forward", wraps=kernels.forward) as forward:
        got = sharded(own, part(case.target, rows) if own_target is None else own_target)
    job.holds(f"{what}: the kernels did not run", forward.called)

    # The objective is the average of the ranks' own, which may weigh their losses differently.
    if want.ndim:
        upstream = cases.upstream_for(want)
        want.backward(upstream / job.size)
        got.backward(upstream[rows])
    else:
        (want * (job.size + 1) / 2).backward()
        (got * (job.rank + 1)).backward()
    job.close(f"{what}: loss", got, want[rows] if want.ndim else want)
    job.close(f"{what}: features", own.grad / job.size, joined.grad[rows])
    job.close(f"{what}: means", dense(sharded.means), dense(whole.means)[held(sharded)])
    # As one vector: a rank's share may be a single number, in which the rows all but cancel.
    dof = torch.zeros_like(whole.raw_dof)
    dof[held(sharded)] = dense(sharded.raw_dof)
    torch.distributed.all_reduce(dof)
    job.close(f"{what}: dof", dof, dense(whole.raw_dof))

    labels = case.target.labels[:, 0] if isinstance(case.target, MixedTarget) else case.target
    if "regularizer" in options:
        ranks = sharded.label_rank(own, labels[rows]), whole.label_rank(joined, labels)[rows]
        job.holds(f"{what}: label_rank", torch.equal(*ranks))


def sweep(job, backend, sample=slice(None)):
    grid = itertools.product(OPTIONS, cases.FORMS, ("plain", "mixed"))
    for at, (options, form, target) in enumerate(list(grid)[sample]):
        classes, split = LAYOUTS[at % len(LAYOUTS)]
        case = job.case(classes, target, ignored=2, seed=at)
        compare(job, backend, case, split, form=form, **options)


def native(job):
    sweep(job, "native")


def triton(job):
    # The interpreter is slow. This sample still has JNPL, smoothing and both regularisers.
    sweep(job, "triton", slice(None) if job.device.type == "cuda" else slice(3, None, 7))


def sampled(job):
    """The classes that the batch lacks are all alike, so that any draw gives the exact loss."""
    for classes, target, sparse in [
        (150, "plain", True),
        (150, "mixed", False),
        (4, "plain", True),
    ]:
        case, rows = job.case(classes, target, ignored=2), job.rows(12)
        labels = case.target if target == "plain" else case.target.labels
        absent = ~torch.isin(torch.arange(classes, device=job.device), labels)
        case.means[absent], case.dof[absent] = case.means[-1].clone(), case.dof[-1].clone()
        weight = torch.linspace(0.5, 2, classes)
        whole, sharded = job.heads(case, negatives=45, sparse=sparse, weight=weight)
        whole.counts = sharded.counts = torch.arange(classes, device=job.device) * ~absent
        joined, own = (x.clone().requires_grad_() for x in (case.features, case.features[rows]))
        want, got = whole.eval()(joined, case.target), sharded(own, part(case.target, rows))
        want.backward()
        got.backward()
        job.close("loss", got, want)
        job.close("features", own.grad / job.size, joined.grad[rows])
        job.close("means", dense(sharded.means).sum(0), dense(whole.means)[held(sharded)].sum(0))
        job.holds("a sample", dense(sharded.means).any(1).sum() <= max(45 / job.size + 1, 37))


def rivals(job):
    """Each rank scores those of its classes that are nearest to a label, wherever that is held."""
    for classes in (600, 4):
        case, rows = job.case(classes, rows=6), job.rows(6)
        whole, sharded = job.heads(case, negatives=classes // 4 + 1, workspace=1 << 14)
        sharded.find_rivals()
        sharded(case.features[rows], case.target[rows]).backward()
        job.close("gathered in pieces", sharded.gather(job.device).means, whole.means)
        if classes > 4:
            unit = torch.nn.functional.normalize(case.means)
            cos = (unit[case.target] @ unit.T).scatter(1, case.target[:, None], -2)
            nearest, scored = cos[:, held(sharded)].topk(3).indices, dense(sharded.means).any(1)
            few = scored.sum() < 160 / job.size
            job.holds("the rivals in a sample", scored[nearest].all() and few)


def odd_batches(job):
    backend = backends.fastest(job.device.type)
    compare(job, backend, job.case(37, rows=0), "even")
    compare(job, backend, job.case(37, ignored=12), "uneven")
    compare(job, backend, job.case(37).cast(torch.float64), "uneven", base="gce")

    # Mixup that fires on some ranks only: rank r has r + 1 slots, and rank 0 plain labels.
    case, rows = job.case(37, "mixed"), job.rows(12, "even")
    labels, weights = case.target
    for rank, block in enumerate(labels.chunk(job.size)):
        block[:, rank + 1 :] = -100
    weights[: 12 // job.size] = 1
    own = MixedTarget(labels[rows, : job.rank + 1], weights[rows, : job.rank + 1])
    compare(job, backend, case, "even", own if job.rank else labels[rows, 0])

    # [B, T, D] in bfloat16, which only the last rank wants a gradient for.
    case = job.case(37).cast(torch.bfloat16)
    whole, sharded = job.heads(case, reduction="none")
    joined = case.features.float().requires_grad_()
    own = case.features[rows].view(2, -1, DIM).clone().requires_grad_(job.rank == job.size - 1)
    got, want = sharded(own, case.target[rows].view(2, -1)), whole(joined, case.target)
    got.sum().backward()
    want.sum().backward()
    job.holds("bfloat16 loss", cases.error(got, want[rows].view(2, -1)) < 1e-2)
    if own.requires_grad:
        job.holds(
            "bfloat16 gradient", cases.error(own.grad.view(-1, DIM), joined.grad[rows]) < 1e-2
        )


def predictions(job):
    for (classes, split), form in zip(LAYOUTS, itertools.cycle(cases.FORMS)):
        case, rows = job.case(classes, ignored=1, rows=40), job.rows(40, split)
        whole, sharded = job.heads(case, form=form, workspace=1)
        joined, own = (case.features, case.target), (case.features[rows], case.target[rows])

        temperatures = sharded.calibrate(*own), whole.calibrate(*joined)
        job.holds(f"temperature {temperatures}", abs(temperatures[0] / temperatures[1] - 1) < 1e-4)
        sharded.temperature.copy_(whole.temperature)
        for k in (1, min(classes, 30)):
            got, want = sharded.topk(own[0], k), whole.topk(joined[0], k)
            job.close(f"topk of {classes}", got[0], want[0][rows])
            job.holds(f"topk classes of {classes}", torch.equal(got[1], want[1][rows]))
        job.close("distance", sharded.center_distance(*own), whole.center_distance(*joined)[rows])
        job.holds("rank", torch.equal(sharded.label_rank(*own), whole.label_rank(*joined)[rows]))

        sharded.init_from_features(*own)
        whole.init_from_features(*joined)
        job.close("init_from_features", sharded.means, whole.means[held(sharded)])
        job.close("their dof", sharded.dof, whole.dof[held(sharded)])
        sharded.init_from_linear(2 * case.means)
        job.close("init_from_linear", sharded.means, 2 * case.means[held(sharded)])


def construction(job):
    for device in (job.device, "meta"):
        torch.manual_seed(0)
        head = ShardedStudentLoss(
            60, DIM, "gce", form="paper", weight=torch.rand(60), device=device
        )
        if device == "meta":
            head.to_empty(device=job.device).reset_parameters()
        job.holds("a share of the classes", head.means.shape == (60 // job.size, DIM))
        whole = copy.deepcopy(head).gather()
        job.holds("gathered rows", torch.equal(whole.means[held(head)], head.means.cpu()))
        job.holds("gathered options", whole.options == head.options)
        job.holds("gathered weight", torch.equal(whole.weight, head.weight.cpu()))
        job.holds("distinct means under one seed", len(whole.means.unique(dim=0)) == 60)
        job.holds("Xavier bound", 0.95 < whole.means.abs().max() / (6 / (60 + DIM)) ** 0.5 <= 1)


def average(job):
    head = job.heads(job.case(37), form="paper")[1]
    averaged, first = AveragedModel(head), head.gather().means
    averaged.update_parameters(head)
    head.init_from_linear(3 * first)
    averaged.update_parameters(head)
    whole = averaged.module.gather()
    job.close("means", whole.means, 2 * first)
    job.holds("form", whole.form == "paper")


def traffic(job):
    """No message grows with the classes, once a GPU cuts each row's sum into the most parts."""

    def bytes_sent(classes):
        case, rows = job.case(classes), job.rows(12)
        head = job.heads(case)[1]
        with (
            mock.patch.object(dist, "all_gather", wraps=dist.all_gather) as gathers,
            mock.patch.object(dist, "reduce_scatter", wraps=dist.reduce_scatter) as scatters,
        ):
            head(case.features[rows].requires_grad_(), case.target[rows]).backward()
        calls = [call.args[1] for call in gathers.mock_calls]
        return [message.nbytes for message in calls + [c.args[0] for c in scatters.mock_calls]]

    few, many = bytes_sent(132_000), bytes_sent(200_000)
    job.holds(f"{few} bytes against {many}", few and few == many)


def bad_input(job):
    """Each is given to the last rank only, and every rank raises."""
    case, last = job.case(37), job.rank == job.size - 1
    head, x, y = job.heads(case)[1], case.features, case.target
    elsewhere = RuntimeError, f"rank {job.size - 1} was given bad input"
    for features, target, words in [
        (x[:, :5], y, "features must have shape"),
        (x, y[:3], "target must have shape"),
        (x, F.one_hot(y, 37).float(), "MixedTarget"),
    ]:
        with job.raises(*((ValueError, words) if last else elsewhere)):
            head(*((features, target) if last else (x, y)))
    if job.size > 1:
        with job.raises(TypeError, "one dtype"):
            head(x.double() if last else x, y)
    if job.device.type == "cpu":  # on a GPU it is a device-side assert, which ends the process
        for call in (head, head.label_rank, head.center_distance, head.calibrate):
            with job.raises(ValueError, "label 37"):
                call(x, y.masked_fill(y == y[0], 37) if last else y)
    with job.raises(RuntimeError, "first derivatives"):
        torch.autograd.grad(head(x, y), head.means, create_graph=True)
    with job.raises(ValueError, "37 classes"):
        head.load_state_dict({**head.state_dict(), "means": torch.ones(36, DIM)})
    for options in ({"backend": "eager"}, {"base": lambda log_p: -log_p}):
        with job.raises(RuntimeError, "native or the triton backend"):
            ShardedStudentLoss(37, DIM, device=job.device, **options)(x, y)


CHECKS = [native, triton, sampled, rivals, odd_batches, predictions]
CHECKS += [construction, average, traffic, bad_input]
