"""The tile settings. A benchmark may assign to TILES; the next call uses what it finds there."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Tile:
    rows: int  # of a program's result; a power of two from 16 to 256, as is `columns`
    columns: int
    depth: int  # of one step of the product
    warps: int
    stages: int  # steps of the product that are in flight, each in shared memory
    registers: int | None = None  # the most that a thread may have


# By kernel and bucket. "large" and "small" have fp16 operands: "small" serves while large tiles
# would leave processors idle. "weigh" is the second sweep, and "tile" of a loss that has one.
TILES: dict[tuple[str, str], Tile] = {
    ("sweep", "large"): Tile(128, 128, 64, 8, 3),
    ("weigh", "large"): Tile(128, 64, 64, 8, 3),
    ("tile", "large"): Tile(128, 128, 64, 8, 3),
    ("products", "large"): Tile(128, 128, 64, 8, 3),
    ("sweep", "small"): Tile(64, 32, 128, 4, 4),
    ("weigh", "small"): Tile(64, 32, 128, 4, 4),
    ("tile", "small"): Tile(64, 32, 128, 4, 4),
    ("products", "small"): Tile(64, 128, 64, 4, 3),
    ("sweep", "fp32"): Tile(64, 64, 32, 4, 3),
    ("weigh", "fp32"): Tile(64, 64, 32, 4, 3),
    ("tile", "fp32"): Tile(64, 64, 32, 4, 3),
    ("products", "fp32"): Tile(64, 64, 32, 4, 3),
    ("sweep", "fp64"): Tile(32, 32, 32, 4, 2),
    ("weigh", "fp64"): Tile(32, 32, 32, 4, 2),
    ("tile", "fp64"): Tile(32, 32, 32, 4, 2),
    ("products", "fp64"): Tile(32, 64, 32, 4, 2),
}
