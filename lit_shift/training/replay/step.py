"""A training step that is captured, tried beside an eager one, and replayed."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.linalg import vector_norm

from lit_shift.training import optimizers
from lit_shift.training.objectives import objective_of
from lit_shift.training.random_streams import random_state, set_random_state
from lit_shift.training.replay.graph import CaptureError, Graph
from lit_shift.training.replay.update import Update

# Of a step's change. Kernels that add atomically in bfloat16 do not repeat exactly.
TOLERANCE = 0.02

Tensors = dict[str, list[Tensor]]


class Outputs(NamedTuple):
    loss: Tensor
    hits: dict[str, Tensor]


def _copied(tensors: Tensors) -> Tensors:
    return {kind: [t.detach().clone() for t in own] for kind, own in tensors.items()}


def _host_streams(device: torch.device) -> list[Any]:
    states = (state for name, state in random_state(device).items() if name != device.type)
    return [state.tolist() if isinstance(state, Tensor) else state for state in states]


def _distance(first: Sequence[Tensor], second: Sequence[Tensor | float]) -> float:
    """A mask's infinities, where both have them, count as equal."""
    pairs = zip(first, second, strict=True)
    norms = [float(vector_norm(torch.where(a == b, 0, a.float() - b * 1.0))) for a, b in pairs]
    return sum(norm**2 for norm in norms) ** 0.5


def agree(before: Sequence[Tensor], replayed: Sequence[Tensor], eager: Sequence[Tensor]) -> bool:
    """Up to a share of the eager step's change, and to rounding, which a tiny rate leaves alone."""
    finite = [tensor.float().nan_to_num(0, 0, 0) for tensor in eager]
    rounding = torch.finfo(torch.float32).eps * _distance(finite, [0.0] * len(eager))
    return _distance(replayed, eager) <= TOLERANCE * _distance(before, eager) + rounding


class CapturedStep:
    """Capturing it and trying it change nothing, whether they succeed or raise.

    It is made inside `training_step`, and takes that call's autocast.
    """

    def __init__(self, module: Any, batch: Sequence[Tensor], tensors: Tensors) -> None:
        """`tensors` are all that a step may write."""
        self.module, self.tensors, self.device = module, tensors, batch[0].device
        self.inputs = [part.clone() for part in batch[:2]]
        self.update = Update(module.trainer.optimizers[0], self.device)
        self.graph = Graph(self.device)
        with self._undone():
            self.update.load()
            streams = _host_streams(self.device)
            self.graph.rehearse(self._step)
            if _host_streams(self.device) != streams:
                raise CaptureError("the step draws random numbers on the host")
            module.zero_grad()  # so that the graph makes its own gradients, and adds to none
            self.outputs = self.graph.capture(self._step)
            self.grads = [(p, p.grad) for p in module.parameters() if p.grad is not None]

    def _step(self) -> Outputs:
        module, trainer, (x, labels) = self.module, self.module.trainer, self.inputs
        objective, kind = objective_of(module._lineage.binding.record), self.device.type
        dtype, is_mixed = torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind)
        # A cached cast would be made once, and not in the graph.
        with torch.autocast(kind, dtype, is_mixed, cache_enabled=False):
            loss, logits = objective.training_loss(module, x, labels)
            assert logits is not None  # only a hashed head has none
            hits = objective.hits(logits.detach(), labels)
        with torch.autocast(kind, enabled=False):
            loss.backward()
            limit, algorithm = trainer.gradient_clip_val, trainer.gradient_clip_algorithm
            optimizers.clip(module, self.update.optimizer, limit, algorithm)
            self.update.step()
        return Outputs(loss.detach(), hits)

    @contextmanager
    def _undone(self) -> Iterator[Tensors]:
        """The last step's gradients go, as they would before this step's backward pass."""
        before, streams = _copied(self.tensors), random_state(self.device)
        self.module.zero_grad()
        try:
            yield before
        finally:
            self.module.zero_grad()
            set_random_state(streams, self.device)
            for kind, own in self.tensors.items():
                for tensor, old in zip(own, before[kind], strict=True):
                    if not torch.equal(tensor, old):  # a constant may be one that takes no write
                        tensor.detach().copy_(old)

    def replay(self, batch: Sequence[Tensor]) -> Outputs:
        """The next replay overwrites the hits and the gradients."""
        for own, given in zip(self.inputs, batch, strict=False):
            own.copy_(given)
        self.update.load()
        self.graph.replay()
        self.update.count()
        torch.autograd.graph.increment_version(self.tensors["weights"])  # a graph counts no write
        return Outputs(self.outputs.loss.clone(), self.outputs.hits)

    def show_gradients(self) -> None:
        """After the optimizer's own step, hooks find them as they would after an eager one."""
        for parameter, grad in self.grads:
            parameter.grad = grad

    def trial(self, batch: Sequence[Tensor]) -> "Trial":
        with self._undone() as before:
            loss = self.replay(batch).loss
            return Trial(self.tensors, before, _copied(self.tensors), loss)


class Trial(NamedTuple):
    """What a replay made of the batch that Lightning is about to train on eagerly."""

    live: Tensors
    before: Tensors
    replayed: Tensors
    loss: Tensor

    @torch.no_grad()
    def differences(self) -> list[str]:
        """After the eager step: the kinds of tensor in which the two differ."""
        return [
            k for k, own in self.live.items() if not agree(self.before[k], self.replayed[k], own)
        ]

    def has_loss(self, eager: Tensor) -> bool:
        return torch.allclose(self.loss, eager, rtol=TOLERANCE, atol=1e-6)
