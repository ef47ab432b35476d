"""Results as a Markdown table, as JSON and as a plot, with the hardware and the versions."""

import dataclasses
import importlib.metadata
import json
import platform
import re
import statistics
from pathlib import Path

import cpuinfo
import torch
from tabulate import tabulate

import student_ext
from bench.measure import Result, Timing
from bench.problem import Setting, Shape

_PACKAGES = ("torch", "triton", "liger-kernel", "cut-cross-entropy", "quack-kernels")


def environment(setting: Setting) -> dict[str, object]:
    installed = {
        found.name.replace("_", "-"): found for found in importlib.metadata.distributions()
    }
    return {
        "cpu": cpuinfo.get_cpu_info().get("brand_raw", platform.machine()),
        "vectors": torch.backends.cpu.get_cpu_capability(),
        "threads": torch.get_num_threads(),
        "gpu": torch.cuda.get_device_name() if setting.device == "cuda" else None,
        "precision": "bf16 autocast, fp32 means" if setting.autocast else "fp32",
        "python": platform.python_version(),
        "student-ext": student_ext.__version__,
        **{name: installed[name].version for name in _PACKAGES if name in installed},
    }


def table(results: list[Result], images: bool = False) -> str:
    """Ratios are to the first contender of each shape."""
    baselines: dict[str, Result] = {}
    rows = []
    for result in results:
        baseline, wall = baselines.setdefault(result.shape, result), result.wall
        batch = Shape.parse(result.shape).batch
        rows.append(
            {
                "B x K x D": result.shape,
                "contender": result.contender,
                "ms": _milliseconds(wall),
                "spread": wall and f"{(wall.high - wall.low) / wall.median:.0%}",
                "ratio": wall and baseline.wall and f"{wall.median / baseline.wall.median:.3f}",
                "images/s": f"{batch / wall.median:.1f}" if wall and images else None,
                "graph ms": _milliseconds(result.graph),
                "launches": round(sum(kernel.launches for kernel in result.kernels)) or None,
                "extra MiB": None
                if result.extra_bytes is None
                else f"{result.extra_bytes / 2**20:.1f}",
                "error": None if result.error is None else f"{result.error:.0e}",
                "note": f"{result.status} {result.detail}".removeprefix("ok ") or None,
            }
        )
    used = [column for column in rows[0] if any(row[column] is not None for row in rows)]
    cells = [[row[column] for column in used] for row in rows]
    return tabulate(cells, used, tablefmt="github", disable_numparse=True)


def kernel_table(results: list[Result]) -> str:
    """A fused kernel does the arithmetic of one or two of `floor`'s products, and more."""
    product = {
        result.shape: statistics.mean(kernel.seconds for kernel in result.kernels)
        for result in results
        if result.contender == "floor" and result.kernels
    }
    rows = [
        [
            result.shape,
            result.contender,
            re.sub(r"^void |\(anonymous namespace\)::", "", kernel.name)[:60],
            f"{kernel.launches:g}",
            f"{kernel.seconds * 1e6:.1f}",
            f"{kernel.seconds / unit:.2f}" if (unit := product.get(result.shape)) else None,
        ]
        for result in results
        for kernel in result.kernels
    ]
    headers = ["B x K x D", "contender", "kernel", "launches", "µs", "in bare products"]
    return tabulate(rows, headers, tablefmt="github", disable_numparse=True) if rows else ""


def _milliseconds(timing: Timing | None) -> str | None:
    return None if timing is None else f"{float(f'{timing.median * 1e3:.4g}'):g}"


def write(stem: Path, results: list[Result], machine: dict[str, object], images: bool) -> None:
    stem.parent.mkdir(parents=True, exist_ok=True)
    stored = {"environment": machine, "results": [dataclasses.asdict(r) for r in results]}
    stem.with_suffix(".json").write_text(json.dumps(stored, indent=1))
    parts = caption(machine), table(results, images), kernel_table(results)
    stem.with_suffix(".md").write_text("\n\n".join(filter(None, parts)) + "\n", "utf-8")


def caption(machine: dict[str, object]) -> str:
    return "; ".join(f"{name} {value}" for name, value in machine.items() if value is not None)


def plot(path: Path, results: list[Result], machine: dict[str, object]) -> None:
    from matplotlib.figure import Figure

    shown = [result for result in results if result.status != "unavailable"]
    shapes = list(dict.fromkeys(result.shape for result in shown))
    if not shapes:
        return
    figure = Figure(figsize=(8, 1 + 0.22 * len(shown) + 0.6 * len(shapes)), layout="constrained")
    for axes, shape in zip(figure.subplots(len(shapes), squeeze=False)[:, 0], shapes, strict=True):
        own = [result for result in shown if result.shape == shape]
        for row, result in enumerate(own):
            if wall := result.wall:
                ours = result.contender.startswith(("native", "triton"))
                spread = [[1e3 * (wall.median - wall.low)], [1e3 * (wall.high - wall.median)]]
                bar = axes.barh(row, 1e3 * wall.median, xerr=spread, color="C0" if ours else "0.7")
                axes.bar_label(bar, [str(_milliseconds(wall))], padding=3, fontsize=8)
            else:
                axes.text(0, row, f" {result.status}", va="center", fontsize=8)
        axes.set_yticks(range(len(own)), [result.contender for result in own])
        axes.set(title=f"B x K x D = {shape}", ylim=(len(own) - 0.5, -0.5))
        axes.margins(x=0.1)
    figure.supxlabel("milliseconds a step: median and quartiles", fontsize=10)
    figure.suptitle(caption(machine), fontsize=8, wrap=True)
    figure.savefig(path, dpi=110)
