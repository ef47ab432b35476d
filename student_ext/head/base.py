"""What the plain and the sharded head share: their predictions, and their starts from data."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor, nn

from student_ext.backends.passes import Passes, Predictor
from student_ext.head.state import HeadState
from student_ext.head.temperature import fit_temperature
from student_ext.loss import checks, density, logits, precision, rivals
from student_ext.loss.targets import MixedTarget, Target

Own = Callable[[Tensor], Tensor]  # from a result for all ranks' rows to that for this rank's


class Head(HeadState):
    """All that a head does but its loss. A sharded head overrides the last four methods."""

    @torch.no_grad()
    def topk(self, features: Tensor, k: int = 1) -> tuple[Tensor, Tensor]:
        """The k largest probabilities and their classes, both [..., k], with no [B, K] tensor."""
        checks.check_k(k, self.num_classes)
        rows, _, own = self._join(features, None)
        p, top = self._predictor(rows, False).topk(k, self.temperature)
        return own(p).view(*features.shape[:-1], k), own(top).view(*features.shape[:-1], k)

    @torch.no_grad()
    def label_rank(self, features: Tensor, labels: Tensor) -> Tensor:
        """How many classes beat the label, int64 [...]: 0 is top-1, and ignored rows give 0."""
        rows, target, own = self._join(features, labels, plain=True)
        passes = self._predictor(rows, precision.wants_half(features))
        return own(passes.label_rank(target.strongest(self.ignore_index))).view(labels.shape)

    def center_distance(self, features: Tensor, target: Tensor | MixedTarget) -> Tensor:
        """d_y [...], the distance to the mean of the strongest label; 0 in ignored rows."""
        rows, parsed, own = self._join(features, target)
        columns, held, _ = self._columns(parsed)
        means = self._predictor(rows).classes.means[columns]
        d = self.options.scale * density.paired(rows, means, self.constants)
        return own(self._gather(d.masked_fill(~held, 0)).sum(0)).view(features.shape[:-1])

    @torch.no_grad()
    def calibrate(self, features: Tensor, labels: Tensor) -> float:
        """Fit the temperature on held-out data, store it, and return it."""
        rows, columns, held = self._labelled(features, labels)
        passes = self._predictor(rows)
        given = rows, passes.classes.held(passes.first), self.options
        own = self._gather(logits.of_labels(*given, columns).masked_fill(~held, 0)).sum(0)
        temperature = fit_temperature(lambda: logits.tiles(*given), own, self._gather)
        self.temperature.fill_(temperature)
        return temperature

    @torch.no_grad()
    def init_from_linear(self, weight: Tensor | nn.Linear) -> None:
        """Point the means along the rows of a linear layer's weight [K, D]."""
        weight = weight.weight if isinstance(weight, nn.Linear) else weight
        checks.check_floats("weight", weight)
        if weight.shape != (shape := (self.num_classes, self.dim)):
            raise ValueError(f"weight must have shape {shape}, but has {tuple(weight.shape)}")
        self.means.copy_(weight[self.classes.start : self.classes.stop])
        self.raw_dof.fill_(self._typical_raw_dof())

    @torch.no_grad()
    def init_from_features(self, features: Tensor, labels: Tensor) -> None:
        """Point each mean along its class's average unit feature. Absent classes keep theirs."""
        rows, columns, held = self._labelled(features, labels)
        if not rows.isfinite().all():
            raise ValueError("features hold NaN or inf")
        present, index = columns[held].unique(return_inverse=True)
        rows = density.unit_features(rows[held].to(precision.accumulator(rows)), self.constants)
        sums = rows.new_zeros(len(present), self.dim).index_add_(0, index, rows)
        self.means[present] = density.unit(sums).to(self.means.dtype)
        self.raw_dof[present] = self._typical_raw_dof()

    @torch.inference_mode(False)  # or a table made during validation could never be renewed
    @torch.no_grad()
    def find_rivals(self) -> None:
        """Look up each class's look-alikes, which sampled steps then score beside a label.

        Call it between steps, about once an epoch. Without sampling it does nothing.
        """
        if self.negatives is None or self.negatives >= self.num_classes:
            return
        means, first = self._classes(False).means, self.classes.start
        # Each mean meets about as many classes as a sample does, so the search is cheap.
        leaf = max(2 * self.negatives * len(means) // self.num_classes, rivals.LEAST_LEAF)
        table = means.new_zeros(self.num_classes, rivals.RIVALS, dtype=torch.int32)
        for start, queries in self._pieces(means):
            if len(means) > rivals.RIVALS:
                with precision.no_autocast(means):
                    found = first + rivals.nearest(queries, means, leaf, self.options.room)
                skip = int(start in self.classes)  # a mean that is held here finds itself first
                table[start : start + len(queries)] = found.narrow(1, skip, rivals.RIVALS)
        # A captured CUDA graph goes on reading the first table.
        self._rivals = table if self._rivals is None else self._rivals.copy_(table)

    def _typical_raw_dof(self) -> Tensor:
        """One value for the classes just set. With their random ones, the nearest mean can lose."""
        own = self.raw_dof.abs().sum(dtype=precision.accumulator(self.raw_dof))
        return (self._gather(own).sum() / self.num_classes).to(self.raw_dof.dtype)

    def _columns(self, target: Target) -> tuple[Tensor, Tensor, Tensor]:
        """Each row's label as a row of `means`, or else 0; where it is one; and where ignored."""
        strongest = target.strongest(self.ignore_index)
        labels, ignored = checks.known_labels(strongest, self.num_classes, self.ignore_index)
        held = ~ignored & (labels >= self.classes.start) & (labels < self.classes.stop)
        return (labels - self.classes.start) * held, held, ignored

    def _labelled(self, features: Tensor, labels: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        rows, target, _ = self._join(features, labels, plain=True)
        columns, held, ignored = self._columns(target)
        if ignored.all():
            raise ValueError(f"none of the {len(rows)} rows has a label")
        return rows[~ignored], columns[~ignored], held[~ignored]

    def _predictor(self, rows: Tensor, half: bool = False) -> Predictor:
        return Passes(rows, self._classes(self.use_prior), self.options, half).predictor()

    def _join(
        self, features: Tensor, target: Tensor | MixedTarget | None, plain: bool = False
    ) -> tuple[Tensor, Target, Own]:
        """The checked rows [B, D] and target of every rank."""
        rows = checks.checked_rows(features, self.means)
        if target is None:
            return rows, Target(None, None), lambda result: result
        return rows, Target.parse(target, features, self.num_classes, plain), lambda result: result

    def _gather(self, value: Tensor) -> Tensor:
        """`value` from every rank that holds classes, stacked."""
        return value[None]

    def _pieces(self, own: Tensor) -> Iterator[tuple[int, Tensor]]:
        """All ranks' rows, of which this rank holds `own`, in pieces, each with its first class."""
        yield 0, own
