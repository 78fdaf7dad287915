"""Draws a training step's classes in proportion to what their codes say of their probability.

With m a running mean of the features, a class's logit is estimated as

    gain * lookup(x - m) + (weight . m + bias)

The second term is exact as of the last rehash. The estimates decide only how noisy the loss is.

Where labels have rivals, these draws train a better model, in less time, than a pool does beside
each sample's best classes.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from lit_shift.functional import wta_hash
from lit_shift.functional.wta_sample import LOG2_UNIT, Sampling, sample_by_lookup
from lit_shift.functional.wta_select import Selection
from lit_shift.wta import seeded
from lit_shift.wta.selection.scoring import Lookup

SCORE_PER_LOGIT = LOG2_UNIT / math.log(2)
# About this share of the draws is uniform. That bounds the weight of a class that is underrated.
UNIFORM_SHARE = 0.25
# The running mean forgets over about so many rows, and the gain is fitted on at most so many.
MEAN_ROWS, FITTED_ROWS = 64, 32
MIN_SECTIONS = 32


def sections_for_draws(sections: int, width: int, window: int) -> int:
    """How many of a head's `sections` its training index uses, which is at least half.

    Once every feature lies in two windows, more add little to a draw.
    """
    return min(sections, max(sections // 2, 2 * width // window, MIN_SECTIONS))


class Sampler:
    """Holds m as `mean`, and each class's gain and second term, its prior, as `terms`.

    They are updated in place, because a captured CUDA graph keeps their addresses.
    """

    def __init__(self, lookup: Lookup, subset: Tensor, seed: int) -> None:
        self.lookup, self.subset = lookup, subset
        self.mean, self.terms = torch.zeros_like(lookup.centre), torch.zeros_like(lookup.terms)
        self.rows_in_mean = 0
        self.first_seed = seeded.sampling_seed(seed)
        self.seed, self.samples_seen = subset.new_zeros(()), -1

    def refresh(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> None:
        """Fits `terms` after a rehash, from that step's features: float32, and not empty."""
        self.mean.lerp_(x.mean(0).nan_to_num_(0, 0, 0), len(x) / (len(x) + self.rows_in_mean))
        self.rows_in_mean = min(self.rows_in_mean + len(x), MEAN_ROWS)
        gains, priors = self.terms
        scales = self.lookup.row_scales()
        rms = (self.lookup.rms * scales).nan_to_num_(0, 0)
        with torch.autocast(x.device.type, enabled=False):
            rows = weight[self.subset].float() * scales[self.subset, None]
            torch.mul(rms, SCORE_PER_LOGIT * self._fitted_gain(x, rows, rms), out=gains)
            priors.copy_(weight @ self.mean.to(weight.dtype)).mul_(scales)
        if bias is not None:
            priors += bias
        # A class with NaN is always chosen, so that it shows in the result.
        median = priors[self.subset].nan_to_num_(0, 0, 0).median()
        priors.sub_(median).mul_(SCORE_PER_LOGIT).masked_fill_(priors.isnan(), math.inf)

    def _fitted_gain(self, x: Tensor, rows: Tensor, rms: Tensor) -> Tensor:
        """The least-squares factor from `rms * lookup` to the logit, on the subset's `rows`.

        It depends on how closely the features lie along the rows, so no constant would do.
        """
        lookup, classes = self.lookup, self.subset
        x = x[:: max(len(x) // FITTED_ROWS, 1)][:FITTED_ROWS] - self.mean
        winners = wta_hash.winning_coordinates(
            lookup.hasher, wta_hash.codes_of(lookup.codes, classes)
        )
        expected_sum = x[:, lookup.hasher.coordinates].mean(2).sum(1)
        sums = F.embedding_bag(winners, x.T.contiguous(), mode="sum")
        estimates = ((sums - expected_sum) * rms[classes, None]).nan_to_num_(0, 0, 0)
        logits = ((rows - lookup.centre) @ x.T).nan_to_num_(0, 0, 0)
        estimates -= estimates.mean(0)  # what all classes share does not matter
        fit = (estimates * logits).sum() / estimates.square().sum()
        return fit.nan_to_num_(0, 0, 0).clamp_(min=0)

    def go_to(self, samples_seen: int) -> None:
        """The seed counts on the device, so that each replay of a CUDA graph draws anew."""
        if samples_seen != self.samples_seen:
            self.seed.fill_(self.first_seed + samples_seen)
            self.samples_seen = samples_seen

    def draw(
        self,
        x: Tensor,
        selection: Selection,
        drawn: int,
        samples_seen: int,
        scale: float | Tensor | None = None,
        shift: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        """The active classes, and the log of each one's weight, which is 1 / its probability.

        The draws follow from the seed, the process's rank, and each sample's number. They suit
        the softmax of `scale * logits + shift`.
        """
        terms = self.terms if scale is None else self.terms * scale
        if shift is not None:
            terms = torch.stack([terms[0], terms[1] + shift.float() * SCORE_PER_LOGIT])
        self.go_to(samples_seen)
        sampling = Sampling(drawn, UNIFORM_SHARE * drawn / selection.classes, self.seed)
        active, probabilities = sample_by_lookup(
            x - self.mean, self.lookup.hasher, self.lookup.codes, terms, selection, sampling
        )
        self.seed += len(x)
        self.samples_seen = samples_seen + len(x)
        return active, probabilities.reciprocal_().log_()
