"""MobileNet-32, and Address-MobileNet, in which address shift replaces the depthwise layers.

Paper: MobileNets: Efficient Convolutional Neural Networks for Mobile Vision Applications
    Andrew G. Howard et al., 2017. https://arxiv.org/abs/1704.04861
These variants: Shift-based Primitives for Efficient Convolutional Neural Networks
    Huasong Zhong, Xianggen Liu, Yihui He and Yuchun Ma, 2018. https://arxiv.org/abs/1809.08458

The paper does not settle Address-MobileNet's shape. Ours is MobileNet 0.25 less its last two
blocks. Neither network has a shortcut, so stochastic depth drops nothing.
"""

from collections import OrderedDict
from typing import Any

from timm.layers import BatchNormAct2d
from timm.models import generate_default_cfgs, register_model
from torch import nn

from lit_shift.models.configs import CIFAR100, IMAGENET
from lit_shift.models.layers import ShiftConv2d
from lit_shift.models.staged import Stage, StagedNet, create


def separable_block(
    in_channels: int,
    out_channels: int,
    expansion: int,
    stride: int,
    drop_path: float,
    **factory: Any,
) -> nn.Module:
    """MobileNet's depthwise 3×3 and pointwise 1×1, each with batch-norm and ReLU."""
    layers = OrderedDict[str, nn.Module](
        conv_dw=nn.Conv2d(
            in_channels,
            in_channels,
            3,
            stride,
            padding=1,
            groups=in_channels,
            bias=False,
            **factory,
        ),
        bn1=BatchNormAct2d(in_channels, **factory),
        conv_pw=nn.Conv2d(in_channels, out_channels, 1, bias=False, **factory),
        bn2=BatchNormAct2d(out_channels, **factory),
    )
    return nn.Sequential(layers)


def address_block(
    in_channels: int,
    out_channels: int,
    expansion: int,
    stride: int,
    drop_path: float,
    **factory: Any,
) -> nn.Module:
    """Address shift and a 1×1 convolution, batch-norm, ReLU."""
    conv = ShiftConv2d(in_channels, out_channels, stride=stride, bias=False, **factory)
    norm = nn.BatchNorm2d(out_channels, **factory)
    return nn.Sequential(OrderedDict(conv=conv, bn=norm, act=nn.ReLU(inplace=True)))


def _imagenet_cfg(size: int) -> dict[str, Any]:
    return {**IMAGENET, "input_size": (3, size, size), "pool_size": (size // 16, size // 16)}


default_cfgs = generate_default_cfgs(
    {
        "mobilenet_cifar_32.untrained": CIFAR100,
        "address_mobilenet_025.untrained_r224": _imagenet_cfg(224),
        "address_mobilenet_025.untrained_r192": _imagenet_cfg(192),
        "address_mobilenet_025.untrained_r160": _imagenet_cfg(160),
    }
)


@register_model
def mobilenet_cifar_32(pretrained: bool = False, **kwargs: Any) -> StagedNet:
    """MobileNet-32, a baseline for 32-pixel images."""
    stages = [Stage(56, 5, 1), Stage(112, 5, 2), Stage(224, 5, 2)]
    model_args = {"block": separable_block, "stages": stages, "stem_width": 48}
    return create("mobilenet_cifar_32", pretrained, model_args, **kwargs)


@register_model
def address_mobilenet_025(pretrained: bool = False, **kwargs: Any) -> StagedNet:
    """Address-MobileNet at a quarter of the width, for ImageNet."""
    stages = [Stage(16, 1, 1), Stage(32, 2, 2), Stage(64, 2, 2), Stage(128, 6, 2)]
    model_args = {"block": address_block, "stages": stages, "stem_width": 16, "stem_stride": 2}
    return create("address_mobilenet_025", pretrained, model_args, **kwargs)
