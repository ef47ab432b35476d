"""`python -m bench.gpu`, as far as a CPU can show it."""

import json
import sys
import zipfile

import psutil
import pytest
import torch
from click.testing import CliRunner

import bench.__main__ as bench
from bench import measure, training
from bench.gpu import __main__ as visit
from bench.gpu import schedule
from bench.gpu.calls import BACKENDS, Calls
from bench.gpu.schedule import Step

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the visit needs Linux")
CALLS = ("first", "second", "third")


def python(name, code, until=1, **more):
    return Step(name, [sys.executable, "-S", "-c", code], until, **more)


def wait_for(path):
    return f"import os, time\nwhile not os.path.exists({str(path)!r}): time.sleep(0.01)\n"


@pytest.fixture
def call(tmp_path, monkeypatch):
    """The command, with these steps as its first call."""
    monkeypatch.setattr(visit, "WORK", tmp_path / "work")
    monkeypatch.setattr(visit, "_prepare_process", lambda: None)  # it would outlast the test

    def run(steps, *options):
        monkeypatch.setattr(Calls, "first", lambda self: steps)
        done = CliRunner().invoke(visit.main, ["--rehearse", "--output", tmp_path, *options])
        return done.exit_code, {step.name: step.outcome for step in steps}

    return run


def test_whatever_does_not_pass_fails_the_call_and_the_rest_goes_on(call, tmp_path):
    status, outcomes = call(
        [
            python("build", "raise SystemExit('no compiler')"),
            python("needs", "", needs=("build",)),
            Step("absent", ["no-such-tool"], 1),
            python("late", "", until=0, alone=True),
            python("works", "print('done')", after=("build",)),
        ]
    )
    assert status == 1
    assert list(outcomes.values()) == [
        "failed with status 1",
        "not run: it needs build",
        "not run: no-such-tool was not found",
        "not run: no time was left",
        "ok",
    ]
    assert "no compiler" in (tmp_path / "call-1.md").read_text()
    assert zipfile.ZipFile(tmp_path / "call-1.zip").read("works.log") == b"done\n"


def test_only_takes_the_steps_that_match_and_what_they_need(call):
    steps = [python("build", ""), python("other", "1 / 0"), python("tests", "", needs=("build",))]
    assert call(steps, "--only", "t*") == (0, {"build": "ok", "other": "waiting", "tests": "ok"})
    assert call(steps, "--only", "nothing")[0] == 2


def test_without_a_gpu_it_fails(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    done = CliRunner().invoke(visit.main)
    assert done.exit_code == 1 and "no GPU" in done.output


def test_steps_run_side_by_side_but_a_timed_one_alone(call, tmp_path):
    def noting(name):
        note = f"open({str(tmp_path / 'order')!r}, 'a').write('{name} '); "
        return f"import time; {note}time.sleep(0.2); {note}"

    steps = [
        python("waits", wait_for(tmp_path / "order")),  # for the step after it
        python("a", noting("a")),
        python("timed", noting("timed"), alone=True),
        python("b", noting("b")),
        python("c", noting("c"), after=("b",)),
    ]
    assert call(steps, "--seconds", "60")[0] == 0
    assert (tmp_path / "order").read_text() == "a a timed timed b b c c "


def test_results_are_stored_while_later_steps_run(call, tmp_path):
    table = tmp_path / "work" / "1" / "heads" / "table.md"
    write = f"import os; os.mkdir({str(table.parent)!r}); open({str(table)!r}, 'w').write('3 ms')"
    read = f"assert '3 ms' in open({str(tmp_path / 'call-1.md')!r}).read()"
    assert call([python("heads", write), python("reader", read, alone=True)])[0] == 0


@pytest.fixture
def strict_pytest(tmp_path):
    """A step that runs these tests as the visit runs its own."""

    def step(source, *options, backend="eager"):
        (tmp_path / "test_it.py").write_text(f"import os, time, pytest, torch\n{source}")
        command = Calls("cpu", 1, tmp_path)._pytest(backend, (str(tmp_path / "test_it.py"),), "")
        environment = {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "TRITON_INTERPRET": "0"}
        return Step("tests", [*command, *options], 1, environment=environment)

    return step


@pytest.mark.parametrize(
    ("source", "backend", "words"),
    [
        ("def test_it(): pass", "triton", "triton is missing"),
        ("def test_it(): pytest.skip()", "eager", "every test was skipped"),
    ],
    ids=["missing", "skipped"],
)
def test_a_backend_that_did_not_run_fails(call, strict_pytest, tmp_path, source, backend, words):
    assert call([strict_pytest(source, backend=backend)]) == (1, {"tests": "failed with status 1"})
    assert words in (tmp_path / "call-1.md").read_text()


HANGS = """
def test_faults():
    def spoilt(): raise RuntimeError
    torch.cpu.synchronize = spoilt
    assert 6 * 7 == 41

def test_hangs():
    torch.cpu.synchronize()
    open(__file__ + ".new", "w").write(str(os.getpid()))
    os.rename(__file__ + ".new", __file__ + ".pid")
    time.sleep(600)
"""


def test_a_time_out_keeps_the_tracebacks_and_ends_the_workers(strict_pytest, tmp_path):
    def ended(step):
        tests.until = 0  # its time runs out once the second test hangs

    tests, pid = strict_pytest(HANGS, "-p", "xdist", "-n1"), tmp_path / "test_it.py.pid"
    schedule.run([tests, python("watch", wait_for(pid))], tmp_path, 120, ended)
    log = (tmp_path / "tests.log").read_text()
    assert tests.outcome == "out of time"
    assert "assert (6 * 7) == 41" in log and "in test_hangs" in log
    worker = int(pid.read_text())
    assert not psutil.pid_exists(worker) or psutil.Process(worker).status() == "zombie"


@pytest.mark.parametrize("name", CALLS)
def test_the_plan_for_a_gpu(name, tmp_path, monkeypatch):
    """Its files, suites and contenders exist, and nothing runs beside a timing."""
    steps, asked = getattr(Calls("cuda", 16, tmp_path, 80 << 30), name)(), []
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(bench, "_backends", lambda named, device: named)
    monkeypatch.setattr(bench, "_compile", lambda *_: asked.append("compile"))
    monkeypatch.setattr(bench, "_time", lambda *_: asked.append("time"))
    monkeypatch.setattr("bench.tiles.contenders", lambda *_: {"triton": None})
    assert len({step.name for step in steps}) == len(steps)
    for step in steps:
        assert all((schedule.ROOT / w).exists() for w in step.command if w.startswith("tests/"))
        assert ("build" in step.needs) or not step.name.endswith("native")
        if step.command[1:3] == ["-m", "bench"]:
            done = CliRunner().invoke(bench.main, step.command[3:])
            assert done.exit_code == 0, done.output
            assert step.alone == (asked[-1] == "time")
    assert all(any(s.alone and s.name.endswith(b) for s in steps) for b in BACKENDS)


@pytest.mark.parametrize("name", CALLS)
@pytest.mark.long
def test_the_native_timings_on_small_shapes(name, tmp_path, monkeypatch):
    monkeypatch.setattr(measure, "limit_host_memory", lambda: None)
    monkeypatch.setattr(torch, "compile", lambda function, **_: function)
    monkeypatch.setattr(training, "IMAGE_SIZE", 8)
    monkeypatch.setattr(bench.report, "plot", lambda *_: None)
    for step in getattr(Calls("cpu", 1, tmp_path), name)():
        if "--output" in step.command and step.name.endswith("native"):
            done = CliRunner().invoke(bench.main, step.command[3:])
            assert done.exit_code == 0, done.output
    results = [r for p in tmp_path.glob("*/*.json") for r in json.loads(p.read_text())["results"]]
    assert {r["status"] for r in results} - {"unavailable"} == {"ok"}
