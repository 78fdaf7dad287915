"""SGD that touches only the rows of a head that a batch chose."""

import math
import weakref
from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim.sgd import sgd

from lit_shift.functional.row_grad import Factors, RowGrad
from lit_shift.functional.sparse_sgd import Descent, sparse_sgd
from lit_shift.wta import exchange
from lit_shift.wta.head import WTAHashHead, heads_in

FEW_TENSORS = 4


def sparse_heads(model: nn.Module) -> dict[Tensor, WTAHashHead]:
    """By weight, the heads that hash and whose weight no other layer shares."""
    owners: Counter[Tensor] = Counter(
        p for module in model.modules() for p in module.parameters(recurse=False)
    )
    return {h.weight: h for h in heads_in(model).values() if h.hashes and owners[h.weight] == 1}


class HashedSGD(torch.optim.Optimizer):
    """`torch.optim.SGD`, but a head's weight rows are updated, and rehashed, only when touched.

    A row is touched when a sample of the step gives it a gradient. An untouched row stands still:
    its momentum is neither applied nor decayed, and it gets no weight decay. So a gradient moves a
    row as far in the end as under SGD, only later, and rare classes are decayed less. Biases, tied
    weights and all other parameters get ordinary SGD, and the state dict is SGD's.

    Args:
        model: Searched for heads.
        lr: The learning rate.
        momentum: As in SGD.
        weight_decay: As in SGD.
        nesterov: As in SGD.
        params: Parameters or parameter groups; by default all of the model's.
        max_grad_norm: Clips the norm of all gradients together, without making the heads' dense.
        process_group: For data parallelism. The processes then exchange features and classes in
            place of the heads' dense gradients. Make the optimizer before wrapping `model` in DDP.
    """

    def __init__(
        self,
        model: nn.Module,
        lr: float = 1e-3,
        momentum: float = 0.0,
        weight_decay: float = 0.0,
        nesterov: bool = False,
        *,
        params: Iterable[Tensor] | Iterable[dict[str, Any]] | None = None,
        max_grad_norm: float | None = None,
        process_group: "dist.ProcessGroup | None" = None,
    ) -> None:
        if not isinstance(model, nn.Module):
            raise TypeError(
                f"HashedSGD takes the model, to find its heads; got {type(model).__name__}. "
                "Parameter groups go in `params`."
            )
        numbers = {"lr": lr, "momentum": momentum, "weight_decay": weight_decay}
        for name, value in {**numbers, "max_grad_norm": max_grad_norm or 0}.items():
            if not 0 <= value < math.inf:
                raise ValueError(f"{name} must be a number that is not negative, got {value}")
        if nesterov and not momentum:
            raise ValueError("nesterov needs a momentum above 0")
        if process_group and isinstance(model, DistributedDataParallel):
            raise ValueError(
                "with a process_group, make HashedSGD before wrapping the model in DDP"
            )
        defaults = {**numbers, "nesterov": nesterov, "dampening": 0}
        super().__init__(model.parameters() if params is None else params, defaults)
        self.max_grad_norm, self.process_group = max_grad_norm, process_group
        self.refusal = exchange.REFUSAL if process_group else ""
        self.heads: dict[Tensor, WTAHashHead] = {}
        self.adopt(model)

    def adopt(self, model: nn.Module) -> None:
        """Takes over the model's heads; needed only for heads swapped in later."""
        known = {p for group in self.param_groups for p in group["params"]} - set(self.heads)
        new = {weight: head for weight, head in sparse_heads(model).items() if weight in known}
        self.heads |= new
        for weight, head in new.items():
            head.runtime.optimizer = weakref.ref(self)
            if self.process_group:
                dist.broadcast(weight.detach(), group=self.process_group, group_src=0)
                head.rehash()
        if self.process_group:
            exchange.withhold_from_ddp(model, new)

    def __getstate__(self) -> dict[str, Any]:
        own = ("max_grad_norm", "process_group", "refusal", "heads")
        return {**super().__getstate__(), **{name: getattr(self, name) for name in own}}

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        grads = [
            {p: grad for p in group["params"] if (grad := self._gradient(p)) is not None}
            for group in self.param_groups
        ]
        if self.max_grad_norm:
            _clip({p: grad for own in grads for p, grad in own.items()}, self.max_grad_norm)
        for group, own in zip(self.param_groups, grads, strict=True):
            if group["dampening"] or group.get("maximize"):
                raise ValueError("HashedSGD has neither dampening nor maximize")
            rule = Descent(float(group["lr"]), *(group[name] for name in Descent._fields[1:]))
            for weight in own.keys() & self.heads.keys():
                self._update_rows(weight, own.pop(weight), rule)
            self._update_densely(own, rule)
        return loss

    def _gradient(self, parameter: Tensor) -> Tensor | Factors | None:
        grad: Tensor | Factors | None = parameter.grad
        if isinstance(grad, RowGrad):
            grad = (parameter in self.heads and grad.factors()) or grad.densified()
        if self.process_group and parameter in self.heads:
            return exchange.averaged(grad, parameter, self.process_group)
        return grad

    def _update_rows(self, weight: Tensor, grad: Tensor | Factors, rule: Descent) -> None:
        velocity = None
        if rule.momentum:
            state = self.state[weight]
            if state.get("momentum_buffer") is None:
                state["momentum_buffer"] = torch.zeros_like(weight)
            velocity = state["momentum_buffer"].flatten(1)
        index, version = self.heads[weight].runtime.index, weight._version
        dirty = index.dirty if index else weight.new_empty(len(weight), dtype=torch.bool)
        sparse_sgd(grad, rule, weight.detach().flatten(1), velocity, dirty)
        if index:
            index.note_update(version, weight)
        if isinstance(weight.grad, RowGrad):
            weight.grad = None

    def _update_densely(self, grads: dict[Tensor, Any], rule: Descent) -> None:
        buffers = [self.state[p].get("momentum_buffer") if rule.momentum else None for p in grads]
        sparse = any(grad.is_sparse for grad in grads.values())
        options: dict[str, Any] = {"dampening": 0, "maximize": False, **rule._asdict()}
        # On a GPU, `foreach` gives a head's long bias few blocks. It pays only for many tensors.
        options["foreach"] = False if len(grads) <= FEW_TENSORS else None
        sgd(list(grads), list(grads.values()), buffers, sparse, **options)
        if rule.momentum:
            for parameter, buffer in zip(grads, buffers, strict=True):
                self.state[parameter]["momentum_buffer"] = buffer


def _clip(grads: dict[Tensor, Tensor | Factors], limit: float) -> None:
    """As `clip_grad_norm_` does."""
    if not grads:
        return
    dense = [grad for grad in grads.values() if not isinstance(grad, Factors)]
    factored = {p: grad for p, grad in grads.items() if isinstance(grad, Factors)}
    norm = nn.utils.get_total_norm([*dense, *(f.norm(len(p)) for p, f in factored.items())])
    scale = (limit / (norm + 1e-6)).clamp(max=1)
    for grad in (*dense, *(factors.grad for factors in factored.values())):
        grad.mul_(scale.to(grad.device))
