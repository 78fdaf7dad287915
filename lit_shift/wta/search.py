"""The ways in which `topk` finds a layer's highest logits."""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from lit_shift import native
from lit_shift.functional.screened_topk import screened_topk
from lit_shift.wta.exact import exact_topk
from lit_shift.wta.index import SearchIndex
from lit_shift.wta.product import Product
from lit_shift.wta.restriction import Restriction

# Rows are screened in 8 bits where the active classes are at least this many times k.
MIN_SCREENING_RATIO = 16


def _topk_among(logits: Tensor, active: Tensor, k: int) -> tuple[Tensor, Tensor]:
    values, positions = logits.topk(k)
    return values, active.gather(1, positions)


class Search(NamedTuple):
    """Its methods take [batch, width] features, and return the values and classes as [batch, k]."""

    weight: Tensor  # [classes, width]
    bias: Tensor | None
    product: Product
    find_index: Callable[[], SearchIndex | None]  # gives None where the search has to be exact

    def topk(self, x: Tensor, k: int) -> tuple[Tensor, Tensor]:
        if (index := self.find_index()) is None:
            return exact_topk(x, self.weight, self.bias, k, product=self.product)
        active = index.select(x, index.active_count(k))
        # Screening pays where few of many rows are wanted, and the samples share none.
        pays = MIN_SCREENING_RATIO * k <= active.size(1) and active.numel() <= len(self.weight)
        if (
            pays
            and self._can_screen(x)
            and (int8_weight := index.int8_weight(self.weight, active.numel()))
        ):
            return screened_topk(x.contiguous(), self.weight, self.bias, int8_weight, active, k)
        return _topk_among(self.product.sparse(x, self.weight, self.bias, active), active, k)

    def _can_screen(self, x: Tensor) -> bool:
        if self.product.unit_rows:
            return False
        layer = (self.weight,) if self.bias is None else (self.weight, self.bias)
        if torch.is_grad_enabled() and any(t.requires_grad for t in (x, *layer)):
            return False
        float32 = all(t.dtype == x.dtype == torch.float32 and t.is_contiguous() for t in layer)
        return float32 and native.has_kernels(x) and not native.uses_cuda_kernels(x)

    def restricted_topk(self, x: Tensor, k: int, restriction: Restriction) -> tuple[Tensor, Tensor]:
        weight, bias = self.weight, self.bias
        if not len(x):
            return exact_topk(x, weight, bias, k, product=self.product)
        if (candidates := restriction.candidates()) is not None:
            candidates = F.pad(candidates, (0, max(k - candidates.size(1), 0)), value=-1)
            rows, active = candidates.clamp(min=0), candidates.expand(len(x), -1)
            if len(rows) == 1:
                logits = self.product.dense(
                    x, weight[rows[0]], None if bias is None else bias[rows[0]]
                )
            else:
                logits = self.product.sparse(x, weight, bias, rows)
        elif (index := self.find_index()) and (
            plan := restriction.hashing_plan(can_mask=index.settings.scoring == "lookup")
        ):
            # However many of its own excluded classes a sample activates, enough others remain.
            excluded, extra = plan
            active = index.select(x, index.active_count(index.active_count(k) + extra), excluded)
            logits = self.product.sparse(x, weight, bias, active)
        else:
            return exact_topk(x, weight, bias, k, restriction.apply_to_chunk, self.product)
        return _topk_among(restriction.apply(logits, active), active, k)
