"""A hashed head of scaled cosines, with the margins that face and product recognition use.

Papers: ArcFace: Additive Angular Margin Loss for Deep Face Recognition. Deng et al., 2019.
    CosFace: Large Margin Cosine Loss for Deep Face Recognition. Wang et al., 2018.
"""

import math
from numbers import Real
from typing import Any

import torch
from torch import Tensor, nn

from lit_shift._errors import InputError
from lit_shift.functional.cosine_linear import cosine_linear, safe_norms
from lit_shift.wta.head import WTAHashHead
from lit_shift.wta.layer import COSINE
from lit_shift.wta.losses.margin import Margin

COSINE_SETTINGS = ("scale", "arc_margin", "cos_margin")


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

    A label's logit is `scale * (cos(angle + arc_margin) - cos_margin)` in `loss`; and in training,
    in a `cross_entropy` of `head(x)`, and in `head(x)` itself under `lit_shift.targets`. Every
    other use gets the plain scaled cosines.
    The state dict is `weight` alone. A hashed step normalises only the rows that it touches.

    Under mixup both labels get the margins, and probabilities as targets need margins of 0. A
    feature or a row of zeros has cosines of 0. The kernels give no second derivatives. On a GPU a
    step waits for the device, so it cannot be captured in a graph. To start timm from such a model,
    export a folder and load that: `checkpoint_path` would miss the bias.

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
        linear.weight = nn.Parameter(self._scaled(self.whole().weight.detach()))
        return linear.train(self.training)

    @property
    def settings(self) -> dict[str, Any]:
        return {**super().settings, **{name: getattr(self, name) for name in COSINE_SETTINGS}}

    def configure(self, **settings: Any) -> None:
        given = {name: settings.pop(name, None) for name in COSINE_SETTINGS}
        numbers = {name: _checked(name, n) for name, n in given.items() if n is not None}
        super().configure(**settings)
        vars(self).update(numbers)

    def _plain_logits(self, features: Tensor) -> Tensor:
        return cosine_linear(self._scaled(features), self.weight)

    def _scaled(self, vectors: Tensor) -> Tensor:
        return (vectors * (self.scale / safe_norms(vectors)).unsqueeze(-1)).to(vectors.dtype)

    def as_rows(self, features: Tensor) -> Tensor:
        """At the length `scale`. Under autocast they get the weight's type first."""
        return self._scaled(super().as_rows(features).to(self.weight.dtype))

    @property
    def margin(self) -> Margin | None:
        margin = Margin(self.scale, self.arc_margin, self.cos_margin)
        return margin if margin.arc or margin.cos else None

    def extra_repr(self) -> str:
        numbers = (f"{name}={getattr(self, name)}" for name in COSINE_SETTINGS)
        return ", ".join([super().extra_repr(), *numbers])
