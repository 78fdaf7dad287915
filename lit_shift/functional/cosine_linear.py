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
from lit_shift.functional.row_grad import Factors, RowGrad, has_row_kernels
from lit_shift.functional.sparse_linear import sparse_linear
from lit_shift.native.backend import is_on_gpu

CACHED_ELEMENTS = 1 << 18
# Beyond this share of the rows, a CPU reads all in place faster than it picks some out.
MOST_ROWS = 0.5


def safe_norms(vectors: Tensor) -> Tensor:
    """Along the last dimension, in at least float32."""
    dtype = torch.promote_types(vectors.dtype, torch.float32)
    norms = torch.linalg.vector_norm(vectors, 2.0, [-1], dtype=dtype)
    return norms.masked_fill(norms == 0, 1)


def cosine_linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Of all classes. It takes `F.linear`'s arguments, but no bias."""
    assert bias is None
    logits = F.linear(x, weight)
    return (logits / safe_norms(weight)).to(logits.dtype)


def _rows_to_read(active: Tensor, classes: int) -> tuple[Tensor, Tensor]:
    """`active.unique(return_inverse=True)` without a sort; or all classes, if most are active.

    The host would have to wait for a GPU's count, so there the list is padded to the most it holds.
    """
    is_active = active.new_zeros(classes, dtype=torch.bool).index_fill_(0, active.flatten(), True)
    if not is_on_gpu(active):
        touched, places = is_active.nonzero()[:, 0], active.new_empty(classes)
        if len(touched) < MOST_ROWS * classes:
            places[touched] = torch.arange(len(touched), device=active.device)
            return touched, places[active]
    elif active.numel() < classes:
        seen, ranks = is_active.cumsum(0), torch.arange(active.numel(), device=active.device)
        return torch.searchsorted(seen[:-1], ranks + 1), seen[active] - 1
    return torch.arange(classes, device=active.device), active.contiguous()


def _pieces(weight: Tensor, touched: Tensor, *by_row: Tensor) -> Iterator[tuple[Tensor, ...]]:
    """The touched rows, and those of `by_row`. A CPU copies only as many at a time as it caches."""
    if len(touched) == len(weight):
        yield weight, *by_row
        return
    size = max(CACHED_ELEMENTS // weight.size(1), 1) if weight.is_cpu else len(weight)
    for classes, *rest in zip(*(t.split(size) for t in (touched, *by_row)), strict=True):
        yield weight.index_select(0, classes), *rest


def sparse_cosine_linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    active: Tensor,
    factored_grad: bool = False,
    read_error: str = "",
) -> Tensor:
    """Of the active classes alone. It takes `sparse_linear`'s arguments."""
    assert bias is None
    touched, positions = _rows_to_read(active, len(weight))
    if has_row_kernels(weight, x) and len(touched):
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
        for rows, out in _pieces(weight, touched, norms):
            torch.linalg.vector_norm(rows.float(), dim=1, out=out)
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
            for rows, out, factor in _pieces(weight, touched, drows, along[:, None]):
                out.addcmul_(rows, factor, value=-1)
            has_grad = torch.zeros_like(norms).index_add_(
                0, positions.flatten(), grad.abs().flatten()
            )
            factors = Factors((has_grad != 0).float()[:, None], drows, touched[:, None])
            factored = RowGrad.of(weight, factors, ctx.read_error)
            dw = factored if ctx.factored_grad else factors.dense(weight)
        return dx, dw, None, None, None, None, None
