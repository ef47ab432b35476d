"""Checkpoints in torch.distributed.checkpoint's format, which load on any number of ranks."""

import io
import os
import pickle
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor, nn
from torch.distributed.checkpoint import state_dict as states
from torch.optim import Optimizer

from student_ext.distributed.ddp import sharded_heads
from student_ext.distributed.ranks import Ranks
from student_ext.distributed.reader import Planner, Reader

FORMAT_VERSION = 1

PathLike = str | os.PathLike[str]


def save(
    path: PathLike, model: nn.Module, optimizer: Optimizer | None = None, extra: Any = None
) -> None:
    """Write a new checkpoint folder. Every rank calls this, with the same `extra`.

    `extra` may hold tensors, numbers, strings and containers of them.
    """
    if (Path(path) / ".metadata").exists():  # written last, so an unfinished folder has none
        raise FileExistsError(f"{path} already holds a checkpoint; save into a new folder")
    state = {
        "version": FORMAT_VERSION,
        "extra": _pack(extra),
        "model": states.get_model_state_dict(model),
    }
    if optimizer is not None:
        # Torch would lay out an optimiser that has no state yet, by taking a step.
        fresh, first = not optimizer.state, optimizer.param_groups[0]["params"][0]
        optimizer.state.setdefault(first, {})
        state["optimizer"] = _optimizer_state(model, optimizer)
        if fresh:
            optimizer.state.clear()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "torch.distributed is disabled")
        dcp.save(state, storage_writer=dcp.FileSystemWriter(path))


def load(path: PathLike, model: nn.Module, optimizer: Optimizer | None = None) -> Any:
    """Fill `model`, whose head may be sharded or plain, and `optimizer`. Returns `extra`."""
    reader = Reader(path)
    header = _read(reader, {"version": None, "extra": None})
    if header["version"] != FORMAT_VERSION:
        raise ValueError(
            f"{path} has format version {header['version']}; this release reads version "
            f"{FORMAT_VERSION}. Upgrade student-ext"
        )
    extra = torch.load(io.BytesIO(header["extra"]), map_location="cpu", weights_only=True)
    lenient = states.StateDictOptions(strict=False)
    # A head's form comes first, since it decides which tensors the head has.
    forms = {
        k: v for k, v in states.get_model_state_dict(model).items() if k.endswith("_extra_state")
    }
    states.set_model_state_dict(model, _read(reader, {"model": forms})["model"], options=lenient)
    state: dict[str, Any] = {"model": states.get_model_state_dict(model)}
    if optimizer is not None:
        _lay_out(optimizer)
        state["optimizer"] = wanted = _optimizer_state(model, optimizer)
        _match_saved(wanted, reader)
    _read(reader, state)
    states.set_model_state_dict(model, state["model"])
    if optimizer is not None:
        loaded = _convert_shards(model, optimizer, state["optimizer"], _own_rows)
        states.set_optimizer_state_dict(model, optimizer, loaded, options=lenient)
    return extra


def _match_saved(wanted: dict[str, Any], reader: Reader) -> None:
    """Ask for an optimiser's state in the shape in which it was saved, perhaps by another kind."""
    saved = {place[1:4] for place in reader.places if place[0] == "optimizer"}
    if not saved:
        raise ValueError(f"{reader.path} was saved without an optimizer")
    for index, group in enumerate(wanted["param_groups"]):
        for key in [key for key in group if ("param_groups", index, key) not in saved]:
            del group[key]
    # A parameter that never had a gradient has no state.
    names = {place[1] for place in saved if place[0] == "state"}
    wanted["state"] = {name: dict(own) for name, own in wanted["state"].items() if name in names}
    for name, own in wanted["state"].items():
        if "step" in own:  # SparseAdam's is an int, Adam's a scalar, and RowAdam has one a row
            step = reader.read_metadata().state_dict_metadata[f"optimizer.state.{name}.step"]
            is_tensor = isinstance(step, dcp.TensorStorageMetadata)
            own["step"] = torch.zeros(step.size) if is_tensor else 0  # type: ignore[union-attr]


def _lay_out(optimizer: Optimizer) -> None:
    """Get the optimiser ready to have state to load into."""
    optimizer.zero_grad()  # torch does the rest, but with dense gradients
    if isinstance(optimizer, torch.optim.SparseAdam) and not optimizer.state:
        for parameter in (p for group in optimizer.param_groups for p in group["params"]):
            parameter.grad = torch.zeros_like(parameter, layout=torch.sparse_coo)
        optimizer.step()
        optimizer.zero_grad()


def _read(reader: Reader, state: dict[str, Any]) -> dict[str, Any]:
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "torch.distributed is disabled")
            dcp.load(state, storage_reader=reader, planner=Planner(), no_dist=True)
    except dcp.CheckpointException as error:  # a BaseException, with a traceback for a message
        cause = error.failures[0][0]
        raise ValueError(f"cannot load {reader.path}: {cause}") from cause
    return state


def _pack(extra: Any) -> bytes:
    buffer = io.BytesIO()
    torch.save(extra, buffer)
    try:
        torch.load(io.BytesIO(buffer.getvalue()), map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        raise TypeError(
            "extra may hold only tensors, numbers, strings and containers of them"
        ) from error
    return buffer.getvalue()


def _optimizer_state(model: nn.Module, optimizer: Optimizer) -> dict[str, Any]:
    def mark(ranks: Ranks, parameter: Tensor, value: Tensor) -> Tensor:
        if value.shape not in (parameter.shape, parameter.shape[:1]):
            raise ValueError(
                f"{type(optimizer).__name__} keeps state of shape {tuple(value.shape)} for a shard "
                f"of shape {tuple(parameter.shape)}; only elementwise state can be split anew"
            )
        return ranks.as_dtensor(value)

    state = states.get_optimizer_state_dict(model, optimizer)
    return _convert_shards(model, optimizer, state, mark)


def _own_rows(ranks: Ranks, parameter: Tensor, value: Tensor) -> Tensor:
    return ranks.own_rows("the optimiser's state", value)


def _convert_shards(
    model: nn.Module,
    optimizer: Optimizer,
    state: dict[str, Any],
    convert: Callable[[Ranks, Tensor, Tensor], Tensor],
) -> dict[str, Any]:
    """`state`, with `convert` applied to what the optimiser keeps for a sharded head's rows."""
    ranks = {p: head.ranks for head in sharded_heads(model).values() for p in head.parameters()}
    entries = dict(state["state"])
    for group, named in zip(optimizer.param_groups, state["param_groups"], strict=True):
        for parameter, name in zip(group["params"], named["params"], strict=True):
            if parameter in ranks and name in entries:
                entries[name] = {
                    key: convert(ranks[parameter], parameter, value)
                    if isinstance(value, Tensor) and value.ndim
                    else value
                    for key, value in entries[name].items()
                }
    return {**state, "state": entries}
