"""The tables that the benchmark can make: their shapes on each device, and their contenders."""

import functools
from collections.abc import Callable, Iterator

from bench import contenders, measure, tiles, training
from bench.measure import Result
from bench.problem import Setting, Shape
from student_ext import backends

_CPU = "128x10x128 32x50x1536 256x1000x2048 512x20000x128 512x100000x512"
_GPU = "32x50x1536 256x1000x2048 1024x21843x768 1024x360232x512 4096x2000000x512"

SHAPES = {
    "heads": {"cpu": _CPU, "cuda": _GPU},
    "variants": {"cpu": "128x10x128 256x1000x2048 512x20000x128", "cuda": "1024x21843x768"},
    "scaling": {
        "cpu": "512x10000x128 512x100000x128 512x1000000x128",
        "cuda": "1024x20000x512 1024x200000x512 1024x2000000x512",
    },
    "training": {"cpu": "8x1000x2048 8x360232x2048", "cuda": "256x1000x2048 256x360232x2048"},
    "tiles": {"cpu": "20x70x16", "cuda": "256x1000x2048 1024x100000x512"},
}

Table = Callable[[Shape], list[Result]]


def tables(suite: str, setting: Setting, only: tuple[str, ...]) -> Iterator[tuple[str, Table]]:
    """Each table's name, and the function that measures a shape for it."""

    def among(entries: dict[str, contenders.Contender]) -> Table:
        if unknown := [name for name in only if name not in entries]:
            raise ValueError(f"{suite} has no contender {unknown[0]!r}, only {', '.join(entries)}")
        chosen = {name: entry for name, entry in entries.items() if not only or name in only}
        return functools.partial(measure.compare, chosen, setting=setting)

    fused = [
        name for name in ("native", "triton") if not backends.why_missing(name, setting.device)
    ]
    if suite == "heads":
        yield suite, among(contenders.HEADS)
    elif suite == "scaling":
        yield suite, among({name: contenders.HEADS[name] for name in fused or ["eager"]})
    elif suite == "variants":
        for backend in fused or ["eager"]:
            yield f"variants-{backend}", among(contenders.variants(backend))
    elif suite == "training":
        yield suite, functools.partial(training.compare, setting=setting)
    else:
        yield suite, functools.partial(tiles.compare, setting=setting)
