"""Scores every class from its codes, and picks each sample's best. Scores are integers, so the
kernels and the references choose the very same classes.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from lit_shift import native
from lit_shift.functional.wta_hash import (
    PIECE,
    Hasher,
    Tables,
    hash_into,
    hash_reference,
    unpack,
    winning_coordinates,
)

# As in ops/wta_shapes.h.
LEVELS, REACH, LARGEST_TERM, FORCED_SCORE = 128, 32, 1 << 28, 1 << 30


class Choice(NamedTuple):
    """Each sample takes `wanted` of `classes`, and they are listed in rising order.

    `forced` is [batch, any]: these classes beat all others, and negative entries force nothing.
    With `order` = (multiplier, offset, turn), equal scores go to the lowest
    `(class * multiplier + offset + sample * turn) % classes`.
    """

    classes: int
    wanted: int
    forced: Tensor | None
    order: tuple[int, int, int]


def pieces(x: Tensor, choice: Choice) -> tuple[Tensor, ...]:
    """The samples' numbers, in pieces whose scores take little memory."""
    return torch.arange(len(x), device=x.device).split(max(PIECE // choice.classes, 16))


def highest(scores: Tensor, count: int, samples: Tensor, choice: Choice) -> Tensor:
    """The classes with these samples' `count` highest scores, best first."""
    classes, (multiplier, offset, turn) = choice.classes, choice.order
    ranks = torch.arange(classes, device=scores.device) * multiplier + offset
    return (scores * classes - (ranks + samples[:, None] * turn) % classes).topk(count).indices


def with_forced(scores: Tensor, samples: Tensor, choice: Choice) -> Tensor:
    scores = F.pad(scores.long(), (1, 0))
    if choice.forced is not None:
        scores.scatter_(1, choice.forced[samples].clamp(min=-1) + 1, FORCED_SCORE)
    return scores[:, 1:]


def choose_reference(scores_of: Callable[[Tensor], Tensor], x: Tensor, choice: Choice) -> Tensor:
    chosen = []
    for samples in pieces(x, choice):
        scores = with_forced(scores_of(x[samples]), samples, choice)
        chosen.append(highest(scores, choice.wanted, samples, choice).sort().values)
    return torch.cat(chosen)


def quantise_reference(x: Tensor) -> tuple[Tensor, Tensor]:
    """Each sample's levels, and the range of its values that they span."""
    mean = x.mean(1, keepdim=True, dtype=torch.float64).float()
    reach = REACH * (x - mean).abs().mean(1, keepdim=True, dtype=torch.float64).float()
    least, most = x.aminmax(dim=1, keepdim=True)
    reach = torch.where(least < 0, reach, most)
    low = torch.maximum(least, mean - reach)
    span = torch.minimum(most, mean + reach) - low
    span = torch.where(span > 1e-30, span, 0)
    return ((x - low) * _per_unit(span)).nan_to_num(0).clamp(0, LEVELS - 1).floor(), span


def _per_unit(span: Tensor) -> Tensor:
    return torch.where(span > 0, torch.full_like(span, LEVELS) / span, 0)


def lookup_scores_reference(
    x: Tensor, hasher: Hasher, codes: Tensor, terms: Tensor, absolute: bool = False
) -> Tensor:
    """The sample's levels at the class's winners, above chance, times its gain; plus its prior.

    `terms` is [2, classes]: the gains and the priors. The scores are in each sample's own levels,
    or if `absolute` in the priors' units.
    """
    (levels, span), (gain, prior), classes = quantise_reference(x), terms, terms.size(1)
    table, sums = levels.T.contiguous(), []
    for pairs in unpack(codes, classes).split(max(PIECE // len(hasher.coordinates), 1)):
        sums.append(F.embedding_bag(winning_coordinates(hasher, pairs), table, mode="sum"))
    chance = levels.long()[:, hasher.coordinates].sum((1, 2)) // hasher.coordinates.size(1)
    evidence = (torch.cat(sums).T - chance[:, None]) * gain
    if absolute:
        both = torch.stack([evidence * (span / LEVELS), prior.expand_as(evidence)])
    else:
        both = torch.stack([evidence, prior * _per_unit(span)])
    return both.nan_to_num(-LARGEST_TERM).clamp(-LARGEST_TERM, LARGEST_TERM).long().sum(0)


def votes_reference(x: Tensor, hasher: Hasher, codes: Tensor, classes: int) -> Tensor:
    """The number of hashes in which the sample and the class have the same code."""
    keys = hash_reference(x, hasher, abstain=True)
    votes = torch.zeros(len(x), classes, dtype=torch.int32, device=x.device)
    for key, code in zip(keys.T, unpack(codes, classes).T, strict=True):
        votes += key[:, None] == code
    return votes


def select_by_lookup(
    x: Tensor, hasher: Hasher, codes: Tensor, terms: Tensor, choice: Choice
) -> Tensor:
    """`x` is contiguous float32, [batch, width]. Returns [batch, count] classes."""
    classes, count, forced, order = choice
    if not len(x):
        return x.new_empty(0, count, dtype=torch.int64)
    if not native.available(x.device.type, x.device.index):
        return choose_reference(
            lambda rows: lookup_scores_reference(rows, hasher, codes, terms), x, choice
        )
    active = x.new_empty(len(x), count, dtype=torch.int64)
    native.kernels(x).wta_lookup(
        x, hasher.coordinates, codes, terms, classes, forced, order, active
    )
    return active


def select_by_votes(
    x: Tensor, hasher: Hasher, codes: Tensor, tables: Tables, choice: Choice
) -> Tensor:
    classes, count, forced, order = choice
    if not native.available(x.device.type, x.device.index):
        return choose_reference(
            lambda rows: votes_reference(rows, hasher, codes, classes), x, choice
        )
    keys = hash_into(hasher.room_for_codes(len(x)), x, hasher, abstain=True)
    active = x.new_empty(len(x), count, dtype=torch.int64)
    native.kernels(x).wta_votes(keys, *tables, forced, order, active)
    return active
