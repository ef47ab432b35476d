"""Loading a pretrained model from the hub or from a folder."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

from student_ext.data import InputError
from student_ext.data.errors import is_out_of_memory


@contextmanager
def loading(name: str) -> Iterator[None]:
    """Turn a failure to load the model `name` into an error that says what to do."""
    try:
        with torch.random.fork_rng([]):  # the weights start random
            yield
    except Exception as error:  # the hub's client and the two libraries raise many types
        if is_out_of_memory(error):
            raise
        advice = (
            "The folder must hold a model as timm or sentence-transformers saves it."
            if Path(name).is_dir()
            else "Pictures need a timm model, and texts a sentence-transformers one. Without a"
            " network, download the model elsewhere (`hf download REPOSITORY --local-dir DIR`;"
            " timm's models are at timm/NAME) and add --encoder DIR."
        )
        cause = str(error).strip().partition("\n")[0].rstrip(".")
        raise InputError(f"cannot load the encoder {name}: {cause}. {advice}") from error
