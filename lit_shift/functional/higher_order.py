"""Gradients from an op's reference, for `create_graph=True`: the kernels' own have no graph."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor


def reference_backward(
    reference: Callable[..., Tensor], inputs: Sequence[Any], grad: Tensor
) -> tuple[Tensor | None, ...]:
    """Runs `reference(*inputs)` again, and returns the gradient of each input that needs one."""
    create_graph = torch.is_grad_enabled()
    wanted = [isinstance(value, Tensor) and value.requires_grad for value in inputs]
    with torch.enable_grad(), torch.autocast(grad.device.type, enabled=False):
        # Views keep the arguments apart when one is, or was computed from, another.
        inputs = [x.view_as(x) if want else x for x, want in zip(inputs, wanted, strict=True)]
        sources = [x for x, want in zip(inputs, wanted, strict=True) if want]
        out = reference(*inputs)
        grads = iter(torch.autograd.grad(out, sources, grad, create_graph=create_graph))
    return tuple(next(grads) if want else None for want in wanted)
