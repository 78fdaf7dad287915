"""Resumes one of timm's optimizers after its weight decay was turned on or off."""

from typing import Any

import timm.optim
from torch import nn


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
