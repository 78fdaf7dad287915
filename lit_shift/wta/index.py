"""The classes' codes, and when they are made again. All of it follows from weights and settings."""

import math

import torch
from torch import Tensor

from lit_shift.functional import wta_hash, wta_select
from lit_shift.wta import seeded
from lit_shift.wta.settings import Settings

# Under HashedSGD, every so many rehashes take all rows, which bounds what other writers can do.
FULL_EVERY = 16
SAMPLED_ROWS, PROBES = 256, 256
TYPICAL_GAIN = 16  # above 1, so that rounding scores to integers loses nothing
# Training counts a norm only beyond this multiple of the mean. Counting all of it favours the rows
# chosen before and starves the rest; counting none leaves large, wrong rows uncorrected.
OUTSIZED = 1.5
# Biases this many times the weights' spread would saturate the integer scores.
DOMINANT_BIAS = 4096


def _version(tensor: Tensor | None) -> int:
    return 0 if tensor is None or tensor.is_inference() else tensor._version


def identity(weight: Tensor, bias: Tensor | None) -> tuple:
    """An index serves one piece of memory."""
    return weight.data_ptr(), weight.shape, weight.dtype, weight.device, bias is None


class Index:
    """Its methods take the weight as [classes, width], detached, and the bias likewise."""

    centre: Tensor | None = None  # votes hash the rows as they are

    @torch.inference_mode(False)
    def __init__(
        self, settings: Settings, weight: Tensor, bias: Tensor | None, training: bool = False
    ) -> None:
        self.training = training
        self.settings, self.identity = settings, identity(weight, bias)
        self.classes, width = weight.shape
        sections, device = settings.num_hashes * settings.sections, weight.device
        coordinates = seeded.coordinates(settings.seed, width, sections, settings.window).to(device)
        if settings.scoring == "lookup":
            self.hasher = wta_hash.lookup_hasher(coordinates)
        else:
            self.hasher = wta_hash.votes_hasher(coordinates, settings.sections)
            self.tables = self.hasher.room_for_tables(self.classes)
        self.order = multiplier, offset = seeded.class_order(settings.seed, self.classes)
        counts = torch.arange(PROBES, device=device)
        self.sampled = (
            counts[: min(SAMPLED_ROWS, self.classes)] * multiplier + offset
        ) % self.classes
        self.probed = self.sampled[counts % len(self.sampled)] * width + counts * 37 % width
        self.codes = self.hasher.room_for_codes(self.classes)
        self.dirty = torch.zeros(self.classes, dtype=torch.bool, device=device)
        # All are updated in place, because a captured CUDA graph keeps their addresses.
        if settings.scoring == "lookup":
            sizes = (width,), (self.classes,), (2, self.classes)
            self.centre, self.spreads, self.terms = (
                weight.new_zeros(size, dtype=torch.float32) for size in sizes
            )
        self.rehash(weight, bias)

    def rehash(self, weight: Tensor, bias: Tensor | None, only_dirty: bool = False) -> None:
        dirty = self.dirty if only_dirty else None
        if self.centre is None:
            wta_hash.hash_into(self.codes, weight, self.hasher, dirty=dirty)
            wta_hash.fill_tables(self.tables, self.codes)
        else:
            if not only_dirty:  # the mean row, on which no ranking depends
                rows = weight[self.sampled].float().nan_to_num_(0, 0, 0)
                self.centre.copy_(rows.mean(0, dtype=torch.float64))
            wta_hash.hash_into(
                self.codes, weight, self.hasher, self.centre, dirty, spreads=self.spreads
            )
            self._weigh(bias, weight.size(1))
        self.dirty.zero_()
        self.age = 0  # training steps since this rehash
        self.partial_rehashes: int = self.partial_rehashes + 1 if only_dirty else 0
        self.reported = False  # whether `dirty` has been kept up since this rehash
        self.versions = _version(weight), _version(bias)
        self.probe = self._probe(weight, bias)
        self._bias_dominates: bool | None = None

    def _weigh(self, bias: Tensor | None, width: int) -> None:
        """Puts norms and biases in the units of scores, so that a score estimates a logit."""
        spreads = self.spreads.nan_to_num(0, 0)
        unit = TYPICAL_GAIN / spreads.mean(dtype=torch.float64).float().clamp(min=1e-20)
        # A winner lies about this many standard deviations above its row's mean.
        lead = 0.75 * math.sqrt(2 * math.log(self.settings.window))
        per_logit = unit * (len(self.hasher.coordinates) * lead / width)
        prior = torch.zeros_like(spreads) if bias is None else bias.float() * per_logit
        # A class with NaN is always chosen, so that it shows in the result.
        prior.masked_fill_((self.spreads + prior).isnan(), math.inf)
        gains = spreads * unit
        if self.training:
            gains = (gains / OUTSIZED).clamp_(min=TYPICAL_GAIN)
        torch.stack([gains, prior], out=self.terms)

    def _probe(self, weight: Tensor, bias: Tensor | None) -> Tensor:
        values = weight.take(self.probed)
        return values if bias is None else torch.cat([values, bias.take(self.sampled)])

    def make_current(self, weight: Tensor, bias: Tensor | None) -> None:
        """Fused optimizers and writes through `.data` bump no version, hence the probe."""
        if (
            self.age
            or self.partial_rehashes
            or self.versions != (_version(weight), _version(bias))
            or not torch.equal(self.probe, self._probe(weight, bias))
        ):
            self.training = False
            self.rehash(weight, bias)

    def bias_dominates(self, weight: Tensor, bias: Tensor | None) -> bool:
        """Whether the rows are too alike, beside the biases, for scores to rank the classes.

        It waits for the device once after each rehash, so it is for inference alone.
        """
        if bias is not None and self._bias_dominates is None:
            rows = weight.detach()[self.sampled].float()
            spread = (rows - rows[0]).square().mean().sqrt()
            highest = bias.detach().topk(min(16, self.classes)).values.nan_to_num(0, 0, 0)
            self._bias_dominates = bool(spread * DOMINANT_BIAS <= highest.abs().max())
        return bool(self._bias_dominates)

    def begin_step(self, weight: Tensor, bias: Tensor | None) -> None:
        if self.age >= self.settings.rehash_every:
            known = self.reported and self.versions[0] == _version(weight)
            self.rehash(weight, bias, known and self.partial_rehashes + 1 < FULL_EVERY)
        self.age += 1

    def note_update(self, version_before: int, weight: Tensor) -> None:
        """The optimizer has changed the rows that it flagged in `dirty`, and no others."""
        if self.versions[0] == version_before:
            self.versions, self.reported = (_version(weight), self.versions[1]), True
            self.age = max(self.age, 1)

    def select(
        self,
        x: Tensor,
        count: int,
        forced: Tensor | None = None,
        seen: int | None = None,
        barred: Tensor | None = None,
    ) -> Tensor:
        """[batch, count] classes. In training, ties rotate with the number of samples `seen`.

        Under lookup, the classes in the mask `barred` come last.
        """
        multiplier, offset = self.order
        turn = 0 if seen is None else count % self.classes
        order = multiplier, (offset + turn * (seen or 0)) % self.classes, turn
        choice = wta_select.Choice(self.classes, count, forced, order)
        x = x.detach().float().contiguous()
        if self.settings.scoring == "lookup":
            terms = self.terms
            if barred is not None:
                terms = torch.stack([terms[0], terms[1].masked_fill(barred, -math.inf)])
            return wta_select.select_by_lookup(x, self.hasher, self.codes, terms, choice)
        return wta_select.select_by_votes(x, self.hasher, self.codes, self.tables, choice)

    def staleness(self, weight: Tensor) -> Tensor:
        """The share of sampled rows' codes that a rehash would change."""
        rows = self.sampled
        fresh = self.hasher.room_for_codes(len(rows))
        wta_hash.hash_into(fresh, weight[rows], self.hasher, self.centre)
        kept = self.codes[rows // wta_hash.BLOCK, :, rows % 16, rows % wta_hash.BLOCK // 16]
        return (wta_hash.unpack(fresh, len(rows)) != kept).float().mean()
