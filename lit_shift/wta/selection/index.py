"""An index holds each class's hash code, and chooses a sample's active classes from those codes.

It follows from the weights and the settings, so it is no part of the state dict.
To *rehash* is to compute the codes again after the weights have changed. Methods take the weight
as [classes, width], detached, and the bias likewise.
"""

from typing import Any

import torch
from torch import Tensor

from lit_shift._torch_private import version_of
from lit_shift.functional import wta_hash
from lit_shift.functional.wta_select import Selection
from lit_shift.wta import seeded
from lit_shift.wta.selection.sampler import Sampler, sections_for_draws
from lit_shift.wta.selection.scoring import SCORINGS, Lookup, UnitLookup
from lit_shift.wta.settings import Settings

# Under a hashed optimizer, every so many rehashes take all rows, in case something else wrote some.
FULL_REHASH_EVERY = 16
# Statistics of the weight come from this many rows.
SUBSET_ROWS = 256


def key_of(weight: Tensor, bias: Tensor | None) -> tuple:
    """Changes when the weight grows, moves or is cast, which calls for a new index."""
    return weight.shape, weight.dtype, weight.device, bias is None


class Index:
    """What training's index and the search's share.

    Attributes:
        scoring: Holds the codes, and ranks the classes by them.
        tie_order: The multiplier and offset of the permutation that breaks ties between classes.
        subset: A fixed, scattered few of the classes, whose rows stand for all in statistics.
    """

    def __init__(
        self,
        settings: Settings,
        weight: Tensor,
        bias: Tensor | None,
        unit_rows: bool,
        sections: int,
    ) -> None:
        self.settings, self.key = settings, key_of(weight, bias)
        (self.classes, width), device = weight.shape, weight.device
        coordinates = seeded.coordinates(settings.seed, width, sections, settings.window).to(device)
        kind = SCORINGS[settings.scoring]  # votes see no norm in any case
        kind = UnitLookup if unit_rows and kind is Lookup else kind
        self.scoring = kind(settings, coordinates, weight)
        self.tie_order = multiplier, offset = seeded.class_order(settings.seed, self.classes)
        ranks = torch.arange(min(SUBSET_ROWS, self.classes), device=device)
        self.subset = (ranks * multiplier + offset) % self.classes


class TrainingIndex(Index):
    """Lets its codes grow stale for `rehash_every` steps.

    An optimizer that changes few rows sets them in the mask `dirty`, and only those are rehashed.
    """

    @torch.inference_mode(False)
    def __init__(
        self, settings: Settings, weight: Tensor, bias: Tensor | None, unit_rows: bool
    ) -> None:
        sections = settings.num_hashes * settings.sections
        if settings.num_sampled:
            sections = sections_for_draws(sections, weight.size(1), settings.window)
        super().__init__(settings, weight, bias, unit_rows, sections)
        self.dirty = torch.zeros(self.classes, dtype=torch.bool, device=weight.device)
        self.sampler: Sampler | None = None
        if settings.num_sampled and isinstance(self.scoring, Lookup):
            self.sampler = Sampler(self.scoring, self.subset, settings.seed)
        self.steps_since_rehash = settings.rehash_every
        self.partial_rehashes = 0  # since the last full one
        self.version: int | None = None  # the weight's, while `dirty` flags all changed rows
        self.dirty_confirmed = False  # by an optimizer, since the last rehash

    def begin_step(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> None:
        """Counts a step, and rehashes if that is due."""
        if self.steps_since_rehash >= self.settings.rehash_every:
            dirty_is_complete = self.dirty_confirmed and self.version == version_of(weight)
            partial = dirty_is_complete and self.partial_rehashes + 1 < FULL_REHASH_EVERY
            self.scoring.rehash(weight, self.dirty if partial else None, self.subset)
            if self.sampler:
                self.sampler.refresh(x.detach().float(), weight, bias)
            else:
                self.scoring.update_terms(bias)
            self.dirty.zero_()
            self.partial_rehashes = self.partial_rehashes + 1 if partial else 0
            self.steps_since_rehash = 0
            self.version, self.dirty_confirmed = version_of(weight), False
        self.steps_since_rehash += 1

    def skip_step(self, samples_seen: int) -> None:
        """Counts a step that did without the index, up to so many samples."""
        self.steps_since_rehash += 1
        if self.sampler:
            self.sampler.go_to(samples_seen)

    def confirm_dirty_rows(self, version_before: int, weight: Tensor) -> None:
        """The optimizer has changed the rows that it flagged in `dirty`, and no others."""
        if self.version == version_before:
            self.version, self.dirty_confirmed = version_of(weight), True

    def draw(
        self,
        x: Tensor,
        count: int,
        forced: Tensor | None,
        samples_seen: int,
        more_drawn: int = 0,
        **affine: Any,
    ) -> tuple[Tensor, Tensor]:
        """[batch, count] active classes, `forced` among them, and their log weights.

        The order among ties moves on with each sample, so that equal rows all get their turn.
        """
        (multiplier, offset), turn = self.tie_order, count % self.classes
        order = multiplier, (offset + turn * samples_seen) % self.classes, turn
        selection = Selection(self.classes, count, forced, *order)
        x = x.detach().float().contiguous()
        if count == self.classes:
            every_class = torch.arange(count, device=x.device).repeat(len(x), 1)
            return every_class, x.new_zeros(len(x), count)
        if self.sampler and self.settings.num_sampled:
            unforced = count - (0 if forced is None else forced.size(1))
            drawn = min(self.settings.num_sampled + more_drawn, unforced)
            return self.sampler.draw(x, selection, drawn, samples_seen, **affine)
        return self.scoring.select(x, selection), x.new_zeros(len(x), count)

    def _mutable_tensors(self) -> dict[str, Tensor]:
        """The tensors that depend on earlier steps. Tables follow from the codes."""
        scoring, tensors = self.scoring, {"dirty": self.dirty, "codes": self.scoring.codes}
        if isinstance(scoring, Lookup):
            tensors |= {
                "centre": scoring.centre,
                "rms": scoring.rms,
                "terms": scoring.terms,
            }
        if self.sampler:
            tensors |= {"mean": self.sampler.mean, "sampling_terms": self.sampler.terms}
        return tensors

    def state_dict(self, weight: Tensor) -> dict[str, Any]:
        """What a run needs to go on between two rehashes, as tensors and plain values."""
        return {
            "tensors": {name: tensor.cpu() for name, tensor in self._mutable_tensors().items()},
            "steps_since_rehash": self.steps_since_rehash,
            "partial_rehashes": self.partial_rehashes,
            "dirty_confirmed": self.dirty_confirmed,
            "rows_in_mean": self.sampler.rows_in_mean if self.sampler else 0,
            "dirty_is_complete": self.version == version_of(weight),
        }

    def load_state_dict(self, state: dict[str, Any], weight: Tensor) -> None:
        """Takes that of an index with the same settings."""
        for name, tensor in self._mutable_tensors().items():
            tensor.copy_(state["tensors"][name])
        if not isinstance(self.scoring, Lookup):
            wta_hash.fill_tables(self.scoring.tables, self.scoring.codes)
        if self.sampler:
            self.sampler.rows_in_mean = state["rows_in_mean"]
        self.steps_since_rehash = state["steps_since_rehash"]
        self.partial_rehashes = state["partial_rehashes"]
        self.dirty_confirmed = state["dirty_confirmed"]
        self.version = version_of(weight) if state["dirty_is_complete"] else None

    def staleness(self, weight: Tensor) -> Tensor:
        """The share of the subset's codes that a rehash would change."""
        rows, scoring = self.subset, self.scoring
        fresh = scoring.hasher.allocate_codes(len(rows))
        wta_hash.hash_into(fresh, weight[rows], scoring.hasher, scoring.centre)
        stored = wta_hash.codes_of(scoring.codes, rows)
        return (wta_hash.unpack(fresh, len(rows)) != stored).float().mean()
