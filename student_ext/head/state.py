"""What a head stores, and how that survives copying, casting and each kind of loader."""

import dataclasses
import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Self

import torch
from torch import Tensor, nn

from student_ext import torch_private
from student_ext.loss import checks, tempered
from student_ext.loss.classes import Classes
from student_ext.loss.options import FORMS, Constants, Options

# Version 1 lacks the tempered form. In version 2 that form is steep, and has a seed.
FORMAT_VERSION = 3
_USES_PRIOR, _STEEP = 4, 8  # added to the form's position in the record
# A tempered head's means start so short that a fine-tune's small steps outweigh their random start.
START_LENGTH, START_RAW_DOF = 1e-4, 0.1

HF_MARK = "_is_hf_initialized"  # transformers sets it on a tensor that came from a checkpoint

_TENSORS = ("means", "raw_dof", "tally", "temperature", "weight")
_OPTIONS = frozenset(field.name for field in dataclasses.fields(Options))


class HeadState(nn.Module):
    """The means and degrees of freedom of `classes`, out of `num_classes`."""

    weight: Tensor | None
    temperature: Tensor
    tally: Tensor  # [K + 1]: the counts that the user gave, or zeros, and then their sum
    _unfilled: frozenset[str] | None = None  # kept only while a head from the meta device is loaded
    # [K, RIVALS], from `find_rivals`. As a buffer, DDP would send it in every step.
    _rivals: Tensor | None = None

    def __init__(
        self,
        num_classes: int,
        classes: range,
        dim: int,
        options: Options,
        weight: Tensor | None,
        counts: Tensor | None,
        device: torch.device | str | None,
        dtype: torch.dtype | None,
    ) -> None:
        super().__init__()
        checks.check_integer("dim", dim, 1)
        self.num_classes, self.classes, self.dim = int(num_classes), classes, int(dim)
        blank = torch.empty((), device=device, dtype=dtype)
        self.means = nn.Parameter(blank.new_empty(len(classes), dim))
        self.raw_dof = nn.Parameter(blank.new_empty(len(classes)))
        if weight is not None:
            checks.check_floats("weight", weight)
            checks.check_per_class("weight", weight, num_classes, weight.device)
        if counts is not None:
            checks.check_counts(counts, num_classes, options.form)
        # `to_empty` wipes buffers, and `reset_parameters` must bring these back.
        self._given = {
            "weight": None if weight is None else weight.detach().clone(),
            "tally": None if counts is None else tempered.tally(counts),
        }
        self.register_buffer("temperature", blank)
        self.register_buffer("weight", None if weight is None else blank.new_empty(num_classes))
        self.register_buffer("_extra_state", None)
        self._options = options
        self._clear_tally()
        self._store()
        self.reset_parameters()
        if blank.is_meta:
            # transformers lists the keys that it will load before it has read the stored form.
            self.register_buffer("tally", self.tally, persistent=True)
            self._unfilled = frozenset()

    def reset_parameters(self) -> None:
        """Start afresh, with random means and the constructor's class weights and counts."""
        for name in _TENSORS:
            self._start(name)

    @torch.no_grad()
    def _start(self, name: str) -> None:
        # In transformers' `_init_weights`, nn.init passes over the tensors that were loaded.
        tensor, given = getattr(self, name), self._given.get(name)
        if tensor is None or tensor.is_meta:
            return
        if given is not None:
            if given.is_meta:
                argument = "counts" if name == "tally" else name
                raise ValueError(f"{argument} was made on the meta device; give it device='cpu'")
            tensor.copy_(given)
        elif name not in ("means", "raw_dof"):
            nn.init.constant_(tensor, 0 if name == "tally" else 1)
        elif self.form != "tempered":  # Xavier's start, for which r counts as a [K, 1] matrix
            bound = math.sqrt(6 / (self.num_classes + (self.dim if name == "means" else 1)))
            nn.init.uniform_(tensor, -bound, bound, self._generator())
        elif name == "means":
            bound = START_LENGTH * math.sqrt(3 / self.dim)
            nn.init.uniform_(tensor, -bound, bound, self._generator())
        else:
            nn.init.constant_(tensor, START_RAW_DOF)

    # Options are attributes. Those that decide the predictions are stored, in `_extra_state`.

    @property
    def options(self) -> Options:
        # accelerate loads by replacing buffers, which is why the extra state is also one.
        if not torch_private.is_traced():
            record: Any = self._buffers["_extra_state"]
            if not (record is self._record or record.is_meta or torch_private.in_functorch()):
                self.set_extra_state(record)
        return self._options

    def _store(self, **changes: Any) -> None:
        """Change options, and bring the record of the stored ones up to date."""
        form = changes.get("form", self._options.form)
        is_new = form != self._options.form
        if is_new:
            changes = {"steep": False, "robustness": None} | changes
        self._options = dataclasses.replace(self._options, **changes)
        if self.tally.is_meta or (is_new and form != "tempered"):
            self._clear_tally()
        self.register_buffer("tally", self.tally, persistent=form == "tempered")
        self._record = _record(self._options, self.temperature.device)
        self._buffers["_extra_state"] = self._record

    def _clear_tally(self) -> None:
        dtype = tempered.tally_dtype(self.temperature.device)
        self._buffers["tally"] = self.temperature.new_zeros(self.num_classes + 1, dtype=dtype)

    def get_extra_state(self) -> Tensor:
        return _record(self.options, "cpu")

    def set_extra_state(self, state: Tensor) -> None:
        version, flags = (round(number) for number in state.tolist()[:2])
        form = flags % _USES_PRIOR
        if version not in range(1, FORMAT_VERSION + 1) or form not in range(len(FORMS)):
            raise ValueError(
                f"the state dict has format version {version} and form {form}; this release "
                f"reads up to version {FORMAT_VERSION}. Upgrade student-ext"
            )
        if version < 3:
            self._store(form=FORMS[form], steep=FORMS[form] == "tempered")
        else:
            use_prior, steep = bool(flags & _USES_PRIOR), bool(flags & _STEEP)
            self._store(form=FORMS[form], use_prior=use_prior, steep=steep)

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *rest: Any) -> None:  # type: ignore[override]
        if prefix + "_extra_state" in state_dict:  # first, since the form decides the other keys
            self.set_extra_state(state_dict[prefix + "_extra_state"])
        state_dict.pop(prefix + "seed", None)
        if isinstance(tally := state_dict.get(prefix + "tally"), Tensor):
            state_dict[prefix + "tally"] = tally.to(tempered.tally_dtype(tally.device))
        self._unfilled = None
        super()._load_from_state_dict(state_dict, prefix, *rest)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        self.options  # noqa: B018 - reads a new record before `to_empty` can wipe it
        # The tally follows the device alone, since counts would overflow in half precision.
        tally, self._buffers["tally"] = self.tally, None
        super()._apply(fn, recurse)
        device = self.temperature.device
        tally = torch.zeros_like(tally, device="cpu") if tally.is_meta else tally
        self._buffers["tally"] = tally.to(device, tempered.tally_dtype(device))
        if self._rivals is not None:
            self._rivals = None if device.type == "meta" else self._rivals.to(device)
        self._store()
        return self

    if TYPE_CHECKING:  # for the properties at the end of this file

        def __getattr__(self, name: str) -> Any: ...

    def __setattr__(self, name: str, value: Any) -> None:
        if name in ("form", "use_prior", "steep"):
            self.options  # noqa: B018 - a record that a loader has put in place comes first
            self._store(**{name: value})
        elif name in _OPTIONS:
            self._options = dataclasses.replace(self.options, **{name: value})
        elif name == "_extra_state":  # from transformers, and uninitialised unless it is marked
            if getattr(value, HF_MARK, False):
                self.set_extra_state(value)
            self._store()
        else:
            super().__setattr__(name, value)
            if name == "temperature":  # a loader is taking the head off the meta device
                self._store(form=self.form)
            if self._unfilled is not None:
                self._follow_transformers(name, value)

    def _follow_transformers(self, name: str, value: Any) -> None:
        """Start the tensors that `from_pretrained` found no value for.

        It assigns every tensor, and marks those that it loaded. It then initialises the kinds of
        module that it knows, and puts the same mark on all modules.
        """
        assert self._unfilled is not None
        if name in _TENSORS:
            unfilled = self._unfilled - {name}
            self._unfilled = unfilled if getattr(value, HF_MARK, False) else unfilled | {name}
        elif name == HF_MARK and not self.means.is_meta:
            unfilled, self._unfilled = self._unfilled, None
            for missing in sorted(unfilled):
                self._start(missing)

    def extra_repr(self) -> str:
        usual = vars(Options())
        changed = (f"{k}={v!r}" for k, v in vars(self.options).items() if v != usual[k])
        return ", ".join([str(self.num_classes), str(self.dim), *changed])

    @property
    def dof(self) -> Tensor:
        """The degrees of freedom n, derived from `raw_dof` as the form says."""
        raw_dof = _whole(self.raw_dof)
        return Classes(self.means, raw_dof, True, None, self.num_classes).n(self.options)

    @property
    def constants(self) -> Constants:
        """The numbers of this head's loss, with the form's defaults filled in."""
        return self.options.constants(self.num_classes, self.dim)

    @property
    def counts(self) -> Tensor:
        """A copy of how common each label is, [K], or zeros. Assign to it to change them."""
        return self.tally[:-1].round().long()

    @counts.setter
    def counts(self, counts: Tensor | None) -> None:
        counts = torch.zeros(self.num_classes) if counts is None else counts
        checks.check_counts(counts, self.num_classes, self.form)
        self.tally.copy_(tempered.tally(counts))

    def _classes(self, with_prior: bool) -> Classes:
        classes = self._unchecked_classes(with_prior)
        classes.check(len(self.classes))
        return classes

    def _unchecked_classes(self, with_prior: bool) -> Classes:
        buffers = self._buffers  # quicker than attributes
        own: Any = self._parameters
        with_prior = with_prior and self._options.form == "tempered"
        weight, tally = buffers["weight"], buffers["tally"] if with_prior else None
        means, raw_dof = own.get("means"), own.get("raw_dof")
        if not type(means) is type(raw_dof) is nn.Parameter:  # parametrized, or sharded
            means, raw_dof = _whole(self.means), _whole(self.raw_dof)
        return Classes(means, raw_dof, True, weight, self.num_classes, None, tally)

    def _generator(self) -> torch.Generator | None:
        return None


def _record(options: Options, device: torch.device | str) -> Tensor:
    flags = FORMS.index(options.form) + _USES_PRIOR * options.use_prior + _STEEP * options.steep
    return torch.tensor([FORMAT_VERSION, flags], dtype=torch.float32, device=device)


def _option(name: str) -> property:
    if name in ("margin", "center_weight", "robustness"):  # None leaves these to the form
        return property(lambda head: getattr(head.constants, name))
    return property(lambda head: getattr(head.options, "room" if name == "workspace" else name))


for _name in _OPTIONS:
    setattr(HeadState, _name, _option(_name))


def _whole(parameter: Tensor) -> Tensor:
    """FSDP2 gathers parameters for `forward` alone. The other methods find them sharded."""
    if type(parameter) is nn.Parameter or not hasattr(parameter, "full_tensor"):
        return parameter
    from torch.distributed.tensor import Partial  # slow to import

    averaged = [Partial("avg")] * parameter.device_mesh.ndim  # type: ignore[attr-defined]
    return parameter.full_tensor(grad_placements=averaged)
