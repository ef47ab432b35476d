"""What every Student head holds: parameters, options, and their place in the state dict."""

import dataclasses
import math
from typing import Any

import torch
from torch import Tensor, nn

from student_ext import checks
from student_ext.backends.fused import Classes
from student_ext.options import FORMS, Options

FORMAT_VERSION = 1

_OPTIONS = frozenset(field.name for field in dataclasses.fields(Options))


def _option(name: str) -> Any:
    return property(lambda self: getattr(self.options, name))


class HeadState(nn.Module):
    """The means and degrees of freedom of `classes`, out of `num_classes`."""

    weight: Tensor | None
    temperature: Tensor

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

    def __init__(
        self,
        num_classes: int,
        classes: range,
        dim: int,
        options: Options,
        weight: Tensor | None,
        device: torch.device | str | None,
        dtype: torch.dtype | None,
    ) -> None:
        super().__init__()
        checks.check_integer("dim", dim, 1)
        self.num_classes, self.dim, self.options = int(num_classes), int(dim), options
        self.classes, rows = classes, len(classes)
        self.means = nn.Parameter(torch.empty(rows, dim, device=device, dtype=dtype))
        self.raw_dof = nn.Parameter(torch.empty(rows, device=device, dtype=dtype))
        self.register_buffer("temperature", torch.empty((), device=device, dtype=dtype))
        if weight is not None:
            checks.check_floats("weight", weight)
            checks.check_per_class("weight", weight, num_classes, weight.device)
        # `to_empty` wipes buffers, and `reset_parameters` must bring the class weights back.
        self._given_weight = None if weight is None else weight.detach().clone()
        self.register_buffer(
            "weight", None if weight is None else self.means.new_empty(len(weight))
        )
        self.reset_parameters()

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _OPTIONS:
            name, value = "options", dataclasses.replace(self.options, **{name: value})
        super().__setattr__(name, value)

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """Xavier-uniform means and r, r as a [K, 1] matrix would be; temperature 1."""
        generator = self._generator()
        for parameter, width in ((self.means, self.dim), (self.raw_dof, 1)):
            bound = math.sqrt(6 / (self.num_classes + width))
            nn.init.uniform_(parameter, -bound, bound, generator)
        nn.init.ones_(self.temperature)
        if self.weight is None or self._given_weight is None or self.weight.is_meta:
            return
        if self._given_weight.is_meta:
            raise ValueError("weight was made on the meta device; make it with device='cpu'")
        self.weight.copy_(self._given_weight)

    def _generator(self) -> torch.Generator | None:
        return None

    @property
    def dof(self) -> Tensor:
        """The degrees of freedom n, derived from `raw_dof` as the form says."""
        return self._classes().n(self.options)

    def _classes(self) -> Classes:
        return Classes(self.means, self.raw_dof, True, self.weight)

    def get_extra_state(self) -> Tensor:
        # A tensor, so that safetensors and EMA helpers take it. Not a buffer, which would sit on
        # the GPU where the forward pass cannot read it without waiting.
        return torch.tensor([FORMAT_VERSION, FORMS.index(self.form)], device="cpu")

    def set_extra_state(self, state: Tensor) -> None:
        """Take over the stored form: it says what `raw_dof` means."""
        version, form = (round(number) for number in state.tolist()[:2])
        if version != FORMAT_VERSION or form not in range(len(FORMS)):
            raise ValueError(
                f"the state dict has format version {version} and form {form}; this release "
                f"reads version {FORMAT_VERSION}. Upgrade student-ext"
            )
        self.form = FORMS[form]

    def extra_repr(self) -> str:
        changed = (
            f"{field.name}={getattr(self.options, field.name)!r}"
            for field in dataclasses.fields(Options)
            if getattr(self.options, field.name) != field.default
        )
        return ", ".join([str(self.num_classes), str(self.dim), *changed])
