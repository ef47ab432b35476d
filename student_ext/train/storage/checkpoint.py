"""A run's checkpoint: one file, and beside it a folder for a sharded head's classes."""

from __future__ import annotations

import pickle
import shutil
from pathlib import Path
from typing import Any

import torch
from torch.optim import Optimizer

from student_ext.data import InputError, replacing
from student_ext.train.architecture.network import Network
from student_ext.train.inputs.preprocessing import framing
from student_ext.train.loop.trainer import Trainer
from student_ext.train.settings import upgraded

from . import rundir


def save(directory: Path, about: dict[str, Any], trainer: Trainer) -> None:
    """Every rank calls this. Whenever it is interrupted, the earlier checkpoint stays whole."""
    network, optimiser, world = trainer.network, trainer.optimiser, trainer.world
    state: dict[str, Any] = about | {
        "format": rundir.FORMAT,
        "history": trainer.history,
        "optimisers": {"backbone": optimiser.backbone.state_dict()},
        "scaler": optimiser.scaler.state_dict(),
        "cleaner": trainer.selection.state_dict(),
        "dial": trainer.dial.state_dict(),
        "scores": trainer.scores and trainer.scores.state_dict(),
        "unreadable": {name: feed.unreadable for name, feed in trainer.feeds.items()},
    }
    earlier = world.on_main(lambda: list(directory.glob("head-[0-9]*")))
    if trainer.settings.sharded:
        number = max((int(folder.name[5:]) for folder in earlier), default=0) + 1
        state["shards"] = f"head-{number}"
        state["network"] = network.backbone.state_dict(prefix="backbone.")
        _save_shards(directory / state["shards"], network.head, optimiser.head)
    else:
        state["network"] = network.state_dict()
        state["optimisers"]["head"] = optimiser.head.state_dict()

    def write() -> None:
        with replacing(directory / rundir.CHECKPOINT, binary=True) as file:
            torch.save(state, file)
        for folder in earlier:
            shutil.rmtree(folder)

    world.on_main(write)


def _save_shards(folder: Path, head: Any, optimiser: Optimizer) -> None:
    from torch.distributed.checkpoint import CheckpointException

    from student_ext import distributed

    try:
        distributed.save(folder, head, optimiser)
    except CheckpointException as error:  # on every rank, with tracebacks for a message
        shutil.rmtree(folder, ignore_errors=True)
        cause = next(iter(error.failures.values()))[0]
        raise OSError(f"cannot write {folder}; is the disk full? {cause}") from error


def read(directory: Path) -> dict[str, Any]:
    """The file's content, in today's format."""
    path = directory / rundir.CHECKPOINT
    if not path.exists():
        started = (directory / rundir.SETTINGS).exists()
        advice = "its first epoch has not ended" if started else "give a run's --output directory"
        raise InputError(f"{directory} holds no {rundir.CHECKPOINT}; {advice}")
    try:
        state = torch.load(path, map_location="cpu", weights_only=True)
    except (pickle.UnpicklingError, RuntimeError, EOFError, OSError) as error:
        raise InputError(f"{path} is damaged, or is no checkpoint of student-ext") from error
    is_first = rundir.format_of(state, path) == 1
    state["settings"] = upgraded(state["settings"])
    return _from_format_1(state) if is_first else state


def _from_format_1(state: dict[str, Any]) -> dict[str, Any]:
    settings, inputs = state["settings"], state.pop("inputs")
    if len(inputs["shape"]) == 3:
        arrays = settings["data"].lower().endswith(".npz") or "cifar" in settings["preset"]
        inputs |= framing(inputs["shape"][1], arrays)
    # One optimiser held everything, the head's parameters last.
    whole, scaler = state.pop("optimiser").values()
    (group,) = whole["param_groups"]
    count = len(group["params"]) - (settings["head"] != "gaussian" or settings["covariance"]) - 1
    optimisers = {
        name: {
            "state": {i: whole["state"][i] for i in indices if i in whole["state"]},
            "param_groups": [group | {"params": indices}],
        }
        for name, indices in (
            ("backbone", group["params"][:count]),
            ("head", group["params"][count:]),
        )
    }
    return state | {"preprocessing": inputs, "optimisers": optimisers, "scaler": scaler}


def load_weights(
    directory: Path, state: dict[str, Any], network: Network, optimiser: Optimizer | None = None
) -> None:
    """Fill the network, and the head's `optimiser`. The head may be sharded or not."""
    weights = dict(state["network"])
    if network.encoder is not None:  # a frozen one is in a folder of its own
        weights = network.encoder.state_dict(prefix="backbone.encoder.") | weights
    head: Any = network.head
    if "shards" in state:
        from student_ext import distributed

        network.backbone.load_state_dict({k.partition(".")[2]: v for k, v in weights.items()})
        distributed.load(directory / state["shards"], head, optimiser)
        return
    network.load_state_dict(weights)
    if optimiser is not None:
        saved = state["optimisers"]["head"]
        if network.settings.sharded:  # format 1 kept every class's moments
            own = slice(head.classes.start, head.classes.stop)
            for moments in saved["state"].values():
                moments |= {key: value[own].clone() for key, value in moments.items() if value.ndim}
        optimiser.load_state_dict(saved)


def restore(directory: Path, state: dict[str, Any], trainer: Trainer) -> None:
    optimiser = trainer.optimiser
    load_weights(directory, state, trainer.network, optimiser.head)
    optimiser.backbone.load_state_dict(state["optimisers"]["backbone"])
    if state["scaler"]:
        optimiser.scaler.load_state_dict(state["scaler"])
    trainer.history = state["history"]
    trainer.selection.load_state_dict(state["cleaner"])
    trainer.dial.load_state_dict(state.get("dial"))
    if trainer.scores:
        trainer.scores.load_state_dict(state["scores"])
    for name, feed in trainer.feeds.items():
        feed.unreadable |= state["unreadable"].get(name, {})
