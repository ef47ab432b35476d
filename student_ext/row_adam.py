"""Adam with decoupled weight decay, which touches only the rows that a sparse gradient names."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim.adamw import adamw
from torch.optim.optimizer import ParamsT

from student_ext import backends
from student_ext.backends.interface import Adam, Rows, outlines
from student_ext.loss import checks, precision
from student_ext.loss.options import BACKENDS


class RowAdam(torch.optim.Optimizer):
    """AdamW for a whole model whose head or embeddings have sparse gradients.

    Under a sparse gradient, each row counts its own updates for the bias correction, and decays
    only when it is updated. A parameter with dense gradients gets torch's fused AdamW.
    """

    backend = "auto"  # it belongs to the machine, and so is not stored

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        *,
        backend: str = "auto",
    ) -> None:
        checks.check_number("lr", lr.item() if isinstance(lr, Tensor) else lr)
        for index, beta in enumerate(betas):
            checks.check_number(f"betas[{index}]", beta, high=1, open_high=True)
        checks.check_number("eps", eps)
        checks.check_number("weight_decay", weight_decay)
        checks.check_choice("backend", backend, BACKENDS)
        self.backend = backend
        super().__init__(
            params, {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        )

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Loading ends here. It also takes the state of Adam, AdamW and SparseAdam."""
        super().__setstate__(state)
        for group in self.param_groups:
            group.setdefault("weight_decay", 0.0)
        for parameter, own in self.state.items():
            if "step" in own:
                own["step"] = torch.as_tensor(own["step"]).to(parameter.device, torch.float32)

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update every parameter that has a gradient. It never waits on the GPU."""
        with torch.enable_grad():
            loss = None if closure is None else closure()
        for group in self.param_groups:
            beta1, beta2 = group["betas"]
            adam, dense = Adam(beta1, beta2, group["eps"], group["weight_decay"]), []
            rate = functools.cache(functools.partial(_rate, group["lr"]))
            for parameter in group["params"]:
                if parameter.grad is None:
                    continue
                state = self.state[parameter] = self.state[parameter] or _new_state(parameter)
                if parameter.grad.is_sparse or state["step"].ndim:
                    lr = rate(parameter.device, precision.accumulator(parameter))
                    _update_rows(_rows(parameter, state, lr), adam, self.backend)
                else:
                    dense.append(parameter)
            if dense:
                self._update_dense(dense, group["lr"], adam)
        return loss

    def _update_dense(self, parameters: list[Tensor], lr: float | Tensor, adam: Adam) -> None:
        first, second, steps = (
            [self.state[parameter][name] for parameter in parameters]
            for name in ("exp_avg", "exp_avg_sq", "step")
        )
        # The fused kernel walks memory, so a gradient must be laid out as its parameter is.
        grads = [_laid_out_as(parameter, parameter.grad) for parameter in parameters]
        settings: dict[str, Any] = {"fused": True, "amsgrad": False, "maximize": False, "lr": lr}
        adamw(parameters, grads, first, second, [], steps, **settings, **adam._asdict())


def update(rows: Rows, adam: Adam) -> None:
    """The reference for the fused backends' `adam`. It keeps to fixed shapes, as they do."""
    beta1, beta2, eps, weight_decay = adam
    index, wide = rows.rows, rows.lr.dtype
    # Every repeat of a row gets the row's whole gradient, and so writes the same numbers.
    first = torch.searchsorted(index, index)
    values = rows.values[rows.order].to(wide)
    grad = torch.zeros_like(values).index_put_((first,), values, accumulate=True)[first]

    step = rows.step[index] + 1
    exp_avg = rows.exp_avg[index].to(wide).lerp(grad, 1 - beta1)
    exp_avg_sq = rows.exp_avg_sq[index].to(wide).lerp(grad.square(), 1 - beta2)
    t = step.double().view(-1, *[1] * (grad.ndim - 1))
    bias1, bias2 = (1 - beta1**t).to(wide), (1 - beta2**t).to(wide)
    change = exp_avg / bias1 / ((exp_avg_sq / bias2).sqrt() + eps)
    parameter = rows.parameter[index].to(wide) * (1 - rows.lr * weight_decay) - rows.lr * change
    for old, new in zip(rows[:4], (parameter, exp_avg, exp_avg_sq, step), strict=True):
        old[index] = new.to(old.dtype)


def _update_rows(rows: Rows, adam: Adam, backend: str) -> None:
    fits = rows.parameter.dtype == rows.lr.dtype and all(t.is_contiguous() for t in rows[:4])
    why_not = "" if fits else "RowAdam's kernels need contiguous float32 or float64 parameters"
    backend = backends.settle(backend, rows.parameter.device.type, why_not)
    if backend == "eager":
        return update(rows, adam)
    backends.kernels(backend).adam(rows, adam)
    torch.autograd.graph.increment_version(rows.parameter)


def _new_state(parameter: Tensor) -> dict[str, Tensor]:
    return {
        "step": torch.zeros((), dtype=torch.float32, device=parameter.device),
        "exp_avg": torch.zeros_like(parameter),
        "exp_avg_sq": torch.zeros_like(parameter),
    }


def _rate(lr: float | Tensor, device: torch.device, wide: torch.dtype) -> Tensor:
    if isinstance(lr, Tensor):
        return lr.to(device, wide).view(())
    return torch.full((), lr, dtype=wide, device=device)


def _rows(parameter: Tensor, state: dict[str, Tensor], lr: Tensor) -> Rows:
    grad: Any = parameter.grad
    moments = outlines([state["exp_avg"], state["exp_avg_sq"]])
    if moments != outlines([parameter] * 2) or state["step"].shape not in ((), parameter.shape[:1]):
        raise ValueError(
            f"RowAdam's state has the shape, dtype and device {moments[0]}, which are no longer "
            "its parameter's. Make a new optimiser"
        )
    if len(parameter) >= 2**31:
        raise ValueError(f"RowAdam takes fewer than 2^31 rows, but got {len(parameter)}")
    if not state["step"].ndim:  # from its first sparse gradient on, each row counts for itself
        state["step"] = state["step"].repeat(len(parameter))
    if grad.is_sparse:
        indices, values = grad._indices(), grad._values()  # coalescing would wait on the GPU
    else:
        indices, values = torch.arange(len(grad), device=grad.device)[None], grad
    if len(indices) != 1:
        raise ValueError(
            "RowAdam takes gradients that are sparse in their rows alone, but one has "
            f"{len(indices)} sparse dimensions"
        )
    rows, order = indices[0].int().sort(stable=True)  # a GPU sorts one byte at a time
    own = state["exp_avg"], state["exp_avg_sq"], state["step"]
    return Rows(parameter, *own, values.contiguous(), rows, order, lr)


def _laid_out_as(parameter: Tensor, grad: Any) -> Tensor:
    return grad if grad.stride() == parameter.stride() else torch.empty_like(parameter).copy_(grad)
