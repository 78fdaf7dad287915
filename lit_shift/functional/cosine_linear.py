"""A linear layer whose rows count as unit vectors: `out[b, n] = x[b] · weight[n] / |weight[n]|`.

A vector of zeros counts as having the norm 1, so that its gradient is finite and it can move.
"""

from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from lit_shift import native
from lit_shift.functional.row_grad import Factors, RowGrad
from lit_shift.functional.sparse_linear import sparse_linear

CACHED_ELEMENTS = 1 << 16


def safe_norms(vectors: Tensor) -> Tensor:
    """Along the last dimension, in at least float32."""
    dtype = torch.promote_types(vectors.dtype, torch.float32)
    norms = torch.linalg.vector_norm(vectors, 2.0, [-1], dtype=dtype)
    return torch.where(norms == 0, torch.ones_like(norms), norms)


def cosine_linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Of all classes. It takes `F.linear`'s arguments, but no bias."""
    assert bias is None
    logits = F.linear(x, weight)
    return (logits / safe_norms(weight)).to(logits.dtype)


def _distinct(active: Tensor, classes: int) -> tuple[Tensor, Tensor]:
    """`active.unique(return_inverse=True)`, without its sort."""
    is_active = active.new_zeros(classes, dtype=torch.bool).index_fill_(0, active.flatten(), True)
    touched, places = is_active.nonzero()[:, 0], active.new_empty(classes)
    places[touched] = torch.arange(len(touched), device=active.device)
    return touched, places.take(active)


def _pieces(weight: Tensor, *by_row: Tensor) -> Iterator[tuple[Tensor, ...]]:
    """Cuts tensors with a row for each touched class, so that a piece stays in a CPU's cache."""
    size = max(CACHED_ELEMENTS // weight.size(1), 1) if weight.is_cpu else len(weight)
    return zip(*(tensor.split(size) for tensor in by_row), strict=True)


def sparse_cosine_linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    active: Tensor,
    factored_grad: bool = False,
    read_error: str = "",
) -> Tensor:
    """Of the active classes, and reading only their rows. It takes `sparse_linear`'s arguments."""
    assert bias is None
    touched, positions = _distinct(active, len(weight))
    on_kernels = native.has_kernels(x) and weight.dtype == native.compute_dtype(x, weight.dtype)
    if on_kernels and len(touched):
        operands = x.float().contiguous(), weight, active.contiguous(), touched, positions
        return _SparseCosineLinear.apply(*operands, factored_grad, read_error)
    rows = weight[touched]
    logits = sparse_linear(x, rows, None, positions)
    return (logits / safe_norms(rows)[positions]).to(logits.dtype)


class _SparseCosineLinear(torch.autograd.Function):
    """A row's gradient has a part along the row, which is no sum of samples.

    So the touched rows' gradient is made in full. As factors, each of its rows is then one sample
    with one active class, which the optimizers' kernels take as they take any other.
    """

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        active: Tensor,
        touched: Tensor,
        positions: Tensor,
        factored_grad: bool,
        read_error: str,
    ) -> Tensor:
        norms = x.new_empty(len(touched))
        for classes, out in _pieces(weight, touched, norms):
            torch.linalg.vector_norm(weight.index_select(0, classes).float(), dim=1, out=out)
        norms.masked_fill_(norms == 0, 1)
        logits = sparse_linear(x, weight, None, active).div_(norms.take(positions))
        ctx.save_for_backward(x, weight, active, touched, positions, norms, logits)
        ctx.factored_grad, ctx.read_error = factored_grad, read_error
        return logits

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple:
        x, weight, active, touched, positions, norms, logits = ctx.saved_tensors
        grad = (grad / norms.take(positions)).contiguous()
        dx = dw = None
        if ctx.needs_input_grad[0]:
            dx = torch.empty_like(x)
            native.kernels(x).sparse_input_grad(grad, weight.contiguous(), active, dx)
        if ctx.needs_input_grad[1]:
            along = torch.zeros_like(norms)
            along.index_add_(0, positions.flatten(), (grad * logits).flatten()).div_(norms)
            drows = Factors(grad, x, positions).dense(x[:1].expand(len(touched), -1))
            for classes, out, factor in _pieces(weight, touched, drows, along[:, None]):
                out.addcmul_(weight.index_select(0, classes), factor, value=-1)
            factors = Factors(drows.new_ones(len(drows), 1), drows, touched[:, None])
            factored = RowGrad.of(weight, factors, ctx.read_error)
            dw = factored if ctx.factored_grad else factors.dense(weight)
        return dx, dw, None, None, None, None, None
