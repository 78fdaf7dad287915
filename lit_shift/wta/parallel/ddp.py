"""Averages a head's gradient over processes by sending its factors, which DDP cannot do."""

from collections.abc import Iterable

import torch
import torch.distributed as dist
from torch import Tensor, nn

from lit_shift._errors import InputError
from lit_shift._torch_private import hide_from_ddp, under_fsdp
from lit_shift.functional.row_grad import Factors, concatenated
from lit_shift.wta.parallel.hosts import gather_numbers

GRAD_READ_ERROR = (
    "with a process_group, {optimizer} averages the head's gradient in step(), so nothing may read "
    "it earlier. If this comes from backward(), DDP read it: give {optimizer} the very module that "
    "DDP wraps, before wrapping it, as in {optimizer}(model, params=head.parameters()). To clip, "
    "use {optimizer}'s max_grad_norm. Or leave process_group out."
)


def refuse_fsdp(head: nn.Module, optimizer: torch.optim.Optimizer | None) -> None:
    if optimizer and under_fsdp(head):
        raise InputError(
            f"{type(optimizer).__name__} needs whole rows, and FSDP has sharded the head. Use one "
            "of torch's optimizers, under which the loss is still hashed; or DDP with shard_head"
        )


def withhold_from_ddp(model: nn.Module, weights: Iterable[Tensor]) -> None:
    """Has DDP ignore these weights, if it later wraps `model` itself."""
    withheld = set(weights)
    names = [name for name, parameter in model.named_parameters() if parameter in withheld]
    # DDP looks for a parameter of the root module under ".name".
    names += [f".{name}" for name in names if "." not in name]
    hide_from_ddp(model, names)


def _all_gather(tensor: Tensor, group: dist.ProcessGroup) -> list[Tensor]:
    parts = [torch.empty_like(tensor) for _ in range(group.size())]
    dist.all_gather(parts, tensor, group)
    return parts


def all_reduce_grad(
    grad: Tensor | Factors | None, weight: Tensor, group: dist.ProcessGroup
) -> Tensor | Factors | None:
    """The mean over the processes, bit for bit the same on each. It is dense if any one's is."""
    sizes = [*grad.grad.shape, 0] if isinstance(grad, Factors) else [0, 0, grad is not None]
    batch, count, any_dense = map(max, gather_numbers(group, *sizes))
    if any_dense:
        if isinstance(grad, Factors):
            grad = grad.dense(weight)
        total = torch.zeros_like(weight) if grad is None else grad
        dist.all_reduce(total, group=group)
        return total.div_(group.size())
    if not batch:
        return None
    if not isinstance(grad, Factors):
        x = weight.new_empty(0, weight.size(1), dtype=torch.float32)
        grad = Factors(x[:, :0], x, x[:, :0].long())
    scaled = Factors(grad.grad / group.size(), grad.x, grad.active).padded(batch, count)
    by_rank = zip(*(_all_gather(tensor, group) for tensor in scaled), strict=True)
    return concatenated([Factors(*factors) for factors in by_rank])
