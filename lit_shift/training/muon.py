"""Muon for networks of grouped convolutions."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from timm.optim.muon import get_lr_scale, zeropower_via_newtonschulz
from torch import Tensor, nn
from torch.optim.adamw import adamw

from lit_shift._torch_private import foreach_lerp, foreach_lerp_, foreach_mul_, foreach_sub_

NAME = "grouped_muon"
# Of each Newton-Schulz step. timm's Muon has the same, from Keller Jordan's modded-nanogpt.
COEFFICIENTS = [
    (4.0848, -6.8946, 2.9270),
    (3.9505, -6.3029, 2.6377),
    (3.7418, -5.5913, 2.3037),
    (2.8769, -3.1427, 1.2046),
    (2.8366, -3.0525, 1.2012),
]
NEGLIGIBLE = 1e-12  # a dead channel's momentum decays to denormals, which slow Intel's GEMMs


def _matrix_counts(model: nn.Module) -> dict[Tensor, int]:
    """How many matrices each layer's weight holds. A depthwise convolution's are only vectors."""
    counts = {}
    for layer in model.modules():
        if isinstance(layer, nn.Conv2d | nn.Linear):
            count = getattr(layer, "groups", 1)
            if len(layer.weight) > count and layer.weight.size(1) > 1:
                counts[layer.weight] = count
    return counts


class GroupedMuon(torch.optim.Optimizer):
    """Muon with Nesterov momentum, which orthogonalises each group of a convolution by itself.

    timm's takes a grouped weight for one matrix, and runs layer by layer in bfloat16, which most
    CPUs emulate. Here all matrices of one shape share each float32 product. Other parameters take
    AdamW at the same rate, and those of one dimension do not decay, as in timm. With the rate
    in a tensor on the parameters' GPU, a CUDA graph can hold the step.
    """

    def __init__(
        self, model: nn.Module, lr: float | Tensor, momentum: float, weight_decay: float
    ) -> None:
        counts, kinds = _matrix_counts(model), defaultdict(list)
        for p in model.parameters():
            if p.requires_grad:
                kinds[counts.get(p, 0), p.shape if p in counts else None, p.ndim > 1].append(p)
        groups = [
            {"params": params, "matrices": count, "weight_decay": weight_decay * decays}
            for (count, _, decays), params in kinds.items()
        ]
        super().__init__(groups, {"lr": lr, "momentum": momentum})

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        for group in self.param_groups:
            if params := [p for p in group["params"] if p.grad is not None]:
                update = self._muon if group["matrices"] else self._adamw
                update(params, [p.grad for p in params], group)
        return loss

    def _states(self, params: list[Tensor], key: str, like: Tensor | None = None) -> list[Tensor]:
        for p in params:
            if key not in self.state[p]:
                self.state[p][key] = torch.zeros_like(p if like is None else like)
        return [self.state[p][key] for p in params]

    def _muon(self, params: list[Tensor], grads: list[Tensor], group: dict[str, Any]) -> None:
        momenta, count = self._states(params, "momentum_buffer"), group["matrices"]
        foreach_lerp_(momenta, grads, 1 - group["momentum"])
        ahead = torch.stack(foreach_lerp(grads, momenta, group["momentum"]))
        ahead = nn.functional.hardshrink(ahead, NEGLIGIBLE)
        matrices = ahead.reshape(len(params) * count, len(params[0]) // count, -1)
        updates = zeropower_via_newtonschulz(
            matrices, len(COEFFICIENTS), COEFFICIENTS, dtype=torch.float32
        )
        foreach_mul_(params, 1 - group["lr"] * group["weight_decay"])
        rate = group["lr"] * get_lr_scale(matrices.shape)
        foreach_sub_(params, updates.mul_(rate).reshape(ahead.shape).unbind())

    def _adamw(self, params: list[Tensor], grads: list[Tensor], group: dict[str, Any]) -> None:
        rate = torch.as_tensor(group["lr"], dtype=torch.float32)
        is_captured = isinstance(group["lr"], Tensor)
        adamw(
            params,
            grads,
            self._states(params, "exp_avg"),
            self._states(params, "exp_avg_sq"),
            [],
            self._states(params, "step", like=rate),
            foreach=not is_captured,
            fused=is_captured,
            amsgrad=False,
            beta1=0.9,
            beta2=0.95,
            lr=group["lr"],
            weight_decay=group["weight_decay"],
            eps=1e-7,
            maximize=False,
        )
