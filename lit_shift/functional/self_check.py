"""Runs every native op and its gradients on small, ragged inputs against the reference."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from lit_shift import native
from lit_shift.functional import wta_hash, wta_select
from lit_shift.functional.blocks import Settings, blocks_op, blocks_reference
from lit_shift.functional.moves import FOUR_WAYS, moves_for
from lit_shift.functional.row_grad import Factors
from lit_shift.functional.shift import shift_op, shift_reference
from lit_shift.functional.shift_conv import shift_conv_op, shift_conv_reference
from lit_shift.functional.sparse_linear import sparse_linear_op, sparse_linear_reference
from lit_shift.functional.sparse_sgd import Descent, sparse_sgd
from lit_shift.functional.stem import stem_op, stem_reference

# In 16 bits, many ReLU inputs round to the other side of zero. A wrong kernel is off by about 1.
TOLERANCE = {torch.float32: 1e-4, torch.bfloat16: 0.25, torch.float16: 0.1}
Random = Callable[..., Tensor]


def _distance(actual: Tensor, expected: Tensor) -> Tensor:
    return (actual - expected).double().norm() / expected.double().norm()


def _error(op: Callable[..., Tensor], reference: Callable[..., Tensor], *inputs: Tensor) -> float:
    """The largest relative error of the output and the gradients, against float64."""
    results = []
    for function, values in ((op, inputs), (reference, [tensor.double() for tensor in inputs])):
        leaves = [tensor.detach().requires_grad_() for tensor in values]
        out = function(*leaves)
        grad = torch.arange(out.numel(), device=out.device).cos().view(out.shape).to(out.dtype)
        results.append([out.detach(), *torch.autograd.grad(out, leaves, grad)])
    return torch.stack([_distance(a, b) for a, b in zip(*results, strict=True)]).max().item()


def kernel_errors(device: torch.device) -> dict[tuple[str, torch.dtype], float]:
    """Each op's error, in each type that the device's kernels take."""
    generator = torch.Generator()

    def random(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, device="cpu").to(device)

    errors: dict[tuple[str, torch.dtype], float] = {}
    for dtype in TOLERANCE:
        generator.manual_seed(0)
        if native.working_type(torch.empty(0, device=device), dtype) == dtype:
            for family in (_shift_errors, _selection_errors, _sparse_errors):
                errors |= {(op, dtype): error for op, error in family(random, dtype).items()}
    return errors


def faults(device: torch.device) -> list[str]:
    """The ops that are wrong, each with its type and error."""
    return [
        f"{op} ({str(dtype).removeprefix('torch.')}, {error:.1e})"
        for (op, dtype), error in kernel_errors(device).items()
        if not error < TOLERANCE[dtype]
    ]


def _shift_errors(random: Random, dtype: torch.dtype) -> dict[str, float]:
    def layer(out: int, depth: int, size: int = 1) -> list[Tensor]:
        return [random(out, depth, size, size), 1 + random(out) / 4, random(out) / 4]

    x, moves = random(3, 8, 9, 11).to(dtype), moves_for(FOUR_WAYS, 8)
    chain = Settings([6, 6], [1, 2], [False, True], moves, 2, True, True, 1e-5, 1e-5)
    stem: Any = (None, 2, 1e-5)
    errors = {
        "shift": _error(lambda x: shift_op(x, moves, 2), lambda x: shift_reference(x, moves, 2), x),
        "stem": _error(
            lambda *p: stem_op(x, *p, *stem)[0],
            lambda *p: stem_reference(x.double(), *p, *stem),
            *layer(7, 8, 3),
        ),
        "blocks": _error(
            lambda x, *p: blocks_op(x, list(p), [], None, *chain)[-1],
            lambda x, *p: blocks_reference(x, p, [], None, *chain),
            *[x, *layer(24, 4), *layer(8, 12), *layer(24, 4), *layer(6, 12)],
        ),
    }
    for stride, size in ((1, (9, 11)), (2, (5, 6))):
        settings = (moves, 2, 2, stride)
        errors[f"shift_conv at stride {stride}"] = _error(
            lambda *t, s=settings: shift_conv_op(*t, *s),
            lambda *t, s=settings: shift_conv_reference(*t, *s),
            *[x, random(14, 4, 1, 1), random(14), random(3, 2, *size).to(dtype)],
        )
    return errors


def _selection_errors(random: Random, dtype: torch.dtype) -> dict[str, float]:
    """Codes and chosen classes must be equal, so each error is 0 or 1."""
    x, weight, terms = random(11, 37), random(150, 37).to(dtype), random(2, 150)
    windows = random(18, 37).argsort()[:, :7].int()
    choice = wta_select.Choice(150, 9, random(11, 150).argsort()[:, :1].contiguous(), (7, 3, 9))
    lookup, votes = wta_hash.lookup_hasher(windows), wta_hash.votes_hasher(windows, 2)
    pairs, keys = (wta_hash.hash_into(h.room_for_codes(150), weight, h) for h in (lookup, votes))
    tables = wta_hash.fill_tables(votes.room_for_tables(150), keys)
    expected = partial(wta_select.choose_reference, x=x, choice=choice)
    results = {
        "wta_hash": (wta_hash.unpack(pairs, 150), wta_hash.hash_reference(weight.float(), lookup)),
        "wta_lookup": (
            wta_select.select_by_lookup(x, lookup, pairs, terms, choice),
            expected(lambda x: wta_select.lookup_scores_reference(x, lookup, pairs, terms)),
        ),
        "wta_votes": (
            wta_select.select_by_votes(x, votes, keys, tables, choice),
            expected(lambda x: wta_select.votes_reference(x, votes, keys, 150)),
        ),
    }
    return {name: float(not torch.equal(*pair)) for name, pair in results.items()}


def _sparse_errors(random: Random, dtype: torch.dtype) -> dict[str, float]:
    x, active = random(11, 83), random(11, 40).argsort()[:, :5].contiguous()
    factors, states = Factors(random(11, 5), x, active), random(2, 40, 83).to(dtype)
    linear = _error(
        lambda x, weight, bias: sparse_linear_op(x, weight, bias, active, None),
        lambda x, weight, bias: sparse_linear_reference(x, weight, bias, active),
        *[x, states[0], random(40).to(dtype)],
    )
    dense, expected = factors.dense(states[0]), states.clone()
    for grad, state in ((factors, states), (dense, expected)):
        dirty = x.new_zeros(40, dtype=torch.bool)
        sparse_sgd(grad, Descent(0.5, 0.9, 0.1, False), state[0], state[1], dirty)
    return {
        "sparse_linear": linear,
        "sparse_sgd": _distance(states, expected).item(),
        "sparse_weight_norms": _distance(factors.norm(40), dense.float().norm()).item(),
    }
