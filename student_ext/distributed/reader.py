"""Reading a distributed checkpoint without running code from it. Torch's own reader unpickles."""

import io
import os
import pickle
from pathlib import Path, PurePath
from typing import Any

import torch
import torch.distributed.checkpoint as dcp

_METADATA = (
    "BytesStorageMetadata",
    "ChunkStorageMetadata",
    "Metadata",
    "MetadataIndex",
    "StorageMeta",
    "TensorProperties",
    "TensorStorageMetadata",
    "_MEM_FORMAT_ENCODING",
)
_ALLOWED = {
    ("torch", "Size"),
    ("torch.serialization", "_get_layout"),
    ("torch.distributed.checkpoint.filesystem", "_StorageInfo"),
    *(("torch.distributed.checkpoint.metadata", name) for name in _METADATA),
}


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if module.split(".")[0] == "pathlib" and name.endswith("Path"):
            return PurePath  # where it was saved
        is_dtype = module == "torch" and isinstance(vars(torch).get(name), torch.dtype)
        if not is_dtype and (module, name) not in _ALLOWED:
            raise pickle.UnpicklingError(f"it refers to {module}.{name}")
        return super().find_class(module, name)


class Reader(dcp.FileSystemReader):
    def __init__(self, path: str | os.PathLike[str]) -> None:
        super().__init__(path)
        file = Path(path) / ".metadata"
        if not file.is_file():
            raise FileNotFoundError(f"{path} holds no finished checkpoint: it has no .metadata")
        try:
            self._metadata = _Unpickler(io.BytesIO(file.read_bytes())).load()
            # Where each entry sits in the nested state, as a tuple of keys.
            self.places = list(self._metadata.planner_data.values())
        except (pickle.UnpicklingError, EOFError, AttributeError) as error:
            raise ValueError(f"{file} is not a checkpoint's metadata: {error}") from error

    def read_metadata(self, *args: Any, **kwargs: Any) -> dcp.Metadata:
        return self._metadata


class Planner(dcp.DefaultLoadPlanner):
    def load_bytes(self, read_item: dcp.ReadItem, value: io.BytesIO) -> None:
        *parents, last = self.mappings[read_item.dest_index.fqn]
        container: Any = self.original_state_dict
        for key in parents:
            container = container[key]
        container[last] = torch.load(value, map_location="cpu", weights_only=True)
