"""The paper's search: the classes with the most votes are computed, and no others."""

import math

import torch
from torch import Tensor

from lit_shift.functional.wta_select import Selection
from lit_shift.wta.layer import Layer
from lit_shift.wta.selection.index import Index
from lit_shift.wta.settings import Settings

# Votes see no bias, so they cannot rank rows whose spread is so many times less than the biases.
DOMINANT_BIAS = 4096


class VotesIndex(Index):
    @torch.inference_mode(False)
    def __init__(self, settings: Settings, layer: Layer) -> None:
        weight, bias = layer.detached()
        sections = settings.num_hashes * settings.sections
        super().__init__(settings, weight, bias, layer.product.unit_rows, sections)
        self.scoring.rehash(weight, None, self.subset)
        rows = weight[self.subset].float()
        spread = (rows - rows[0]).square().mean().sqrt()
        highest = 0 if bias is None else bias.max().nan_to_num(0, 0, 0).abs()
        self.can_rank = not spread * DOMINANT_BIAS <= highest

    def count(self, k: int, effort: float) -> int:
        """`effort` multiplies `num_active`."""
        return min(max(math.ceil(effort * (self.settings.num_active or 0)), k), self.classes)

    def topk(self, layer: Layer, x: Tensor, k: int, effort: float) -> tuple[Tensor, Tensor]:
        selection = Selection(self.classes, self.count(k, effort), None, *self.tie_order, 0)
        active = self.scoring.select(x.detach().float().contiguous(), selection)
        values, positions = layer.sparse(x, active).topk(k)
        return values, active.gather(1, positions)
