"""AdamW that touches only the rows of a head that a batch chose."""

from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim.adamw import adamw

from lit_shift.functional.row_grad import Factors
from lit_shift.functional.sparse_adamw import AdamWOptions, AdamWState, sparse_adamw
from lit_shift.wta.optim.base import HashedOptimizer, check_not_negative


def _options(group: dict[str, Any]) -> AdamWOptions:
    if group["amsgrad"] or group["maximize"] or group["differentiable"]:
        raise ValueError("HashedAdamW has none of amsgrad, maximize and differentiable")
    numbers = group["lr"], *group["betas"], group["eps"], group["weight_decay"]
    return AdamWOptions(*map(float, numbers))


class HashedAdamW(HashedOptimizer):
    """`torch.optim.AdamW`, but a head's weight rows are updated, and rehashed, only when touched.

    A row is touched when a sample of the step gives it a gradient. Until then, the row and its
    moments stand still. Then it first catches up with what AdamW does under a gradient of zero: it
    gets the skipped steps' decay, moves as far as its first moment would have carried it, and its
    moments fade. The bias correction counts all steps, as AdamW's does. So AdamW's settings carry
    over. Biases, tied weights and all other parameters get ordinary AdamW. The state dict is
    AdamW's, with each row's `last_steps`, and either optimizer loads the other's.

    Gradients, clipping and DDP work as for `HashedSGD`.

    Args:
        model: Searched for heads.
        lr: The learning rate.
        betas: The decay rates of the first and the second moment.
        eps: Added to the denominator.
        weight_decay: Decoupled from the gradient, as in AdamW.
        amsgrad: Must be False.
        params: Parameters or parameter groups; by default all of the model's.
        max_grad_norm: Clips the norm of all gradients together, without making the heads' dense.
        process_group: For data parallelism. The processes then exchange features and classes in
            place of the heads' dense gradients. Make the optimizer before wrapping `model` in DDP.
        maximize: Must be False.
        foreach: As in AdamW, for the other parameters.
        capturable: As in AdamW, for the other parameters.
        differentiable: Must be False.
        fused: As in AdamW, for the other parameters. By default True where torch can do that.

    Raises:
        TypeError: `model` is not a module.
        ValueError: A number is out of its range, an option that must be False is not, or there is
            a `process_group` and `model` is already wrapped in DDP.
    """

    def __init__(
        self,
        model: nn.Module,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        *,
        params: Iterable[Tensor] | Iterable[dict[str, Any]] | None = None,
        max_grad_norm: float | None = None,
        process_group: "dist.ProcessGroup | None" = None,
        maximize: bool = False,
        foreach: bool | None = None,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
    ) -> None:
        numbers = {"lr": lr, "eps": eps, "weight_decay": weight_decay}
        check_not_negative(numbers)
        if len(betas) != 2 or not all(0 <= beta < 1 for beta in betas):
            raise ValueError(f"betas must be two numbers from 0 to below 1, got {betas}")
        defaults: dict[str, Any] = {**numbers, "betas": betas, "decoupled_weight_decay": True}
        defaults |= {"amsgrad": amsgrad, "maximize": maximize, "differentiable": differentiable}
        defaults |= {"foreach": foreach, "capturable": capturable, "fused": fused}
        _options(defaults)
        super().__init__(model, defaults, params, max_grad_norm, process_group)

    def _init_state(self, parameter: Tensor, step_on_device: bool) -> dict[str, Tensor]:
        state = self.state[parameter]
        if not state:
            state["step"] = torch.zeros((), dtype=torch.float32, device="cpu")
            state["exp_avg"] = torch.zeros_like(parameter)
            state["exp_avg_sq"] = torch.zeros_like(parameter)
        if step_on_device:
            state["step"] = state["step"].to(parameter.device, torch.float32)
        return state

    def _update_rows(
        self, weight: Tensor, grad: Tensor | Factors, group: dict[str, Any], dirty: Tensor
    ) -> None:
        options, state = _options(group), self._init_state(weight, step_on_device=False)
        averages = state["exp_avg"].flatten(1), state["exp_avg_sq"].flatten(1)
        row_state = AdamWState(*averages, *self._count_step(weight))
        sparse_adamw(grad, options, weight.detach().flatten(1), row_state, dirty)

    def _update_dense(self, grads: dict[Tensor, Any], group: dict[str, Any]) -> None:
        options, fused = _options(group), group["fused"]
        if any(grad.is_sparse for grad in grads.values()):
            raise RuntimeError("HashedAdamW, like AdamW, takes no sparse gradients; see SparseAdam")
        if fused is None and not group["foreach"]:
            fused = all(p.is_floating_point() and p.device.type in ("cpu", "cuda") for p in grads)
        states = [self._init_state(p, bool(fused or group["capturable"])) for p in grads]
        exp_avgs, exp_avg_sqs, steps = (
            [s[key] for s in states] for key in ("exp_avg", "exp_avg_sq", "step")
        )
        kwargs = {key: group[key] for key in ("foreach", "capturable", "amsgrad", "maximize")}
        kwargs |= {"fused": fused or None, "has_complex": any(p.is_complex() for p in grads)}
        adamw(
            list(grads),
            list(grads.values()),
            exp_avgs,
            exp_avg_sqs,
            [],
            steps,
            **kwargs,
            **options._asdict(),
        )
