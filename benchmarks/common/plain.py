"""Plain-PyTorch AddressNets, written several ways, so that the baseline is the best of them."""

import copy

import torch
from torch import Tensor, nn

from lit_shift.functional.shift import shift_reference
from lit_shift.inference.sliced import SlicedShift
from lit_shift.models.blocks import AddressBlock


class ChannelsLastShift(SlicedShift):
    """One gather with a cached index, in channels-last order."""

    index: Tensor | None = None

    def forward(self, x: Tensor) -> Tensor:
        if self.index is None:  # for the size of the first call, which is the only one
            self.index = _channels_last_index(*x.shape[1:], self.moves, self.roll).to(x.device)
        index = self.index
        last = x.permute(0, 2, 3, 1)
        return last.flatten(1).gather(1, index.expand(len(x), -1)).view(last.shape).movedim(3, 1)


def _channels_last_index(
    channels: int, height: int, width: int, moves: tuple[int, ...], roll: int
) -> Tensor:
    places = torch.arange(channels * height * width).view(1, height, width, channels).movedim(3, 1)
    return shift_reference(places, list(moves), roll).movedim(1, 3).flatten(1)


class MatmulConv(nn.Module):
    """A grouped 1×1 convolution as a batched product, which spares oneDNN's layout changes."""

    def __init__(self, conv: nn.Conv2d) -> None:
        super().__init__()
        self.weight, self.groups, self.stride = conv.weight, conv.groups, conv.stride[0]

    def forward(self, x: Tensor) -> Tensor:
        if self.stride > 1:
            x = x[:, :, :: self.stride, :: self.stride]
        batch, _, height, width = x.shape
        weight = self.weight.view(self.groups, -1, self.weight.size(1)).repeat(batch, 1, 1)
        out = weight.bmm(x.reshape(batch * self.groups, -1, height * width))
        return out.view(batch, -1, height, width)


def plain_variants(model: nn.Module) -> dict[str, nn.Module]:
    """Copies of `model` with the same weights. Run them with LIT_SHIFT_BACKEND=reference."""
    rewrites = {
        "reference": (None, None),
        "sliced": (SlicedShift, None),
        "sliced, matmul": (SlicedShift, MatmulConv),
        "channels-last": (ChannelsLastShift, None),
    }
    variants = {}
    for name, (shift, conv) in rewrites.items():
        variants[name] = variant = copy.deepcopy(model)
        for block in [m for m in variant.modules() if isinstance(m, AddressBlock)]:
            if shift:
                block.shift = shift(block.shift)
            if conv:
                block.conv1, block.conv2 = conv(block.conv1), conv(block.conv2)
    variants["channels-last"].to(memory_format=torch.channels_last)
    return variants
