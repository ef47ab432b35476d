"""What every Student head holds: its parameters and buffers."""

import dataclasses
import math

import torch
from torch import Tensor, nn

from student_ext import checks
from student_ext.backends.fused import Classes
from student_ext.options import Options
from student_ext.stored_options import StoredOptions


class HeadState(StoredOptions):
    """The means and degrees of freedom of `classes`, out of `num_classes`."""

    weight: Tensor | None
    temperature: Tensor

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
        super().__init__(options, device)
        checks.check_integer("dim", dim, 1)
        self.num_classes, self.classes, self.dim = int(num_classes), classes, int(dim)
        self.means = nn.Parameter(torch.empty(len(classes), dim, device=device, dtype=dtype))
        self.raw_dof = nn.Parameter(torch.empty(len(classes), device=device, dtype=dtype))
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
        return Classes(self.means, _whole(self.raw_dof), True, None).n(self.options)

    def _classes(self) -> Classes:
        return Classes(_whole(self.means), _whole(self.raw_dof), True, self.weight)

    def extra_repr(self) -> str:
        changed = (
            f"{field.name}={getattr(self.options, field.name)!r}"
            for field in dataclasses.fields(Options)
            if getattr(self.options, field.name) != field.default
        )
        return ", ".join([str(self.num_classes), str(self.dim), *changed])


def _whole(parameter: Tensor) -> Tensor:
    """FSDP2 gathers parameters for `forward` alone. The other methods find them sharded."""
    if type(parameter) is nn.Parameter or not hasattr(parameter, "full_tensor"):
        return parameter
    from torch.distributed.tensor import Partial  # slow to import

    averaged = [Partial("avg")] * parameter.device_mesh.ndim  # type: ignore[attr-defined]
    return parameter.full_tensor(grad_placements=averaged)
