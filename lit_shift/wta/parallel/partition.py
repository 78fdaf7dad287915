"""Which classes each process owns, and tensors with a row for each class in that layout.

The layout is that of a `DTensor` under `Shard(0)`. Its module is slow to import, and so is imported
only where it is used.
"""

import itertools
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from lit_shift._errors import InputError
from lit_shift.wta.parallel.collectives import all_to_all
from lit_shift.wta.parallel.hosts import device_of

# A whole tensor is put together from pieces of about so many elements.
PIECE_ELEMENTS = 1 << 24
NEEDS_EXACT_EVAL = (
    "a sharded head's head(x) is exact in eval mode; leave exact_eval on, or use topk"
)


def _overlap(a: range, b: range) -> int:
    return max(min(a.stop, b.stop) - max(a.start, b.start), 0)


class Partition(NamedTuple):
    """Each process of the group owns a contiguous range of the classes."""

    group: dist.ProcessGroup
    classes: int

    @property
    def ranges(self) -> list[range]:
        size = -(-self.classes // self.group.size())
        edges = [min(rank * size, self.classes) for rank in range(self.group.size() + 1)]
        return [range(*pair) for pair in itertools.pairwise(edges)]

    @property
    def own(self) -> range:
        return self.ranges[self.group.rank()]

    def checked(self) -> "Partition":
        if not self.ranges[-1]:
            raise InputError(
                f"{self.classes} classes are too few for {self.group.size()} processes: the last "
                "one would have none"
            )
        return self

    def distributed(self, own_rows: Tensor) -> Tensor:
        """A `DTensor` that shares their memory."""
        from torch.distributed.tensor import DeviceMesh, DTensor, Shard

        mesh = DeviceMesh.from_group(self.group, own_rows.device.type)
        shape = torch.Size([self.classes, *own_rows.shape[1:]])
        return DTensor.from_local(own_rows, mesh, [Shard(0)], shape=shape, stride=own_rows.stride())

    def own_rows(self, stored: Any, name: str) -> Tensor:
        """Of a whole tensor, or of what `distributed` gave."""
        rows = stored.to_local() if hasattr(stored, "to_local") else None
        if len(stored) != self.classes or (rows is not None and len(rows) != len(self.own)):
            raise InputError(
                f"{name} has {len(stored)} rows, which do not fit a head of {self.classes} classes "
                f"on {self.group.size()} processes"
            )
        return stored[self.own.start : self.own.stop].clone() if rows is None else rows

    def whole(self, own_rows: Tensor, wanted: bool = True) -> Tensor:
        """All rows, on the CPU. Every process takes part, and gets no rows unless `wanted`."""
        shape, device = own_rows.shape[1:], device_of(self.group)
        whole = own_rows.new_empty(self.classes if wanted else 0, *shape, device="cpu")
        size = max(PIECE_ELEMENTS // shape.numel(), 1)
        for rank, classes in enumerate(self.ranges):
            for start in range(0, len(classes), size):
                part = classes[start : start + size]
                piece = whole.new_empty(len(part), *shape, device=device)
                if rank == self.group.rank():
                    piece.copy_(own_rows.detach()[start : start + size])
                dist.broadcast(piece, group=self.group, group_src=rank)
                if wanted:
                    whole[part.start : part.stop] = piece
        return whole

    def appended(self, own_rows: Tensor, new_rows: Tensor) -> Tensor:
        """This process's rows once the last one's `new_rows` are added, and all dealt anew."""
        grown, rank = self._replace(classes=self.classes + len(new_rows)), self.group.rank()
        held = self.ranges
        held[-1] = range(held[-1].start, grown.classes)
        rows = torch.cat([own_rows, new_rows[: len(held[rank]) - len(own_rows)]])
        sent = [_overlap(held[rank], each) for each in grown.ranges]
        return all_to_all(rows, sent, [_overlap(each, grown.own) for each in held], self.group)
