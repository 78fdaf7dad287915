"""Finds a layer's highest logits from its hashes."""

from typing import TYPE_CHECKING

import torch
import torch.nn.functional as F
from torch import Tensor

from lit_shift import native
from lit_shift.functional.screened_topk import screened_topk
from lit_shift.wta.layer import Layer
from lit_shift.wta.search.index import SearchIndex
from lit_shift.wta.search.restriction import Restriction
from lit_shift.wta.selection.index import key_of
from lit_shift.wta.selection.selector import Selector
from lit_shift.wta.settings import Settings, check_int

if TYPE_CHECKING:
    from lit_shift.wta.head import WTAHashHead

# Rows are screened in 8 bits where the active classes are at least this many times k.
MIN_SCREENING_RATIO = 16
Found = tuple[Tensor, Tensor] | None


def _topk_among(logits: Tensor, active: Tensor, k: int) -> Found:
    values, positions = logits.topk(k)
    return values, active.gather(1, positions)


def _can_screen(layer: Layer, x: Tensor) -> bool:
    tensors = (layer.weight,) if layer.bias is None else (layer.weight, layer.bias)
    if torch.is_grad_enabled() and any(t.requires_grad for t in (x, *tensors)):
        return False
    float32 = all(t.dtype == x.dtype == torch.float32 and t.is_contiguous() for t in tensors)
    on_cpu = native.has_kernels(x) and not native.uses_cuda_kernels(x)
    return float32 and on_cpu and not layer.product.unit_rows


class Searcher:
    """Has an index of its own, so that inference and training do not disturb each other."""

    def __init__(self, settings: Settings, selector: Selector) -> None:
        self.settings, self.selector = settings, selector
        self.index: SearchIndex | None = None

    def _current_index(self, layer: Layer) -> SearchIndex | None:
        """With the codes of the parameters as they are now. None where hashing cannot rank."""
        if self.settings.num_active is None or self.settings.exact_inference:
            return None
        index, parameters, seen = self.index, layer.detached(), self.selector.samples_seen
        if index and index.key == key_of(*parameters):
            index.rehash_if_changed(*parameters, seen)
        else:
            unit_rows = layer.product.unit_rows
            index = self.index = SearchIndex(self.settings, *parameters, unit_rows, seen)
        return None if index.bias_dominates(*parameters) else index

    def topk(self, layer: Layer, x: Tensor, k: int, restriction: Restriction | None) -> Found:
        """The values and classes as [rows, k]; or None, where all classes have to be computed."""
        if restriction:
            return self._restricted_topk(layer, x, k, restriction) if len(x) else None
        if (index := self._current_index(layer)) is None:
            return None
        active, weight = index.select(x, index.active_count(k)), layer.weight.flatten(1)
        # Screening pays where few of many rows are wanted, and the samples share none.
        pays = MIN_SCREENING_RATIO * k <= active.size(1) and active.numel() <= len(weight)
        if pays and _can_screen(layer, x) and (rows := index.int8_weight(weight, active.numel())):
            return screened_topk(x.contiguous(), weight, layer.bias, rows, active, k)
        return _topk_among(layer.sparse(x, active), active, k)

    def _restricted_topk(self, layer: Layer, x: Tensor, k: int, restriction: Restriction) -> Found:
        if (candidates := restriction.candidates()) is not None:
            candidates = F.pad(candidates, (0, max(k - candidates.size(1), 0)), value=-1)
            rows, active = candidates.clamp(min=0), candidates.expand(len(x), -1)
            if len(rows) == 1:
                bias = None if layer.bias is None else layer.bias[rows[0]]
                logits = layer.holding(layer.weight[rows[0]], bias).dense(x)
            else:
                logits = layer.sparse(x, rows)
        elif (index := self._current_index(layer)) and (
            plan := restriction.hashing_plan(can_mask=self.settings.scoring == "lookup")
        ):
            # However many of its own excluded classes a sample activates, enough others remain.
            excluded, extra = plan
            active = index.select(x, index.active_count(index.active_count(k) + extra), excluded)
            logits = layer.sparse(x, active)
        else:
            return None
        return _topk_among(restriction.apply(logits, active), active, k)


@torch.compiler.disable
def topk(
    head: "WTAHashHead",
    features: Tensor,
    k: int,
    exclude: Tensor | None = None,
    allow: Tensor | None = None,
    *,
    exact: bool = False,
) -> tuple[Tensor, Tensor]:
    """Finds the highest logits, without building them in full. At least `k` classes are active.

    Args:
        features: [..., in_features].
        k: How many classes to return.
        exclude: Classes never to return: indices [..., n], padded with -100 or -1, or a bool
            mask [..., num_classes]. Without the leading dimensions, it holds for all samples.
        allow: The only classes to return, in the same forms.
        exact: Whether to rank by all logits, and not hash.

    Returns:
        The logits and their distinct classes, best first, as [..., k] each. Where fewer than
            `k` classes are permitted, the last places have the value -inf and the class -1.

    Raises:
        ValueError: A shape does not fit, or `k` or a listed class is out of range.
        TypeError: `exclude` or `allow` is neither an integer nor a bool tensor, or the features
            have the wrong dtype.
    """
    x, k, layer = head.as_rows(features), check_int("k", k, 1, head.num_classes), head.layer
    if allow is None and exclude is None:
        values, classes = layer.topk(None if exact else head.searcher, x, k)
    else:
        restriction = Restriction(allow, exclude, features, head.num_classes)
        values, classes = layer.topk(None if exact else head.searcher, x, k, restriction)
        classes = classes.masked_fill(values.isneginf(), -1)
    if values.dtype != (dtype := layer.logits_dtype()):
        values = values.to(dtype)
    shape = (*features.shape[:-1], k)
    return (values, classes) if x is features else (values.view(shape), classes.view(shape))
