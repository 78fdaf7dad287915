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
from lit_shift.functional.wta_select import Choice

# As in ops/wta_shapes.h. A score rises by OCTAVE where a class is twice as likely.
OCTAVE, LUCKY_SCORE = 1 << 16, (1 << 29) + (1 << 24)
_WORD = (1 << 32) - 1


class Sampling(NamedTuple):
    """Fills `drawn` of a choice's places, where each class has about `floor` as its least chance.

    `seed` is one int64 on the device. Sample i draws with `seed + i`.
    """

    drawn: int
    floor: float
    seed: Tensor

    @property
    def lucky(self) -> int:
        """The noise that is exceeded with the probability `floor`."""
        return min(127 * OCTAVE - (int(np.float32(self.floor).view(np.int32)) >> 7), 31 * OCTAVE)


def _odd_hash(x: Tensor) -> Tensor:
    x = x & _WORD
    x = (x ^ x >> 16) * 0x85EBCA6B & _WORD
    x = (x ^ x >> 13) * 0xC2B2AE35 & _WORD
    return x ^ x >> 16 | 1


def noise_reference(seeds: Tensor, classes: int) -> Tensor:
    """[samples, classes]: `-log2(u) * OCTAVE` for uniform u, with a piecewise linear logarithm."""
    product = _odd_hash(seeds)[:, None] * _odd_hash(torch.arange(classes, device=seeds.device))
    return (127 + 31) * OCTAVE - (((product & _WORD) >> 1).float().view(torch.int32) >> 7).long()


def tail_reference(gap: Tensor) -> Tensor:
    """The probability that noise exceeds the gap."""
    return ((127 * OCTAVE - gap.clamp(0, 31 * OCTAVE)) << 7).int().view(torch.float32)


def _draw(
    scores: Tensor, samples: Tensor, choice: Choice, sampling: Sampling
) -> tuple[Tensor, Tensor]:
    scores = wta_select.with_forced(scores, samples, choice)
    certain = wta_select.highest(scores, choice.wanted - sampling.drawn, samples, choice)
    noise = noise_reference(sampling.seed + samples, choice.classes)
    keys = scores.masked_fill(noise > sampling.lucky, LUCKY_SCORE) + noise
    keys.scatter_(1, certain, -(1 << 30))
    ranked = wta_select.highest(keys, min(sampling.drawn + 1, choice.classes), samples, choice)
    drawn, next_key = ranked[:, : sampling.drawn], keys.gather(1, ranked[:, -1:])
    gap = (next_key - scores.gather(1, drawn)).clamp(max=sampling.lucky)
    gap = torch.where(next_key >= LUCKY_SCORE, next_key - LUCKY_SCORE, gap)
    gap = torch.cat([torch.zeros_like(certain), gap * (choice.wanted < choice.classes)], 1)
    active, places = torch.cat([certain, drawn], 1).sort()
    return active, tail_reference(gap.gather(1, places))


def sample_reference(
    x: Tensor, hasher: Hasher, codes: Tensor, terms: Tensor, choice: Choice, sampling: Sampling
) -> tuple[Tensor, Tensor]:
    parts = []
    for samples in wta_select.pieces(x, choice):
        scores = wta_select.lookup_scores_reference(x[samples], hasher, codes, terms, absolute=True)
        parts.append(_draw(scores, samples, choice, sampling))
    active, probabilities = zip(*parts, strict=True)
    return torch.cat(active), torch.cat(probabilities)


def sample_by_lookup(
    x: Tensor, hasher: Hasher, codes: Tensor, terms: Tensor, choice: Choice, sampling: Sampling
) -> tuple[Tensor, Tensor]:
    """The active classes in rising order, and each one's probability of being active.

    `x` is contiguous float32, [batch, width]. The forced classes must fit beside the drawn ones.
    """
    classes, count, forced, order = choice
    active, probabilities = (x.new_empty(len(x), count, dtype=t) for t in (torch.int64, x.dtype))
    if not len(x):
        return active, probabilities
    if not native.available(x.device.type, x.device.index):
        return sample_reference(x, hasher, codes, terms, choice, sampling)
    draws = sampling.drawn, sampling.lucky, sampling.seed, probabilities
    native.kernels(x).wta_lookup(
        x, hasher.coordinates, codes, terms, classes, forced, order, active, *draws
    )
    return active, probabilities
