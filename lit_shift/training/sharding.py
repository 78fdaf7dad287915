"""What a Classifier needs beside `shard_head`: its checks, and whole checkpoints."""

from collections.abc import Mapping
from typing import Any

import torch
from lightning.pytorch import LightningModule
from torch import Tensor, nn

from lit_shift._errors import InputError
from lit_shift._torch_private import tree_map_only
from lit_shift.storage.checkpoint import KEY
from lit_shift.wta import WTAHashHead, shard_head
from lit_shift.wta.head import heads_in
from lit_shift.wta.parallel.partition import NEEDS_EXACT_EVAL, Partition
from lit_shift.wta.settings import check_bool


class DDPAnchor(nn.Module):
    """DDP refuses a model that leaves it no parameter. This one is neither trained nor saved."""

    def __init__(self) -> None:
        super().__init__()
        self.unused = nn.Parameter(torch.zeros(1))

    def _save_to_state_dict(self, *_: Any) -> None:
        pass

    def _load_from_state_dict(self, *_: Any) -> None:
        pass


def is_asked(settings: Mapping[str, Any]) -> bool:
    return check_bool("shard", (settings["head"] or {}).get("shard", False))


def check(model: nn.Module, settings: Mapping[str, Any], **must_be_zero: float) -> None:
    """Refuses those of `Classifier`'s settings with which the model's head cannot be sharded."""
    if settings["head"].get("exact_eval") is False:
        raise InputError(NEEDS_EXACT_EVAL)
    for key, value in must_be_zero.items():
        if value:
            raise InputError(f"with a sharded head, {key} must be 0; got {value}")
    if len(heads := heads_in(model)) > 1:
        raise InputError(f"only one classifier can be sharded; the model has {', '.join(heads)}")


def trained_parameters(module: nn.Module) -> list[nn.Parameter]:
    anchors = {each.unused for each in module.modules() if isinstance(each, DDPAnchor)}
    return [p for p in module.parameters() if p not in anchors]


def sharded_heads(module: nn.Module) -> dict[str, WTAHashHead]:
    return {name: h for name, h in heads_in(module).items() if h.partition}


def shard(module: LightningModule) -> None:
    """One process keeps the whole head."""
    if module.trainer.world_size == 1:
        return
    shard_head(module)
    own = {p for head in heads_in(module).values() for p in head.parameters()}
    if not any(p.requires_grad for p in module.parameters() if p not in own):
        module.ddp_anchor = DDPAnchor()


def make_whole(checkpoint: dict[str, Any], module: LightningModule) -> None:
    """In the process that writes it. Any number of processes then loads it, and `Predictor`."""
    if not sharded_heads(module):
        return
    from torch.distributed.tensor import DTensor

    def whole(rows: DTensor) -> Tensor:
        partition = Partition(rows.device_mesh.get_group(), len(rows))
        return partition.whole(rows.to_local(), wanted=module.trainer.is_global_zero)

    for part in (checkpoint, checkpoint[KEY]):
        for key in ("state_dict", "optimizer_states", "module_state"):
            if key in part:
                part[key] = tree_map_only(DTensor, whole, part[key])
