"""A sweep of Triton's tile settings: each candidate alone, against the shipped ones."""

import dataclasses
import functools

import torch

from bench import contenders, measure
from bench.contenders import Contender, Entry, Target
from bench.problem import Problem, Setting, Shape
from student_ext.triton_kernels import plan, tiles


def compare(shape: Shape, setting: Setting) -> list[measure.Result]:
    entries: dict[str, Contender] = {"shipped": contenders.HEADS["triton"]}
    for key, candidates in tiles.CANDIDATES.items():
        for tile in candidates if _is_used(key, shape, setting) else ():
            if tile != tiles.TILES[key]:
                numbers = " ".join(str(value) for value in dataclasses.astuple(tile))
                entries[f"{key[0]} {key[1]}: {numbers}"] = functools.partial(_with, key, tile)
    return measure.compare(entries, shape, setting)


def _is_used(key: tuple[str, str], shape: Shape, setting: Setting) -> bool:
    chip = plan.chip_of(torch.device(setting.device))
    bucket = chip.bucket(shape.batch, shape.classes) if setting.autocast else "fp32"
    return key[1] == bucket and key[0] in ("sweep", "tile", "products")  # plain labels' kernels


def _with(key: tuple[str, str], tile: tiles.Tile, problem: Problem) -> Entry:
    entry = contenders.HEADS["triton"](problem)

    def run(target: Target) -> object:
        shipped, tiles.TILES[key] = tiles.TILES[key], tile
        try:
            return entry.run(target)
        finally:
            tiles.TILES[key] = shipped

    return dataclasses.replace(entry, run=run)
