"""A sweep of Triton's tile settings: each candidate alone, against the shipped ones."""

import dataclasses
import functools

import torch

from bench.contenders import Contender, Entry, Target, student
from bench.problem import Problem, Setting, Shape
from student_ext.triton_kernels import backend, plan, tiles


def contenders(shape: Shape, setting: Setting) -> dict[str, Contender]:
    entries: dict[str, Contender] = {"triton": functools.partial(student, backend="triton")}
    for key, candidates in tiles.CANDIDATES.items():
        for tile in candidates if _is_used(key, shape, setting) else ():
            if tile != tiles.TILES[key]:
                numbers = " ".join(str(value) for value in dataclasses.astuple(tile))
                entries[f"{key[0]} {key[1]}: {numbers}"] = functools.partial(_with, key, tile)
    return entries


def _is_used(key: tuple[str, str], shape: Shape, setting: Setting) -> bool:
    chip = plan.chip_of(torch.device(setting.device))
    bucket = chip.bucket(shape.batch, shape.classes) if setting.autocast else "fp32"
    return key[1] == bucket and key[0] in ("sweep", "tile", "products")  # plain labels' kernels


def _with(key: tuple[str, str], tile: tiles.Tile, problem: Problem) -> Entry:
    entry, own_plans = student(problem, "triton"), functools.cache(plan.Plan)

    def run(target: Target) -> object:
        shipped, tiles.TILES[key] = tiles.TILES[key], tile
        plans, backend.planned = backend.planned, own_plans  # type: ignore[attr-defined,assignment]
        try:
            return entry.run(target)
        finally:
            tiles.TILES[key], backend.planned = shipped, plans  # type: ignore[attr-defined]

    return dataclasses.replace(entry, run=run)
