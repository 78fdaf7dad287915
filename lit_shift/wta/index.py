"""The classes' codes, and when they are made again. All of it follows from weights and settings."""

from typing import Any

import torch
from torch import Tensor

from lit_shift.functional import wta_hash
from lit_shift.functional.screened_topk import ByteRows
from lit_shift.functional.wta_select import Choice
from lit_shift.wta import seeded
from lit_shift.wta.sampler import Sampler, sections_for_draws
from lit_shift.wta.scoring import SCORINGS, Lookup
from lit_shift.wta.settings import Settings

# Under a hashed optimizer, every so many rehashes take all rows, which bounds what others can do.
FULL_EVERY = 16
SURVEYED_ROWS, PROBES = 256, 256
# Biases this many times the weights' spread would saturate the integer scores.
DOMINANT_BIAS = 4096


def _version(tensor: Tensor | None) -> int:
    return 0 if tensor is None or tensor.is_inference() else tensor._version


def identity(weight: Tensor, bias: Tensor | None) -> tuple:
    """An index serves one piece of memory."""
    return weight.data_ptr(), weight.shape, weight.dtype, weight.device, bias is None


class Index:
    """Its methods take the weight as [classes, width], detached, and the bias likewise."""

    def __init__(
        self, settings: Settings, weight: Tensor, bias: Tensor | None, sections: int
    ) -> None:
        self.settings, self.identity = settings, identity(weight, bias)
        (self.classes, width), device = weight.shape, weight.device
        coordinates = seeded.coordinates(settings.seed, width, sections, settings.window).to(device)
        self.scoring = SCORINGS[settings.scoring](settings, coordinates, weight)
        self.order = multiplier, offset = seeded.class_order(settings.seed, self.classes)
        counts = torch.arange(min(SURVEYED_ROWS, self.classes), device=device)
        self.surveyed = (counts * multiplier + offset) % self.classes


class SearchIndex(Index):
    """For inference, which never uses stale codes."""

    @torch.inference_mode(False)
    def __init__(
        self, settings: Settings, weight: Tensor, bias: Tensor | None, samples_seen: int = 0
    ) -> None:
        super().__init__(settings, weight, bias, settings.num_hashes * settings.sections)
        counts, width = torch.arange(PROBES, device=weight.device), weight.size(1)
        self.probed = self.surveyed[counts % len(self.surveyed)] * width + counts * 37 % width
        self._rehash(weight, bias, samples_seen)

    def _rehash(self, weight: Tensor, bias: Tensor | None, samples_seen: int) -> None:
        self.scoring.rehash(weight, None, self.surveyed)
        self.scoring.weigh(bias, training=False)
        self.versions = _version(weight), _version(bias), samples_seen
        self.probe = self._probe(weight, bias)
        self._bias_dominates: bool | None = None
        self._byte_rows: ByteRows | None = None
        self._rows_read = 0

    def _probe(self, weight: Tensor, bias: Tensor | None) -> Tensor:
        values = weight.take(self.probed)
        return values if bias is None else torch.cat([values, bias.take(self.surveyed)])

    def make_current(self, weight: Tensor, bias: Tensor | None, samples_seen: int) -> None:
        """Fused optimizers and writes through `.data` bump no version, hence the probe."""
        same = self.versions == (_version(weight), _version(bias), samples_seen)
        if not (same and torch.equal(self.probe, self._probe(weight, bias))):
            self._rehash(weight, bias, samples_seen)

    def bias_dominates(self, weight: Tensor, bias: Tensor | None) -> bool:
        """Whether the rows are too alike, beside the biases, for scores to rank the classes.

        It waits for the device once after each rehash, so it is for inference alone.
        """
        if bias is not None and self._bias_dominates is None:
            rows = weight.detach()[self.surveyed].float()
            spread = (rows - rows[0]).square().mean().sqrt()
            highest = bias.detach().topk(min(16, self.classes)).values.nan_to_num(0, 0, 0)
            self._bias_dominates = bool(spread * DOMINANT_BIAS <= highest.abs().max())
        return bool(self._bias_dominates)

    def byte_rows(self, weight: Tensor, wanted: int) -> ByteRows | None:
        """The weight in 8 bits, for a top-k that would read so many rows.

        It is made once such calls have read as many rows as making it does.
        """
        self._rows_read += wanted
        if self._byte_rows is None and self._rows_read > self.classes:
            weight = weight.detach()
            self._byte_rows = ByteRows.of(
                weight, weight[self.surveyed].nan_to_num_(0, 0, 0).mean(0)
            )
        return self._byte_rows

    def count(self, at_least: int) -> int:
        return self.settings.count(at_least, self.classes)

    def select(self, x: Tensor, count: int, barred: Tensor | None = None) -> Tensor:
        """[batch, count] classes. Under lookup, those in `barred` come last."""
        choice = Choice(self.classes, count, None, (*self.order, 0))
        return self.scoring.select(x.detach().float().contiguous(), choice, barred)


class TrainingIndex(Index):
    """Lets its codes grow stale for `rehash_every` steps. Inference does not disturb it."""

    @torch.inference_mode(False)
    def __init__(self, settings: Settings, weight: Tensor, bias: Tensor | None) -> None:
        sections = settings.num_hashes * settings.sections
        if settings.num_sampled:
            sections = sections_for_draws(sections, weight.size(1), settings.window)
        super().__init__(settings, weight, bias, sections)
        self.dirty = torch.zeros(self.classes, dtype=torch.bool, device=weight.device)
        self.sampler: Sampler | None = None
        if settings.num_sampled and isinstance(self.scoring, Lookup):
            self.sampler = Sampler(self.scoring, self.surveyed, settings.seed)
        self.age = settings.rehash_every  # steps since the last rehash
        self.partial_rehashes = 0  # since the last full one
        self.version: int | None = None  # the weight's, while `dirty` flags all changed rows
        self.reported = False  # whether an optimizer has flagged rows since the last rehash

    def begin_step(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> None:
        if self.age >= self.settings.rehash_every:
            known = self.reported and self.version == _version(weight)
            partial = known and self.partial_rehashes + 1 < FULL_EVERY
            self.scoring.rehash(weight, self.dirty if partial else None, self.surveyed)
            if self.sampler:
                self.sampler.refresh(x.detach().float(), weight, bias)
            else:
                self.scoring.weigh(bias, training=True)
            self.dirty.zero_()
            self.partial_rehashes = self.partial_rehashes + 1 if partial else 0
            self.age, self.version, self.reported = 0, _version(weight), False
        self.age += 1

    def note_update(self, version_before: int, weight: Tensor) -> None:
        """The optimizer has changed the rows that it flagged in `dirty`, and no others."""
        if self.version == version_before:
            self.version, self.reported = _version(weight), True

    def draw(
        self, x: Tensor, count: int, forced: Tensor | None, samples_seen: int
    ) -> tuple[Tensor, Tensor]:
        """[batch, count] classes and their log weights. Ties rotate."""
        (multiplier, offset), turn = self.order, count % self.classes
        order = multiplier, (offset + turn * samples_seen) % self.classes, turn
        choice, x = Choice(self.classes, count, forced, order), x.detach().float().contiguous()
        if count == self.classes:
            return torch.arange(count, device=x.device).repeat(len(x), 1), x.new_zeros(
                len(x), count
            )
        if self.sampler and self.settings.num_sampled:
            free = count - (0 if forced is None else forced.size(1))
            return self.sampler.draw(x, choice, min(self.settings.num_sampled, free), samples_seen)
        return self.scoring.select(x, choice, None), x.new_zeros(len(x), count)

    def _changing(self) -> dict[str, Tensor]:
        """The tensors that depend on earlier steps. Tables follow from the codes."""
        scoring, tensors = self.scoring, {"dirty": self.dirty, "codes": self.scoring.codes}
        if isinstance(scoring, Lookup):
            tensors |= {
                "centre": scoring.centre,
                "spreads": scoring.spreads,
                "terms": scoring.terms,
            }
        if self.sampler:
            tensors |= {"mean": self.sampler.mean, "sampling_terms": self.sampler.terms}
        return tensors

    def state_dict(self, weight: Tensor) -> dict[str, Any]:
        """What a run needs to go on between two rehashes, as tensors and plain values."""
        counts = {name: getattr(self, name) for name in ("age", "partial_rehashes", "reported")}
        return {
            "tensors": {name: tensor.cpu() for name, tensor in self._changing().items()},
            "counts": counts,
            "rows_in_mean": self.sampler.rows_in_mean if self.sampler else 0,
            "knows_changes": self.version == _version(weight),
        }

    def load_state_dict(self, state: dict[str, Any], weight: Tensor) -> None:
        """Takes that of an index with the same settings."""
        for name, tensor in self._changing().items():
            tensor.copy_(state["tensors"][name])
        if not isinstance(self.scoring, Lookup):
            wta_hash.fill_tables(self.scoring.tables, self.scoring.codes)
        if self.sampler:
            self.sampler.rows_in_mean = state["rows_in_mean"]
        vars(self).update(state["counts"])
        self.version = _version(weight) if state["knows_changes"] else None

    def staleness(self, weight: Tensor) -> Tensor:
        """The share of the surveyed rows' codes that a rehash would change."""
        rows, scoring = self.surveyed, self.scoring
        fresh = scoring.hasher.room_for_codes(len(rows))
        wta_hash.hash_into(fresh, weight[rows], scoring.hasher, scoring.centre)
        kept = wta_hash.codes_of(scoring.codes, rows)
        return (wta_hash.unpack(fresh, len(rows)) != kept).float().mean()
