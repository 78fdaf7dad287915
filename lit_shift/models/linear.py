"""A classifier alone, for fixed features."""

from typing import Any

from timm.models import build_model_with_cfg, generate_default_cfgs, register_model
from torch import Tensor, nn


class SoftmaxLayer(nn.Module):
    """Maps [batch, in_features] to logits."""

    def __init__(self, in_features: int = 4096, num_classes: int = 10_184, **factory: Any) -> None:
        super().__init__()
        self.num_features, self.num_classes = in_features, num_classes
        self.fc = nn.Linear(in_features, num_classes, **factory)

    def get_classifier(self) -> nn.Module:
        return self.fc

    def forward(self, x: Tensor) -> Tensor:
        return self.fc(x)


default_cfgs = generate_default_cfgs(
    {"softmax_layer.untrained": {"num_classes": 10_184, "classifier": "fc"}}
)


@register_model
def softmax_layer(pretrained: bool = False, **kwargs: Any) -> SoftmaxLayer:
    return build_model_with_cfg(
        SoftmaxLayer, "softmax_layer", pretrained, kwargs_filter=("in_chans",), **kwargs
    )
