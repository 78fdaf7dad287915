"""A folded network in plain PyTorch, which calibration and the int8 reference both run."""

import torch
import torch.nn.functional as F
from torch import Tensor

from lit_shift.compiler.folding import Block, Conv, FoldedNetwork, ShiftedRead


class FoldedReference:
    """Computes in the type of its input. A subclass changes what becomes of the sums."""

    def last_map(self, network: FoldedNetwork, images: Tensor) -> Tensor:
        x = self.conv(network.stem._replace(stride=1), self.taps(images, network.stem.stride))
        for block in network.blocks:
            mid = self.conv(block.conv1, x) if block.conv1 else x
            mid = _copied(mid, block.copy) if block.copy else mid
            residual = x if block.shortcut == "add" else None
            out = self.conv(block.conv2, _shifted(mid, block.shift), residual)
            if block.projection:
                out = self.conv(block.projection, x, out)
            if block.shortcut == "concat":
                out = torch.cat([x if block.conv2.stride == 1 else self.pool(block, x), out], 1)
            x = out[:, -block.width :]
        return x

    def taps(self, images: Tensor, stride: int) -> Tensor:
        """The stem's input, in the order of its columns."""
        windows = F.pad(images, [1] * 4).unfold(2, 3, stride).unfold(3, 3, stride)
        return windows.permute(0, 4, 5, 1, 2, 3).flatten(1, 3)

    def conv(self, conv: Conv, x: Tensor, residual: Tensor | None = None) -> Tensor:
        x = x[:, :, :: conv.stride, :: conv.stride]
        weight = conv.weight.to(x.dtype).unflatten(0, (conv.groups, -1))
        sums = (weight @ x.flatten(2).unflatten(1, (conv.groups, -1))).flatten(1, 2)
        return self.activate(conv, (sums + conv.bias[:, None]).unflatten(2, x.shape[2:]), residual)

    def activate(self, conv: Conv, sums: Tensor, residual: Tensor | None) -> Tensor:
        out = sums if residual is None else sums + residual
        return out.relu() if conv.relu else out

    def pool(self, block: Block, x: Tensor) -> Tensor:
        return F.avg_pool2d(x, 3, 2, 1)


def _shifted(x: Tensor, reads: list[ShiftedRead]) -> Tensor:
    """Address shift, which runs on from one plane into the next."""
    height, width = x.shape[2:]
    starts = [(channel * height + dy) * width + dx for channel, dy, dx in reads]
    pixels = torch.arange(height * width, device=x.device)
    index = (pixels.new_tensor(starts)[:, None] + pixels) % x[0].numel()
    return x.flatten(1).index_select(1, index.flatten()).view(x.shape)


def _copied(x: Tensor, reads: list[ShiftedRead]) -> Tensor:
    padded, (height, width) = F.pad(x, [1] * 4), x.shape[2:]
    return torch.stack(
        [padded[:, c, 1 + dy :, 1 + dx :][:, :height, :width] for c, dy, dx in reads], 1
    )
