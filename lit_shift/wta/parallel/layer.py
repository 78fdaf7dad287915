"""A layer of which each process keeps a range of the classes.

In each call, every process gathers all samples, and computes or selects among its own classes. It
sends each sample's results to the process that the sample came from, which then has what a whole
layer would have given. So the losses are the whole head's own code. Sampling within each
range is still unbiased.

Paper, for the layout: Partial FC: Training 10 Million Identities on a Single Machine. An et al.
"""

from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from lit_shift._torch_private import ddp_replicating
from lit_shift.wta.layer import ClassReduction, Layer
from lit_shift.wta.losses.active import Active
from lit_shift.wta.parallel import collectives
from lit_shift.wta.parallel.collectives import Batches
from lit_shift.wta.parallel.partition import Partition
from lit_shift.wta.search.restriction import Restriction
from lit_shift.wta.search.searcher import Searcher
from lit_shift.wta.selection.selector import Selector


@dataclass(eq=False)
class ShardedLayer(Layer):
    partition: Partition

    def __post_init__(self) -> None:
        self.own = Layer(self.weight, self.bias, self.product)
        ddp = ddp_replicating(self.weight)
        if ddp and ddp.process_group.size() > 1 and self.partition.group.size() > 1:
            raise RuntimeError(
                "DDP treats this sharded head as a replica, and has overwritten its rows. Call "
                "lit_shift.shard_head on the very module that DDP wraps, before it is wrapped: in "
                "Lightning, shard_head(self) in setup"
            )

    def _gather(self, call: str, x: Tensor, columns: int = 0) -> tuple[Batches, Tensor]:
        """All processes' features."""
        batches = Batches.of(self.partition.group, call, x, columns)
        return batches, batches.features(x.to(self.weight.dtype))

    def dense(self, x: Tensor) -> Tensor:
        batches, x = self._gather("all logits", x)
        return batches.to_owners(self.own.dense(x), [*map(len, self.partition.ranges)])

    def reduce(self, x: Tensor, labels: Tensor, how: ClassReduction, start: int = 0) -> Tensor:
        batches, x = self._gather(f"an exact {type(how).__name__}", x, labels.size(1))
        own = self.own.reduce(x, batches.labels(labels), how, self.partition.own.start)
        parts = batches.to_owners(own, [own.size(1)] * len(batches.rows))
        return how.merge(parts.unflatten(1, (len(batches.rows), own.size(1))).transpose(0, 1))

    def active(
        self, selector: Selector, x: Tensor, forced: Tensor | None, **options: Any
    ) -> Active:
        forced = x.new_empty(len(x), 0, dtype=torch.int64) if forced is None else forced
        batches, x = self._gather("a hashed step", x, forced.size(1))
        own, forced = self.partition.own, None if not batches.columns else batches.labels(forced)
        if forced is not None:
            forced = forced.masked_fill((forced < own.start) | (forced >= own.stop), own.start - 1)
            forced -= own.start
        if options.get("shift") is not None:
            options["shift"] = options["shift"][own.start : own.stop]
        logits, classes, log_weights, _ = self.own.active(
            selector, x, forced, apart=False, **options
        )
        group, sizes = self.partition.group, (logits.size(1), len(classes) == 1)
        widths, pooled = collectives.agree(group, "its active classes", *sizes)
        dtype = torch.promote_types(logits.dtype, torch.float32)
        drawn = [(classes + own.start).int(), log_weights]
        if all(pooled):
            drawn = [collectives.all_gather(each[0], widths, group, 1)[None] for each in drawn]
        else:
            drawn = [batches.to_owners(each.expand_as(logits), widths) for each in drawn]
        return Active(batches.to_owners(logits.to(dtype), widths), drawn[0].long(), drawn[1])

    def topk(
        self, searcher: Searcher | None, x: Tensor, k: int, only: Restriction | None = None
    ) -> tuple[Tensor, Tensor]:
        batches, x = self._gather(f"topk of {k}", x, columns=only is not None)
        own, group = self.partition.own, self.partition.group
        restrictions: list[Any] = [None]
        if batches.columns:
            restrictions *= group.size()
            dist.all_gather_object(restrictions, only and only.to("cpu"), group)
        found = [
            self.own.topk(searcher, rows, min(k, len(own)), each and each.within(own).to(x.device))
            for rows, each in zip(
                x.split(batches.rows) if batches.columns else [x], restrictions, strict=True
            )
        ]
        widths = [min(k, len(each)) for each in self.partition.ranges]
        values = batches.to_owners(torch.cat([values.to(x.dtype) for values, _ in found]), widths)
        classes = batches.to_owners(torch.cat([each for _, each in found]) + own.start, widths)
        values, positions = values.topk(k)
        return values, classes.gather(1, positions)

    def total(self, value: Tensor) -> Tensor:
        return collectives.total(value, self.partition.group)
