"""Scores every class from its codes, and picks each sample's best. Scores are integers, so the
kernels and the references choose the very same classes.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from lit_shift import native
from lit_shift.functional.widest import widest
from lit_shift.functional.wta_hash import (
    CHUNK_ELEMENTS,
    Hasher,
    HashTables,
    hash_into,
    hash_reference,
    unpack,
    winning_coordinates,
)

# As in ops/wta_shapes.h.
LEVELS, MAX_DEVIATIONS, MAX_TERM, FORCED_SCORE = 128, 32, 1 << 28, 1 << 30


class Selection(NamedTuple):
    """Each sample takes `num_active` of `classes`, and they are listed in ascending order.

    `forced` is [batch, any]: these classes beat all others, and negative entries force nothing.
    Equal scores go to the lowest
    `(class * tie_multiplier + tie_offset + sample * tie_step) % classes`.
    """

    classes: int
    num_active: int
    forced: Tensor | None
    tie_multiplier: int
    tie_offset: int
    tie_step: int

    def operands(self) -> tuple:
        """Those that `wta_lookup` and `wta_votes` take before `active`."""
        return self.forced, self.tie_multiplier, self.tie_offset, self.tie_step

    def allocate_active(self, x: Tensor) -> Tensor:
        return x.new_empty(len(x), self.num_active, dtype=torch.int64)


def sample_chunks(x: Tensor, selection: Selection) -> tuple[Tensor, ...]:
    """The samples' numbers, in chunks whose scores take little memory."""
    return torch.arange(len(x), device=x.device).split(max(CHUNK_ELEMENTS // selection.classes, 16))


def topk_classes(scores: Tensor, count: int, samples: Tensor, selection: Selection) -> Tensor:
    """The classes with these samples' `count` highest scores, best first."""
    classes = selection.classes
    ranks = torch.arange(classes, device=scores.device) * selection.tie_multiplier
    ranks = (ranks + selection.tie_offset + samples[:, None] * selection.tie_step) % classes
    return (scores * classes - ranks).topk(count).indices


def with_forced(scores: Tensor, samples: Tensor, selection: Selection) -> Tensor:
    scores = F.pad(scores.long(), (1, 0))
    if selection.forced is not None:
        scores.scatter_(1, selection.forced[samples].clamp(min=-1) + 1, FORCED_SCORE)
    return scores[:, 1:]


def select_reference(
    scores_of: Callable[[Tensor], Tensor], x: Tensor, selection: Selection
) -> Tensor:
    chosen = []
    for samples in sample_chunks(x, selection):
        scores = with_forced(scores_of(x[samples]), samples, selection)
        chosen.append(topk_classes(scores, selection.num_active, samples, selection).sort().values)
    return torch.cat(chosen)


def quantize_reference(x: Tensor) -> tuple[Tensor, Tensor]:
    """Each sample's levels, and the range of its values that they span."""
    mean = x.mean(1, keepdim=True, dtype=widest(x)).float()
    radius = MAX_DEVIATIONS * (x - mean).abs().mean(1, keepdim=True, dtype=widest(x)).float()
    lowest, highest = x.aminmax(dim=1, keepdim=True)
    radius = torch.where(lowest < 0, radius, highest)
    low = torch.maximum(lowest, mean - radius)
    span = torch.minimum(highest, mean + radius) - low
    span = torch.where(span > 1e-30, span, 0)
    return ((x - low) * _per_unit(span)).nan_to_num(0).clamp(0, LEVELS - 1).floor(), span


def _per_unit(span: Tensor) -> Tensor:
    return torch.where(span > 0, torch.full_like(span, LEVELS) / span, 0)


def lookup_scores_reference(
    x: Tensor, hasher: Hasher, codes: Tensor, terms: Tensor, absolute: bool = False
) -> Tensor:
    """The sample's levels at the class's winners, less their mean, times gain; plus prior.

    `terms` is [2, classes]: the gains and the priors. The scores are in each sample's own levels,
    or if `absolute` in the priors' units.
    """
    (levels, span), (gain, prior), classes = quantize_reference(x), terms, terms.size(1)
    table, sums = levels.T.contiguous(), []
    for lookup_codes in unpack(codes, classes).split(
        max(CHUNK_ELEMENTS // len(hasher.coordinates), 1)
    ):
        sums.append(F.embedding_bag(winning_coordinates(hasher, lookup_codes), table, mode="sum"))
    expected_sum = levels.long()[:, hasher.coordinates].sum((1, 2)) // hasher.coordinates.size(1)
    evidence = (torch.cat(sums).T - expected_sum[:, None]) * gain
    if absolute:
        both = torch.stack([evidence * (span / LEVELS), prior.expand_as(evidence)])
    else:
        both = torch.stack([evidence, prior * _per_unit(span)])
    return both.nan_to_num(-MAX_TERM).clamp(-MAX_TERM, MAX_TERM).long().sum(0)


def votes_reference(x: Tensor, hasher: Hasher, codes: Tensor, classes: int) -> Tensor:
    """The number of hashes in which the sample and the class have the same code."""
    keys = hash_reference(x, hasher, abstain=True)
    votes = torch.zeros(len(x), classes, dtype=torch.int32, device=x.device)
    for key, code in zip(keys.T, unpack(codes, classes).T, strict=True):
        votes += key[:, None] == code
    return votes


def select_by_lookup(
    x: Tensor, hasher: Hasher, codes: Tensor, terms: Tensor, selection: Selection
) -> Tensor:
    """`x` is contiguous float32, [batch, width]. Returns [batch, num_active] classes."""
    if not len(x):
        return selection.allocate_active(x)
    if not native.available(x.device.type, x.device.index):
        return select_reference(
            lambda rows: lookup_scores_reference(rows, hasher, codes, terms), x, selection
        )
    active = selection.allocate_active(x)
    native.kernels(x).wta_lookup(
        x, hasher.coordinates, codes, *terms.unbind(), *selection.operands(), active
    )
    return active


def select_by_votes(
    x: Tensor, hasher: Hasher, codes: Tensor, tables: HashTables, selection: Selection
) -> Tensor:
    if not native.available(x.device.type, x.device.index):
        return select_reference(
            lambda rows: votes_reference(rows, hasher, codes, selection.classes), x, selection
        )
    keys = hash_into(hasher.allocate_codes(len(x)), x, hasher, abstain=True)
    active = selection.allocate_active(x)
    native.kernels(x).wta_votes(keys, *tables, *selection.operands(), active)
    return active
