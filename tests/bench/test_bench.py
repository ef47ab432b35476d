import dataclasses
import json

import pytest
import torch
import torch.nn.functional as F
from click.testing import CliRunner

from bench import contenders, measure, peers, steps, verify
from bench.__main__ import main
from bench.problem import Problem, Setting, Shape
from tests.cases import error

QUICK = Setting("cpu", False, 0.0)
SMALL = Shape(12, 20, 8)


@pytest.fixture
def bench(tmp_path, monkeypatch):
    monkeypatch.setattr(measure, "limit_host_memory", lambda: None)  # it would outlast the test
    fixed = ["--shape", "16x1,000x8", "--device", "cpu", "--seconds", "0", "--output", tmp_path]
    return lambda options: CliRunner().invoke(main, fixed + options.split())


def test_the_command_writes_tables_json_and_a_plot(bench, tmp_path):
    done = bench("--kernels --only lean --only linear --only n* --only eager --only floor")
    assert done.exit_code == 0, done.output
    stored = json.loads((tmp_path / "heads.json").read_text())
    results = {result["contender"]: result for result in stored["results"]}
    assert list(results) == ["lean", "linear", "native", "eager", "floor"]
    assert stored["environment"]["torch"] in torch.__version__
    assert all(result["wall"]["median"] > 0 for result in results.values())
    assert results["native"]["error"] < 1e-4
    assert results["native"]["extra_bytes"] < results["eager"]["extra_bytes"]
    launches = {kernel["name"]: kernel["launches"] for kernel in results["linear"]["kernels"]}
    assert (launches["aten::addmm"], launches["aten::mm"]) == (1, 2)
    rows = [line.split("|") for line in (tmp_path / "heads.md").read_text("utf-8").splitlines()]
    products = [float(row[-2]) for row in rows if len(row) == 8 and row[2].strip() == "floor"]
    assert len(products) == 3 and sum(products) == pytest.approx(3, abs=0.02)
    assert (tmp_path / "heads.png").read_bytes().startswith(b"\x89PNG")


def test_a_named_backend_that_is_missing_fails(bench, monkeypatch):
    monkeypatch.setattr("student_ext.backends.why_missing", lambda *_: "it was left out")
    done = bench("--backend native")
    assert done.exit_code == 1 and "native is missing: it was left out" in done.output


@pytest.mark.parametrize(("broken", "status"), [("student", 1), ("floor", 0)])
def test_only_our_own_failure_fails_the_command(bench, monkeypatch, broken, status):
    monkeypatch.setattr(contenders, broken, lambda *_, **__: 1 / 0)
    done = bench("--only native --only floor")
    assert done.exit_code == status
    assert "Traceback" in done.output and "failed ZeroDivisionError" in done.output


def test_processes_that_only_compile_share_out_the_work(bench, tmp_path):
    options = "--suite variants --backend native --compile-only"
    lines = [bench(f"{options} {i} 3").output.splitlines() for i in range(3)]
    assert sorted(sum(lines, [])) == sorted(
        f"16x1000x8 {name}" for name in contenders.variants(SMALL, QUICK)
    )
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("options", [["--shape", "16x1x8"], ["--only", "fastest"]])
def test_bad_options(options):
    done = CliRunner().invoke(main, options)
    assert done.exit_code == 2
    assert options[1] in done.output


def test_every_variant_is_checked_on_some_of_the_rows(monkeypatch):
    monkeypatch.setattr(verify, "_ELEMENTS", 100)
    results = measure.compare(contenders.variants(SMALL, QUICK), SMALL, QUICK)
    assert [result.status for result in results] == ["ok"] * 11
    assert all(0 < result.error < 1e-4 for result in results)


@pytest.mark.parametrize("elements", [100, 10**6], ids=["some rows", "all rows"])
def test_failures_are_results(monkeypatch, elements):
    def wrong(problem):
        entry = contenders.student(problem, "native")

        def run(target):
            loss = entry.run(target)
            problem.means.grad[-1] += 1
            return loss

        return dataclasses.replace(entry, run=run)

    monkeypatch.setattr(verify, "_ELEMENTS", elements)
    entries = {
        "huge": lambda problem: contenders.Entry(lambda _: torch.empty(2**50), problem.labels),
        "wrong": wrong,
        "broken": lambda problem: 1 / 0,
        "linear": contenders.heads(SMALL, QUICK)["linear"],
    }
    results = measure.compare(entries, SMALL, QUICK)
    assert [r.status for r in results] == ["out of memory", "wrong result", "failed", "ok"]
    assert [r.wall is not None for r in results] == [False, False, False, True]


def test_a_peer_gets_the_fastest_chunks_that_fit(monkeypatch):
    problem, last = Problem.make(Shape(64, 20, 8), QUICK), []

    def loss_of(rows, labels):
        if rows == 64:
            raise torch.OutOfMemoryError
        last.append(rows)
        return problem.means.sum()

    monkeypatch.setattr(measure, "seconds_of", lambda *_: 1 / last[-1])
    assert peers.fastest_chunks(problem, loss_of).note == "chunks of 16 rows"


@pytest.mark.parametrize("optimizer", steps.SPARSE)
def test_partial_fc_is_cosface_on_the_drawn_classes(monkeypatch, optimizer):
    monkeypatch.setattr(steps, "RATE", 0.1)
    problem = Problem.make(Shape(12, 200, 8), dataclasses.replace(QUICK, negatives=30))
    means = problem.means.detach().clone().requires_grad_()
    loss = steps.partial_fc(problem, optimizer).step()
    drawn = problem.means.grad.indices()[0]
    assert len(drawn.unique()) == 30 and torch.isin(problem.labels, drawn).all()

    cos = F.cosine_similarity(problem.features[:, None], means[drawn], dim=2)
    labelled = (problem.labels[:, None] == drawn).float()
    want = F.cross_entropy(64 * (cos - 0.4 * labelled), labelled)
    torch.testing.assert_close(loss, want.detach())
    assert error(problem.means.grad.to_dense(), torch.autograd.grad(want, means)[0]) < 1e-4
    moved = (problem.means != means).any(1).nonzero()[:, 0]
    assert len(moved) > 12 and torch.isin(moved, drawn).all()
