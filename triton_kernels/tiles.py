"""The tile settings. After assigning to TILES, call `plan.planned.cache_clear()`."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Tile:
    """All sizes are powers of two. `rows` and `columns` go from 32 to 128; in `products`, 256."""

    rows: int  # of a program's result
    columns: int
    depth: int  # of one step of the product
    warps: int
    stages: int  # steps of the product that are in flight, each in shared memory
    strip: int = 32  # the epilogue takes this many columns at a time; in "tile", rows
    registers: int | None = None  # the most that a thread may have

    @property
    def resident(self) -> int:
        """How many programs a processor holds at a time."""
        return 1 if self.rows * self.columns > 128 * 128 else 2


# By kernel and bucket. "weighted tile" is `tile` for a loss that has a second sweep. A bucket has
# fp16 operands unless it names a dtype; "small" serves while large tiles would leave processors
# idle. Two "large" programs of `sweep` or `tile` fit on an H100's processor, so that one's epilogue
# can run beside the other's product. The settings that a consumer card takes fit its 99 KB.
#
# The compiler's choice of layouts is fragile, and the large tiles use all 255 registers. After a
# change, look for spills: python -m tests.triton_backend.compiled
TILES: dict[tuple[str, str], Tile] = {
    ("sweep", "large"): Tile(128, 128, 64, 4, 3, strip=16),
    ("weigh", "large"): Tile(64, 128, 64, 4, 3, strip=16),
    ("tile", "large"): Tile(128, 128, 64, 4, 3, strip=8),
    ("weighted tile", "large"): Tile(128, 64, 64, 4, 3, strip=16),
    ("products", "large"): Tile(128, 256, 64, 8, 4),
    ("sweep", "large, other GPUs"): Tile(128, 128, 64, 8, 3, strip=16),
    ("weigh", "large, other GPUs"): Tile(128, 64, 64, 8, 3, strip=16),
    ("tile", "large, other GPUs"): Tile(128, 128, 64, 8, 3, strip=8),
    ("weighted tile", "large, other GPUs"): Tile(128, 64, 64, 4, 3, strip=16),
    ("products", "large, other GPUs"): Tile(128, 256, 32, 8, 4),
    ("sweep", "small"): Tile(64, 32, 128, 4, 4),
    ("weigh", "small"): Tile(64, 32, 128, 4, 4),
    ("tile", "small"): Tile(32, 64, 64, 4, 3),
    ("weighted tile", "small"): Tile(32, 64, 64, 4, 3),
    ("products", "small"): Tile(64, 128, 64, 4, 3, strip=64),
    ("sweep", "dense"): Tile(64, 64, 64, 4, 3, strip=64),
    ("weigh", "dense"): Tile(128, 64, 64, 8, 3, strip=8),
    ("sweep", "fp32"): Tile(64, 64, 32, 4, 3, strip=64),
    ("sweep", "fp32, dense"): Tile(64, 32, 32, 4, 3),
    ("weigh", "fp32"): Tile(64, 32, 32, 4, 3),
    ("tile", "fp32"): Tile(64, 64, 32, 4, 3),
    ("weighted tile", "fp32"): Tile(64, 64, 32, 4, 3, strip=16),
    ("products", "fp32"): Tile(64, 64, 32, 4, 3, strip=64),
    ("best", "fp32"): Tile(64, 64, 32, 4, 3),
    ("best", "fp64"): Tile(32, 32, 32, 4, 2),
    ("sweep", "fp64"): Tile(32, 32, 32, 4, 2),
    ("weigh", "fp64"): Tile(32, 32, 32, 4, 2),
    ("tile", "fp64"): Tile(32, 32, 32, 4, 2),
    ("weighted tile", "fp64"): Tile(32, 32, 32, 4, 2),
    ("products", "fp64"): Tile(32, 64, 32, 4, 2, strip=64),
}

# What a sweep on a real GPU should try in their place. Some need more than 99 KB.
CANDIDATES: dict[tuple[str, str], list[Tile]] = {
    ("sweep", "large"): [
        Tile(128, 128, 32, 4, 5, strip=16),
        Tile(128, 128, 64, 8, 3, strip=16, registers=128),
        Tile(64, 128, 64, 4, 3, strip=16, registers=168),
    ],
    ("tile", "large"): [
        Tile(128, 128, 64, 4, 3, strip=16),
        Tile(128, 128, 32, 4, 5, strip=16),
        Tile(128, 128, 64, 8, 3, strip=16, registers=128),
        Tile(64, 128, 64, 4, 3, strip=16, registers=168),
    ],
    ("products", "large"): [
        Tile(128, 128, 64, 4, 3),
        Tile(128, 256, 64, 8, 3),
        Tile(256, 128, 64, 8, 4),
    ],
    ("sweep", "small"): [Tile(64, 64, 128, 4, 3), Tile(32, 32, 256, 4, 3)],
    ("tile", "small"): [Tile(32, 32, 128, 4, 3), Tile(64, 64, 64, 4, 3)],
    ("products", "small"): [Tile(64, 64, 64, 4, 4), Tile(128, 128, 64, 8, 3)],
}
