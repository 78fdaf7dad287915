"""The margins of ArcFace and CosFace, which lower a label's logit in a softmax."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from lit_shift.wta.layer import ClassReduction
from lit_shift.wta.losses.active import Active

NEEDS_INDICES = (
    "a margin needs class indices, and these targets are probabilities; give mixup's two labels, "
    "or set arc_margin and cos_margin to 0"
)
# The sine's slope is infinite at 0. Below this square it counts as constant.
MIN_SQUARED_SINE = 1e-12


class Margin(NamedTuple):
    """Turns a label's logit `scale * cos(angle)` into `scale * (cos(angle + arc) - cos)`."""

    scale: float
    arc: float
    cos: float

    def apply(self, logits: Tensor, positions: Tensor) -> Tensor:
        """To [rows, any] logits, at `positions`, [rows, n]. Those out of range are left out."""
        logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
        positions = positions.sort().values
        counts = (positions >= 0) & (positions < logits.size(1))
        counts[:, 1:] &= positions.diff() != 0
        positions = positions.clamp(0, logits.size(1) - 1)
        cosines = logits.gather(1, positions) / self.scale
        change = (self._rotated(cosines) - self.cos - cosines) * self.scale
        return logits.scatter_add(1, positions, torch.where(counts, change, 0))

    def apply_to_active(self, active: Active, labels: Tensor) -> Active:
        return active._replace(logits=self.apply(active.logits, active.positions(labels)))

    def _rotated(self, cosines: Tensor) -> Tensor:
        """Past an angle of pi the cosine would rise again, so there it is only lowered."""
        cos, sin = math.cos(self.arc), math.sin(self.arc)
        sines = (1 - cosines.square()).clamp(min=MIN_SQUARED_SINE).sqrt()
        return torch.where(cosines > -cos, cosines * cos - sines * sin, cosines - self.arc * sin)


class WithMargin(NamedTuple):
    inner: ClassReduction
    margin: Margin

    def of_range(self, logits: Tensor, first: int, labels: Tensor) -> Tensor:
        return self.inner.of_range(self.margin.apply(logits, labels - first), first, labels)

    def merge(self, parts: Tensor) -> Tensor:
        return self.inner.merge(parts)
