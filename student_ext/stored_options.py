"""A head's options as attributes, and the ways in which its form travels with its parameters.

The form says what `raw_dof` means, so whatever copies the parameters must bring it along:

- `load_state_dict` and its kin call `set_extra_state`.
- timm's EMA and `torch.distributed.checkpoint` write into the tensors of `state_dict()`. So the
  extra state is a view of `_record`, which stays on the host, where reading it costs nothing.
- torch's `AveragedModel` copies parameters and buffers into a deep copy. So there is a buffer
  too. Reading it waits on the GPU, so only deep copies do, after a write to it.

Both are floats and are rounded: an average takes the new form once that outweighs the old.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from student_ext.options import FORMS, Options

FORMAT_VERSION = 1

_OPTIONS = frozenset(field.name for field in dataclasses.fields(Options))


def _option(name: str) -> Any:
    return property(lambda self: getattr(self.options, name))


def _form_in(record: list[float]) -> str:
    version, form = (round(number) for number in record[:2])
    if version != FORMAT_VERSION or form not in range(len(FORMS)):
        raise ValueError(
            f"the state dict has format version {version} and form {form}; this release "
            f"reads version {FORMAT_VERSION}. Upgrade student-ext"
        )
    return FORMS[form]


class StoredOptions(nn.Module):
    _record: np.ndarray  # the format version, and the form's position in FORMS
    _record_seen: list[float]
    _form_index: Tensor
    _writes_seen: int

    # Each can be assigned between steps, and is checked then.
    base = _option("base")
    margin = _option("margin")
    center_weight = _option("center_weight")
    form = _option("form")
    label_smoothing = _option("label_smoothing")
    ignore_index = _option("ignore_index")
    reduction = _option("reduction")
    backend = _option("backend")
    workspace = _option("workspace")
    regularizer = _option("regularizer")

    def __init__(self, options: Options, device: torch.device | str | None) -> None:
        super().__init__()
        self._options, self._is_copy = options, False
        self.register_buffer("_form_index", torch.empty((), device=device), persistent=False)
        self._publish()

    @property
    def options(self) -> Options:
        return self._current_options(may_wait=True)

    def _current_options(self, may_wait: bool) -> Options:
        if torch.compiler.is_compiling():
            return self._options
        if (record := self._record.tolist()) != self._record_seen:
            self._take_form(_form_in(record))
            self._record_seen = self._record.tolist()
        elif may_wait and self._is_copy and self._form_index._version != self._writes_seen:
            self._writes_seen = self._form_index._version
            if not self._form_index.is_meta:
                self._take_form(FORMS[round(self._form_index.item())])
        return self._options

    def _take_form(self, form: str) -> None:
        if form != self._options.form:
            self._options = dataclasses.replace(self._options, form=form)
            self._publish()

    def _publish(self, device: torch.device | None = None) -> None:
        index = FORMS.index(self._options.form)
        self._record_seen = [FORMAT_VERSION, index]
        self._record = np.array(self._record_seen, dtype=np.float32)
        with torch.inference_mode(False):  # such tensors do not count writes
            self._buffers["_form_index"] = self._form_index.new_full((), index, device=device)
        self._writes_seen = self._form_index._version

    def get_extra_state(self) -> Tensor:
        self._current_options(may_wait=True)
        return torch.from_numpy(self._record)

    def set_extra_state(self, state: Tensor) -> None:
        self._options = dataclasses.replace(self._options, form=_form_in(state.tolist()))
        # Loading with assign=True takes a head off the meta device, but leaves this buffer there.
        self._publish(next(self.parameters()).device if self._form_index.is_meta else None)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _OPTIONS:
            checked = dataclasses.replace(self.options, **{name: value})
            self._take_form(checked.form)
            self._options = checked
        elif name == "_form_index":
            self._publish(value.device)  # a loader hands over an uninitialised tensor
        else:
            super().__setattr__(name, value)

    def train(self, mode: bool = True) -> Self:
        self._current_options(may_wait=True)  # compiled code cannot look
        return super().train(mode)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        self._current_options(may_wait=True)
        super()._apply(fn, recurse)
        self._publish()  # `to_empty` wipes the buffer
        return self

    def __getstate__(self) -> dict[str, Any]:
        self._current_options(may_wait=True)
        return super().__getstate__()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._is_copy = True
        self._publish()
