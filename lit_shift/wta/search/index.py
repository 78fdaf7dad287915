"""The index of `topk`. Methods take the weight as [classes, width], detached."""

import torch
from torch import Tensor

from lit_shift.functional.checks import version_of
from lit_shift.functional.screened_topk import Int8Rows
from lit_shift.functional.wta_select import Selection
from lit_shift.wta.selection.index import Index
from lit_shift.wta.settings import Settings

FINGERPRINT_SIZE = 256
# Biases this many times the weights' spread would saturate the integer scores.
DOMINANT_BIAS = 4096


def _versions(weight: Tensor, bias: Tensor | None, samples_seen: int) -> tuple:
    return weight.data_ptr(), version_of(weight), version_of(bias), samples_seen


class SearchIndex(Index):
    """For inference, which never uses stale codes. `fingerprint` is a few of the weights."""

    @torch.inference_mode(False)
    def __init__(
        self,
        settings: Settings,
        weight: Tensor,
        bias: Tensor | None,
        unit_rows: bool,
        samples_seen: int = 0,
    ) -> None:
        super().__init__(settings, weight, bias, unit_rows, settings.num_hashes * settings.sections)
        i, width = torch.arange(FINGERPRINT_SIZE, device=weight.device), weight.size(1)
        self.fingerprint_at = self.subset[i % len(self.subset)] * width + i * 37 % width
        self._rehash(weight, bias, samples_seen)

    def _rehash(self, weight: Tensor, bias: Tensor | None, samples_seen: int) -> None:
        self.scoring.rehash(weight, None, self.subset)
        self.scoring.update_terms(bias, training=False)
        self.versions = _versions(weight, bias, samples_seen)
        self.fingerprint = self._fingerprint(weight, bias)
        self._bias_dominates: bool | None = None
        self._int8_weight: Int8Rows | None = None
        self._rows_read = 0

    def _fingerprint(self, weight: Tensor, bias: Tensor | None) -> Tensor:
        values = weight.take(self.fingerprint_at)
        return values if bias is None else torch.cat([values, bias.take(self.subset)])

    def rehash_if_changed(self, weight: Tensor, bias: Tensor | None, samples_seen: int) -> None:
        """Fused optimizers and writes through `.data` bump no version, hence the fingerprint."""
        same = self.versions == _versions(weight, bias, samples_seen)
        if not (same and torch.equal(self.fingerprint, self._fingerprint(weight, bias))):
            self._rehash(weight, bias, samples_seen)

    def bias_dominates(self, weight: Tensor, bias: Tensor | None) -> bool:
        """Whether the rows are too alike, beside the biases, for scores to rank the classes.

        It waits for the device once after each rehash, so it is for inference alone.
        """
        if bias is not None and self._bias_dominates is None:
            rows = weight.detach()[self.subset].float()
            spread = (rows - rows[0]).square().mean().sqrt()
            highest = bias.detach().topk(min(16, self.classes)).values.nan_to_num(0, 0, 0)
            self._bias_dominates = bool(spread * DOMINANT_BIAS <= highest.abs().max())
        return bool(self._bias_dominates)

    def int8_weight(self, weight: Tensor, rows_to_read: int) -> Int8Rows | None:
        """The weight in 8 bits, for a top-k that would otherwise read so many float32 rows.

        It is None until such calls have read as many rows as quantizing the weight does.
        """
        self._rows_read += rows_to_read
        if self._int8_weight is None and self._rows_read > self.classes:
            weight = weight.detach()
            self._int8_weight = Int8Rows.of(
                weight, weight[self.subset].nan_to_num_(0, 0, 0).mean(0)
            )
        return self._int8_weight

    def active_count(self, at_least: int) -> int:
        return self.settings.active_count(at_least, self.classes)

    def select(self, x: Tensor, count: int, excluded: Tensor | None = None) -> Tensor:
        """The [batch, count] best-scoring classes. Lookup ranks the mask `excluded` last."""
        selection = Selection(self.classes, count, None, *self.tie_order, 0)
        return self.scoring.select(x.detach().float().contiguous(), selection, excluded)
