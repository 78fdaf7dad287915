"""Backward passes that take their gradients from the graph of another function."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor


def reference_backward(
    reference: Callable[..., Tensor], inputs: Sequence[Any], grad: Tensor
) -> tuple[Tensor | None, ...]:
    """Runs `reference(*inputs)` again, and returns the gradient of each input that needs one.

    It serves `create_graph=True`, since the kernels' own gradients have no graph.
    """
    create_graph = torch.is_grad_enabled()
    wanted = [isinstance(value, Tensor) and value.requires_grad for value in inputs]
    with torch.enable_grad(), torch.autocast(grad.device.type, enabled=False):
        # Views keep the arguments apart when one is, or was computed from, another.
        inputs = [x.view_as(x) if want else x for x, want in zip(inputs, wanted, strict=True)]
        sources = [x for x, want in zip(inputs, wanted, strict=True) if want]
        out = reference(*inputs)
        grads = iter(torch.autograd.grad(out, sources, grad, create_graph=create_graph))
    return tuple(next(grads) if want else None for want in wanted)


def keeping_own_tensors() -> Any:
    """A context whose part of the graph activation checkpointing does not recompute."""
    return torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda tensor: tensor)


class Traced:
    """A function's output, with a graph of its own that starts at detached inputs."""

    def __init__(
        self, function: Callable[..., Tensor], inputs: Sequence[Any], needs_grad: Sequence[bool]
    ) -> None:
        hooks = keeping_own_tensors() if any(needs_grad) else nullcontext()
        # Leaving inference mode also turns autograd on inside `__torch_dispatch__`.
        with torch.inference_mode(False), torch.set_grad_enabled(any(needs_grad)), hooks:
            self.inputs = [
                x.detach().requires_grad_() if needs else x
                for x, needs in zip(inputs, needs_grad, strict=True)
            ]
            self.output = function(*self.inputs)

    def grads(self, grad: Tensor, wanted: Sequence[bool]) -> list[Tensor | None]:
        sources = [x for x, want in zip(self.inputs, wanted, strict=True) if want]
        grads = iter(torch.autograd.grad(self.output, sources, grad, retain_graph=True))
        return [next(grads) if want else None for want in wanted]
