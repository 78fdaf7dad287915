"""What a Classifier needs beside `shard_head`: whole checkpoints, and processes that keep step."""

import math
import multiprocessing
from collections.abc import Mapping
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from torch import Tensor, nn

from lit_shift._errors import InputError
from lit_shift._torch_private import overflow_flags, tree_map_only
from lit_shift.storage.checkpoint import KEY
from lit_shift.training.hashed_optimizers import HASHED
from lit_shift.wta import WTAHashHead, shard_head
from lit_shift.wta.head import heads_in
from lit_shift.wta.parallel.partition import NEEDS_EXACT_EVAL, Partition


class DDPAnchor(nn.Module):
    """DDP refuses a model that leaves it no parameter. This one is neither trained nor saved."""

    def __init__(self) -> None:
        super().__init__()
        self.unused = nn.Parameter(torch.zeros(1))

    def _save_to_state_dict(self, *_: Any) -> None:
        pass

    def _load_from_state_dict(self, *_: Any) -> None:
        pass


def check(model: nn.Module, settings: Mapping[str, Any], **must_be_zero: float) -> None:
    """Refuses those of `Classifier`'s settings with which the model's head cannot be sharded."""
    if (name := settings["optimizer"]) not in HASHED:
        raise InputError(f"a sharded head needs the optimizer sgd, momentum or adamw, got {name}")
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


def _sharded_heads(module: nn.Module) -> dict[str, WTAHashHead]:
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
    if not _sharded_heads(module):
        return
    from torch.distributed.tensor import DTensor

    def whole(rows: DTensor) -> Tensor:
        partition = Partition(rows.device_mesh.get_group(), len(rows))
        return partition.whole(rows.to_local(), wanted=module.trainer.is_global_zero)

    for part in (checkpoint, checkpoint[KEY]):
        for key in ("state_dict", "optimizer_states", "module_state"):
            if key in part:
                part[key] = tree_map_only(DTensor, whole, part[key])


class InStep(Callback):
    """Evaluation gives some processes a batch fewer. They serve the others with empty batches."""

    def __init__(self) -> None:
        self.remaining = self.extra = 0.0

    def _begin(self, trainer: Trainer, batches: Any) -> None:
        self.remaining = sum(batches) if isinstance(batches, list) else batches
        own = torch.tensor(self.remaining, dtype=torch.float64, device=trainer.strategy.root_device)
        self.extra = float(trainer.strategy.reduce(own, reduce_op="max")) - self.remaining

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        sanity = trainer.sanity_checking
        self._begin(trainer, trainer.num_sanity_val_batches if sanity else trainer.num_val_batches)

    def on_test_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._begin(trainer, trainer.num_test_batches)

    def on_predict_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._begin(trainer, trainer.num_predict_batches)

    def on_validation_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, *_: Any, **__: Any
    ) -> None:
        self.remaining -= 1
        if self.remaining or not math.isfinite(self.extra):
            return
        with trainer.precision_plugin.forward_context():
            for head in [*_sharded_heads(pl_module).values()] * int(self.extra):
                head(head.weight.new_empty(0, head.in_features))

    on_test_batch_end = on_predict_batch_end = on_validation_batch_end

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        """Under `ddp_spawn` and `ddp_fork`, the weights go back to a parent that has them whole."""
        if multiprocessing.parent_process():
            for name, head in _sharded_heads(pl_module).items():
                pl_module.set_submodule(name, head.whole())


class SkipTogether(Callback):
    """A gradient scaler sees only its own process's rows of the head.

    If any of them overflow, all processes skip the step and lower their scale.
    """

    def on_before_optimizer_step(
        self, trainer: Any, pl_module: LightningModule, optimizer: torch.optim.Optimizer
    ) -> None:
        for found in overflow_flags(trainer.precision_plugin.scaler, optimizer):
            found.copy_(trainer.strategy.reduce(found, reduce_op="max"))


def callbacks(trainer: Any) -> list[Callback]:
    """Those that the trainer lacks."""
    has_scaler = getattr(trainer.precision_plugin, "scaler", None) is not None
    kinds = InStep, *[SkipTogether] * (has_scaler and trainer.world_size > 1)
    return [kind() for kind in kinds if not any(isinstance(c, kind) for c in trainer.callbacks)]
