"""A hashed head of scaled cosines, with the margins that face and product recognition use.

Papers: ArcFace: Additive Angular Margin Loss for Deep Face Recognition. Deng et al., 2019.
    CosFace: Large Margin Cosine Loss for Deep Face Recognition. Wang et al., 2018.
"""

import math
from numbers import Real
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from lit_shift._errors import InputError
from lit_shift.functional.cosine_linear import cosine_linear, safe_norms
from lit_shift.wta.active import ActiveLogits
from lit_shift.wta.exact import ClassReduction
from lit_shift.wta.head import WTAHashHead
from lit_shift.wta.labels import positions_among
from lit_shift.wta.product import COSINE

COSINE_SETTINGS = ("scale", "arc_margin", "cos_margin")
# The sine's slope is infinite at 0. Below this square it counts as constant.
MIN_SQUARED_SINE = 1e-12


class Margin(NamedTuple):
    """Turns a label's logit `scale * cos(angle)` into `scale * (cos(angle + arc) - cos)`."""

    scale: float
    arc: float
    cos: float

    def apply(self, logits: Tensor, positions: Tensor) -> Tensor:
        """To [rows, any] logits, at `positions`, [rows, n]. Those out of range are left out."""
        if not (self.arc or self.cos):
            return logits
        logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
        positions = positions.sort().values
        counts = (positions >= 0) & (positions < logits.size(1))
        counts[:, 1:] &= positions.diff() != 0
        positions = positions.clamp(0, logits.size(1) - 1)
        cosines = logits.gather(1, positions) / self.scale
        change = (self._rotated(cosines) - self.cos - cosines) * self.scale
        return logits.scatter_add(1, positions, torch.where(counts, change, 0))

    def _rotated(self, cosines: Tensor) -> Tensor:
        """Past an angle of pi the cosine would rise again, so there it is only lowered."""
        cos, sin = math.cos(self.arc), math.sin(self.arc)
        sines = (1 - cosines.square()).clamp(min=MIN_SQUARED_SINE).sqrt()
        return torch.where(cosines > -cos, cosines * cos - sines * sin, cosines - self.arc * sin)


class _WithMargin(NamedTuple):
    inner: ClassReduction
    margin: Margin

    def of_range(self, logits: Tensor, first: int, labels: Tensor) -> Tensor:
        return self.inner.of_range(self.margin.apply(logits, labels - first), first, labels)

    def merge(self, parts: Tensor) -> Tensor:
        return self.inner.merge(parts)


def _checked(name: str, value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, Real):
        raise InputError(f"{name} must be a number, got {value!r}")
    number = float(value)
    fits, span = {
        "scale": (0 < number < math.inf, "above 0"),
        "arc_margin": (0 <= number <= math.pi / 2, "from 0 to pi / 2, in radians"),
        "cos_margin": (0 <= number <= 2, "from 0 to 2"),
    }[name]
    if not fits:
        raise InputError(f"{name} must be {span}, got {value}")
    return number


class CosineHashHead(WTAHashHead):
    """A `WTAHashHead` whose logits are `scale` times the cosines between features and rows.

    A label's logit is `scale * (cos(angle + arc_margin) - cos_margin)` in `loss`, and in `head(x)`
    in training mode under `lit_shift.targets`. Every other call gives the plain scaled cosines.
    The state dict is `weight` alone. A hashed step normalises only the rows that it touches.

    Args:
        in_features: The width of the features.
        num_classes: The number of logits.
        scale: Multiplies the cosines.
        arc_margin: ArcFace's, in radians. Where it would take the angle past pi, the cosine is
            lowered by `arc_margin * sin(arc_margin)` instead.
        cos_margin: CosFace's.
        device: Of the weight.
        dtype: Of the weight.
        **settings: As for `WTAHashHead`. `settings` and `configure` cover the three above too.

    Raises:
        ValueError: A size or a setting has the wrong type, or is out of its range.
    """

    product = COSINE
    dropped_bias = False  # whether it replaced a layer that had one

    def __init__(
        self,
        in_features: int,
        num_classes: int,
        scale: float = 64.0,
        arc_margin: float = 0.5,
        cos_margin: float = 0.0,
        *,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        **settings: Any,
    ) -> None:
        numbers = [*map(_checked, COSINE_SETTINGS, (scale, arc_margin, cos_margin))]
        super().__init__(in_features, num_classes, False, device, dtype, **settings)
        self.scale, self.arc_margin, self.cos_margin = numbers

    @classmethod
    def from_linear(cls, linear: nn.Linear, **settings: Any) -> WTAHashHead:
        """Shares the layer's weight, and drops its bias."""
        head: Any = super().from_linear(linear, **settings)
        head.dropped_bias = linear.bias is not None
        head.register_parameter("bias", None)
        return head

    def to_linear(self) -> nn.Module:
        """A copy with the rows at the length `scale`. It ranks alike, and takes unit features."""
        linear = nn.Linear(self.in_features, self.num_classes, bias=False, device="meta")
        linear.weight = nn.Parameter(self._scaled(self.weight.detach()))
        return linear.train(self.training)

    @property
    def settings(self) -> dict[str, Any]:
        return {**super().settings, **{name: getattr(self, name) for name in COSINE_SETTINGS}}

    def configure(self, **settings: Any) -> None:
        given = {name: settings.pop(name, None) for name in COSINE_SETTINGS}
        numbers = {name: _checked(name, n) for name, n in given.items() if n is not None}
        super().configure(**settings)
        vars(self).update(numbers)

    def _dense_logits(self, features: Tensor) -> Tensor:
        return cosine_linear(self._scaled(features), self.weight)

    def _dense_forward(self, features: Tensor) -> Tensor:
        logits = super()._dense_forward(features)
        if not (self.training and (targets := self.target_scope.targets)):
            return logits
        labels = self._forced(targets, features.shape[:-1])
        lowered = self._margin().apply(logits.reshape(-1, self.num_classes), labels)
        return lowered.to(logits.dtype).view_as(logits)

    def _scaled(self, vectors: Tensor) -> Tensor:
        return (vectors * (self.scale / safe_norms(vectors)).unsqueeze(-1)).to(vectors.dtype)

    def _as_rows(self, features: Tensor) -> Tensor:
        """At the length `scale`. Under autocast they get the weight's type first."""
        return self._scaled(super()._as_rows(features).to(self.weight.dtype))

    @property
    def has_margin(self) -> bool:
        return bool(self.arc_margin or self.cos_margin)

    def _margin(self) -> Margin:
        return Margin(self.scale, self.arc_margin, self.cos_margin)

    def _for_softmax(self, active: ActiveLogits, labels: Tensor) -> ActiveLogits:
        positions = positions_among(active.classes, labels)
        return active._replace(logits=self._margin().apply(active.logits, positions))

    def _softmax_reduction(self, sums: ClassReduction) -> ClassReduction:
        return _WithMargin(sums, self._margin())

    def extra_repr(self) -> str:
        numbers = (f"{name}={getattr(self, name)}" for name in COSINE_SETTINGS)
        return ", ".join([super().extra_repr(), *numbers])
