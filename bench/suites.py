"""The tables that the benchmark can make: their contenders, and their shapes on each device."""

import fnmatch
from collections.abc import Callable
from typing import NamedTuple

from bench import contenders, peers, steps, training
from bench.contenders import Contender
from bench.problem import Setting, Shape


class Suite(NamedTuple):
    contenders: Callable[[Shape, Setting], dict[str, Contender]]  # the first is the baseline
    cpu: str
    cuda: str

    def shapes(self, device: str) -> list[Shape]:
        return list(map(Shape.parse, getattr(self, device).split()))

    def among(self, only: tuple[str, ...], shape: Shape, setting: Setting) -> dict[str, Contender]:
        """Those that match the patterns, in the patterns' order."""
        known = self.contenders(shape, setting)
        chosen: dict[str, Contender] = {}
        for pattern in only or ["*"]:
            if not (names := fnmatch.filter(known, pattern)):
                raise ValueError(f"there is no contender {pattern!r}, only {', '.join(known)}")
            chosen |= {name: known[name] for name in names}
        return chosen


def _tiles(shape: Shape, setting: Setting) -> dict[str, Contender]:
    if "triton" not in setting.backends:
        raise ValueError("the tiles are Triton's, and it is not among the backends")
    from bench import tiles

    return tiles.contenders(shape, setting)


# 360,192 is there for quack, whose fast path needs a multiple of 128.
_LARGE = "1024x21843x768 1024x360232x512 1024x360192x512 4096x2000000x512"

SUITES = {
    "heads": Suite(
        contenders.heads,
        "128x10x128 32x50x1536 256x1000x2048 512x20000x128 512x100000x512",
        f"32x50x1536 256x1000x2048 512x1000000x128 1024x200000x256 {_LARGE}",
    ),
    "peers": Suite(peers.peers, "256x1000x2048 512x20000x128 512x100000x512", _LARGE),
    "variants": Suite(
        contenders.variants, "128x10x128 256x1000x2048 512x20000x128", "1024x21843x768"
    ),
    "scaling": Suite(
        contenders.backends,
        "512x10000x128 512x100000x128 512x1000000x128",
        "1024x20000x512 1024x200000x512 1024x2000000x512",
    ),
    "steps": Suite(steps.steps, *["512x1000000x128"] * 2),
    "sampled-scaling": Suite(steps.sampled_heads, *["512x1000000x64 512x10000000x64"] * 2),
    "topk": Suite(
        steps.predictions,
        "512x20000x128 512x100000x512 512x1000000x128",
        "1024x21843x768 512x1000000x128",
    ),
    "training": Suite(
        training.networks, "8x1000x2048 8x360232x2048", "256x1000x2048 256x360232x2048"
    ),
    "tiles": Suite(
        _tiles, "20x70x16", "256x1000x2048 1024x100000x512 512x400000x128 1024x100000x256"
    ),
}
