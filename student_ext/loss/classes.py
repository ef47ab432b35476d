"""All that a call knows about the classes that it scores."""

from typing import NamedTuple

import torch
from torch import Tensor

from student_ext.loss import checks, precision, tempered
from student_ext.loss.options import Constants, Options


class Classes(NamedTuple):
    means: Tensor  # [K, D]
    dof: Tensor  # [K]
    raw: bool  # dof is the head's r; the kernels derive n, which saves launches both ways
    weight: (
        Tensor | None
    )  # [K]. Until `held` cuts them, a shard's weight and tally have all classes
    total: int  # how many classes the head has: more than K in a shard or a sample
    # The prior comes from one of these two. With neither, it is even.
    prior: Tensor | None = None  # pi [K]
    tally: Tensor | None = None  # [K + 1]: each class's count, and then their sum

    def check(self, held: int) -> None:
        """A user may have replaced any of a head's tensors. It should have `held` classes."""
        means, dof, raw, weight, total, _, tally = self
        checks.check_floats("means", means)
        if means.ndim != 2 or means.shape[0] != held:
            raise ValueError(
                f"means must have shape [{held}, D], a row for each class, but has "
                f"{tuple(means.shape)}. To add classes, make a larger head and copy into it"
            )
        checks.check_per_class("raw_dof" if raw else "dof", dof, held, means.device)
        if weight is not None:
            checks.check_per_class("weight", weight, total, means.device)
        if tally is not None and tally.shape != (total + 1,):
            raise ValueError(f"tally must have shape [{total + 1}]; assign to head.counts instead")

    def held(self, first: int) -> "Classes":
        """In a shard that starts at `first`, leave out the other ranks' class weights and prior."""
        count = self.dof.shape[0]
        if count == self.total or self.prior is not None:  # whole, or cut already by a draw
            return self
        own = slice(first, first + count)
        weight = None if self.weight is None else self.weight[own]
        prior = None if self.tally is None else tempered.prior(self.tally, own)
        return self._replace(weight=weight, prior=prior, tally=None)

    def constants(self, options: Options) -> Constants:
        return options.constants(self.total, self.means.shape[1])

    def n(self, options: Options) -> Tensor:
        """The degrees of freedom."""
        if not self.raw:
            checks.check_dof(self.dof)
            return self.dof
        r = self.dof.to(precision.accumulator(self.dof))
        least = self.constants(options).least_dof
        return (r.abs() if options.form == "paper" else r.square()) + least

    @property
    def has_prior(self) -> bool:
        return self.prior is not None or self.tally is not None

    def shares(self, dtype: torch.dtype, of: Tensor | slice | None = None) -> Tensor:
        """pi, of some or all classes."""
        of = slice(None) if of is None else of  # torch 2.11 cannot compile a slice as a default
        if self.tally is not None:
            return tempered.prior(self.tally, of).to(dtype)
        if self.prior is None:
            return torch.full_like(self.dof, 1 / self.total, dtype=dtype)[of]
        return self.prior[of].to(dtype)
