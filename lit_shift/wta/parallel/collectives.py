"""What the processes of a sharded head exchange in one call, with gradients.

As under DDP, the objective is the mean over the processes of what each one backpropagates. DDP
takes that mean of the backbone's gradients. For a head's own rows, `to_owners` does.
"""

import zlib
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from lit_shift.wta.parallel.hosts import gather_numbers


def all_to_all(
    values: Tensor, sent: list[int], received: list[int], group: dist.ProcessGroup
) -> Tensor:
    """Sends so many of the first dimension to each process, and joins what they send."""
    out = values.new_empty(sum(received), *values.shape[1:])
    dist.all_to_all_single(out, values.contiguous(), received, sent, group)
    return out


class _AllToAll(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        values: Tensor,
        sent: list[int],
        received: list[int],
        group: dist.ProcessGroup,
        grad_scale: float,
    ) -> Tensor:
        ctx.reverse, ctx.grad_scale = (received, sent, group), grad_scale
        return all_to_all(values, sent, received, group)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple:
        return all_to_all(grad, *ctx.reverse).mul_(ctx.grad_scale), None, None, None, None


def all_gather(own: Tensor, rows: list[int], group: dist.ProcessGroup, grad_scale: float) -> Tensor:
    """Each process has so many `rows`. The backward pass is a reduce-scatter."""
    copies = torch.cat([own] * group.size())
    return _AllToAll.apply(copies, [len(own)] * group.size(), rows, group, grad_scale)


def agree(group: dist.ProcessGroup, call: str, *numbers: int) -> list[list[int]]:
    """Raises in every process unless all describe the same `call`. Gives each number by rank."""
    codes, *by_rank = gather_numbers(group, zlib.crc32(call.encode()), *numbers)
    if len(set(codes)) > 1:
        raise RuntimeError(
            "all processes must call a sharded head alike, and they differ. Process "
            f"{group.rank()} is at: {call}"
        )
    return by_rank


def total(value: Tensor, group: dist.ProcessGroup) -> Tensor:
    """The sum over the processes, bit for bit the same in each."""
    agree(group, f"a sum of {value.dtype} {list(value.shape)}")
    return all_gather(value[None], [1] * group.size(), group, 1).sum(0)


class Batches(NamedTuple):
    """All processes' batches in one call: their `rows`, and the most `columns` of their labels."""

    group: dist.ProcessGroup
    rows: list[int]
    columns: int

    @staticmethod
    def of(group: dist.ProcessGroup, call: str, x: Tensor, columns: int = 0) -> "Batches":
        grad, device = torch.is_grad_enabled(), x.device.type
        autocast = torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device)
        call += (
            f", grad mode {grad}, features' grad {grad and x.requires_grad}, autocast {autocast}"
        )
        rows, widths = agree(group, call, len(x), columns)
        return Batches(group, rows, max(widths))

    def features(self, x: Tensor) -> Tensor:
        """Of all samples. Their gradient undoes the mean that `to_owners` takes."""
        return all_gather(x, self.rows, self.group, self.group.size())

    def labels(self, labels: Tensor) -> Tensor:
        """Of all samples, padded with -1."""
        padded = F.pad(labels, (0, self.columns - labels.size(1)), value=-1)
        return all_gather(padded, self.rows, self.group, 1)

    def to_owners(self, values: Tensor, widths: list[int]) -> Tensor:
        """From [all samples, this process's width] to [this process's samples, all widths]."""
        group, own = self.group, self.rows[self.group.rank()]
        sent = [rows * values.size(1) for rows in self.rows]
        received = [own * width for width in widths]
        flat = _AllToAll.apply(values.flatten(), sent, received, group, 1 / group.size())
        parts = zip(flat.split(received), widths, strict=True)
        return torch.cat([part.view(own, width) for part, width in parts], 1)
