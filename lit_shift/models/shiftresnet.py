"""ShiftResNet, and four networks that compare its feature-map shift with address shift.

Paper: Shift: A Zero FLOP, Zero Parameter Alternative to Spatial Convolutions
    Bichen Wu, Alvin Wan, Xiangyu Yue, Peter Jin, Sicheng Zhao, Noah Golmant, Amir Gholaminejad,
    Joseph Gonzalez and Kurt Keutzer, 2017. https://arxiv.org/abs/1711.08141
The comparison: Shift-based Primitives for Efficient Convolutional Neural Networks
    Huasong Zhong, Xianggen Liu, Yihui He and Yuchun Ma, 2018. https://arxiv.org/abs/1809.08458

`shiftresnet_20`, `_56` and `_110` have ShiftNet's own shapes. The comparison's 46, 102 and 187M
multiply-adds for them are more than those shapes give.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from timm.layers import DropPath
from timm.models import generate_default_cfgs, register_model
from torch import Tensor, nn

from lit_shift.functional.moves import FOUR_WAYS, NINE_WAYS
from lit_shift.models import fusion
from lit_shift.models.blocks import AddressBlock, can_fuse_branch, run_fused
from lit_shift.models.configs import CIFAR100
from lit_shift.models.layers import FeatureMapShift
from lit_shift.models.staged import Stage, StagedNet, create


def padded_block(*shape: Any, **options: Any) -> nn.Module:
    """An `AddressBlock` with zero-padded feature-map shift in place of address shift."""
    block: Any = AddressBlock(*shape, **options)
    block.shift = FeatureMapShift(block.conv1.out_channels, options["directions"])
    return block


class ShiftBlock(nn.Module):
    """1×1, batch-norm, ReLU, feature-map shift, 1×1, batch-norm, ReLU, and then the shortcut."""

    # To the fused op it is a concatenating block, of whose output only the branch is kept.
    concat, groups = True, 1
    __jit_unused_properties__ = ("stride",)

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        expansion: int,
        stride: int,
        drop_path: float,
        **factory: Any,
    ) -> None:
        super().__init__()
        mid = expansion * out_channels
        self.conv1 = nn.Conv2d(in_channels, mid, 1, bias=False, **factory)
        self.bn1 = nn.BatchNorm2d(mid, **factory)
        self.act1 = nn.ReLU(inplace=True)
        self.shift = FeatureMapShift(mid, NINE_WAYS)
        self.conv2 = nn.Conv2d(mid, out_channels, 1, stride, bias=False, **factory)
        self.bn2 = nn.BatchNorm2d(out_channels, **factory)
        self.act2 = nn.ReLU(inplace=True)
        self.drop_path = DropPath(drop_path)
        self.shortcut = nn.Sequential()
        if stride != 1 or in_channels != out_channels:
            self.shortcut.append(
                nn.Conv2d(in_channels, out_channels, 1, stride, bias=False, **factory)
            )
            self.shortcut.append(nn.BatchNorm2d(out_channels, **factory))

    @property
    def stride(self) -> int:
        stride = getattr(self.conv2, "stride", 1)
        return stride if isinstance(stride, int) else stride[0]

    def _can_fuse(self, x: Tensor) -> bool:
        return (
            fusion.is_fusable_input(x)
            and self.stride <= 2
            and can_fuse_branch(self, x.shape, x)
            and fusion.is_unmodified(self.act2, nn.ReLU)
        )

    def forward(self, x: Tensor) -> Tensor:
        if not torch.jit.is_scripting():  # noqa: SIM102  (TorchScript skips only this exact form)
            if self._can_fuse(x):
                return run_fused([self], x)[:, x.size(1) :] + self.shortcut(x)
        y = self.shift(self.act1(self.bn1(self.conv1(x))))
        return self.drop_path(self.act2(self.bn2(self.conv2(y)))) + self.shortcut(x)


default_cfgs = generate_default_cfgs(
    {
        "addressresnet_32_four.untrained": CIFAR100,
        "addressresnet_32_nine.untrained": CIFAR100,
        "shiftresnet_32_four.untrained": CIFAR100,
        "shiftresnet_32_nine.untrained": CIFAR100,
        "shiftresnet_20.untrained": CIFAR100,
        "shiftresnet_56.untrained": CIFAR100,
        "shiftresnet_110.untrained": CIFAR100,
    }
)


def _comparison_args(block: Callable[..., nn.Module], directions: Sequence[str]) -> dict[str, Any]:
    stages = [Stage(16, 5, 1), Stage(32, 5, 2), Stage(64, 5, 2)]
    return {
        "block": block,
        "groups": 1,
        "directions": directions,
        "stages": stages,
        "stem_width": 16,
    }


def _shiftresnet_args(depth: int) -> dict[str, Any]:
    stages = [Stage(width, depth, stride, 6, 6) for width, stride in ((16, 1), (32, 2), (64, 2))]
    return {"block": ShiftBlock, "stages": stages, "stem_width": 16}


@register_model
def addressresnet_32_four(pretrained: bool = False, **kwargs: Any) -> StagedNet:
    """The comparison's network with address shift in four directions."""
    return create(
        "addressresnet_32_four", pretrained, _comparison_args(AddressBlock, FOUR_WAYS), **kwargs
    )


@register_model
def addressresnet_32_nine(pretrained: bool = False, **kwargs: Any) -> StagedNet:
    """The comparison's network with address shift in nine directions."""
    return create(
        "addressresnet_32_nine", pretrained, _comparison_args(AddressBlock, NINE_WAYS), **kwargs
    )


@register_model
def shiftresnet_32_four(pretrained: bool = False, **kwargs: Any) -> StagedNet:
    """The comparison's network with feature-map shift in four directions."""
    return create(
        "shiftresnet_32_four", pretrained, _comparison_args(padded_block, FOUR_WAYS), **kwargs
    )


@register_model
def shiftresnet_32_nine(pretrained: bool = False, **kwargs: Any) -> StagedNet:
    """The comparison's network with feature-map shift in nine directions."""
    return create(
        "shiftresnet_32_nine", pretrained, _comparison_args(padded_block, NINE_WAYS), **kwargs
    )


@register_model
def shiftresnet_20(pretrained: bool = False, **kwargs: Any) -> StagedNet:
    """ShiftResNet-20, with an expansion of 6."""
    return create("shiftresnet_20", pretrained, _shiftresnet_args(3), **kwargs)


@register_model
def shiftresnet_56(pretrained: bool = False, **kwargs: Any) -> StagedNet:
    """ShiftResNet-56, with an expansion of 6."""
    return create("shiftresnet_56", pretrained, _shiftresnet_args(9), **kwargs)


@register_model
def shiftresnet_110(pretrained: bool = False, **kwargs: Any) -> StagedNet:
    """ShiftResNet-110, with an expansion of 6."""
    return create("shiftresnet_110", pretrained, _shiftresnet_args(18), **kwargs)
