"""Leaves each process a range of a head's classes, with their index and their state."""

from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from lit_shift._errors import InputError
from lit_shift.wta.head import WTAHashHead, heads_in
from lit_shift.wta.parallel import collectives
from lit_shift.wta.parallel.ddp import withhold_from_ddp
from lit_shift.wta.parallel.hosts import device_of
from lit_shift.wta.parallel.partition import NEEDS_EXACT_EVAL, Partition


def _own_part(head: WTAHashHead, group: dist.ProcessGroup) -> WTAHashHead:
    partition, device = Partition(group, head.num_classes).checked(), device_of(group)
    size = f"{type(head).__name__}({head.in_features}, {head.num_classes})"
    collectives.agree(group, f"shard_head of {size} with {head.settings}")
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
    return head.with_rows(rows, partition)


def shard_head(head: nn.Module, process_group: "dist.ProcessGroup | None" = None) -> Any:
    """Leaves each process a share of a head's classes. Call it before making the optimizer.

    The result has the same calls, apart from `calibrate`. All processes make each call together,
    with the same options and any number of samples of their own. Labels and results count all
    classes. A `mean` or `sum` is over all processes' samples. The state dict holds `DTensor`s, and
    a whole head's loads too.

    - Backward passes, a loss of `head(x)` and its first reading are such joint calls too. Calls
      that differ raise an error in all processes.
    - Your own `cross_entropy` covers your process's samples. Under the head's losses and DDP, all
      gradients are those of one process on the joint batch, however uneven the batches.
    - Clip with the optimizer's `max_grad_norm`. `clip_grad_norm_` and `GradScaler` see only their
      own process's share.
    - Save with `torch.distributed.checkpoint`, and its `get_state_dict` for a hashed optimizer.
      `to_linear` gathers the layer.
    - `add_classes` takes the last process's new rows, and deals all rows out anew.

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
        if each.weight.dim() != 2:
            raise InputError("a ConvHead cannot be sharded; only a plain or cosine head")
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
