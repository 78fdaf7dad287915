"""Reads a model as a list of blocks, with every batch-norm folded into its convolution."""

from collections.abc import Iterator
from typing import Any, Literal, NamedTuple, NoReturn

import torch
from timm.layers import DropPath
from timm.models import FeatureDictNet, FeatureListNet
from torch import Tensor, nn

from lit_shift._errors import InputError
from lit_shift.functional.moves import in_equal_slices
from lit_shift.models.addressnet import SlidingBlock
from lit_shift.models.blocks import AddressBlock, Chain, NoActivation, Stem
from lit_shift.models.fusion import is_unmodified
from lit_shift.models.layers import FeatureMapShift, Shift, ShiftConv2d
from lit_shift.models.shiftresnet import ShiftBlock
from lit_shift.models.staged import StagedNet


class Conv(NamedTuple):
    """`weight` is [out, in / groups]. The stem's columns are its taps, with the channels inside.

    Only a quantised one has the two scales, which quantization.py defines.
    """

    weight: Tensor
    bias: Tensor
    groups: int
    stride: int
    relu: bool = True  # which follows any added shortcut
    scale: Tensor | None = None
    residual_scale: Tensor | None = None

    @property
    def in_channels(self) -> int:
        return self.weight.size(1) * self.groups


class ShiftedRead(NamedTuple):
    """Where a channel comes from."""

    channel: int
    dy: int
    dx: int


class Block(NamedTuple):
    """conv2(shift(copy(conv1(x)))) with the shortcut, cut to its last channels.

    `projection(x)` is added last, after the ReLU of `conv2`, in place of a `shortcut`.
    """

    conv1: Conv | None
    copy: list[ShiftedRead] | None  # with zero padding
    shift: list[ShiftedRead]
    conv2: Conv
    shortcut: Literal["add", "concat"] | None
    width: int  # the channels that are kept
    zero_points: Tensor | None = None  # of a quantised `x`, with which its pooling pads
    projection: Conv | None = None


class FoldedNetwork(NamedTuple):
    stem: Conv
    blocks: list[Block]
    levels: tuple[int, ...] = ()  # of a backbone: how many blocks precede each map that it returns

    @property
    def width(self) -> int:
        """The last map's channels."""
        return self.blocks[-1].width if self.blocks else len(self.stem.weight)


def shifted(channels: int, moves: list[int], roll: int = 0) -> list[ShiftedRead]:
    slices = [c * (len(moves) // 2) // channels for c in range(channels)]
    return [
        ShiftedRead((c + roll) % channels, *moves[2 * s : 2 * s + 2]) for c, s in enumerate(slices)
    ]


def identity(channels: int) -> Conv:
    weight = torch.eye(channels, dtype=torch.float32, device="cpu")
    return Conv(weight, weight.new_zeros(channels), groups=1, stride=1, relu=False)


def _padded(shift: FeatureMapShift) -> list[ShiftedRead]:
    return shifted(sum(shift.widths), in_equal_slices(shift.moves, shift.widths))


def fold(model: nn.Module) -> FoldedNetwork:
    """The stem and the blocks, as they compute in eval mode."""
    kind = type(model)
    is_backbone = kind in (FeatureListNet, FeatureDictNet)
    if kind is not StagedNet and not (is_backbone and isinstance(getattr(model, "stem", 0), Stem)):
        raise InputError(
            "optimize_for_inference takes a model built on shifts, as timm.create_model "
            f"returns it, or a Classifier's `.model`; got {kind.__name__}"
        )
    if any(parameter.is_meta for parameter in model.parameters()):
        raise InputError("the model is on the meta device, so it has no weights")
    folder = _Folder(model)
    source = folder.expect(model, kind)
    stem = folder.expect(source.stem, Stem)
    folder.expect(stem.act, nn.ReLU)
    conv = folder.conv(stem.conv, stem.bn, 3, nn.Conv2d)
    if not is_backbone:
        return FoldedNetwork(conv, list(folder.blocks(source.stages)))
    blocks: list[Block] = []
    levels = []
    for name, part in source.items():
        blocks += [] if part is stem else folder.blocks(part)
        levels += [len(blocks)] * (name in source.return_layers)
    return FoldedNetwork(conv, blocks[: levels[-1]], tuple(levels))


class _Folder:
    def __init__(self, model: nn.Module) -> None:
        self.names = {module: name or "the model" for name, module in model.named_modules()}
        self.is_signed = False  # whether the last block's output may be negative

    def refuse(self, module: nn.Module, why: str) -> NoReturn:
        raise InputError(f"optimize_for_inference cannot run {self.names[module]}: {why}")

    def expect(self, module: nn.Module, *kinds: type[nn.Module]) -> Any:
        if type(module) not in kinds:
            wanted = " or ".join(kind.__name__ for kind in kinds)
            self.refuse(module, f"it is a {type(module).__name__}, where {wanted} is expected")
        if not is_unmodified(module, type(module)):
            self.refuse(module, "it is hooked or pruned; remove that first")
        return module

    def conv(self, conv: Any, norm: Any, size: int, *kinds: type[nn.Module]) -> Conv:
        self.expect(conv, *kinds)
        self.expect(norm, nn.BatchNorm2d, nn.SyncBatchNorm)
        shape = (conv.kernel_size, conv.padding, conv.dilation, conv.padding_mode)
        if shape != ((size, size), (size // 2,) * 2, (1, 1), "zeros") or conv.groups > 1 < size:
            self.refuse(conv, f"it is not a plain {size}×{size} convolution")
        if conv.stride not in ((1, 1), (2, 2)):
            self.refuse(conv, f"its stride is {conv.stride}, and must be 1 or 2")
        if norm.running_var is None:
            self.refuse(norm, "it has no running statistics")

        def value(tensor: Tensor | None, default: float = 0) -> Tensor:
            given = torch.tensor(default, device="cpu") if tensor is None else tensor.detach()
            return given.to("cpu", torch.float64)

        scale = value(norm.weight, 1) / (value(norm.running_var) + norm.eps).sqrt()
        bias = value(norm.bias) + scale * (value(conv.bias) - value(norm.running_mean))
        weight = value(conv.weight).movedim(1, 3).flatten(1) * scale[:, None]
        return Conv(weight.float(), bias.float(), conv.groups, conv.stride[0])

    def blocks(self, module: Any) -> Iterator[Block]:
        self.expect(module, AddressBlock, SlidingBlock, ShiftBlock, Chain, nn.Sequential)
        if isinstance(module, AddressBlock):
            yield self.address_block(module)
        elif isinstance(module, SlidingBlock):
            inner = self.address_block(self.expect(module.block, AddressBlock))
            yield inner._replace(width=module.width)
        elif isinstance(module, ShiftBlock):
            yield self.shift_block(module)
        elif len(module) == 3 and isinstance(module[0], ShiftConv2d):
            self.expect(module[2], nn.ReLU)
            conv = self.conv(module[0], module[1], 1, ShiftConv2d)
            shift = shifted(conv.in_channels, module[0].moves, module[0].roll)
            self.is_signed = False
            yield Block(None, None, shift, conv, None, len(conv.weight))
        else:
            for member in module:
                yield from self.blocks(member)

    def shift_block(self, block: Any) -> Block:
        conv1 = self.conv(block.conv1, block.bn1, 1, nn.Conv2d)
        conv2 = self.conv(block.conv2, block.bn2, 1, nn.Conv2d)
        for act in (block.act1, block.act2):
            self.expect(act, nn.ReLU)
        self.expect(block.drop_path, DropPath, nn.Identity)
        layers, projection = self.expect(block.shortcut, nn.Sequential), identity(conv1.in_channels)
        if len(layers) == 2:
            projection = self.conv(layers[0], layers[1], 1, nn.Conv2d)._replace(relu=False)
        if len(layers) not in (0, 2) or (conv1.stride, conv2.stride) != (1, projection.stride):
            self.refuse(block, "its shortcut or a stride has been changed")
        copy, self.is_signed = _padded(self.expect(block.shift, FeatureMapShift)), True
        shift = shifted(len(copy), [0, 0])
        return Block(conv1, copy, shift, conv2, None, len(conv2.weight), projection=projection)

    def address_block(self, block: Any) -> Block:
        conv1 = self.conv(block.conv1, block.bn1, 1, nn.Conv2d)
        between = self.expect(block.shift, Shift, FeatureMapShift, nn.ChannelShuffle)
        kinds = (nn.Conv2d,) if isinstance(between, Shift) else (nn.Conv2d, ShiftConv2d)
        conv2 = self.conv(block.conv2, block.bn2, 1, *kinds)
        self.expect(block.act1, nn.ReLU)
        relu = isinstance(self.expect(block.act2, nn.ReLU, NoActivation), nn.ReLU)
        if relu and block.concat and self.is_signed:
            self.refuse(block, "it widens and ends in a ReLU, after a block that ends in none")
        conv2, self.is_signed = conv2._replace(relu=relu), not relu
        self.expect(block.drop_path, DropPath, nn.Identity)
        if (conv1.stride, conv2.stride) != (1, block.stride) or not block.has_unmodified_shortcut():
            self.refuse(block, "its shortcut or a stride has been changed")

        mid, copy = len(conv1.weight), None
        if isinstance(between, FeatureMapShift):
            copy = _padded(between)
        elif isinstance(between, nn.ChannelShuffle):
            each = between.groups
            copy = [ShiftedRead(c % each * (mid // each) + c // each, 0, 0) for c in range(mid)]
        mover = between if copy is None else block.conv2
        shift = shifted(mid, getattr(mover, "moves", [0, 0]), getattr(mover, "roll", 0))
        width = len(conv2.weight) + block.concat * conv1.in_channels
        return Block(conv1, copy, shift, conv2, "concat" if block.concat else "add", width)
