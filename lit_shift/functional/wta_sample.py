"""Takes each sample's best classes for certain, and draws more by priority sampling.

Paper: Duffield, Lund and Thorup, Priority Sampling for Estimation of Arbitrary Subset Sums.

For any values z, the sum of `z / probability` over the active classes is an unbiased estimate of
the sum over all. Keys are integers, so the kernels and the reference draw the very same classes.
`Sampling` in ops/wta_shapes.h has the rule.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from lit_shift import native
from lit_shift.functional import wta_select
from lit_shift.functional.wta_hash import Hasher
from lit_shift.functional.wta_select import Selection

# As in ops/wta_shapes.h. A score rises by LOG2_UNIT where a class is twice as likely.
LOG2_UNIT, CAPPED_SCORE = 1 << 16, (1 << 29) + (1 << 24)
_WORD = (1 << 32) - 1


class Sampling(NamedTuple):
    """Draws `num_sampled` of the active classes. Each class has at least about `min_probability`.

    `seed` is one int64 on the device. Sample i draws with `seed + i`.
    """

    num_sampled: int
    min_probability: float
    seed: Tensor

    @property
    def noise_cap(self) -> int:
        """The noise that is exceeded with `min_probability`."""
        bits = int(np.float32(self.min_probability).view(np.int32))
        return min(127 * LOG2_UNIT - (bits >> 7), 31 * LOG2_UNIT)


def _odd_hash(x: Tensor) -> Tensor:
    x = x & _WORD
    x = (x ^ x >> 16) * 0x85EBCA6B & _WORD
    x = (x ^ x >> 13) * 0xC2B2AE35 & _WORD
    return x ^ x >> 16 | 1


def noise_reference(seeds: Tensor, classes: int) -> Tensor:
    """[samples, classes]: `-log2(u) * LOG2_UNIT` for uniform u, with a piecewise linear log2."""
    product = _odd_hash(seeds)[:, None] * _odd_hash(torch.arange(classes, device=seeds.device))
    return (127 + 31) * LOG2_UNIT - (((product & _WORD) >> 1).float().view(torch.int32) >> 7).long()


def tail_probability(gap: Tensor) -> Tensor:
    """The probability that noise exceeds the gap."""
    return ((127 * LOG2_UNIT - gap.clamp(0, 31 * LOG2_UNIT)) << 7).int().view(torch.float32)


def _draw(
    scores: Tensor, samples: Tensor, selection: Selection, sampling: Sampling
) -> tuple[Tensor, Tensor]:
    scores = wta_select.with_forced(scores, samples, selection)
    certain = wta_select.topk_classes(
        scores, selection.num_active - sampling.num_sampled, samples, selection
    )
    noise = noise_reference(sampling.seed + samples, selection.classes)
    keys = scores.masked_fill(noise > sampling.noise_cap, CAPPED_SCORE) + noise
    keys.scatter_(1, certain, -(1 << 30))
    ranked = wta_select.topk_classes(
        keys, min(sampling.num_sampled + 1, selection.classes), samples, selection
    )
    drawn, next_key = ranked[:, : sampling.num_sampled], keys.gather(1, ranked[:, -1:])
    gap = (next_key - scores.gather(1, drawn)).clamp(max=sampling.noise_cap)
    gap = torch.where(next_key >= CAPPED_SCORE, next_key - CAPPED_SCORE, gap)
    gap = torch.cat(
        [torch.zeros_like(certain), gap * (selection.num_active < selection.classes)], 1
    )
    active, places = torch.cat([certain, drawn], 1).sort()
    return active, tail_probability(gap.gather(1, places))


def sample_reference(
    x: Tensor,
    hasher: Hasher,
    codes: Tensor,
    terms: Tensor,
    selection: Selection,
    sampling: Sampling,
) -> tuple[Tensor, Tensor]:
    parts = []
    for samples in wta_select.sample_chunks(x, selection):
        scores = wta_select.lookup_scores_reference(x[samples], hasher, codes, terms, absolute=True)
        parts.append(_draw(scores, samples, selection, sampling))
    active, probabilities = zip(*parts, strict=True)
    return torch.cat(active), torch.cat(probabilities)


def sample_by_lookup(
    x: Tensor,
    hasher: Hasher,
    codes: Tensor,
    terms: Tensor,
    selection: Selection,
    sampling: Sampling,
) -> tuple[Tensor, Tensor]:
    """The active classes in ascending order, and each one's probability of being active.

    `x` is contiguous float32, [batch, width]. The forced classes must fit beside the drawn ones.
    """
    active, probabilities = selection.allocate_active(x), x.new_empty(len(x), selection.num_active)
    if not len(x):
        return active, probabilities
    if not native.available(x.device.type, x.device.index):
        return sample_reference(x, hasher, codes, terms, selection, sampling)
    native.kernels(x).wta_lookup(
        x,
        hasher.coordinates,
        codes,
        *terms.unbind(),
        *selection.operands(),
        active,
        sampling.num_sampled,
        sampling.noise_cap,
        sampling.seed,
        probabilities,
    )
    return active, probabilities
