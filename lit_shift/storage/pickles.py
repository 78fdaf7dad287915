"""The names by which the pickles of earlier releases refer to heads, optimizers and their parts."""

import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

from torch import nn

from lit_shift._torch_private import replica_of
from lit_shift.wta import head
from lit_shift.wta.conv import ConvHead
from lit_shift.wta.optim.adamw import HashedAdamW
from lit_shift.wta.optim.sgd import HashedSGD


class Retired:
    """Stands for a part that a head drops as it is loaded."""


def retired_hook(*_: Any) -> None:
    pass


def own_forward(model: nn.Module, forward: Callable, _: int, /, *args: Any, **kwargs: Any) -> Any:
    """Stands for the wrapper that was put around a Hugging Face model's `forward`."""
    return forward(*args, **kwargs)


def own_replica(model: nn.Module) -> nn.Module:
    """For `nn.DataParallel`, whose replica of such a model must not run the original."""
    replica = replica_of(model)
    del replica.forward
    return replica


def register_old_names() -> None:
    vars(head).update(ConvHead=ConvHead, Runtime=Retired, _forget_index=retired_hook)
    modules: dict[str, dict[str, Any]] = {
        "adamw": {"HashedAdamW": HashedAdamW},
        "dense_warning": {"DenseWarning": Retired},
        "hugging_face": {"_forward": own_forward, "_replicate": own_replica, "_mark": retired_hook},
        "optimizer": {"HashedSGD": HashedSGD},
        "sgd": {"HashedSGD": HashedSGD},
    }
    for name, members in modules.items():
        module = sys.modules[f"lit_shift.wta.{name}"] = ModuleType(f"lit_shift.wta.{name}")
        vars(module).update(members)
