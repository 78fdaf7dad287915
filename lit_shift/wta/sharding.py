"""A head of which each process keeps a range of the classes, with their index and their state.

In each call, every process gathers all samples, and computes or selects among its own classes. It
sends each sample's results to the process that the sample came from, which then has what a whole
head would have had. So the losses are the whole head's own code. Priority sampling within each
range is still unbiased.

Paper, for the layout: Partial FC: Training 10 Million Identities on a Single Machine. An et al.
"""

import copy
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from lit_shift._errors import InputError
from lit_shift.wta import collectives, growth
from lit_shift.wta.active import ActiveLogits
from lit_shift.wta.collectives import Batches
from lit_shift.wta.cosine import CosineHashHead
from lit_shift.wta.distributed import withhold_from_ddp
from lit_shift.wta.exact import ClassReduction, reduce_classes
from lit_shift.wta.head import WTAHashHead, heads_in
from lit_shift.wta.partition import Partition, device_of
from lit_shift.wta.restriction import Restriction

NEEDS_EXACT_EVAL = (
    "a sharded head's head(x) is exact in eval mode; leave exact_eval on, or use topk"
)


class ShardedHead(WTAHashHead):
    """`weight` and `bias` are this process's rows, and `num_classes` counts all."""

    partition: Partition

    @property
    def num_classes(self) -> int:
        return self.partition.classes

    def configure(self, **settings: Any) -> None:
        if settings.get("exact_eval") is False:
            raise InputError(NEEDS_EXACT_EVAL)
        super().configure(**settings)

    def calibrate(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise InputError("a sharded head cannot be calibrated; load its state into a whole head")

    def to_linear(self) -> nn.Module:
        return self.unsharded().to_linear()

    def unsharded(self) -> WTAHashHead:
        """A whole copy on the CPU, in every process."""
        rows = {name: self.partition.whole(p) for name, p in self.named_parameters()}
        head = _remade(self, next(k for k, v in SHARDED.items() if v is type(self)), rows)
        del head.partition
        return head

    def _gather(self, call: str, x: Tensor, columns: int = 0) -> tuple[Batches, Tensor]:
        """All processes' features."""
        self._check_withheld_from_ddp()
        batches = Batches.of(self.partition.group, call, x, columns)
        return batches, batches.features(x.to(self.weight.dtype))

    def _check_withheld_from_ddp(self) -> None:
        ddp = getattr(DistributedDataParallel, "_active_ddp_module", None)
        if not ddp or ddp.process_group.size() == 1 or self.partition.group.size() == 1:
            return
        if any(p is self.weight for p in getattr(ddp, "_module_parameters", ())):
            raise RuntimeError(
                "DDP treats this sharded head as a replica, and has overwritten its rows. Call "
                "lit_shift.shard_head on the very module that DDP wraps, before it is wrapped: in "
                "Lightning, shard_head(self) in setup"
            )

    def _total(self, value: Tensor) -> Tensor:
        return collectives.total(value, self.partition.group)

    @torch.compiler.disable
    def _dense_logits(self, features: Tensor) -> Tensor:
        logits = self._all_logits(self._as_rows(features))
        return logits.view(*features.shape[:-1], self.num_classes)

    def _all_logits(self, x: Tensor) -> Tensor:
        batches, x = self._gather("all logits", x)
        return batches.to_owners(super()._all_logits(x), [*map(len, self.partition.ranges)])

    def _training_logits(
        self, x: Tensor, forced: Tensor | None, may_redraw: bool = False
    ) -> ActiveLogits:
        forced = x.new_empty(len(x), 0, dtype=torch.int64) if forced is None else forced
        batches, x = self._gather("a hashed step", x, forced.size(1))
        own, forced = self.partition.own, None if not batches.columns else batches.labels(forced)
        if forced is not None:
            forced = torch.where(
                (forced >= own.start) & (forced < own.stop), forced - own.start, -1
            )
        logits, classes, log_weights = super()._training_logits(x, forced, may_redraw)
        widths = [self._training_count(batches.columns, len(r)) for r in self.partition.ranges]
        active = logits, (classes + own.start).int(), log_weights
        logits, classes, log_weights = (batches.to_owners(each, widths) for each in active)
        return ActiveLogits(logits, classes.long(), log_weights)

    def _reduce_classes(self, x: Tensor, labels: Tensor, reduction: ClassReduction) -> Tensor:
        self.dense_warning.warn_once(self)
        batches, x = self._gather(f"an exact {type(reduction).__name__}", x, labels.size(1))
        layer, processes = (self.weight, self.bias), self.partition.group.size()
        first = self.partition.own.start
        own = reduce_classes(x, *layer, batches.labels(labels), reduction, self.product, first)
        parts = batches.to_owners(own, [own.size(1)] * processes)
        return reduction.merge(parts.unflatten(1, (processes, own.size(1))).transpose(0, 1))

    def _search(
        self, x: Tensor, k: int, restriction: Restriction | None, exact: bool
    ) -> tuple[Tensor, Tensor]:
        batches, x = self._gather(f"topk of {k}", x, columns=restriction is not None)
        own, group, search = self.partition.own, self.partition.group, super()._search
        restrictions: list[Any] = [None]
        if batches.columns:
            restrictions *= group.size()
            dist.all_gather_object(restrictions, restriction and restriction.to("cpu"), group)
        found = [
            search(rows, min(k, len(own)), each and each.within(own).to(x.device), exact)
            for rows, each in zip(
                x.split(batches.rows) if batches.columns else [x], restrictions, strict=True
            )
        ]
        widths = [min(k, len(each)) for each in self.partition.ranges]
        values = batches.to_owners(torch.cat([values.to(x.dtype) for values, _ in found]), widths)
        classes = batches.to_owners(torch.cat([each for _, each in found]) + own.start, widths)
        values, positions = values.topk(k)
        return values, classes.gather(1, positions)

    def _append(
        self,
        rows: Tensor,
        optimizer: torch.optim.Optimizer | None,
        append: growth.Append | None = None,
    ) -> None:
        group = self.partition.group
        collectives.agree(group, f"add_classes of {len(rows)}", rows.device)
        grown = Partition(group, self.num_classes + len(rows)).checked()
        super()._append(rows, optimizer, self.partition.appended)
        self.partition = grown

    def _save_to_state_dict(self, state: Any, prefix: str, keep_vars: bool) -> None:
        for name, parameter in self.named_parameters():
            state[prefix + name] = self.partition.distributed(parameter.detach())

    def _load_from_state_dict(self, state: Any, prefix: str, *rest: Any) -> None:
        keys = (prefix + name for name, _ in self.named_parameters())
        own = {key: self.partition.own_rows(state[key], key) for key in keys if key in state}
        super()._load_from_state_dict({**state, **own}, prefix, *rest)

    def extra_repr(self) -> str:
        own = self.partition.own
        return f"{super().extra_repr()}, own classes {own.start} to {own.stop - 1}"


class ShardedCosineHead(ShardedHead, CosineHashHead):
    """The same for a `CosineHashHead`."""


SHARDED: dict[type, type] = {WTAHashHead: ShardedHead, CosineHashHead: ShardedCosineHead}


def _remade(head: WTAHashHead, kind: type, rows: dict[str, Tensor]) -> Any:
    """A head of another class, with the same settings and these parameters."""
    made = copy.copy(head)
    made.__class__, made._parameters = kind, dict(head._parameters)
    for name, parameter in head.named_parameters():
        made.register_parameter(name, nn.Parameter(rows[name], parameter.requires_grad))
    return made


def _own_part(head: WTAHashHead, group: dist.ProcessGroup) -> ShardedHead:
    partition, device = Partition(group, head.num_classes).checked(), device_of(group)
    size = f"{type(head).__name__}({head.in_features}, {head.num_classes})"
    collectives.agree(group, f"shard_head of {size} with {head.settings}", device)
    if head.weight.is_meta:
        # Processes often share torch's seed, and their rows must differ all the same.
        seed = int(torch.randint(1 << 62, (), device="cpu")) + group.rank()
        generator, bound = torch.Generator(device).manual_seed(seed), head.in_features**-0.5
        rows = {
            name: p.new_empty(len(partition.own), *p.shape[1:], device=device)
            for name, p in head.named_parameters()
        }
        for each in rows.values():
            each.uniform_(-bound, bound, generator=generator)
    else:
        rows = {name: partition.own_rows(p.detach(), name) for name, p in head.named_parameters()}
    part = _remade(head, SHARDED[type(head)], rows)
    part.partition = partition
    return part


def shard_head(head: nn.Module, process_group: "dist.ProcessGroup | None" = None) -> Any:
    """Leaves each process a share of a head's classes. Call it before making the optimizer.

    The result has the same calls, apart from `calibrate`. All processes make each call together,
    with the same options and any number of samples of their own. Labels and results count all
    classes. A `mean` or `sum` is over all processes' samples. The state dict holds `DTensor`s, and
    a whole head's loads too.

    Args:
        head: A `WTAHashHead` or a `CosineHashHead`. On the device `meta`, each process draws only
            its own rows, on the group's device. Or a module that holds heads: they are replaced
            in place, and DDP leaves them alone if it later wraps this very module.
        process_group: By default all processes.

    Returns:
        This process's part of the head, or the module.

    Raises:
        ValueError: No process group is running; or there is no head; or it is a convolution, shares
            its weight, has `exact_eval` off, or has too few classes.
        RuntimeError: The processes' heads differ in size or settings.
    """
    if not dist.is_initialized():
        raise InputError(
            "shard_head needs torch.distributed's process group; call init_process_group first, "
            "or in Lightning call shard_head in setup"
        )
    group: Any = process_group or dist.group.WORLD
    whole = {n: h for n, h in heads_in(head, required=True).items() if not h.partition}
    parameters = [p for _, p in head.named_parameters(remove_duplicate=False)]
    for each in whole.values():
        if type(each) not in SHARDED:
            raise InputError(
                f"a {type(each).__name__} cannot be sharded; only a plain or cosine head"
            )
        if sum(p is each.weight for p in parameters) > 1:
            raise InputError("a head whose weight is tied to another layer cannot be sharded")
        if not each.settings["exact_eval"]:
            raise InputError(NEEDS_EXACT_EVAL)
    for name, each in whole.items():
        if name:
            head.set_submodule(name, _own_part(each, group))
        else:
            head = _own_part(each, group)
    withhold_from_ddp(head, (p for each in heads_in(head).values() for p in each.parameters()))
    return head
