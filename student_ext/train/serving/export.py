"""A run's model as one ONNX or torch.export file, which needs nothing of this package."""

from __future__ import annotations

import json
import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import Dim, ExportedProgram

from student_ext import StudentLoss
from student_ext.data import InputError, replacing
from student_ext.encoders import TextEncoder
from student_ext.export import Predictor

from .model import Model
from .resize import Pictures

_MOST_ONNX = 2**31 - 2**24  # bytes in a protobuf message, less the graph's


class _Vectors(nn.Module):
    mean: Tensor
    std: Tensor

    def __init__(self, mean: tuple[float, ...], std: tuple[float, ...]) -> None:
        super().__init__()
        self.register_buffer("mean", torch.tensor(mean))
        self.register_buffer("std", torch.tensor(std))

    def forward(self, vectors: Tensor) -> Tensor:
        return (vectors - self.mean) / self.std


class _Shipped(nn.Module):
    """From what users have to probabilities: pictures, vectors, or tokens and their mask."""

    def __init__(self, model: Model) -> None:
        super().__init__()
        own, head = model.preprocessing, model.network.head
        self.prepare = Pictures(own) if own.kind == "images" else _Vectors(own.mean, own.std)
        self.backbone = model.network.backbone
        self.head: Any = Predictor(head) if isinstance(head, StudentLoss) else head

    def forward(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        batch = self.prepare(x) if mask is None else {"input_ids": x, "attention_mask": mask}
        return getattr(self.head, "probabilities", self.head)(self.backbone(batch))


def export(model: Model, path: Path) -> list[str]:
    """Write `model`, which is on the CPU, to an .onnx or .pt2 file. Returns its inputs' names."""
    examples, metadata = _examples(model), _metadata(model)
    free = {"images": (0, 1, 2), "vectors": (0,), "texts": (0, 1)}[model.preprocessing.kind]
    shapes = [dict.fromkeys(free, Dim.DYNAMIC) for _ in examples]
    shipped = _Shipped(model).to(memory_format=torch.contiguous_format).eval()  # type: ignore[call-overload]
    with _quietly(), torch.no_grad():
        program = torch.export.export(shipped, tuple(examples.values()), dynamic_shapes=shapes)
        with replacing(path, binary=True) as file:
            if path.suffix.lower() == ".pt2":
                torch.export.save(program, file, extra_files=metadata)
            else:
                file.write(_onnx(program, list(examples), metadata))
    return list(examples)


def _examples(model: Model) -> dict[str, Tensor]:
    own = model.preprocessing
    if own.kind == "texts":
        tokens = model.transform(["a", "a text of some more words", "b"])
        return {name: tokens[name] for name in ("input_ids", "attention_mask")}
    if own.kind == "vectors":
        return {"vectors": torch.zeros(2, *own.shape)}
    return {"pictures": torch.zeros(2, 37, 53, 3, dtype=torch.uint8)}


def _metadata(model: Model) -> dict[str, str]:
    metadata = {"classes": json.dumps(model.classes)}
    if isinstance(encoder := model.network.encoder, TextEncoder):
        if encoder.preprocessing["prompt"]:
            metadata["prompt"] = encoder.preprocessing["prompt"]
        # It has just run, so it pads and truncates as the model's own calls do.
        metadata["tokenizer"] = encoder.model.tokenizer.backend_tokenizer.to_str()
    return metadata


def _onnx(program: ExportedProgram, inputs: list[str], metadata: dict[str, str]) -> bytes:
    import onnx

    if sum(weights.nbytes for weights in program.state_dict.values()) > _MOST_ONNX:
        raise InputError("an ONNX file holds up to 2 GB, and this model is larger: use .pt2")
    converted = torch.onnx.export(
        program, input_names=inputs, output_names=["probabilities"], verbose=False
    )
    assert converted is not None
    proto = converted.model_proto
    for node in proto.graph.node:  # stack traces, with this machine's paths
        del node.metadata_props[:]
    onnx.helper.set_model_props(proto, metadata)
    return proto.SerializeToString()


@contextmanager
def _quietly() -> Iterator[None]:
    """The exporters warn of their own internals."""
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(logging.NOTSET)
