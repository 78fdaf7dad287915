"""The two ways to rank classes by their codes.

Their methods take the weight as [classes, width], detached, and the bias likewise.
"""

import math

import torch
from torch import Tensor

from lit_shift.functional import wta_hash, wta_select
from lit_shift.functional.widest import widest
from lit_shift.functional.wta_select import Selection
from lit_shift.wta.settings import Settings

TYPICAL_GAIN = 16  # above 1, so that rounding scores to integers loses nothing
# Training without sampling counts a norm only beyond this multiple of the mean. Counting all of it
# favours the rows chosen before and starves the rest; counting none leaves large, wrong rows alone.
LARGE_NORM = 1.5


class Votes:
    """The paper's: a class gets a vote from each table in which it shares a sample's bucket."""

    centre = None  # the rows are hashed as they are

    def __init__(self, settings: Settings, coordinates: Tensor, weight: Tensor) -> None:
        self.hasher = wta_hash.votes_hasher(coordinates, settings.sections)
        self.codes = self.hasher.allocate_codes(len(weight))
        self.tables = self.hasher.allocate_tables(len(weight))

    def rehash(self, weight: Tensor, dirty: Tensor | None, subset: Tensor) -> None:
        wta_hash.hash_into(self.codes, weight, self.hasher, dirty=dirty)
        wta_hash.fill_tables(self.tables, self.codes)

    def update_terms(self, bias: Tensor | None) -> None:
        """Votes see neither norm nor bias."""

    def select(self, x: Tensor, selection: Selection) -> Tensor:
        return wta_select.select_by_votes(x, self.hasher, self.codes, self.tables, selection)


class Lookup:
    """Sums a sample's values at a class's winning coordinates, and adds the bias in like units."""

    def __init__(self, settings: Settings, coordinates: Tensor, weight: Tensor) -> None:
        classes, width = weight.shape
        self.hasher = wta_hash.lookup_hasher(coordinates)
        self.codes = self.hasher.allocate_codes(classes)
        # All are updated in place, because a captured CUDA graph keeps their addresses.
        self.centre, self.rms, self.terms = (
            weight.new_zeros(size, dtype=torch.float32) for size in (width, classes, (2, classes))
        )

    def rehash(self, weight: Tensor, dirty: Tensor | None, subset: Tensor) -> None:
        """Hashes the rows that `dirty` flags, or all, less the mean row of the `subset`."""
        if dirty is None:  # no ranking depends on the mean row
            rows = weight[subset].float().nan_to_num_(0, 0, 0)
            self.centre.copy_(rows.mean(0, dtype=widest(rows)))
        wta_hash.hash_into(self.codes, weight, self.hasher, self.centre, dirty, rms=self.rms)

    def row_scales(self) -> Tensor:
        """[classes]: the factor with which each row enters its logits, as of the last rehash."""
        return self.rms.new_ones(()).expand_as(self.rms)

    def update_terms(self, bias: Tensor | None) -> None:
        """Sets each class's gain from its row's norm, and its prior from its bias.

        With them, `gain * lookup + prior` is proportional to an estimate of the logit.
        """
        rms = (self.rms * self.row_scales()).nan_to_num_(0, 0)
        sections, window = self.hasher.coordinates.shape
        unit = TYPICAL_GAIN / rms.mean(dtype=widest(rms)).float().clamp(min=1e-20)
        # A winner lies about this many standard deviations above its row's mean.
        expected_max = 0.75 * math.sqrt(2 * math.log(window))
        per_logit = unit * (sections * expected_max / len(self.centre))
        prior = torch.zeros_like(rms) if bias is None else bias.float() * per_logit
        # A class with NaN is always chosen, so that it shows in the result.
        prior.masked_fill_((self.rms + prior).isnan(), math.inf)
        gains = (rms * unit / LARGE_NORM).clamp_(min=TYPICAL_GAIN)
        torch.stack([gains, prior], out=self.terms)

    def select(self, x: Tensor, selection: Selection) -> Tensor:
        return wta_select.select_by_lookup(x, self.hasher, self.codes, self.terms, selection)


class UnitLookup(Lookup):
    """For rows that count as unit vectors. Without a centre, a row's length changes no code."""

    def rehash(self, weight: Tensor, dirty: Tensor | None, subset: Tensor) -> None:
        wta_hash.hash_into(self.codes, weight, self.hasher, self.centre, dirty, rms=self.rms)

    def row_scales(self) -> Tensor:
        norms = self.rms * math.sqrt(len(self.centre))
        return norms.masked_fill_(norms == 0, 1).reciprocal_()


SCORINGS: dict[str, type[Lookup] | type[Votes]] = {"lookup": Lookup, "votes": Votes}
