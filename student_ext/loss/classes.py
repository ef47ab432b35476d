"""All that a call knows about the classes that it scores."""

from typing import NamedTuple

import torch
from torch import Tensor

from student_ext.loss import checks, precision, tempered
from student_ext.loss.options import Options


class Classes(NamedTuple):
    means: Tensor  # [K, D]
    dof: Tensor  # [K]
    raw: bool  # dof is the head's r; the kernels derive n, which saves launches both ways
    weight: Tensor | None  # [K]
    prior: Tensor | None  # pi [K]; or an int64 tally [K + 1] of counts and their sum; or even
    total: int  # how many classes the head has: more than K in a shard or a sample

    def check(self, held: int) -> None:
        """A user may have replaced any of a head's tensors. It should have `held` classes."""
        means, dof, raw, weight, tally, total = self
        checks.check_floats("means", means)
        if means.ndim != 2 or means.shape[0] != held:
            raise ValueError(
                f"means must have shape [{held}, D], a row for each class, but has "
                f"{tuple(means.shape)}. To add classes, make a larger head and copy into it"
            )
        checks.check_per_class("raw_dof" if raw else "dof", dof, held, means.device)
        if weight is not None:
            checks.check_per_class("weight", weight, total, means.device)
        if tally is not None and (tally.shape, tally.dtype) != ((total + 1,), torch.int64):
            raise ValueError(f"tally must be int64 [{total + 1}]; assign to head.counts instead")

    def n(self, options: Options) -> Tensor:
        if not self.raw:
            return self.dof
        return options.dof_from(self.dof.to(precision.accumulator(self.dof)))

    def shares(self, dtype: torch.dtype, of: Tensor | slice | None = None) -> Tensor:
        """pi, of some or all classes."""
        of = slice(None) if of is None else of  # torch 2.11 cannot compile a slice as a default
        if self.prior is None:
            return torch.full_like(self.dof, 1 / self.total, dtype=dtype)[of]
        if self.prior.is_floating_point():
            return self.prior[of].to(dtype)
        return tempered.prior(self.prior[:-1][of].to(dtype), self.prior[-1], self.total)
