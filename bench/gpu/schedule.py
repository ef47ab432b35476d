"""Runs commands side by side or alone, each until its deadline, whatever became of the others."""

import os
import signal
import subprocess
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import psutil

ROOT = Path(__file__).parents[2]
WAITING, RUNNING, OK = "waiting", "running", "ok"
_GRACE = 1.0  # seconds for a stopped process to print its stacks


@dataclass
class Step:
    name: str
    command: list[str]
    until: float  # its deadline, as a share of the call's time: what it spares goes to later steps
    alone: bool = False  # it starts after all earlier steps, and no later one starts beside it
    needs: tuple[str, ...] = ()  # steps that must have passed
    after: tuple[str, ...] = ()  # steps that must have ended
    environment: dict[str, str] = field(default_factory=dict)
    outcome: str = WAITING
    seconds: float = 0.0

    @property
    def ended(self) -> bool:
        return self.outcome not in (WAITING, RUNNING)


def run(steps: list[Step], folder: Path, seconds: float, ended: Callable[[Step], None]) -> None:
    """Fills in the steps' outcomes. Each one's output goes to NAME.log in `folder` as it comes."""
    start = time.monotonic()
    running: dict[str, tuple[subprocess.Popen[bytes], float]] = {}
    try:
        while waiting := [step for step in steps if not step.ended]:
            for step in waiting:
                late = time.monotonic() - start > step.until * seconds
                if step.name in running:
                    process, began = running[step.name]
                    if (status := process.poll()) is not None or late:
                        _stop(running.pop(step.name)[0])
                        outcomes = {None: "out of time", 0: OK}
                        step.outcome = outcomes.get(status, f"failed with status {status}")
                        step.seconds = time.monotonic() - began
                elif _may_start(step, steps):
                    step.outcome = _hindrance(step, steps, late) or RUNNING
                    if step.outcome == RUNNING:
                        try:
                            running[step.name] = _start(step, folder), time.monotonic()
                        except FileNotFoundError:
                            step.outcome = f"not run: {step.command[0]} was not found"
                if step.ended:
                    ended(step)
            time.sleep(0.05)
    finally:
        for process, _ in running.values():
            _stop(process)


def _may_start(step: Step, steps: list[Step]) -> bool:
    return all(
        other.ended
        for other in steps[: steps.index(step)]
        if step.alone or other.alone or other.name in step.needs + step.after
    )


def _hindrance(step: Step, steps: list[Step], late: bool) -> str:
    for other in steps:
        if other.name in step.needs and other.outcome != OK:
            return f"not run: it needs {other.name}"
    return "not run: no time was left" if late else ""


def _start(step: Step, folder: Path) -> subprocess.Popen[bytes]:
    python = {"PYTHONUNBUFFERED": "1", "PYTHONFAULTHANDLER": "1"}
    with (folder / f"{step.name}.log").open("w") as log:
        return subprocess.Popen(
            step.command,
            cwd=ROOT,
            env=os.environ | python | step.environment,
            stdout=log,
            stderr=log,
            start_new_session=True,
        )


def _stop(process: subprocess.Popen[bytes]) -> None:
    """Ends its workers too, which would keep the GPU busy. On SIGABRT Python prints its stacks."""
    if process.poll() is None:
        leader = psutil.Process(process.pid)
        for member in [leader, *leader.children(recursive=True)]:  # in turn, or the stacks mingle
            with suppress(psutil.Error):
                member.send_signal(signal.SIGABRT)
                member.wait(_GRACE)
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()
