import dataclasses
import json
import sys

import pytest
import torch
from click.testing import CliRunner

from bench import contenders, gpu, measure, training, verify
from bench.__main__ import main
from bench.problem import Setting, Shape

QUICK = Setting("cpu", False, 0.0)
FAST = ["linear", "native", "eager", "lean", "liger", "floor"]


def test_the_command_writes_a_table_json_and_a_plot(tmp_path):
    only = [word for name in FAST for word in ("--only", name)]
    options = ["--shape", "16x1,000x8", "--device", "cpu", "--seconds", "0", "--output", tmp_path]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(measure, "limit_host_memory", lambda: None)  # it would outlast the test
        done = CliRunner().invoke(main, options + only)
    assert done.exit_code == 0, done.output
    stored = json.loads((tmp_path / "heads.json").read_text())
    results = {result["contender"]: result for result in stored["results"]}
    assert stored["environment"]["torch"] in torch.__version__
    assert results.pop("liger")["status"] == "unavailable"
    assert all(result["wall"]["median"] > 0 for result in results.values())
    assert results["native"]["error"] < 1e-4
    assert results["native"]["extra_bytes"] < results["eager"]["extra_bytes"]
    assert "| 16x1000x8" in (tmp_path / "heads.md").read_text()
    assert (tmp_path / "heads.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("options", [["--shape", "16x1x8"], ["--only", "fastest"]])
def test_bad_options(options):
    done = CliRunner().invoke(main, options)
    assert done.exit_code == 2
    assert options[1] in done.output


def test_every_variant_is_checked_on_some_of_the_rows(monkeypatch):
    monkeypatch.setattr(verify, "_ELEMENTS", 100)
    results = measure.compare(contenders.variants("native"), Shape(12, 20, 8), QUICK)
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
        "linear": contenders.HEADS["linear"],
    }
    results = measure.compare(entries, Shape(12, 20, 8), QUICK)
    assert [r.status for r in results] == ["out of memory", "wrong result", "failed", "ok"]
    assert [r.wall is not None for r in results] == [False, False, False, True]


def test_training_steps():
    results = training.compare(Shape(2, 10, 2048), QUICK, image_size=32)
    assert [result.status for result in results] == ["ok", "ok"]


def test_the_gpu_command_goes_on_past_a_failure(tmp_path):
    def python(name, share, code):
        return gpu.Step(name, share, [sys.executable, "-c", code])

    steps = [
        python("fails", 100, "raise SystemExit(3)"),
        python("hangs", 1, "import time; time.sleep(600)"),
        gpu.Step("absent", 100, [], skipped="no tool"),
        python("works", 100, "print('done')"),
    ]
    assert not gpu.run_all(steps, tmp_path, 60)
    summary = json.loads((tmp_path / "summary.json").read_text())
    outcomes = [entry["outcome"] for entry in summary.values()]
    assert outcomes == ["failed with status 3", "out of time", "skipped: no tool", "ok"]
    assert (tmp_path / "works.log").read_text() == "done\n"
