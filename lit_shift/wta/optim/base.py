"""What the optimizers share that update only the rows of a head that a batch chose."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from lit_shift.functional.lazy.weight import overwriting
from lit_shift.functional.row_grad import Factors, RowGrad, has_row_kernels
from lit_shift.wta.head import WTAHashHead, heads_in
from lit_shift.wta.parallel import collectives, ddp
from lit_shift.wta.parallel.hosts import device_of
from lit_shift.wta.parallel.partition import Partition


def sparse_heads(model: nn.Module) -> dict[Tensor, WTAHashHead]:
    """By weight, the heads that hash and whose weight no other layer shares."""
    owners: Counter[Tensor] = Counter(
        p for module in model.modules() for p in module.parameters(recurse=False)
    )
    return {h.weight: h for h in heads_in(model).values() if h.hashes and owners[h.weight] == 1}


def check_not_negative(numbers: dict[str, float]) -> None:
    for name, value in numbers.items():
        if not 0 <= value < math.inf:
            raise ValueError(f"{name} must be a number that is not negative, got {value}")


class HashedOptimizer(torch.optim.Optimizer):
    """Takes the heads' gradients as factors, averages and clips them, and informs the indexes.

    A subclass gives `_update_rows` for a head's weight, and `_update_dense` for the rest.
    """

    partitions: Mapping[Tensor, Partition] = {}  # of the sharded heads' parameters

    def __init__(
        self,
        model: nn.Module,
        defaults: dict[str, Any],
        params: Iterable[Tensor] | Iterable[dict[str, Any]] | None,
        max_grad_norm: float | None,
        process_group: "dist.ProcessGroup | None",
    ) -> None:
        name = type(self).__name__
        if not isinstance(model, nn.Module):
            raise TypeError(
                f"{name} takes the model, to find its heads; got {type(model).__name__}. "
                "Parameter groups go in `params`."
            )
        check_not_negative({"max_grad_norm": max_grad_norm or 0})
        if process_group and isinstance(model, DistributedDataParallel):
            raise ValueError(f"with a process_group, make {name} before wrapping the model in DDP")
        super().__init__(model.parameters() if params is None else params, defaults)
        self.max_grad_norm, self.process_group = max_grad_norm, process_group
        self.heads: dict[Tensor, WTAHashHead] = {}
        self.adopt(model)

    def adopt(self, model: nn.Module) -> None:
        """Takes over the model's heads; needed only for heads swapped in later."""
        for head in heads_in(model).values():
            ddp.refuse_fsdp(head, self)
        own = {p for group in self.param_groups for p in group["params"]}
        new = {w: head for w, head in sparse_heads(model).items() if w in own - set(self.heads)}
        self.heads |= new
        sharded: dict[Tensor, Partition] = {
            p: h.partition for h in heads_in(model).values() if h.partition for p in h.parameters()
        }
        self.partitions = {
            p: each for p, each in {**self.partitions, **sharded}.items() if p in own
        }
        for weight, head in new.items():
            exchanges = self.process_group and not head.partition
            read_error = ddp.GRAD_READ_ERROR.format(optimizer=type(self).__name__)
            head.selector.attach(self, read_error if exchanges else "")
            if exchanges:
                dist.broadcast(weight.detach(), group=self.process_group, group_src=0)
                head.rehash()
        if self.process_group:
            ddp.withhold_from_ddp(model, new)

    def follow_growth(self, head: WTAHashHead) -> None:
        """`add_classes` has put the head's new weight in the old one's place."""
        self.heads = {weight: each for weight, each in self.heads.items() if each is not head}
        self.adopt(head)

    def __getstate__(self) -> dict[str, Any]:
        kept = ("max_grad_norm", "process_group", "heads")
        return {**super().__getstate__(), **{name: getattr(self, name) for name in kept}}

    def state_dict(self) -> dict[str, Any]:
        """A sharded head's state is given as `DTensor`s.

        `last_steps_at` shows whether torch's AdamW, which keeps unknown keys, has stepped since.
        """
        saved = self._with_sharded_state(super().state_dict(), Partition.distributed)
        saved["state"] = {
            key: {**state, "last_steps_at": float(state["step"])}
            if "last_steps" in state
            else state
            for key, state in saved["state"].items()
        }
        return saved

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """A sharded head takes its own rows, also from a whole head's state."""
        own_rows = partial(Partition.own_rows, name="the optimizer's state")
        state_dict = self._with_sharded_state(state_dict, own_rows)
        super().load_state_dict(state_dict)
        for saved, group in zip(state_dict["param_groups"], self.param_groups, strict=True):
            for key, parameter in zip(saved["params"], group["params"], strict=True):
                state = self.state.get(parameter, {})
                if state.pop("last_steps", None) is not None and (
                    state.pop("last_steps_at", None) == float(state["step"])
                ):
                    # torch has cast it to the parameter's type, which may not hold a count.
                    counts = state_dict["state"][key]["last_steps"]
                    state["last_steps"] = counts.to(parameter.device, torch.float32, copy=True)

    def _with_sharded_state(
        self, saved: dict[str, Any], change: Callable[[Partition, Tensor], Tensor]
    ) -> dict[str, Any]:
        """A copy of a state dict, in which each tensor of a sharded head's rows is changed."""
        keys = (key for group in saved["param_groups"] for key in group["params"])
        parameters = (p for group in self.param_groups for p in group["params"])
        states = dict(saved["state"])
        for key, parameter in zip(keys, parameters, strict=False):
            if (partition := self.partitions.get(parameter)) and key in states:
                states[key] = {
                    name: change(partition, v) if isinstance(v, Tensor) and v.dim() else v
                    for name, v in states[key].items()
                }
        return {**saved, "state": states}

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        grads = [
            {p: grad for p in group["params"] if (grad := self._gradient(p)) is not None}
            for group in self.param_groups
        ]
        if self.max_grad_norm:
            _clip_grad_norm(
                {p: grad for group_grads in grads for p, grad in group_grads.items()},
                self.max_grad_norm,
                self.partitions,
            )
        for group, group_grads in zip(self.param_groups, grads, strict=True):
            for weight in [p for p in group_grads if p in self.heads]:
                self._update_head(weight, group_grads.pop(weight), group)
            self._update_dense(group_grads, group)
        return loss

    def _gradient(self, parameter: Tensor) -> Tensor | Factors | None:
        """A head's weight gives its gradient's factors, unless something has made it dense."""
        grad: Tensor | Factors | None = parameter.grad
        if isinstance(grad, RowGrad):
            grad = (parameter in self.heads and grad.factors()) or grad.densified()
        if self.process_group and parameter in self.heads and parameter not in self.partitions:
            return ddp.all_reduce_grad(grad, parameter, self.process_group)
        return grad

    def _update_head(self, weight: Tensor, grad: Tensor | Factors, group: dict[str, Any]) -> None:
        rows = grad.active if isinstance(grad, Factors) else None
        if isinstance(grad, Tensor) and not grad.is_sparse and has_row_kernels(weight):
            grad = Factors.of_rows(grad, torch.arange(len(weight), device=weight.device))
        with (
            overwriting(weight, rows),
            self.heads[weight].selector.updating_rows(weight) as dirty,
        ):
            self._update_rows(weight, grad, group, dirty)
        if isinstance(weight.grad, RowGrad):
            weight.grad = None

    def _count_step(self, weight: Tensor) -> tuple[Tensor, Tensor]:
        """The number of this step, and that at which each row was last updated."""
        state = self.state[weight]
        step = state["step"] if "step" in state else weight.new_zeros(())
        step = state["step"] = step.to(weight.device, torch.float32)
        if "last_steps" not in state:  # under torch's optimizers, every row is up to date
            state["last_steps"] = step.repeat(len(weight))
        return step.add_(1), state["last_steps"]

    def _update_rows(
        self, weight: Tensor, grad: Tensor | Factors, group: dict[str, Any], dirty: Tensor
    ) -> None:
        """Updates the rows that have a gradient, and flags them in `dirty`."""
        raise NotImplementedError

    def _update_dense(self, grads: dict[Tensor, Any], group: dict[str, Any]) -> None:
        raise NotImplementedError


def _norms(grads: dict[Tensor, Tensor | Factors]) -> list[Tensor]:
    """Tensors whose total norm is that of the gradients."""
    return [g.norm(len(p)) if isinstance(g, Factors) else g for p, g in grads.items()]


def _clip_grad_norm(
    grads: dict[Tensor, Tensor | Factors], max_norm: float, partitions: Mapping[Tensor, Partition]
) -> None:
    """`clip_grad_norm_`, which leaves factors as they are, and counts all shares of a head."""
    if not grads:
        return
    norms = _norms({p: grad for p, grad in grads.items() if p not in partitions})
    for group in dict.fromkeys(each.group for each in partitions.values()):
        own = {p: g for p, g in grads.items() if p in partitions and partitions[p].group is group}
        square = nn.utils.get_total_norm(_norms(own)).to(device_of(group), torch.float32).square()
        norms.append(collectives.total(square, group).sqrt())
    scale = (max_norm / (nn.utils.get_total_norm(norms) + 1e-6)).clamp(max=1)
    for grad in grads.values():
        values = grad.grad if isinstance(grad, Factors) else grad
        values.mul_(scale.to(values.device))
