"""AddressNet and Enhanced AddressNet.

Paper: Shift-based Primitives for Efficient Convolutional Neural Networks
    Huasong Zhong, Xianggen Liu, Yihui He and Yuchun Ma, 2018. https://arxiv.org/abs/1809.08458

The paper leaves some points open. Our reading matches its multiply-adds for the six 32-pixel
models, to the rounding of its table or within 0.12%:

- It names no activation after the shortcut, so there is none.
- A strided shortcut is ShuffleNet's 3×3 average.
- It says of Enhanced-B only that it is shallower than A, and does not settle the `_concat` shapes.
- Its prose and its equation 1 disagree about up and down. We follow the equation.
"""

from typing import Any

from timm.models import generate_default_cfgs, register_model
from torch import Tensor, nn

from lit_shift.functional.moves import FOUR_WAYS
from lit_shift.models.blocks import AddressBlock
from lit_shift.models.configs import CIFAR100, IMAGENET, bundled_weights
from lit_shift.models.layers import ShiftConv2d
from lit_shift.models.staged import Stage, StagedNet, create


def shuffle_block(*shape: Any, **options: Any) -> nn.Module:
    """An `AddressBlock` with a channel shuffle, which has to copy, in place of channel shift."""
    block: Any = AddressBlock(*shape, **options)
    options = {k: v for k, v in options.items() if k not in ("drop_path", "output_relu")}
    block.shift, old = nn.ChannelShuffle(block.groups), block.conv2
    options |= {"stride": block.stride, "channel_shift": False, "bias": False}
    block.conv2 = ShiftConv2d(old.in_channels, old.out_channels, **options)
    return block


class SlidingBlock(nn.Module):
    """Concatenates its input and its branch, and keeps the last `out_channels` channels.

    The branch is half the width, or two thirds of it up to a width of 48.
    """

    def __init__(self, in_channels: int, out_channels: int, *shape: Any, **options: Any) -> None:
        super().__init__()
        branch = out_channels * 2 // 3 if out_channels <= 48 else out_channels // 2
        if in_channels + branch < out_channels:
            raise ValueError(
                f"{in_channels} channels and a branch of {branch} are fewer than {out_channels}"
            )
        self.width = out_channels
        self.block = AddressBlock(in_channels, in_channels + branch, *shape, **options)

    def forward(self, x: Tensor) -> Tensor:
        return self.block(x)[:, -self.width :]


default_cfgs = generate_default_cfgs(
    {
        "addressnet_20.paper_cifar100": {
            **CIFAR100,
            **bundled_weights("addressnet_20.paper_cifar100"),
        },
        "addressnet_20.short_cifar100": {
            **CIFAR100,
            **bundled_weights("addressnet_20.short_cifar100"),
        },
        "addressnet_32.untrained": CIFAR100,
        "addressnet_44.untrained": CIFAR100,
        "enhanced_addressnet_20.untrained": CIFAR100,
        "enhanced_addressnet_32.untrained": CIFAR100,
        "enhanced_addressnet_44.augmented_cifar100": {
            **CIFAR100,
            **bundled_weights("enhanced_addressnet_44.augmented_cifar100"),
        },
        "enhanced_addressnet_44.untrained": CIFAR100,
        "addressnet_32_shuffle.untrained": CIFAR100,
        "enhanced_addressnet_20_concat.untrained": CIFAR100,
        "enhanced_addressnet_a.untrained": IMAGENET,
        "enhanced_addressnet_b.untrained": IMAGENET,
    }
)


_ENHANCED = {"block": AddressBlock, "groups": 4, "directions": FOUR_WAYS}


def _addressnet_args(depth: int) -> dict[str, Any]:
    stages = [Stage(48, depth, 1), Stage(60, depth, 2), Stage(96, depth, 2)]
    directions = ("up", "down", "left", "right") * 3
    return {**_ENHANCED, "stages": stages, "stem_width": 36, "groups": 3, "directions": directions}


def _enhanced_args(depth: int) -> dict[str, Any]:
    stages = [Stage(48, depth, 1), Stage(96, depth, 2), Stage(192, depth, 2)]
    return {**_ENHANCED, "stages": stages, "stem_width": 16}


def _enhanced_imagenet_args(*depths: int) -> dict[str, Any]:
    rows = zip((96, 192, 384, 768), depths, (4, 3, 2, 2), (3, 2, 2, 2), strict=True)
    stages = [Stage(width, depth, 2, first, rest) for width, depth, first, rest in rows]
    return {**_ENHANCED, "stages": stages, "stem_width": 32, "stem_stride": 2}


@register_model
def addressnet_20(pretrained: bool = False, **kwargs: Any) -> StagedNet:
    """AddressNet-20, for 32-pixel images."""
    return create("addressnet_20", pretrained, _addressnet_args(3), **kwargs)


@register_model
def addressnet_32(pretrained: bool = False, **kwargs: Any) -> StagedNet:
    """AddressNet-32, for 32-pixel images."""
    return create("addressnet_32", pretrained, _addressnet_args(5), **kwargs)


@register_model
def addressnet_44(pretrained: bool = False, **kwargs: Any) -> StagedNet:
    """AddressNet-44, for 32-pixel images."""
    return create("addressnet_44", pretrained, _addressnet_args(7), **kwargs)


@register_model
def enhanced_addressnet_20(pretrained: bool = False, **kwargs: Any) -> StagedNet:
    """Enhanced AddressNet-20, for 32-pixel images."""
    return create("enhanced_addressnet_20", pretrained, _enhanced_args(3), **kwargs)


@register_model
def enhanced_addressnet_32(pretrained: bool = False, **kwargs: Any) -> StagedNet:
    """Enhanced AddressNet-32, for 32-pixel images."""
    return create("enhanced_addressnet_32", pretrained, _enhanced_args(5), **kwargs)


@register_model
def enhanced_addressnet_44(pretrained: bool = False, **kwargs: Any) -> StagedNet:
    """Enhanced AddressNet-44, for 32-pixel images."""
    return create("enhanced_addressnet_44", pretrained, _enhanced_args(7), **kwargs)


@register_model
def enhanced_addressnet_a(pretrained: bool = False, **kwargs: Any) -> StagedNet:
    """Enhanced AddressNet-A, for ImageNet."""
    return create(
        "enhanced_addressnet_a", pretrained, _enhanced_imagenet_args(4, 5, 6, 4), **kwargs
    )


@register_model
def enhanced_addressnet_b(pretrained: bool = False, **kwargs: Any) -> StagedNet:
    """Enhanced AddressNet-B, a shallower A."""
    return create(
        "enhanced_addressnet_b", pretrained, _enhanced_imagenet_args(3, 4, 4, 3), **kwargs
    )


@register_model
def addressnet_32_shuffle(pretrained: bool = False, **kwargs: Any) -> StagedNet:
    """The paper's ablation of AddressNet-32, with channel shuffle."""
    model_args = {**_addressnet_args(5), "block": shuffle_block}
    return create("addressnet_32_shuffle", pretrained, model_args, **kwargs)


@register_model
def enhanced_addressnet_20_concat(pretrained: bool = False, **kwargs: Any) -> StagedNet:
    """The paper's ablation of Enhanced AddressNet-20, in which every shortcut concatenates."""
    stages = [row._replace(first_expansion=4, expansion=4) for row in _enhanced_args(3)["stages"]]
    model_args = {**_enhanced_args(3), "block": SlidingBlock, "stages": stages}
    return create("enhanced_addressnet_20_concat", pretrained, model_args, **kwargs)
