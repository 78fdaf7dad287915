"""MobileNet-32, and Address-MobileNet, in which address shift replaces the depthwise layers.

Neither has a shortcut, so stochastic depth drops nothing.
"""

from collections import OrderedDict
from typing import Any

from timm.models import generate_default_cfgs, register_model
from timm.models._efficientnet_blocks import DepthwiseSeparableConv
from torch import nn

from lit_shift.models.configs import CIFAR100, IMAGENET
from lit_shift.models.layers import ShiftConv2d
from lit_shift.models.staged import Stage, StagedNet, create


def separable_block(
    in_channels: int, out_channels: int, _: int, stride: int, drop_path: float, **factory: Any
) -> nn.Module:
    options: dict[str, Any] = {"stride": stride, "noskip": True, "pw_act": True, **factory}
    return DepthwiseSeparableConv(in_channels, out_channels, **options)


def address_block(
    in_channels: int, out_channels: int, _: int, stride: int, drop_path: float, **factory: Any
) -> nn.Module:
    conv = ShiftConv2d(in_channels, out_channels, stride=stride, bias=False, **factory)
    norm = nn.BatchNorm2d(out_channels, **factory)
    return nn.Sequential(OrderedDict(conv=conv, bn=norm, act=nn.ReLU(inplace=True)))


def _at(size: int) -> dict[str, Any]:
    return {**IMAGENET, "input_size": (3, size, size), "pool_size": (size // 16, size // 16)}


default_cfgs = generate_default_cfgs(
    {
        "mobilenet_cifar_32.untrained": CIFAR100,
        "address_mobilenet_025.untrained_r224": _at(224),
        "address_mobilenet_025.untrained_r192": _at(192),
        "address_mobilenet_025.untrained_r160": _at(160),
    }
)


@register_model
def mobilenet_cifar_32(pretrained: bool = False, **kwargs: Any) -> StagedNet:
    stages = [Stage(56, 5, 1), Stage(112, 5, 2), Stage(224, 5, 2)]
    settings = {"block": separable_block, "stages": stages, "stem_width": 48}
    return create("mobilenet_cifar_32", pretrained, settings, **kwargs)


@register_model
def address_mobilenet_025(pretrained: bool = False, **kwargs: Any) -> StagedNet:
    stages = [Stage(16, 1, 1), Stage(32, 2, 2), Stage(64, 2, 2), Stage(128, 6, 2)]
    settings = {"block": address_block, "stages": stages, "stem_width": 16, "stem_stride": 2}
    return create("address_mobilenet_025", pretrained, settings, **kwargs)
