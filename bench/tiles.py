"""A sweep of Triton's blockings: each candidate alone, against the shipped ones."""

import dataclasses
import functools

import torch

from bench.contenders import Contender, Entry, Target, student
from bench.problem import Problem, Setting, Shape
from student_ext.triton_kernels import backend, config, plan, tuning
from student_ext.triton_kernels.tuning import Blocking

# What to try in place of tuning.BLOCKINGS. Some need more than 99 KB.
CANDIDATES: dict[tuple[str, str], list[Blocking]] = {
    ("flash_rows", "narrow"): [
        Blocking(64, 64, 128, 4, 2),
        Blocking(64, 32, 128, 4, 3),
        Blocking(128, 64, 128, 8, 3, resident=1),
    ],
    ("flash_rows", "wide"): [Blocking(64, 32, 256, 4, 2), Blocking(128, 32, 256, 8, 3, resident=1)],
    ("flash_classes", "narrow"): [Blocking(32, 64, 128, 4, 3), Blocking(64, 64, 128, 4, 2)],
    ("flash_classes", "wide"): [Blocking(32, 64, 256, 4, 2), Blocking(32, 128, 256, 8, 3)],
    ("store", "large"): [
        Blocking(128, 128, 64, 4, 3, strip=16),
        Blocking(128, 128, 64, 8, 3, strip=16, registers=128),
        Blocking(64, 128, 64, 4, 3, strip=16, registers=168),
    ],
    ("columns", "large"): [
        Blocking(1024, 128, 0, 8, 1, strip=16),
        Blocking(256, 64, 0, 4, 1, strip=16),
    ],
    ("products", "large"): [
        Blocking(128, 128, 32, 4, 6),
        Blocking(128, 256, 64, 8, 4, strip=64, resident=1),
        Blocking(256, 128, 64, 8, 4, resident=1),
    ],
    ("store", "small"): [Blocking(64, 64, 128, 4, 3), Blocking(32, 32, 256, 4, 3)],
    ("products", "small"): [Blocking(64, 64, 64, 4, 4), Blocking(128, 128, 64, 8, 3)],
}


def contenders(shape: Shape, setting: Setting) -> dict[str, Contender]:
    entries: dict[str, Contender] = {"triton": functools.partial(student, backend="triton")}
    for key, candidates in CANDIDATES.items():
        for blocking in candidates if _is_used(key, shape, setting) else ():
            if blocking != tuning.BLOCKINGS[key]:
                numbers = " ".join(str(value) for value in dataclasses.astuple(blocking))
                entries[f"{key[0]} {key[1]}: {numbers}"] = functools.partial(_with, key, blocking)
    return entries


def _is_used(key: tuple[str, str], shape: Shape, setting: Setting) -> bool:
    """Whether a step of the default form in half precision takes this entry."""
    chip, flash = tuning.chip_of(torch.device(setting.device)), shape.dim <= config.WIDEST_FLASH
    bucket = chip.flash_bucket(shape.dim) if flash else chip.bucket(shape.batch, shape.classes)
    return setting.autocast and key[1] == bucket


def _with(key: tuple[str, str], blocking: Blocking, problem: Problem) -> Entry:
    entry, own_plans = student(problem, "triton"), functools.cache(plan.planned.__wrapped__)

    def run(target: Target) -> object:
        shipped, tuning.BLOCKINGS[key] = tuning.BLOCKINGS[key], blocking
        plans, backend.planned = backend.planned, own_plans  # type: ignore[attr-defined,assignment]
        try:
            return entry.run(target)
        finally:
            tuning.BLOCKINGS[key], backend.planned = shipped, plans  # type: ignore[attr-defined]

    return dataclasses.replace(entry, run=run)
