"""A chain of AddressNet blocks as one op. Each block computes

    mid = relu(batch_norm1(conv1(x)))
    z = conv2(shift(mid))
    out = x + batch_norm2(z),  or  cat([pool(x), batch_norm2(z)]);  then a ReLU, if it has one

The backward pass reads each block's `z` and `out`. On the CPU it computes `mid` again, unless the
block is wide and has saved it; a GPU saves `conv1(x)`. The kernels start in
ops/cpu/shift/block_forward.cpp and block_backward.cpp, and in ops/cuda/shift/blocks.cu.
"""

from collections.abc import Sequence
from itertools import chain
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from lit_shift import native
from lit_shift._torch_private import is_batched
from lit_shift.functional import batch_norm as bn
from lit_shift.functional.feature_map_shift import feature_map_shift
from lit_shift.functional.higher_order import reference_backward
from lit_shift.functional.shift import shift_reference
from lit_shift.functional.shift_conv import strided_size
from lit_shift.functional.shift_plan import kernel_offsets

PARAMETERS = ("weight1", "gamma1", "beta1", "weight2", "gamma2", "beta2")
# Input channels in a group, from which reading `mid` back is faster than computing it again.
SAVES_MID_FROM = 48


class Operands(NamedTuple):
    """The op's arguments. A list has an entry for each block, except `moves`, which all share."""

    x: Tensor
    weight1: list[Tensor]
    gamma1: list[Tensor]
    beta1: list[Tensor]
    weight2: list[Tensor]
    gamma2: list[Tensor]
    beta2: list[Tensor]
    running_stats1: list[Tensor]  # or empty, to use the batch's statistics
    running_stats2: list[Tensor]
    branch_scale: Tensor | None  # [blocks, batch]: stochastic depth's factors
    rolls: list[int]
    strides: list[int]
    concats: list[bool]
    relus: list[bool]
    moves: list[int]
    groups: int
    eps1: float
    eps2: float
    bfloat16: bool = False  # whether the CPU may round the products' factors to that type
    padded: bool = False  # a feature-map shift, with no roll, where `can_pad` holds

    def parameters(self) -> list[Tensor]:
        """Block by block, in the order of `PARAMETERS`."""
        return list(chain(*zip(*(getattr(self, name) for name in PARAMETERS), strict=True)))

    def with_inputs(self, x: Tensor, *parameters: Tensor) -> "Operands":
        """With another input, and others in place of `parameters()`."""
        return self._replace(x=x, **by_name(parameters))


_SETTINGS = Operands._fields[Operands._fields.index("rolls") :]


class Results(NamedTuple):
    """Each list has an entry for each block. Only the last `out` is differentiable.

    The layout of the other maps is the kernels' own.
    """

    stats1: list[Tensor]
    saved: list[Tensor]  # by the first layer, for its backward pass
    stats2: list[Tensor]
    z: list[Tensor]
    out: list[Tensor]


_OPERANDS = """Tensor x, Tensor[] weight1, Tensor[] gamma1, Tensor[] beta1, Tensor[] weight2,
    Tensor[] gamma2, Tensor[] beta2, Tensor[] running_stats1, Tensor[] running_stats2,
    Tensor? branch_scale, int[] rolls, int[] strides, bool[] concats, bool[] relus, int[] moves,
    int groups, float eps1, float eps2, bool bfloat16, bool padded"""
_RESULTS = "Tensor[] stats1, Tensor[] saved, Tensor[] stats2, Tensor[] z, Tensor[] out"
_GRADS = """Tensor dx, Tensor[] dweight1, Tensor[] dgamma1, Tensor[] dbeta1, Tensor[] dweight2,
    Tensor[] dgamma2, Tensor[] dbeta2"""


def by_name(parameters: Sequence[Any]) -> dict[str, Any]:
    """From the order of `Operands.parameters` to a list for each name."""
    return {name: list(parameters[i :: len(PARAMETERS)]) for i, name in enumerate(PARAMETERS)}


def can_pad(x: Tensor, height: int, width: int) -> bool:
    """Whether the kernels for `x` have a feature-map shift for planes of this size."""
    return height >= 2 and width >= 3 and not native.uses_cuda_kernels(x)


def fused_blocks(operands: Operands) -> Results:
    if torch.compiler.is_compiling() or not torch.is_grad_enabled():
        return _forward(operands)
    found: list[Results] = []
    out = _Blocks.apply(operands, found, operands.x, *operands.parameters())
    results = found.pop()
    return results._replace(out=[*results.out[:-1], out])


def for_pooling(x: Tensor) -> Tensor:
    """On CUDA, torch 2.11 gives a channels-last map a wrong gradient through padded pooling.

    See https://github.com/pytorch/pytorch/issues/188344.
    """
    return x.contiguous() if isinstance(x, Tensor) and x.is_cuda else x


def blocks_reference(a: Operands) -> Tensor:
    """The last block's output."""
    x = a.x
    for i, stride in enumerate(a.strides):
        stats1, stats2 = _running_stats(a, i)
        y = F.conv2d(x, a.weight1[i].to(x.dtype), groups=a.groups)
        mid = bn.batch_norm_reference(y, a.gamma1[i], a.beta1[i], stats1, a.eps1).relu()
        weight2 = a.weight2[i].to(x.dtype)
        if a.padded:
            slices = len(a.moves) // 2
            mid = feature_map_shift(mid, a.moves, [mid.size(1) // slices] * slices)
        else:
            mid = shift_reference(mid, a.moves, a.rolls[i])
        z = F.conv2d(mid, weight2, stride=stride, groups=a.groups)
        y = bn.batch_norm_reference(z, a.gamma2[i], a.beta2[i], stats2, a.eps2)
        if a.branch_scale is not None:
            y = y * a.branch_scale[i].to(y.dtype).view(-1, 1, 1, 1)
        if stride == 2:
            x = F.avg_pool2d(for_pooling(x), 3, 2, 1)
        x = torch.cat([x, y], 1) if a.concats[i] else x + y
        if a.relus[i]:
            x = x.relu()
    return x


def _running_stats(a: Operands, block: int) -> list[Tensor | None]:
    return [stats[block] if stats else None for stats in (a.running_stats1, a.running_stats2)]


def _saved_mid_size(a: Operands, weight1: Tensor, z: Tensor) -> int:
    """`BlockShape::saved_mid_size`, if the block is wide and each group shifts as one."""
    if a.padded or weight1.size(1) < SAVES_MID_FROM or a.groups % (len(a.moves) // 2):
        return 0
    return z.size(0) * z.size(2) * z.size(3) * (weight1.size(0) + 16 * a.groups)


def _allocate_results(a: Operands) -> Results:
    x, results = a.x, Results([], [], [], [], [])
    for i, (weight1, weight2) in enumerate(zip(a.weight1, a.weight2, strict=True)):
        stats1, stats2 = _running_stats(a, i)
        results.stats1.append(bn.allocate_stats(weight1, stats1))
        results.stats2.append(bn.allocate_stats(weight2, stats2))
        z = x.new_empty(x.size(0), weight2.size(0), *strided_size(x, a.strides[i]))
        spare = _saved_mid_size(a, weight1, z)
        results.saved.append(bn.allocate_saved(x, weight1, a.groups, x.shape[2:], stats1, spare))
        x = x.new_empty(z.size(0), z.size(1) + (x.size(1) if a.concats[i] else 0), *z.shape[2:])
        results.z.append(z)
        results.out.append(x)
    return results


def _kernel_arguments(a: Operands, results: Results) -> dict[str, Any]:
    """What the raw kernels `blocks` and `blocks_grad` both take."""
    layers = zip([a.x, *results.out[:-1]], a.weight1, a.rolls, strict=True)
    return {
        "x": a.x.contiguous(),
        **by_name(bn.as_float32(*a.parameters())),
        "offsets": [kernel_offsets(x, weight.size(0), a.moves, roll) for x, weight, roll in layers],
        "branch_scale": a.branch_scale,
        "strides": a.strides,
        "relus": [int(relu) for relu in a.relus],
        "groups": a.groups,
        "use_batch_stats1": not a.running_stats1,
        "use_batch_stats2": not a.running_stats2,
        "eps1": a.eps1,
        "eps2": a.eps2,
        **results._asdict(),
        "tf32": native.allows_tf32(),
        "bfloat16": a.bfloat16,
        "padded": a.padded,
    }


def _run_kernel(*operands: Any) -> tuple:
    a = Operands(*operands)
    results = _allocate_results(a)
    native.kernels(a.x).blocks(**_kernel_arguments(a, results))
    return tuple(results)


blocks_op = torch.library.custom_op(
    "lit_shift::blocks", _run_kernel, mutates_args=(), schema=f"({_OPERANDS}) -> ({_RESULTS})"
)


def _forward(a: Operands) -> Results:
    return Results(*(blocks_op if native.is_recorded(a.x, *a.parameters()) else _run_kernel)(*a))


@blocks_op.register_fake
def _(*operands: Any) -> tuple:
    return tuple(_allocate_results(Operands(*operands)))


def _run_grad_kernel(
    grad: Tensor,
    stats1: list[Tensor],
    saved: list[Tensor],
    stats2: list[Tensor],
    z: list[Tensor],
    out: list[Tensor],
    *operands: Any,
) -> tuple:
    """From the gradient of the last `out` to those of the input and of the parameters."""
    a = Operands(*operands)
    parameters = a.parameters()
    # One block's dy is the next one's dx. A block that adds its input turns dy into dx in place.
    map_grads = bn.allocate_grads(a.x)
    for concat, own in zip(a.concats, out, strict=True):
        map_grads += bn.allocate_grads(own) if concat else map_grads[-1:]
    grads = bn.allocate_grads(*parameters, dtype=torch.float32)
    native.kernels(a.x).blocks_grad(
        grad.contiguous(),
        **_kernel_arguments(a, Results(stats1, saved, stats2, z, out)),
        dy=map_grads[1:],
        dx=map_grads[:-1],
        **{f"d{name}": own for name, own in by_name(grads).items()},
    )
    return map_grads[0], *by_name(bn.cast_each(grads, [p.dtype for p in parameters])).values()


blocks_grad_op = torch.library.custom_op(
    "lit_shift::blocks_grad",
    _run_grad_kernel,
    mutates_args=(),
    schema=f"(Tensor grad, {_RESULTS}, {_OPERANDS}) -> ({_GRADS})",
)


@blocks_grad_op.register_fake
def _(grad: Tensor, stats1: Any, saved: Any, stats2: Any, z: Any, out: Any, *rest: Any) -> tuple:
    a = Operands(*rest)
    dx, *grads = bn.allocate_grads(a.x, *a.parameters())
    return dx, *by_name(grads).values()


def _save(ctx: Any, a: Operands, results: Results) -> None:
    ctx.settings = {name: getattr(a, name) for name in _SETTINGS}
    ctx.use_batch_stats1, ctx.use_batch_stats2 = not a.running_stats1, not a.running_stats2
    per_block = [*(getattr(a, name) for name in PARAMETERS), *results]
    ctx.save_for_backward(a.x, a.branch_scale, *chain(*per_block))
    ctx.set_materialize_grads(False)


def _restore(ctx: Any) -> tuple[Operands, Results]:
    x, branch_scale, *rest = ctx.saved_tensors
    count = len(ctx.settings["strides"])
    per_block = (rest[i : i + count] for i in range(0, len(rest), count))
    parameters = {name: next(per_block) for name in PARAMETERS}
    results = Results(*per_block)
    return Operands(
        x=x,
        **parameters,
        running_stats1=[] if ctx.use_batch_stats1 else results.stats1,
        running_stats2=[] if ctx.use_batch_stats2 else results.stats2,
        branch_scale=branch_scale,
        **ctx.settings,
    ), results


def _input_grads(a: Operands, results: Results, grad: Tensor | None) -> Sequence[Tensor | None]:
    """Of `x`, and then of `parameters()`."""
    if grad is None:
        return [None] * (1 + len(a.parameters()))
    if torch.is_grad_enabled() or is_batched(grad):
        return reference_backward(
            lambda *inputs: blocks_reference(a.with_inputs(*inputs)), [a.x, *a.parameters()], grad
        )
    op = blocks_grad_op if native.is_recorded(grad, results.out[-1]) else _run_grad_kernel
    dx, *grads = op(grad, *results, *a)
    return [dx, *chain(*zip(*grads, strict=True))]


def _setup_context(ctx: Any, inputs: tuple, output: tuple) -> None:
    _save(ctx, Operands(*inputs), results := Results(*output))
    ctx.mark_non_differentiable(*(t for t in chain(*results) if t is not results.out[-1]))


def _backward(ctx: Any, *result_grads: list) -> tuple:
    a, results = _restore(ctx)
    dx, *grads = _input_grads(a, results, Results(*result_grads).out[-1])
    of_stats = [None] * len(a.running_stats1), [None] * len(a.running_stats2)
    return dx, *by_name(grads).values(), *of_stats, None, *[None] * len(_SETTINGS)


blocks_op.register_autograd(_backward, setup_context=_setup_context)


class _Blocks(torch.autograd.Function):
    """The op's formula on flat arguments. Taking its lists apart costs torch a millisecond."""

    @staticmethod
    def forward(ctx: Any, a: Operands, found: list[Results], *inputs: Tensor) -> Tensor:
        found.append(results := _forward(a))
        _save(ctx, a, results)
        return results.out[-1]

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple:
        return None, None, *_input_grads(*_restore(ctx), *grads)
