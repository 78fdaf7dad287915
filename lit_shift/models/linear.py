"""A classifier alone, for fixed features."""

from typing import Any

import torch
from timm.models import build_model_with_cfg, generate_default_cfgs, register_model
from torch import Tensor, nn

from lit_shift.models.layers import factory_of


class SoftmaxLayer(nn.Module):
    """Maps [batch, in_features] to logits. To timm it is a head whose features are its input.

    After `scale_by`, or with a state dict that has `mean` and `std`, it first scales them.
    """

    mean: Tensor | None
    std: Tensor | None

    def __init__(self, in_features: int = 4096, num_classes: int = 10_184, **factory: Any) -> None:
        super().__init__()
        self.num_features = self.head_hidden_size = in_features
        self.num_classes = num_classes
        self.fc = self._new_classifier(**factory)
        self.register_buffer("mean", None)
        self.register_buffer("std", None)

    def scale_by(self, mean: Tensor, std: Tensor) -> None:
        """From now on it subtracts `mean`, [in_features], and divides by `std`, [1]."""
        with torch.inference_mode(False):
            self.mean, self.std = (t.to(**factory_of(self), copy=True) for t in (mean, std))

    def _load_from_state_dict(self, state: Any, prefix: str, *rest: Any) -> None:
        if f"{prefix}mean" in state and f"{prefix}std" in state:
            self.scale_by(torch.zeros(self.num_features), torch.ones(1))
        elif f"{prefix}fc.weight" in state:  # these weights take their input as it is
            self.mean = self.std = None
        super()._load_from_state_dict(state, prefix, *rest)

    def _new_classifier(self, **factory: Any) -> nn.Module:
        if self.num_classes == 0:
            return nn.Identity()
        return nn.Linear(self.num_features, self.num_classes, **factory)

    @torch.jit.ignore
    def group_matcher(self, coarse: bool = False) -> dict[str, Any]:
        return {}

    @torch.jit.ignore
    def set_grad_checkpointing(self, enable: bool = True) -> None:
        """There are no activations to compute again."""

    @torch.jit.ignore
    def get_classifier(self) -> nn.Module:
        return self.fc

    def reset_classifier(self, num_classes: int, global_pool: str | None = None) -> None:
        if global_pool:
            raise ValueError(f"softmax_layer has no pooling, got global_pool={global_pool!r}")
        self.num_classes = num_classes
        self.fc = self._new_classifier(**factory_of(self)).train(self.training)

    def forward_features(self, x: Tensor) -> Tensor:
        mean, std = self.mean, self.std
        return x if mean is None or std is None else (x - mean) / std

    def forward_head(self, x: Tensor, pre_logits: bool = False) -> Tensor:
        return x if pre_logits else self.fc(x)

    def forward(self, x: Tensor) -> Tensor:
        return self.fc(self.forward_features(x))


default_cfgs = generate_default_cfgs(
    {"softmax_layer.untrained": {"num_classes": 10_184, "classifier": "fc"}}
)


@register_model
def softmax_layer(pretrained: bool = False, **kwargs: Any) -> SoftmaxLayer:
    """A linear classifier alone, for fixed features."""
    if kwargs.get("features_only"):
        raise ValueError("softmax_layer is a classifier alone, so features_only must be False")
    return build_model_with_cfg(
        SoftmaxLayer, "softmax_layer", pretrained, kwargs_filter=("in_chans",), **kwargs
    )
