"""Makes a Classifier's optimizer from its name, and resumes it."""

import math
from typing import Any

import timm.optim
import torch
import torch.distributed as dist
from lightning.pytorch import LightningModule
from lightning.pytorch.strategies import DDPStrategy
from lightning.pytorch.utilities.model_helpers import is_overridden
from torch import nn
from torch.optim import Optimizer

from lit_shift._errors import InputError
from lit_shift.training import muon, sharding
from lit_shift.training.trainers import has_scaler
from lit_shift.wta import HashedAdamW, HashedSGD
from lit_shift.wta.optim.base import HashedOptimizer

# The names that stand for one of ours when the model has a hashed head.
HASHED: dict[str, type[HashedSGD | HashedAdamW]] = {
    "sgd": HashedSGD,
    "momentum": HashedSGD,
    "adamw": HashedAdamW,
}


def check_name(name: str, shards: bool) -> None:
    if name not in (muon.NAME, *timm.optim.list_optimizers()):
        raise InputError(f"timm has no optimizer {name!r}; see timm.optim.list_optimizers()")
    if shards and name not in HASHED:
        raise InputError(f"a sharded head needs the optimizer sgd, momentum or adamw, got {name}")


def check_usable(name: str, module: LightningModule, device_type: str) -> None:
    if name == muon.NAME:
        return
    info = timm.optim.get_optimizer_info(name)
    if info.second_order and not is_overridden("backward", module):
        raise InputError(
            f"the optimizer {name} needs second derivatives, which Classifier does not compute; "
            "use another, such as adamw"
        )
    package = str(info.opt_class).partition(".")[0]
    if package in ("apex", "bitsandbytes") and device_type != "cuda":
        raise InputError(
            f"the optimizer {name} needs CUDA, and this run is on {device_type}; use another, "
            "such as adamw"
        )
    try:
        timm.optim.get_optimizer_class(name)
    except ImportError as error:
        raise InputError(f"cannot use the optimizer {name}: {error}") from error


def _is_hashed(module: LightningModule) -> bool:
    return module.hparams["head"] is not None and module.hparams["optimizer"] in HASHED


def exchanges_factors(module: Any) -> bool:
    """Our optimizer averages the heads' gradients, unless something may read them before."""
    trainer = module.trainer
    return (
        _is_hashed(module)
        and isinstance(trainer.strategy, DDPStrategy)
        and not (module._has_own_optimizer() or has_scaler(trainer))
        and trainer.gradient_clip_algorithm != "value"
        and not any(
            is_overridden(hook, owner)
            for hook in ("on_after_backward", "on_before_optimizer_step")
            for owner in (module, *trainer.callbacks)
        )
    )


def _can_fuse(module: LightningModule) -> bool:
    """Lightning cannot clip a fused optimizer's gradients under mixed precision.

    Fused SGD also leaves its momentum uninitialised if a scaler skips the first step, and some
    torch releases get it wrong in 16 bits on the CPU.
    """
    return (
        module.device.type in ("cpu", "cuda")
        and not (module.trainer.gradient_clip_val or has_scaler(module.trainer))
        and all(p.dtype == torch.float32 for p in module.parameters())
    )


def create(module: Any) -> Optimizer:
    name = module.hparams["optimizer"]
    settings = {key: module.hparams[key] for key in ("lr", "momentum", "weight_decay")}
    if _is_hashed(module):
        group = dist.group.WORLD if exchanges_factors(module) else None
        if name == "sgd":
            parameters = sharding.trained_parameters(module)
            return HashedSGD(module, **settings, params=parameters, process_group=group)
        # timm's groups spare biases and norms the decay, as they do without a head.
        dense = timm.optim.create_optimizer_v2(module.model, name, **settings)
        return HASHED[name](module, params=dense.param_groups, process_group=group)
    if name == "sgd":
        return torch.optim.SGD(module.parameters(), **settings, fused=_can_fuse(module) or None)
    if name == muon.NAME:
        return muon.GroupedMuon(module.model, **settings)
    return timm.optim.create_optimizer_v2(module.model, name, **settings)


def clip(
    module: LightningModule, optimizer: Optimizer, limit: float | None, algorithm: str | None
) -> None:
    if not isinstance(optimizer, HashedOptimizer) or algorithm == "value":
        module.clip_gradients(optimizer, limit, algorithm)
    elif limit:  # a limit that the optimizer was given holds too
        optimizer.max_grad_norm = min(limit, optimizer.max_grad_norm or math.inf)


def follow_weight_decay(module: Any, checkpoint: dict[str, Any]) -> None:
    """Lets one of timm's optimizers resume after its weight decay was turned on or off."""
    then = checkpoint.get("hyper_parameters", {})
    by_timm = then.get("optimizer", "sgd") not in ("sgd", muon.NAME)
    if by_timm and not module._has_own_optimizer():
        for state in checkpoint.get("optimizer_states", ()):
            regroup(module.model, state, then["weight_decay"], module.hparams["weight_decay"])


def regroup(model: nn.Module, stored: dict[str, Any], before: float, now: float) -> None:
    """timm makes two groups with a weight decay, and one without, in another order.

    Each parameter keeps its `stored` state. `ScheduledRate` later restores the groups' settings.
    """
    if bool(before) == bool(now):
        return
    old, new = (
        timm.optim.create_optimizer_v2(model, "sgd", lr=1, weight_decay=decay).param_groups
        for decay in (before, now)
    )
    keys = {
        parameter: key
        for group, saved in zip(old, stored["param_groups"], strict=True)
        for parameter, key in zip(group["params"], saved["params"], strict=True)
    }
    first = stored["param_groups"][0]
    stored["param_groups"] = [
        {**first, "params": [keys.setdefault(p, len(keys)) for p in group["params"]]}
        for group in new
    ]
