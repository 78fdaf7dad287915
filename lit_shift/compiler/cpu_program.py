"""Turns a folded network into the tables of ops/cpu/network/program.h, for any size of image.

A map is rows of 32-bit words. A word holds one float32 channel, two in bfloat16 or four in uint8.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from lit_shift import native
from lit_shift.compiler.folding import Block, Conv, FoldedNetwork, ShiftedRead, shifted
from lit_shift.compiler.program import CONV, COPY, REGIONS, STEM, Encoded, table
from lit_shift.compiler.quantization import QuantizedNetwork

# As in ops/cpu/micro/network.h and ops/cpu/lines.h.
PACKED_CHANNELS, INT8_PACKED_CHANNELS, LINE_WORDS = 6, 4, 16


class CpuProgram(NamedTuple):
    """The operands of `cpu_network` that follow `x`."""

    steps: Tensor
    groups: Tensor
    runs: Tensor
    packed_weights: Tensor
    result_region: int
    result_row: int
    result_channels: int
    result_zero_points: int
    channels_per_word: int


class ChannelRange(NamedTuple):
    """Channels [first, first + channels) of a region."""

    region: int
    first: int
    channels: int


def fits_bfloat16(network: FoldedNetwork) -> bool:
    """Whether no word of two channels would have two writers. Copies move single channels."""
    stem, blocks = network.stem, network.blocks
    sizes = [len(stem.weight), *(block.width for block in blocks)]
    sizes += [len(block.conv2.weight) // block.conv2.groups for block in blocks]
    return all(size % 2 == 0 for size in sizes) and all(block.copy is None for block in blocks)


def _runs(reads: Sequence[ShiftedRead], group: int) -> Iterator[tuple[int, int]]:
    """The ranges that read consecutive channels of one group, with one move."""
    begin = 0
    for end, read in enumerate(reads[1:], 1):
        if read._replace(channel=read.channel - 1) != reads[end - 1] or read.channel % group == 0:
            yield begin, end
            begin = end
    yield begin, len(reads)


def _headers(conv: Conv) -> Tensor:
    """The words that precede each output channel's weights."""
    columns = [each for each in (conv.bias, conv.scale, conv.residual_scale) if each is not None]
    return torch.stack([column.view(torch.int32) for column in columns], 1)


def int8_program(quantized: QuantizedNetwork) -> CpuProgram:
    """Its packed weights start with `Int8Scales` of ops/cpu/network/program.h."""
    network, input_scale, zero_point, result, _ = quantized
    planner = CpuPlanner(torch.int8)
    planner.store(torch.cat([result.step.new_tensor([input_scale, zero_point]), result.step]))
    zero_points = planner.store_zero_points(result.zero_point)
    program = planner.plan(network)
    return program._replace(result_channels=len(result.step), result_zero_points=zero_points)


class CpuPlanner:
    def __init__(self, dtype: torch.dtype) -> None:
        self.kernels, self.dtype = native.kernels(), dtype
        self.per_word = 4 // dtype.itemsize  # channels
        self.panel = INT8_PACKED_CHANNELS if dtype == torch.int8 else PACKED_CHANNELS
        self.steps: list[Encoded] = []
        self.groups: list[Encoded] = []
        self.runs: list[Encoded] = []
        self.packed: list[Tensor] = []
        self.packed_size = 0
        # The last step, the region and the row of the stem's output, and of each block's.
        self.outputs: list[tuple[int, int, int]] = []

    def plan(self, network: FoldedNetwork) -> CpuProgram:
        stem = network.stem
        self.add_step(STEM, source=0, target=0, stride=stem.stride, groups=1)
        if self.dtype == torch.int8:
            self.add_group(self.pack_from(0, stem.weight, _headers(stem)), first_run=0)
        else:  # the image stays float32
            self.add_group(self.pack(0, stem.weight, _headers(stem)), first_run=0)
        x = ChannelRange(0, 0, len(stem.weight))
        self.outputs.append((0, 0, 0))
        for block in network.blocks:
            x = self.block(x, block)
            self.outputs.append((len(self.steps) - 1, x.region, x.first // self.per_word))
        return CpuProgram(
            steps=table(self.steps),
            groups=table(self.groups),
            runs=table(self.runs),
            packed_weights=F.pad(torch.cat(self.packed), [0, LINE_WORDS]).view(torch.float32),
            result_region=x.region,
            result_row=x.first // self.per_word,
            result_channels=x.channels,
            result_zero_points=-1,
            channels_per_word=self.per_word,
        )

    def add_step(self, kind: int, **fields: int) -> None:
        """Its groups are those that are added next."""
        step = self.kernels.encode_cpu_step(kind, first_group=len(self.groups), **fields)
        self.steps.append(step)

    def add_group(self, conv: Encoded, first_run: int) -> None:
        """Its runs are those that were added last."""
        runs = len(self.runs) - first_run
        self.groups.append(self.kernels.encode_cpu_group(conv, first_run=first_run, runs=runs))

    def block(self, x: ChannelRange, block: Block) -> ChannelRange:
        source, conv1, conv2 = x, block.conv1, block.conv2
        free = [region for region in range(REGIONS) if region != x.region]
        if conv1 and block.copy:
            mid = ChannelRange(free.pop(), 0, len(conv1.weight))
            self.conv(x, None, shifted(x.channels, [0, 0]), conv1, mid)
            source, conv1 = mid._replace(region=free.pop()), None
            self.copy(mid, block.copy, source, conv2.groups)

        out, shortcut = ChannelRange(free[0], 0, len(conv2.weight)), {}
        from_x = {"shortcut": x.region, "shortcut_row": x.first // self.per_word}
        if block.shortcut == "add":
            shortcut = from_x
        elif block.shortcut == "concat" and conv2.stride == 1:  # shortcut shift
            out = ChannelRange(x.region, x.first + x.channels, out.channels)
        elif block.shortcut == "concat":
            out = out._replace(first=x.channels)
            shortcut = {**from_x, "pooled_rows": x.channels // self.per_word}
            shortcut["zero_points"] = self.store_zero_points(block.zero_points)
        self.conv(source, conv1, block.shift, conv2, out, **shortcut)
        if block.projection:
            branch, out = out, out._replace(region=max({*range(REGIONS)} - {x.region, out.region}))
            reads = shifted(x.channels, [0, 0])
            self.conv(x, None, reads, block.projection, out, shortcut=branch.region)
        return ChannelRange(out.region, out.first + out.channels - block.width, block.width)

    def copy(
        self, x: ChannelRange, reads: Sequence[ShiftedRead], out: ChannelRange, groups: int
    ) -> None:
        each, unused = len(reads) // groups, self.kernels.encode_cpu_conv()
        self.add_step(COPY, source=x.region, target=out.region, stride=1, groups=groups)
        for start in range(0, len(reads), each):
            own, first_run = reads[start : start + each], len(self.runs)
            for begin, end in _runs(own, x.channels):
                channel, dy, dx = own[begin]
                rows = self.plain_rows(x.first + channel, end - begin)
                self.runs.append(self.kernels.encode_cpu_run(rows, dy, dx, unused, unused))
            self.add_group(self.plain_rows(out.first + start, each), first_run)

    def conv(
        self,
        x: ChannelRange,
        conv1: Conv | None,
        reads: Sequence[ShiftedRead],
        conv2: Conv,
        out: ChannelRange,
        **shortcut: int,
    ) -> None:
        """One step: `conv2` on these reads of `conv1(x)`, or of `x` itself."""
        groups, stride = conv2.groups, conv2.stride
        fields = {"stride": stride, "groups": groups, "relu": int(conv2.relu), **shortcut}
        self.add_step(CONV, source=x.region, target=out.region, **fields)
        depth, source_group = conv2.weight.size(1), len(reads) // (conv1.groups if conv1 else 1)
        layers = zip(conv2.weight.chunk(groups), _headers(conv2).chunk(groups), strict=True)
        for group, (weight, headers) in enumerate(layers):
            own, columns, first_run = reads[group * depth :][:depth], [], len(self.runs)
            for begin, end in _runs(own, source_group):
                padding = self.add_run(x, conv1, own[begin], end - begin, len(reads))
                columns.append(F.pad(weight[:, begin:end], padding))
            row = (out.first + group * len(weight)) // self.per_word
            self.add_group(self.pack(row, self.as_words(torch.cat(columns, 1)), headers), first_run)

    def add_run(
        self, x: ChannelRange, conv1: Conv | None, read: ShiftedRead, count: int, total: int
    ) -> list[int]:
        """Returns how many idle channels fill up its words, before and after."""
        begin, end = read.channel, read.channel + count
        forward = (read.dy, read.dx) > (0, 0)
        if conv1:  # they stay clear of the end at which spills come in
            padding = [-count % self.per_word, 0][:: 1 if forward else -1]
            conv = self.conv_channels(x, conv1, begin, end, padding)
        else:
            padding = [begin % self.per_word, -end % self.per_word]
            begin, end = begin - padding[0], end + padding[1]
            conv = self.plain_rows(x.first + begin, end - begin)
        beyond = (end, end + 1) if forward else (begin - 1, begin - 2)
        incoming1, incoming2 = (self.incoming(x, conv1, channel % total) for channel in beyond)
        self.runs.append(self.kernels.encode_cpu_run(conv, read.dy, read.dx, incoming1, incoming2))
        return padding

    def plain_rows(self, first: int, count: int) -> Encoded:
        """These channels, in whole words. A convolution without outputs stands for its input."""
        return self.kernels.encode_cpu_conv(
            row=first // self.per_word, depth=count // self.per_word
        )

    def conv_channels(
        self, x: ChannelRange, conv: Conv, begin: int, end: int, padding: list[int]
    ) -> Encoded:
        """Output channels [begin, end), which lie in one group."""
        start = begin // (len(conv.weight) // conv.groups) * conv.weight.size(1)
        weight, headers = (
            F.pad(t[begin:end], [0, 0, *padding]) for t in (conv.weight, _headers(conv))
        )
        return self.pack_from(x.first + start, weight, headers)

    def incoming(self, x: ChannelRange, conv: Conv | None, channel: int) -> Encoded:
        """One channel, in every place of a word."""
        if conv:
            start = channel // (len(conv.weight) // conv.groups) * conv.weight.size(1)
            weight, headers = conv.weight[channel], _headers(conv)[channel]
        else:
            start, weight = channel, torch.ones(1, device="cpu")
            header = [0, 1, 0] if self.dtype == torch.int8 else [0]
            headers = weight.new_tensor(header).view(torch.int32)
        copies = self.per_word, 1
        return self.pack_from(x.first + start, weight.repeat(copies), headers.repeat(copies))

    def pack_from(self, channel: int, weight: Tensor, headers: Tensor) -> Encoded:
        """A convolution of the channels from this one on, padded to whole words."""
        padding = [channel % self.per_word, -(channel + weight.size(1)) % self.per_word]
        return self.pack(channel // self.per_word, self.as_words(F.pad(weight, padding)), headers)

    def as_words(self, weight: Tensor) -> Tensor:
        return weight.to(self.dtype).flatten().view(torch.int32).view(len(weight), -1)

    def pack(self, row: int, words: Tensor, headers: Tensor) -> Encoded:
        """Stores [channels, depth] words of weights in the layout of `PackedGemmArgs`."""
        bits = torch.cat([headers, words.view(torch.int32)], 1)
        bits = F.pad(bits, [0, 0, 0, -len(bits) % self.panel])
        offset = self.store(bits.unflatten(0, (-1, self.panel)).mT.flatten())
        channels, depth = words.shape
        return self.kernels.encode_cpu_conv(row=row, depth=depth, channels=channels, offset=offset)

    def store_zero_points(self, zero_points: Tensor | None) -> int:
        """As bytes. Returns their offset, or -1 if all are zero."""
        if zero_points is None or not zero_points.any():
            return -1
        return self.store(F.pad(zero_points, [0, -len(zero_points) % 4]).to(torch.uint8))

    def store(self, words: Tensor) -> int:
        """Appends them to the packed weights, and returns their offset."""
        self.packed.append(words.view(torch.int32))
        self.packed_size += len(self.packed[-1])
        return self.packed_size - len(self.packed[-1])
