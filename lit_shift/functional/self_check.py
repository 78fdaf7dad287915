"""Runs every native op and its gradients on small inputs against the reference."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from lit_shift import native
from lit_shift._torch_private import tree_map_only
from lit_shift.functional import wta_hash, wta_sample, wta_select
from lit_shift.functional.blocks import Operands, blocks_reference, by_name, can_pad, fused_blocks
from lit_shift.functional.bounded_topk import RowCodes, Turn, bounded_topk, encode
from lit_shift.functional.moves import FOUR_WAYS, moves_for
from lit_shift.functional.row_grad import Factors
from lit_shift.functional.shift import shift_op, shift_reference
from lit_shift.functional.shift_conv import shift_conv_op, shift_conv_reference, strided_size
from lit_shift.functional.sparse_adamw import AdamWOptions, AdamWState, sparse_adamw
from lit_shift.functional.sparse_linear import sparse_linear_op, sparse_linear_reference
from lit_shift.functional.sparse_sgd import SgdOptions, SgdState, sparse_sgd
from lit_shift.functional.stem import stem_op, stem_reference

Random = Callable[..., Tensor]


class Precision(NamedTuple):
    """A type, and the relative errors that it allows. A wrong kernel is off by about 1."""

    dtype: torch.dtype
    tolerance: float
    with_relu: float  # in few bits, many ReLU inputs round to the other side of zero


PRECISIONS = {
    "float32": Precision(torch.float32, 1e-4, 1e-4),
    "tf32": Precision(torch.float32, 4e-3, 0.2),
    "bfloat16": Precision(torch.bfloat16, 0.03, 0.5),
    "float16": Precision(torch.float16, 4e-3, 0.2),
}
# The kernels have paths of their own for maps whose rows are whole 16-byte words.
SHAPES = {"ragged": (3, 8, 9, 11), "aligned": (3, 16, 8, 16)}
WIDE = (2, 96, 3, 4)  # the CPU runs its blocks channels-last, if each group has one direction


def _distance(actual: Tensor, expected: Tensor) -> Tensor:
    return (actual.to(expected.device) - expected).double().norm() / expected.double().norm()


def _error(op: Callable[..., Tensor], reference: Callable[..., Tensor], *inputs: Tensor) -> float:
    """The largest relative error of the output and the gradients, against float64 on the CPU."""
    results = []
    for function, values in ((op, inputs), (reference, [_exact(tensor) for tensor in inputs])):
        leaves = [tensor.detach().requires_grad_() for tensor in values]
        out = function(*leaves)
        eighths = torch.randint(
            -8, 9, out.shape, generator=torch.Generator().manual_seed(0), device="cpu"
        )
        grad = eighths.to(out) / 8  # exact in every type
        results.append([out.detach(), *torch.autograd.grad(out, leaves, grad)])
    return torch.stack([_distance(a, b) for a, b in zip(*results, strict=True)]).max().item()


def _exact(tensor: Tensor) -> Tensor:
    return tensor.to("cpu", torch.float64)


@contextmanager
def using_tf32(allowed: bool) -> Iterator[None]:
    convolutions = torch.backends.cudnn.conv  # type: ignore[attr-defined]
    before, convolutions.fp32_precision = convolutions.fp32_precision, "tf32" if allowed else "ieee"
    try:
        yield
    finally:
        convolutions.fp32_precision = before


def kernel_errors(device: torch.device) -> dict[tuple[str, str], float]:
    """Each op's error, in each of the `PRECISIONS` that the device's kernels have."""
    generator, probe = torch.Generator(), torch.empty(0, device=device)

    def random(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, device="cpu").to(device)

    errors: dict[tuple[str, str], float] = {}
    for name, (dtype, *_) in PRECISIONS.items():
        tf32 = name == "tf32"
        if native.compute_dtype(probe, dtype) != dtype or (
            tf32 and not native.uses_cuda_kernels(probe)
        ):
            continue
        generator.manual_seed(0)
        with using_tf32(tf32):
            for kind, shape in SHAPES.items():
                found = _shift_errors(random, dtype, shape)
                errors |= {(op, f"{name}, {kind}"): error for op, error in found.items()}
        for family in () if tf32 else (_selection_errors, _sparse_errors, _search_errors):
            errors |= {(op, name): error for op, error in family(random, dtype).items()}
    if not native.uses_cuda_kernels(probe):
        errors["resize_image", "float32"] = _resize_error(random)
        found = _shift_errors(random, torch.float32, WIDE, FOUR_WAYS[:2])
        errors |= {(op, "float32, wide"): error for op, error in found.items()}
        for kind, shape in (("ragged", SHAPES["ragged"]), ("wide", WIDE)):
            found = _block_errors(random, random(*shape), FOUR_WAYS[:2], bfloat16=True)
            errors |= {(op, f"bfloat16, {kind} factors"): error for op, error in found.items()}
    return errors


def faults(device: torch.device) -> list[str]:
    """The ops that are wrong, each with its case and error."""
    wrong = []
    for (op, case), error in kernel_errors(device).items():
        allowed = PRECISIONS[case.split(",")[0]]
        if not error < (
            allowed.with_relu if op.startswith(("stem", "blocks")) else allowed.tolerance
        ):
            wrong.append(f"{op} ({case}, {error:.1e})")
    return wrong


def _layer(random: Random, out: int, depth: int, size: int = 1) -> list[Tensor]:
    return [random(out, depth, size, size), 1 + random(out) / 4, random(out) / 4]


def _shift_errors(
    random: Random,
    dtype: torch.dtype,
    shape: tuple[int, ...],
    directions: Sequence[str] = FOUR_WAYS,
) -> dict[str, float]:
    batch, channels = shape[:2]
    x, moves, depth = random(*shape).to(dtype), moves_for(directions, channels), channels // 2
    errors = {
        "shift": _error(lambda x: shift_op(x, moves, 2), lambda x: shift_reference(x, moves, 2), x)
    }
    image = x[:, :3].contiguous()
    for stride in (1, 2):
        settings, stem = (moves, 2, 2, stride), (None, stride, 1e-5)
        shortcut = random(batch, 2, *strided_size(x, stride)).to(dtype)
        errors[f"shift_conv at stride {stride}"] = _error(
            lambda *t, s=settings: shift_conv_op(*t, *s),
            lambda *t, s=settings: shift_conv_reference(*t, *s),
            *[x, random(2 * channels - 2, depth, 1, 1), random(2 * channels - 2), shortcut],
        )
        errors[f"stem at stride {stride}"] = _error(
            lambda *p, s=stem: stem_op(image, *p, *s)[0],
            lambda *p, s=stem: stem_reference(_exact(image), *p, *s),
            *_layer(random, channels - 1, 3, 3),
        )
    return errors | _block_errors(random, x, directions)


def _block_errors(
    random: Random, x: Tensor, directions: Sequence[str], bfloat16: bool = False
) -> dict[str, float]:
    """With `bfloat16`, a CPU's GEMMs may round their factors, as under autocast."""
    (batch, channels), layer = x.shape[:2], partial(_layer, random)
    moves, depth = moves_for(directions, channels), channels // 2
    wide, roll = 3 * channels, 3 * channels // 4
    added = [*layer(wide, depth), *layer(channels, wide // 2)]
    concatenated = [*layer(wide, depth), *layer(channels - 2, wide // 2)]
    training = Operands(
        x=x,
        **by_name(added + concatenated),
        running_stats1=[],
        running_stats2=[],
        branch_scale=None,
        rolls=[roll] * 2,
        strides=[1, 2],
        concats=[False, True],
        relus=[True, False],
        moves=moves,
        groups=2,
        eps1=1e-5,
        eps2=1e-5,
        bfloat16=bfloat16,
    )
    stats1, stats2 = (torch.stack([random(n) / 4, 4 + random(n).abs()]) for n in (wide, channels))
    frozen = training.with_inputs(x, *added)._replace(
        running_stats1=[stats1],
        running_stats2=[stats2],
        branch_scale=random(1, batch).abs(),
        rolls=[roll],
        strides=[1],
        concats=[False],
        relus=[False],
    )
    cases, errors = {"blocks": training, "blocks with running statistics": frozen}, {}
    if can_pad(x, *x.shape[2:]):
        cases["blocks with a padded shift"] = training._replace(rolls=[0, 0], padded=True)
    for name, operands in cases.items():
        exact = tree_map_only(Tensor, _exact, operands)
        errors[name] = _error(
            lambda *t, a=operands: fused_blocks(a.with_inputs(*t)).out[-1],
            lambda *t, a=exact: blocks_reference(a.with_inputs(*t)),
            *[x, *operands.parameters()],
        )
    return errors


def _selection_errors(random: Random, dtype: torch.dtype) -> dict[str, float]:
    """Codes and chosen classes must be equal, so each error is 0 or 1."""
    x, weight, terms = random(11, 37), random(150, 37).to(dtype), random(2, 150)
    windows = random(18, 37).argsort()[:, :7].int()
    selection = wta_select.Selection(150, 9, random(11, 150).argsort()[:, :1].contiguous(), 7, 3, 9)
    lookup, votes = wta_hash.lookup_hasher(windows), wta_hash.votes_hasher(windows, 2)
    lookup_codes, keys = (
        wta_hash.hash_into(h.allocate_codes(150), weight, h) for h in (lookup, votes)
    )
    tables = wta_hash.fill_tables(votes.allocate_tables(150), keys)
    expected = partial(wta_select.select_reference, x=x, selection=selection)
    results = {
        "wta_hash": (
            wta_hash.unpack(lookup_codes, 150),
            wta_hash.hash_reference(weight.float(), lookup),
        ),
        "wta_lookup": (
            wta_select.select_by_lookup(x, lookup, lookup_codes, terms, selection),
            expected(lambda x: wta_select.lookup_scores_reference(x, lookup, lookup_codes, terms)),
        ),
        "wta_votes": (
            wta_select.select_by_votes(x, votes, keys, tables, selection),
            expected(lambda x: wta_select.votes_reference(x, votes, keys, 150)),
        ),
    }
    sampling = wta_sample.Sampling(5, 0.01, torch.tensor(7, device=x.device))
    drawing = (x, lookup, lookup_codes, terms * wta_sample.LOG2_UNIT, selection, sampling)
    results["wta_lookup with sampling"] = (
        torch.stack(wta_sample.sample_by_lookup(*drawing)),
        torch.stack(wta_sample.sample_reference(*drawing)),
    )
    return {name: float(not torch.equal(*pair)) for name, pair in results.items()}


def _sparse_errors(random: Random, dtype: torch.dtype) -> dict[str, float]:
    x, active = random(11, 83), random(11, 40).argsort()[:, :5].contiguous()
    factors, states = Factors(random(11, 5), x, active), random(2, 40, 83).to(dtype)
    linear = _error(
        lambda x, weight, bias: sparse_linear_op(x, weight, bias, active),
        lambda x, weight, bias: sparse_linear_reference(x, weight, bias, active.cpu()),
        *[x, states[0], random(40).to(dtype)],
    )
    dense, expected = factors.dense(states[0]), states.clone()
    for grad, state in ((factors, states), (dense, expected)):
        dirty = x.new_zeros(40, dtype=torch.bool)
        velocity = SgdState(state[1], x.new_tensor(5), torch.arange(40).to(x) % 5)
        sparse_sgd(grad, SgdOptions(0.5, 0.9, 0.1, False), state[0], velocity, dirty)
    adam, adam_expected = random(3, 40, 83).abs().to(dtype).expand(2, -1, -1, -1).clone()
    for grad, state in ((factors, adam), (dense, adam_expected)):
        moments = AdamWState(state[1], state[2], x.new_tensor(5), torch.arange(40).to(x) % 5)
        sparse_adamw(grad, AdamWOptions(0.5, 0.9, 0.99, 1e-3, 0.1), state[0], moments, dirty)
    return {
        "sparse_adamw": _distance(adam, adam_expected).item(),
        "sparse_linear": linear,
        "sparse_sgd": _distance(states, expected).item(),
        "sparse_weight_norms": _distance(factors.norm(40), dense.float().norm()).item(),
    }


def _search_errors(random: Random, dtype: torch.dtype) -> dict[str, float]:
    """Gaussian rows need no turn. Wrong bounds miss classes, or let too many through."""
    errors = {}
    for kind, width, batch in (("ragged", 83, 2), ("aligned", 88, 9)):
        x, weight, bias = random(batch, width), random(500, width).to(dtype), random(500)
        mean, turn = random(88), Turn(torch.eye(88, device=x.device)[None], x.new_ones(1, 1))
        rows = RowCodes(*encode(turn(weight.float()), mean), x.new_zeros(width), mean)
        values, best = (_exact(x) @ _exact(weight).T + _exact(bias)).topk(4)
        excluded = best[:, :1].contiguous().to(x.device)
        found = bounded_topk(x, turn, (weight, bias, False), rows, 3, 4.0, 300, None, excluded)
        error = _distance(found.values, values[:, 1:]) + (found.computed < 0).any().item()
        errors[f"bounded_topk of {kind} rows"] = error.item()
    return errors


def _resize_error(random: Random) -> float:
    pixels = (128 + 100 * random(37, 53, 4)).clamp(0, 255).byte()
    expected = Image.fromarray(pixels[..., :3].numpy()).resize((19, 17), Image.Resampling.BICUBIC)
    out = pixels.new_empty(17, 19, 3)
    native.kernels().resize_image(pixels, 1, "bicubic", (0, 0, 53, 37), (19, 17), (0, 0), out)
    return _distance(out.double(), torch.from_numpy(np.array(expected))).item()
