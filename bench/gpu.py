"""Everything that a GPU needs doing, offline and in ten minutes: `python -m bench.gpu`."""

import importlib.util
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import click
import torch

ROOT = Path(__file__).parents[1]

# Few enough for compute-sanitizer, and between them every kernel, dtype and kind of target.
SANITIZED = "not eager and (every_kernel or any_workspace or test_dtypes or any_memory_layout)"


@dataclass(frozen=True)
class Step:
    name: str
    share: float  # of the time that is left, against the later steps' shares
    command: list[str]
    environment: dict[str, str] = field(default_factory=dict)
    skipped: str = ""


def plan(output: Path) -> list[Step]:
    gpu, python = torch.cuda.is_available(), [sys.executable]
    pytest = [*python, "-m", "pytest", "-q", "-p", "no:cacheprovider"]
    workers = min(16, os.cpu_count() or 1)
    spread = ["-n", str(workers)] if importlib.util.find_spec("xdist") else []
    sanitizer = shutil.which("compute-sanitizer")
    no_sanitizer = "there is no GPU" if not gpu else "" if sanitizer else "it is not on PATH"

    def bench(name: str, share: float, *extra: str, **environment: str) -> Step:
        options = ["--suite", name, "--seconds", "0.2", "--output", str(output), *extra]
        return Step(name, share, [*python, "-m", "bench", *options], environment)

    def sanitize(tool: str) -> Step:
        # Without torch's cache each tensor is an allocation of its own, with bounds to check.
        command = [str(sanitizer), "--tool", tool, "--error-exitcode", "1", *pytest]
        command += ["tests/loss", "-k", f"cuda and {SANITIZED}"]
        return Step(tool, 35, command, {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}, no_sanitizer)

    # On a CPU the same steps run on small shapes, with Triton in its interpreter.
    small = [] if gpu else ["--shape", "32x50x2048"]
    return [
        Step("build", 130, [*python, "setup.py", "build_ext", "--inplace"]),
        Step("info", 10, [*python, "-m", "student_ext", "info"]),
        Step("tests", 150, [*pytest, *spread, "tests/loss", "-k", "cuda" if gpu else "native-cpu"]),
        sanitize("memcheck"),
        sanitize("racecheck"),
        bench("heads", 130, *small),
        bench("tiles", 60) if gpu else bench("tiles", 60, TRITON_INTERPRET="1"),
        bench("variants", 25, *small),
        bench("scaling", 15, *small),
        bench("training", 25, *([] if gpu else ["--shape", "2x1000x2048"])),
    ]


def run(step: Step, log: Path, seconds: float) -> str:
    if step.skipped:
        return f"skipped: {step.skipped}"
    # ninja lies beside the interpreter, also when its environment is not activated.
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", "")])
    environment = os.environ | {"PYTHONUNBUFFERED": "1", "PATH": path} | step.environment
    with log.open("w") as file:
        process = subprocess.Popen(
            step.command,
            cwd=ROOT,
            env=environment,
            stdout=file,
            stderr=file,
            start_new_session=True,
        )
        try:
            return (
                "ok" if process.wait(seconds) == 0 else f"failed with status {process.returncode}"
            )
        except subprocess.TimeoutExpired:
            return "out of time"
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)  # its workers would keep the GPU busy
            process.wait()


def run_all(steps: list[Step], output: Path, seconds: float) -> bool:
    """Run every step, whatever became of the earlier ones. Spare time goes to the later ones."""
    output.mkdir(parents=True, exist_ok=True)
    end, summary = time.monotonic() + seconds, {}
    for index, step in enumerate(steps):
        start = time.monotonic()
        shares = sum(later.share for later in steps[index:] if not later.skipped) or 1
        outcome = run(step, output / f"{step.name}.log", (end - start) * step.share / shares)
        summary[step.name] = {"outcome": outcome, "seconds": round(time.monotonic() - start)}
        click.echo(f"{step.name:<10} {time.monotonic() - start:4.0f} s  {outcome}")
        (output / "summary.json").write_text(json.dumps(summary, indent=1))
    return all(str(entry["outcome"]).startswith(("ok", "skipped")) for entry in summary.values())


@click.command(context_settings={"show_default": True})
@click.option("--output", type=click.Path(file_okay=False, path_type=Path), default="results/gpu")
@click.option("--seconds", type=click.FloatRange(1), default=570.0, help="For all steps together.")
@click.option("--only", multiple=True, metavar="STEP", help="Run only these, with all the time.")
def main(output: Path, seconds: float, only: tuple[str, ...]) -> None:
    """Build, test, sanitize, sweep the tile settings and benchmark."""
    steps = plan(output.resolve())
    if unknown := set(only) - {step.name for step in steps}:
        names = ", ".join(step.name for step in steps)
        raise click.BadParameter(f"no step {min(unknown)!r}, only {names}", param_hint="--only")
    passed = run_all([step for step in steps if not only or step.name in only], output, seconds)
    click.echo(f"Logs, tables and plots are in {output}")
    sys.exit(not passed)


if __name__ == "__main__":
    main()
