"""The routes "flash" and "stored", at the edges of their range."""

import pytest
import torch

pytest.importorskip("triton")

from student_ext import StudentLoss, bases
from student_ext.backends import passes
from student_ext.loss import tempered
from student_ext.triton_kernels import plan, tuning
from student_ext.triton_kernels.backward import flash
from tests import oracle
from tests.cases import check, error, expect, make_case, run

pytestmark = [
    pytest.mark.parametrize(
        "engine", ["triton-cuda" if torch.cuda.is_available() else "triton-cpu"], indirect=True
    ),
    pytest.mark.parametrize("dim", [40, 264], ids=["flash", "stored"]),
    pytest.mark.usefixtures("by_this_route"),
]
BF16 = torch.bfloat16
NO_CENTER = {"center_weight": 0.0}  # its gradient would hide a tiny one


@pytest.fixture
def by_this_route(monkeypatch, dim):
    routes, launch = set(), plan.Plan.launch
    monkeypatch.setattr(
        plan.Plan, "launch", lambda own, *a, **k: routes.add(own.route) or launch(own, *a, **k)
    )
    plan.planned.cache_clear()
    yield
    plan.planned.cache_clear()
    assert routes == {"flash" if dim == 40 else "stored"}


@pytest.fixture
def steep(monkeypatch):
    """The order of a head with a hundred million classes."""
    for module in (tempered, oracle):
        monkeypatch.setattr(module, "order", lambda *sizes: 16.0)
    monkeypatch.setattr(tempered, "flattening", lambda dim: 1.0)  # the oracle's order includes it


def test_each_base_loss_of_the_labels_probability(engine, dim):
    case = make_case(dim=dim, target="mixed", ignored=1).cast(BF16)
    for base in set(bases.NAMES) - {"jnpl"}:
        check(engine, case, base=base, margin=0.3, center_weight=0.1, weight=torch.rand(21) + 0.5)


@pytest.mark.parametrize("workspace", [1, 1 << 28], ids=["one part, in chunks", "kept"])
def test_several_large_blocks(engine, monkeypatch, dim, workspace):
    monkeypatch.setattr(tuning, "chip_of", lambda device: tuning.Chip(1 if dim > 40 else 4, True))
    case = make_case(rows=130, classes=270, dim=dim, ignored=1).cast(BF16)
    check(engine, case, workspace=workspace, reduction="none")


def test_few_classes_and_many_rows(engine, monkeypatch, dim):
    monkeypatch.setattr(flash, "SHORTEST_SPLIT", 64)
    check(engine, make_case(rows=140, classes=3, dim=dim).cast(BF16, BF16))


@pytest.mark.parametrize("n", [0.01, 0.5, 30.0, 1e4])
@pytest.mark.parametrize("spread", [0.8, 0.05])
def test_any_dof_at_a_high_order(engine, steep, dim, n, spread):
    case = make_case(rows=6, dim=dim, spread=spread, wrong=1)
    case = case.but(dof=n * (1 + case.dof / 4)).cast(BF16)
    check(engine, case, robustness=0.1 if n < 0.5 else 0.5, **NO_CENTER)


def test_dof_of_all_sizes_in_one_head(engine, steep, dim):
    case = make_case(rows=12, classes=300, dim=dim, spread=0.3, wrong=0.5)
    dof = torch.cat([torch.full((256,), 0.6), torch.logspace(-2, 4, 44)])
    case.features[0] = case.means[256] + 0.3 * case.means[0]
    check(engine, case.but(dof=dof).cast(BF16), robustness=0.0, **NO_CENTER)


@pytest.mark.parametrize("robustness", [0.0, 1.0])
def test_each_class_keeps_its_digits_however_rare(engine, monkeypatch, dim, robustness):
    prior = torch.logspace(0, -9, 21, dtype=torch.float64) * 0.6
    monkeypatch.setattr(oracle, "prior", lambda counts: prior)
    inputs_of = passes.inputs_of

    def with_prior(*call):
        inputs = inputs_of(*call)
        return inputs._replace(prior=prior.to(inputs.dof), tally=None)

    monkeypatch.setattr(passes, "inputs_of", with_prior)
    case = make_case(rows=12, dim=dim, wrong=0.5)
    case = case.but(dof=case.dof + 0.4).cast(BF16)
    options = {"robustness": robustness} | NO_CENTER
    got, want = check(engine, case, **options), expect(case, **options)
    assert max(map(error, got.means, want.means)) < 1e-2


def test_a_new_heads_short_means(engine, dim):
    case = make_case(dim=dim)
    check(engine, case.but(means=1e-4 * oracle.unit(case.means)).cast(BF16), **NO_CENTER)


@pytest.mark.parametrize("only", range(3), ids=["features", "means", "dof"])
def test_frozen_inputs_and_a_second_backward_pass(engine, dim, only):
    case = make_case(dim=dim).cast(BF16).to(engine.device)
    head = StudentLoss(21, dim, backend="triton", device=engine.device)
    head.means.data = case.means
    leaves = [case.features.requires_grad_(), head.means, head.raw_dof]
    want = torch.autograd.grad(head(case.features, case.target), leaves)[only]
    for index, leaf in enumerate(leaves):
        leaf.requires_grad_(index == only)
    loss = head(case.features, case.target)
    for _ in range(2):
        assert torch.equal(torch.autograd.grad(loss, leaves[only], retain_graph=True)[0], want)
    with torch.no_grad():
        assert torch.equal(head(case.features, case.target), loss)


def test_one_compiled_graph_serves_any_batch(engine, dim):
    head, graphs = StudentLoss(21, dim, backend="triton", device=engine.device), []
    torch.compiler.reset()
    compiled = torch.compile(head, backend=lambda graph, _: graphs.append(graph) or graph)
    for rows in (5, 300):
        case = make_case(rows=rows, dim=dim).cast(BF16).to(engine.device)
        for tensor in (case.features, case.target):
            torch._dynamo.mark_dynamic(tensor, 0)
        got, want = (
            torch.autograd.grad(call(case.features, case.target), head.means)[0]
            for call in (compiled, head)
        )
        assert torch.equal(got, want)
    assert len(graphs) == 1


@pytest.mark.parametrize("where", ["features", "means", "dof"])
def test_nan_reaches_the_loss_except_from_an_ignored_row(engine, dim, where):
    case = make_case(rows=3, dim=dim, ignored=1).cast(BF16)
    case.features[0] = torch.nan
    assert all(value.isfinite().all() for value in run(engine, case))
    index = 1 if where == "features" else next(k for k in range(21) if k not in case.target)
    getattr(case, where)[index] = torch.nan
    got = run(engine, case)
    assert got.loss.isnan() and got.features.isnan().any()
