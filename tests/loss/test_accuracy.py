"""Every backend against float64."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from student_ext import MixedTarget, bases, regularizers, student_loss
from student_ext.loss import precision
from tests import oracle
from tests.cases import FORMS, TARGETS, Case, check, error, expect, make_case, run

TAIL = torch.arange(21).flip(0) ** 4  # counts from 160,000 down to 0
LEAST_DOF = {"bounded": 0.1, "paper": 0.1, "tempered": 0.5}

every_base = pytest.mark.parametrize("base", bases.NAMES)
every_form = pytest.mark.parametrize("form", FORMS)
every_target = pytest.mark.parametrize("target", TARGETS)


@every_base
@every_form
def test_every_base_form_and_target(engine, base, form):
    options = {"base": base, "form": form} | ({"counts": TAIL} if form == "tempered" else {})
    check(engine, make_case(), **options)
    options["weight"] = torch.rand(21) + 0.5
    check(engine, make_case(target="dense"), margin=0.5, **options)
    check(engine, make_case(target="mixed", ignored=1), label_smoothing=0.1, **options)


@every_form
@every_target
@pytest.mark.parametrize("dtype", [torch.float64, torch.float16, torch.bfloat16], ids=str)
def test_dtypes(engine, form, target, dtype):
    got = check(engine, make_case(dim=64, target=target).cast(dtype), form=form, base="apl")
    assert got.loss.dtype == (torch.float64 if dtype == torch.float64 else torch.float32)
    assert got.features.dtype == dtype


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_a_head_in_half_precision(engine, dtype):
    got = check(engine, make_case(rows=60, classes=5, dim=64).cast(dtype, dtype))
    assert (got.loss.dtype, got.means.dtype, got.dof.dtype) == (torch.float32, dtype, dtype)


@every_form
@pytest.mark.parametrize("wrong", [0.0, 1.0], ids=["own mean", "another mean"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
def test_features_next_to_a_mean(engine, form, wrong, dtype):
    # With few classes, a large D and the starting n, one column holds all but 1e-4 of the density.
    spread = 0.01 if dtype == torch.float32 else 0.05
    case = make_case(rows=4, classes=10, dim=1024, spread=spread, wrong=wrong)
    # The tempered gradient is so small here that float16 holds it only under loss scaling.
    scaled = {"weight": torch.full((10,), 1e6), "reduction": "sum"} if form == "tempered" else {}
    check(engine, case.but(dof=torch.full((10,), LEAST_DOF[form])).cast(dtype), form=form, **scaled)


@every_base
@pytest.mark.parametrize("form", ["paper", "tempered"])
def test_as_the_labelled_probability_approaches_one(engine, base, form):
    case = make_case(rows=4, classes=2, dim=512, spread=0.01, wrong=0)
    options = {"base": base, "form": form, "center_weight": 0.0}
    check(engine, case.but(dof=torch.full((2,), LEAST_DOF[form])), **options)
    exactly = case.but(features=case.means[case.target], dof=torch.full((2,), 1e-6))
    assert all(value.isfinite().all() for value in run(engine, exactly, **options))


@every_form
@pytest.mark.parametrize("n", [0.01, 64.0, 1000.0, 10000.0])
def test_small_and_large_dof(engine, form, n):
    case = make_case(dim=128)
    check(engine, case.but(dof=n * (1 - case.dof / 4)), form=form)


@every_target
@pytest.mark.parametrize("robustness", [0.0, 0.3, 1.0])
def test_any_robustness(engine, target, robustness):
    options = {"robustness": robustness, "counts": TAIL, "center_weight": 0.1, "margin": 0.2}
    check(engine, make_case(target=target), base="sce", **options)


def test_no_robustness_is_cross_entropy(engine):
    case = make_case()
    z = oracle.log_density(oracle.distances(*case.leaves()[:2], "tempered"), case.dof, 24)
    want = torch.nn.functional.cross_entropy(oracle.order(21) * z, case.target)
    assert error(run(engine, case, robustness=0).loss, want) < 1e-5


@every_target
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_means_on_both_sides_of_the_shortest_length(engine, target, dtype):
    case = make_case(rows=30, dim=64, target=target)
    lengths = torch.logspace(-2.9, -1.3, 21)[:, None]
    for factor in (1, 0.01):  # the second is as short as a new head's
        means = oracle.unit(case.means) * lengths * factor
        check(engine, case.but(means=means).cast(dtype), center_weight=0.1)


@pytest.mark.parametrize("dim", [7, 8, 200])
def test_features_that_share_an_offset(engine, dim):
    case = make_case(dim=dim)
    case.features[0] = 0.3  # nothing is left of this row once it is centred
    got = run(engine, case.but(features=case.features + 5))
    if dim >= 8:
        assert not got.features[0].any()
        case.features[0] = -5
    assert max(map(error, got, expect(case.but(features=case.features + 5)))) < 1e-4


def test_huge_dof_reaches_the_gaussian_limit(engine):
    case = make_case().but(dof=torch.full((21,), 1e8))
    got = run(engine, case, form="paper", margin=0.0, center_weight=0.0)
    cos = torch.cosine_similarity(case.features[:, None], case.means, dim=2)
    assert error(got.loss, torch.nn.functional.cross_entropy(cos, case.target)) < 1e-5
    assert all(value.isfinite().all() for value in got)


@every_target
@pytest.mark.parametrize("reduction", ["none", "sum", "mean"])
def test_reductions_with_weights_and_ignored_rows(engine, target, reduction):
    case = make_case(target=target, ignored=2)
    check(engine, case, reduction=reduction, weight=torch.rand(21), label_smoothing=0.2)


@every_form
def test_jnpl_with_its_positive_term(engine, form):
    case = make_case(rows=40, classes=3, spread=0.5)
    with_it = check(engine, case, base=bases.JNPL(1.0), form=form)
    assert (
        error(with_it.features, run(engine, case, base=bases.JNPL(0.0), form=form).features) > 0.05
    )
    # A flat density: the top class passes 1 / K without holding most of the mass.
    flat = make_case(rows=40, classes=3, spread=0.5, target="mixed").but(dof=torch.full((3,), 50.0))
    check(engine, flat, base=bases.JNPL(1.0), form=form)


@every_form
@every_target
@pytest.mark.parametrize("kind", [regularizers.Confidence, regularizers.WarmupConfidence])
def test_regularizers(engine, form, target, kind):
    case = make_case(target=target, ignored=1, spread=0.4)
    options = {"form": form, "weight": torch.rand(21) + 0.5, "label_smoothing": 0.1}
    got = check(engine, case, regularizer=kind(0.3, 5.0), **options)
    assert error(got.features, run(engine, case, **options).features) > 0.05


@pytest.mark.parametrize("workspace", [1, 30_000, 1 << 28])
@pytest.mark.parametrize(("target", "base"), [("mixed", "jnpl"), ("dense", "apl")])
def test_any_workspace(fused, workspace, target, base):
    case = make_case(rows=20, classes=150 if fused.interpreted else 700, target=target)
    check(fused, case, base=base, workspace=workspace)


@every_form
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_many_classes(engine, form, dtype):
    case = make_case(rows=8, classes=1500 if engine.interpreted else 50_000, dim=32)
    check(engine, case.cast(dtype), form=form)


@every_form
@pytest.mark.parametrize("base", ["ce", "apl"])
@pytest.mark.parametrize(("n", "spread"), [(0.01, 0.8), (0.1, 0.01), (7.9, 0.8)])
@pytest.mark.parametrize("engine", ["native-cpu"], indirect=True)
def test_the_cpus_plain_strips(engine, form, base, n, spread):
    # They take 64 classes and more, with n up to 8.
    case = make_case(rows=20, classes=330, dim=512, target="mixed", spread=spread, ignored=1)
    case = case.but(dof=torch.full((330,), n))
    case.means[7] = case.means[8] = case.features[5]  # a tie at the top
    counts = {"counts": torch.arange(330) ** 2} if form == "tempered" else {}
    check(engine, case, base=base, form=form, **counts)
    case.means[300, 0] = torch.nan
    assert run(engine, case, base=base, form=form).loss.isnan()


@every_form
@pytest.mark.parametrize(("spread", "wrong"), [(0.8, 0.3), (0.05, 0.0), (0.05, 1.0)])
@pytest.mark.parametrize("engine", ["native-cpu"], indirect=True)
def test_bf16_products_on_the_cpu(engine, monkeypatch, form, spread, wrong):
    case = make_case(rows=16, classes=300, dim=128, spread=spread, wrong=wrong)
    monkeypatch.setattr(precision, "cpu_has_bf16", lambda: True)
    with torch.autocast("cpu", torch.bfloat16), torch.profiler.profile(record_shapes=True) as trace:
        check(engine, case, 3e-2, form=form, workspace=200_000)
    events = trace.profiler.kineto_results.events()
    assert any(e.name() == "aten::mm" and "c10::BFloat16" in e.dtypes() for e in events)


def test_the_three_kinds_of_target_agree(engine):
    case = make_case()
    labels = case.target[:, None].expand(-1, 2)
    split = MixedTarget(labels, torch.tensor([0.25, 0.75]).expand(9, 2))
    dense = torch.nn.functional.one_hot(case.target, 21).float()
    want = run(engine, case, base="sce")
    for target in (split, dense):
        got = run(engine, case.but(target=target), base="sce")
        assert max(map(error, got, want)) < 1e-5


AUTHORS = {
    "ce": bases.CE(),
    "gce": bases.GCE(0.01),
    "sce": bases.SCE(6, 0.1),
    "mae": bases.MAE(2),
    "apl": bases.APL(1, 10),
    "js": bases.JS(0.1),
}


@pytest.mark.parametrize("base", AUTHORS)
def test_the_authors_vectors(engine, shared_data, base):
    stored = {k: torch.tensor(v) for k, v in np.load(shared_data("authors_vectors.npz")).items()}
    names = {key.split("/")[0] for key in stored}
    assert len(names) == 3
    for name in names:
        case = Case(*(stored[f"{name}/{key}"] for key in ("features", "means", "dof", "target")))
        case = case.cast(torch.float32).to(engine.device)
        leaves = case.leaves()
        options = {key: stored[f"{name}/{key}"].item() for key in ("margin", "center_weight")}
        loss = student_loss(
            *leaves,
            case.target,
            base=AUTHORS[base],
            form="bounded",
            backend=engine.backend,
            **options,
        )
        got = (loss, *torch.autograd.grad(loss, leaves))
        keys = ("loss", "grad_features", "grad_means", "grad_dof")
        for key, value in zip(keys, got, strict=True):
            assert error(value, stored[f"{name}/{base}/{key}"]) < 1e-4, (name, key)
    assert len(engine.calls) == 3


def test_random_problems(engine):
    @settings(max_examples=12 if engine.backend == "triton" else 150)  # each one compiles
    @given(
        case=st.builds(
            make_case,
            rows=st.integers(1, 40),
            classes=st.integers(2, 70),
            dim=st.integers(3, 70),
            target=st.sampled_from(TARGETS),
            ignored=st.integers(0, 2),
            seed=st.integers(0, 1000),
        ),
        base=st.sampled_from(bases.NAMES),
        form=st.sampled_from(FORMS),
        margin=st.floats(0, 2),
        center_weight=st.sampled_from([0.0, 0.05, 1.0]),
        label_smoothing=st.sampled_from([0.0, 0.1, 0.9]),
        reduction=st.sampled_from(["none", "sum", "mean"]),
        workspace=st.sampled_from([1, 20_000, 1 << 28]),
    )
    def agrees(case, **options):
        check(engine, case.cast(torch.float64), **options)

    agrees()
