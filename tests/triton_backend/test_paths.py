"""Paths of the Triton backend that the small problems of tests/loss do not reach."""

import importlib.util
import runpy
from types import SimpleNamespace

import pytest
import torch

pytest.importorskip("triton")

from student_ext import triton_kernels
from student_ext.backends import fused
from student_ext.loss.options import Options
from student_ext.loss.targets import Target
from student_ext.triton_kernels import backend, plan, tiles
from tests.cases import check, error, make_case

pytestmark = pytest.mark.parametrize(
    "engine", ["triton-cuda" if torch.cuda.is_available() else "triton-cpu"], indirect=True
)


@pytest.mark.parametrize(
    ("target", "hopper", "options"),
    [
        ("plain", True, {"workspace": 100_000}),
        ("mixed", True, {"base": "js", "label_smoothing": 0.1, "workspace": 200_000}),
        ("mixed", False, {"base": "jnpl", "form": "paper", "reduction": "none"}),
        ("dense", True, {"base": "focal", "form": "paper"}),
    ],
)
def test_the_large_tiles(engine, monkeypatch, target, hopper, options):
    monkeypatch.setattr(backend, "chip_of", lambda device: plan.Chip(1, hopper))
    used, lookup = set(), plan.Plan.tile
    monkeypatch.setattr(plan.Plan, "tile", lambda *a: used.add(lookup(*a)) or lookup(*a))
    case = make_case(rows=66, classes=260, dim=40, target=target, ignored=1)
    check(engine, case.cast(torch.float16), **options)
    assert tiles.TILES["products", "large" if hopper else "large, other GPUs"] in used


def test_a_product_in_splits_and_chunks(engine, monkeypatch):
    monkeypatch.setattr(plan.Plan, "splits", lambda *_: 3)
    check(engine, make_case(rows=5, classes=300), workspace=4000)


@pytest.mark.parametrize("limit", [0, backend.COUNTING_SORT], ids=["torch", "counting"])
def test_classes_with_many_slots_under_either_sort(engine, monkeypatch, limit):
    monkeypatch.setattr(backend, "COUNTING_SORT", limit)
    check(engine, make_case(rows=50, classes=3, target="mixed", ignored=2), reduction="none")


def test_half_precision_keeps_rows_of_very_different_weight(engine):
    case = make_case(rows=6, classes=200, dim=32).but(dof=torch.full((200,), 1e-3))
    case.features[0] = case.means[7] + 0.1 * case.means[8]  # the steepest density that there is
    check(engine, case.cast(torch.float16), form="paper", weight=10 ** torch.linspace(-3, 3, 200))


@pytest.mark.parametrize("n", [100.0, 1e4])
def test_large_dof_in_half_precision(engine, n):
    case = make_case(dim=64)
    check(engine, case.but(dof=n * (1 - case.dof / 4)).cast(torch.float16), form="paper")


def test_rows_whose_squared_norm_is_subnormal(engine):
    case = make_case()
    case.features[0] *= 5e-20 / case.features[0].norm()
    case.means[3] *= 5e-20 / case.means[3].norm()
    check(engine, case)


@pytest.mark.parametrize("hopper", [True, False])
@pytest.mark.parametrize("shape", [(256, 1000, 2048), (512, 5000, 64), (1024, 100_000, 512)])
def test_the_tile_sweep_tries_the_settings_in_use(engine, monkeypatch, shape, hopper):
    sweep = pytest.importorskip("bench.tiles")
    chip = plan.Chip(132, hopper)
    monkeypatch.setattr(plan, "chip_of", lambda device: chip)
    setting = sweep.Setting(engine.device, autocast=True, seconds=0)
    tried = {key for key in tiles.TILES if sweep._is_used(key, sweep.Shape(*shape), setting)}
    monkeypatch.setattr(plan, "TILES", {key: key for key in tiles.TILES})
    call = plan.Plan(SimpleNamespace(half=True, target="plain"), *shape[:2], 1 << 28, chip)
    assert tried == {call.tile(kernel) for kernel in ("sweep", "tile", "products")}


def through_backend(case, options, classes, shard):
    held = fused.Classes(case.means[classes], case.dof[classes], False, None)
    target = Target.parse(case.target, case.features, len(case.means))
    torch.manual_seed(7)
    inputs, spec = fused.describe(case.features, held, target, options, len(case.means))
    loss, *saved = outputs = backend.allocate(inputs, spec)
    backend.forward(inputs, outputs, spec, shard)
    return lambda: (loss, *backend.backward(loss * 0 + 1, inputs, saved, spec, [True] * 3, shard))


def test_uneven_shards_add_up_to_the_whole(engine):
    case = make_case(classes=70, target="mixed", ignored=1).to(engine.device)
    options = Options(base="jnpl", label_smoothing=0.1)
    parts, sent = (slice(0, 1), slice(1, 70)), [{}, {}]

    def shard(rank):
        turns = iter(sent)

        def gather(message):
            turn = next(turns)
            turn[rank] = message
            return torch.stack([turn.get(other, message) for other in range(2)])

        return SimpleNamespace(offset=parts[rank].start, total=70, gather=gather)

    for _ in range(3):  # the ranks take turns, and each round makes one more exchange right
        ranks = [through_backend(case, options, parts[rank], shard(rank)) for rank in range(2)]
    losses, features, means, dof = zip(*(finish() for finish in ranks), strict=True)
    got = (losses[0], sum(features), torch.cat(means), torch.cat(dof))
    assert torch.equal(*losses)
    assert max(map(error, got, through_backend(case, options, slice(None), None)())) < 1e-5


def test_the_reasons_for_being_missing(engine, monkeypatch):
    assert "cuda only" in backend.why_missing("mps")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "get_device_capability", [(9, 0), (7, 5)].__getitem__)
    assert "GPU 1 has 7.5" in backend.why_missing("cuda")
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with pytest.raises(ImportError, match="pip install triton"):
        runpy.run_path(triton_kernels.__file__)
