"""A chain of AddressNet blocks as one op.

It saves each block's output and its second convolution's result `z`. On the CPU the wide map
between the convolutions exists only in cache, and the backward pass computes it again. A GPU saves
it once, as the memo.

The op takes the input; six `parameters` for each block (weight, gamma and beta of both layers);
the `fixed` statistics of the batch-norms that do not measure, in order; `keep`, stochastic depth's
[blocks, batch] factors on the branches; and then the fields of `Settings`.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from lit_shift import native
from lit_shift.functional import batch_norm as bn
from lit_shift.functional.higher_order import reference_backward
from lit_shift.functional.shift_conv import shift_conv_reference, strided_size
from lit_shift.functional.shift_plan import kernel_offsets


class Settings(NamedTuple):
    rolls: list[int]
    strides: list[int]
    concats: list[bool]
    moves: list[int]
    groups: int
    measure1: bool
    measure2: bool
    eps1: float
    eps2: float


_SETTINGS_SCHEMA = """int[] rolls, int[] strides, bool[] concats, int[] moves, int groups,
    bool measure1, bool measure2, float eps1, float eps2"""


class Results(NamedTuple):
    """What the op returns for each block. The last block's `out` alone is differentiable."""

    stats1: Tensor
    memo: Tensor
    stats2: Tensor
    z: Tensor
    out: Tensor


def split_results(results: Sequence[Tensor]) -> list[Results]:
    return [Results(*results[i : i + 5]) for i in range(0, len(results), 5)]


def _given_stats(fixed: Sequence[Tensor], s: Settings) -> list[list[Tensor | None]]:
    left = iter(fixed)
    return [[None if m else next(left) for m in (s.measure1, s.measure2)] for _ in s.strides]


def blocks_reference(
    x: Tensor,
    parameters: Sequence[Tensor],
    fixed: Sequence[Tensor],
    keep: Tensor | None,
    *settings: Any,
) -> Tensor:
    s = Settings(*settings)
    for i, (stats1, stats2) in enumerate(_given_stats(fixed, s)):
        w1, gamma1, beta1, w2, gamma2, beta2 = parameters[6 * i : 6 * i + 6]
        y = F.conv2d(x, w1.to(x.dtype), groups=s.groups)
        y = bn.batch_norm_reference(y, gamma1, beta1, stats1, s.eps1).relu()
        y = shift_conv_reference(
            y, w2.to(x.dtype), None, None, s.moves, s.rolls[i], s.groups, s.strides[i]
        )
        y = bn.batch_norm_reference(y, gamma2, beta2, stats2, s.eps2)
        if keep is not None:
            y = y * keep[i].to(y.dtype).view(-1, 1, 1, 1)
        if s.strides[i] == 2:
            x = F.avg_pool2d(x, 3, 2, 1)
        x = (torch.cat([x, y], 1) if s.concats[i] else x + y).relu()
    return x


def _allocate(
    x: Tensor,
    parameters: Sequence[Tensor],
    fixed: Sequence[Tensor],
    keep: Tensor | None,
    *settings: Any,
) -> list[Tensor]:
    s, results = Settings(*settings), []
    for i, (stats1, stats2) in enumerate(_given_stats(fixed, s)):
        w1, w2 = parameters[6 * i], parameters[6 * i + 3]
        memo = bn.room_for_memo(x, w1, s.groups, x.shape[2:], stats1)
        z = x.new_empty(x.size(0), w2.size(0), *strided_size(x, s.strides[i]))
        x = x.new_empty(z.size(0), z.size(1) + (x.size(1) if s.concats[i] else 0), *z.shape[2:])
        results += [bn.stats_for(w1, stats1), memo, bn.stats_for(w2, stats2), z, x]
    return results


def _operands(
    x: Tensor,
    parameters: Sequence[Tensor],
    results: Sequence[Tensor],
    keep: Tensor | None,
    s: Settings,
) -> tuple:
    """The leading arguments of both kernels."""
    tensors, source, parameters = [], x, bn.widened(*parameters)
    for i, own in enumerate(split_results(results)):
        learned = parameters[6 * i : 6 * i + 6]
        offsets = kernel_offsets(source, learned[0].size(0), s.moves, s.rolls[i])
        tensors += [*learned[:3], *own[:2], *learned[3:], *own[2:], offsets]
        source = own.out
    return (
        x.contiguous(),
        tensors,
        keep,
        s.groups,
        s.strides,
        s.measure1,
        s.measure2,
        s.eps1,
        s.eps2,
    )


@torch.library.custom_op(
    "lit_shift::blocks",
    mutates_args=(),
    schema=f"""(Tensor x, Tensor[] parameters, Tensor[] fixed, Tensor? keep,
        {_SETTINGS_SCHEMA}) -> Tensor[]""",
)
def blocks_op(
    x: Tensor,
    parameters: Sequence[Tensor],
    fixed: Sequence[Tensor],
    keep: Tensor | None,
    *settings: Any,
) -> list[Tensor]:
    results = _allocate(x, parameters, fixed, keep, *settings)
    operands = _operands(x, parameters, results, keep, Settings(*settings))
    native.kernels(x).blocks(*operands, native.allows_tf32())
    return results


blocks_op.register_fake(_allocate)


@torch.library.custom_op(
    "lit_shift::blocks_grad",
    mutates_args=(),
    schema=f"""(Tensor grad, Tensor x, Tensor[] parameters, Tensor[] results, Tensor? keep,
        {_SETTINGS_SCHEMA}) -> Tensor[]""",
)
def blocks_grad_op(
    grad: Tensor,
    x: Tensor,
    parameters: Sequence[Tensor],
    results: Sequence[Tensor],
    keep: Tensor | None,
    *settings: Any,
) -> list[Tensor]:
    """The gradients of the input and of the parameters."""
    s = Settings(*settings)
    # A block that adds its input turns its output's gradient into its input's in place.
    flows = bn.room_for_grads(x)
    for concat, own in zip(s.concats, split_results(results), strict=True):
        flows += bn.room_for_grads(own.out) if concat else flows[-1:]
    grads = bn.room_for_grads(*parameters, dtype=torch.float32)
    operands = _operands(x, parameters, results, keep, s)
    native.kernels(x).blocks_grad(*operands, grad.contiguous(), flows, grads, native.allows_tf32())
    return [flows[0], *bn.converted(grads, [p.dtype for p in parameters])]


@blocks_grad_op.register_fake
def _(grad: Tensor, x: Tensor, parameters: Sequence[Tensor], *rest: Any) -> list[Tensor]:
    return bn.room_for_grads(x, *parameters)


def _save(ctx: Any, inputs: tuple, output: list[Tensor]) -> None:
    x, parameters, fixed, keep, *settings = inputs
    ctx.settings, ctx.fixed_count = Settings(*settings), len(fixed)
    ctx.save_for_backward(x, keep, *parameters, *output)
    ctx.mark_non_differentiable(*output[:-1])
    ctx.set_materialize_grads(False)


def _backward(ctx: Any, result_grads: list[Tensor | None]) -> tuple:
    s, grad = ctx.settings, result_grads[-1]
    x, keep, *saved = ctx.saved_tensors
    parameters, results = saved[: 6 * len(s.strides)], saved[6 * len(s.strides) :]
    grads: Sequence[Tensor | None]
    if grad is None:
        grads = [None] * (1 + len(parameters))
    elif torch.is_grad_enabled():
        fixed = []
        for own in split_results(results):
            fixed += [own.stats1] * (not s.measure1) + [own.stats2] * (not s.measure2)
        grads = reference_backward(
            lambda x, *learned: blocks_reference(x, learned, fixed, keep, *s),
            [x, *parameters],
            grad,
        )
    else:
        grads = blocks_grad_op(grad, x, parameters, results, keep, *s)
    return grads[0], list(grads[1:]), [None] * ctx.fixed_count, None, *[None] * len(s)


blocks_op.register_autograd(_backward, setup_context=_save)
