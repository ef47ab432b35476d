"""Paths of the Triton backend that the small problems of tests/loss do not reach."""

import importlib.util
import runpy
import sys
from types import SimpleNamespace

import pytest
import torch

pytest.importorskip("triton")

from student_ext import triton_kernels
from student_ext.backends import choice
from student_ext.backends.interface import Shard
from student_ext.backends.passes import Passes
from student_ext.loss.classes import Classes
from student_ext.loss.options import Options
from student_ext.loss.targets import Target
from student_ext.triton_kernels import backend, plan, support, tuning
from student_ext.triton_kernels.backward import chunks
from student_ext.triton_kernels.forward import close
from tests.cases import TOLERANCE, check, describe, error, make_case, run
from tests.triton_backend import sparse_cases

pytestmark = pytest.mark.parametrize(
    "engine", ["triton-cuda" if torch.cuda.is_available() else "triton-cpu"], indirect=True
)


@pytest.fixture(autouse=True)
def fresh_plans():
    """Tests change what plans depend on."""
    plan.planned.cache_clear()
    yield
    plan.planned.cache_clear()


@pytest.mark.parametrize(
    ("target", "hopper", "options"),
    [
        ("plain", True, {"form": "bounded", "workspace": 100_000}),
        ("mixed", True, {"base": "js", "label_smoothing": 0.1, "workspace": 200_000}),
        ("mixed", False, {"base": "jnpl", "form": "paper", "reduction": "none"}),
        ("dense", True, {"base": "focal", "form": "paper"}),
    ],
)
def test_the_large_tiles(engine, monkeypatch, target, hopper, options):
    monkeypatch.setattr(tuning, "chip_of", lambda device: tuning.Chip(1, hopper))
    used, lookup = set(), plan.Plan.blocking
    monkeypatch.setattr(plan.Plan, "blocking", lambda *a: used.add(lookup(*a)) or lookup(*a))
    case = make_case(rows=66, classes=260, dim=40, target=target, ignored=1)
    check(engine, case.cast(torch.float16), **options)
    assert tuning.BLOCKINGS["products", "large" if hopper else "large, other GPUs"] in used


def test_a_product_in_splits_and_chunks(engine, monkeypatch):
    monkeypatch.setattr(chunks, "_splits", lambda *_: 3)
    check(engine, make_case(rows=5, classes=300), workspace=4000)


@pytest.mark.parametrize("limit", [0, close.COUNTING_SORT], ids=["torch", "counting"])
def test_classes_with_many_slots_under_either_sort(engine, monkeypatch, limit):
    monkeypatch.setattr(close, "COUNTING_SORT", limit)
    check(
        engine,
        make_case(rows=50 if limit else 150, classes=3, target="mixed", ignored=2),
        reduction="none",
    )


def test_half_precision_keeps_rows_of_very_different_weight(engine):
    case = make_case(rows=6, classes=200, dim=32).but(dof=torch.full((200,), 1e-3))
    case.features[0] = case.means[7] + 0.1 * case.means[8]  # the steepest density that there is
    check(engine, case.cast(torch.float16), form="paper", weight=10 ** torch.linspace(-3, 3, 200))


@pytest.mark.parametrize("n", [0.01, 30.0, 100.0, 1e4])
def test_any_dof_in_half_precision(engine, n):
    case = make_case(dim=64)
    check(engine, case.but(dof=n * (1 - case.dof / 4)).cast(torch.float16), form="paper")


@pytest.mark.parametrize("workspace", [1, 1 << 28], ids=["recomputed", "kept"])
@pytest.mark.parametrize(("form", "dim"), [("bounded", 8), ("tempered", 8), ("tempered", 264)])
def test_a_tiny_dof_on_a_mean_stays_finite_in_half_precision(engine, workspace, form, dim):
    case = make_case(rows=21, dim=dim, wrong=1).but(dof=torch.full((21,), 1e-6))
    got = run(engine, case.but(features=case.means.half()), workspace=workspace, form=form)
    assert all(value.isfinite().all() for value in got._replace(features=got.loss))


def test_rows_whose_squared_norm_is_subnormal(engine):
    case = make_case()
    case.features[0] *= 5e-20 / case.features[0].norm()
    case.means[3] *= 5e-20 / case.means[3].norm()
    check(engine, case)


@pytest.mark.parametrize("dim", [128, 512])
def test_the_tile_sweep_runs_each_candidate_and_leaves_no_trace(engine, monkeypatch, dim):
    sweep = pytest.importorskip("bench.tiles")
    used = []
    monkeypatch.setattr(plan.Plan, "launch", lambda *given, **_: used.append(given[3]))
    shape, setting = sweep.Shape(4, 40, dim), sweep.Setting(engine.device, autocast=True, seconds=0)
    problem = sweep.Problem.make(shape, setting)

    def blockings_of(entry):
        used.clear()
        entry.step()
        return tuple(given for given in used if isinstance(given, tuning.Blocking))

    shipped, *others = (make(problem) for make in sweep.contenders(shape, setting).values())
    usual = blockings_of(shipped)
    assert len(set(map(blockings_of, (shipped, *others)))) == 1 + len(others) > 3
    assert blockings_of(shipped) == usual


@pytest.mark.parametrize("k", [1, 8, backend.MOST_BEST])
def test_the_best_classes_of_parts_with_ties_and_nan(engine, k):
    case = make_case(rows=5, classes=600, dim=8).to(engine.device)
    case.means[[3, 4, 599]], case.dof[[3, 4, 599]], case.features[1] = (
        case.features[0],
        0.1,
        torch.nan,
    )
    classes = Classes(case.means, case.dof, False, None, 600)
    found, want = (
        Passes(case.features, classes, Options(backend=name), False)
        .predictor()
        .topk(k, torch.tensor(2.0))
        for name in ("triton", "eager")
    )
    assert found[0][1].isnan().all() and 0 <= found[1].min() <= found[1].max() < 600
    assert error(found[0][[0, 2, 3, 4]], want[0][[0, 2, 3, 4]]) < 1e-4
    assert torch.equal(found[1][2:], want[1][2:])
    assert len(set(found[1][0, :3].tolist()) & {3, 4, 599}) == min(k, 3)


@pytest.mark.parametrize("wide", [torch.float32, torch.float64], ids=str)
def test_the_draw_and_the_update_of_rows(engine, wide):
    sparse_cases.check_draw(backend, engine.device, wide)
    sparse_cases.check_adam(backend, engine.device, wide, (9, 3000))


def through_backend(case, options, classes, shard):
    total = len(case.means)
    prior = (torch.arange(1.0, total + 1) / (total * (total + 1) / 2)).to(case.dof)
    held = Classes(case.means[classes], case.dof[classes], False, None, total, prior[classes])
    target = Target.parse(case.target, case.features, total)
    torch.manual_seed(7)
    passes = Passes(case.features.requires_grad_(), held, options, case.features.itemsize == 2)
    inputs, spec = describe(passes, target)
    loss, *saved = backend.forward(inputs, spec, shard)
    given = (inputs._replace(prior=None), saved, spec, (True, True, True), shard)
    return lambda: (loss, *backend.backward(torch.ones_like(loss), *given))


@pytest.mark.parametrize(
    ("dtype", "dim", "options"),
    [
        (torch.float32, 24, Options(base="jnpl", label_smoothing=0.1)),
        (torch.float16, 24, Options()),
        (torch.float16, 264, Options()),
    ],
    ids=["general", "flash", "stored"],
)
def test_uneven_shards_add_up_to_the_whole(engine, dtype, dim, options):
    case = make_case(classes=70, dim=dim, target="mixed", ignored=1).cast(dtype).to(engine.device)
    case.target.labels[2, 0] = 0  # the first rank has no other class for this row
    parts, sent = (slice(0, 1), slice(1, 70)), [{}, {}]

    def shard(rank):
        turns = iter(sent)

        def gather(message):
            turn = next(turns)
            turn[rank] = message
            return torch.stack([turn.get(other, message) for other in range(2)])

        return Shard(parts[rank].start, 70, gather)

    for _ in range(3):  # the ranks take turns, and each round makes one more exchange right
        ranks = [through_backend(case, options, parts[rank], shard(rank)) for rank in range(2)]
    losses, features, means, dof = zip(*(finish() for finish in ranks), strict=True)
    got = (losses[0], sum(features), torch.cat(means), torch.cat(dof))
    assert torch.equal(*losses)
    assert max(map(error, got, through_backend(case, options, slice(None), None)())) < TOLERANCE[
        dtype
    ] / (10 if dtype == torch.float32 else 2)


def test_the_reasons_for_being_missing(engine, monkeypatch):
    assert "cuda only" in backend.why_missing("mps")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "get_device_capability", [(9, 0), (7, 5)].__getitem__)
    assert "GPU 1 has 7.5" in backend.why_missing("cuda")
    monkeypatch.setattr(support.triton, "__version__", "3.5.1")
    with pytest.raises(ImportError, match="3.6 or later"):
        runpy.run_path(triton_kernels.__file__)
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with pytest.raises(ImportError, match="pip install triton"):
        runpy.run_path(triton_kernels.__file__)


def test_a_gpu_without_a_c_compiler_takes_the_next_backend(engine, monkeypatch, tmp_path):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    monkeypatch.setattr(support.triton.runtime, "driver", SimpleNamespace(active=None))
    monkeypatch.delenv("CC", raising=False)
    monkeypatch.setenv("PATH", str(tmp_path))
    assert "needs a C compiler" in backend.why_missing("cuda")
    reasons = {"triton": backend.why_missing, "native": lambda _: "it was not built"}
    monkeypatch.setattr(choice, "why_missing", lambda name, kind: reasons[name](kind))
    with pytest.warns(UserWarning, match="needs a C compiler"):
        assert choice.fastest.__wrapped__("cuda") == "eager"
    monkeypatch.setenv("CC", sys.executable)
    assert choice.fastest.__wrapped__("cuda") == "triton"
    reasons["native"] = lambda _: ""
    assert choice.fastest.__wrapped__("cuda") == "native"
    del support.triton.runtime.driver.active  # as when its build fails
    assert "cannot build" in backend.why_missing("cuda")
