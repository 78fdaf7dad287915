"""All that a graph takes as fixed, and that a callback may yet change between two steps."""

from collections.abc import Iterable
from itertools import chain
from operator import is_
from typing import Any

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from lit_shift.training.replay import update
from lit_shift.training.replay.obstacles import is_hooked


class Assumptions:
    """Every attribute of every layer, the optimizer's state and settings, and the trainer's.

    They are compared at every step, so the attributes are held as live views, and by identity.

    Attributes:
        tensors: All that a step may write, by their kind: the parameters, and the others' names.
    """

    def __init__(self, module: Any) -> None:
        self.module, self.trainer, self.optimizer = (
            module,
            module.trainer,
            module.trainer.optimizers[0],
        )
        layers = [vars(layer) for layer in module.model.modules()]
        # Parameters, buffers, children and `hparams` lie in such containers.
        inner = [value for own in (vars(module), *layers) for value in own.values()]
        self.state = self.optimizer.state
        dicts = [*layers, *(d for d in inner if isinstance(d, dict) and d), *self.state.values()]
        lists = [self.trainer.callbacks, *(value for value in inner if isinstance(value, list))]
        self.views: list[Iterable[Any]] = [d.values() for d in (*dicts, self.state)] + lists
        self.tensors: dict[str, list[Tensor]] = {}
        for name, value in chain.from_iterable(d.items() for d in dicts):
            if isinstance(value, Tensor):
                kind = "weights" if isinstance(value, torch.nn.Parameter) else str(name)
                self.tensors.setdefault(kind, []).append(value)
        self.flat = [*chain.from_iterable(self.tensors.values())]
        self.memory = [t.detach() for t in self.flat]  # so that no address is used again
        self.objects, self.values = self._objects(), self._values()
        self.hooks_made = RemovableHandle.next_id

    def _objects(self) -> list[Any]:
        optimizer = self.trainer.optimizers[0]
        return [optimizer, optimizer.state, *chain.from_iterable(self.views)]

    def _values(self) -> list[Any]:
        trainer, groups = self.trainer, self.optimizer.param_groups
        return [
            [*map(Tensor.data_ptr, self.flat)],
            [tensor.requires_grad for tensor in self.tensors["weights"]],
            [group | {"lr": None, "params": len(group["params"])} for group in groups],
            update.has_one_rate(self.optimizer),
            (trainer.gradient_clip_val, trainer.gradient_clip_algorithm),
            trainer.accumulate_grad_batches,
            (torch.is_anomaly_enabled(), torch.are_deterministic_algorithms_enabled()),
            len(vars(self.module)),  # one more may be a replaced method
        ]

    def hold(self) -> bool:
        if self.hooks_made != RemovableHandle.next_id:  # torch numbers hooks of every kind
            self.hooks_made = RemovableHandle.next_id
            if is_hooked(self.module):
                return False
        objects = self._objects()
        return (
            len(objects) == len(self.objects)
            and all(map(is_, objects, self.objects))
            and self._values() == self.values
        )
