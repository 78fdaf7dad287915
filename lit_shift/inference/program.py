"""Turns folded blocks into the tables of ops/cpu/network/program.h, for any size of image."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from lit_shift.inference.folding import Block, Conv, Read, shifted
from lit_shift.inference.packing import Layer, Packer

STEM, CONV, COPY = range(3)
REGIONS = 4


class Map(NamedTuple):
    """Channels [first, first + channels) of a region."""

    region: int
    first: int
    channels: int


def fits_pairs(stem: Conv, blocks: Sequence[Block]) -> bool:
    """Whether no word of two channels would have two writers. Copies move single channels."""
    sizes = [len(stem.weight), *(block.width for block in blocks)]
    sizes += [len(block.second.weight) // block.second.groups for block in blocks]
    return all(size % 2 == 0 for size in sizes) and all(block.copy is None for block in blocks)


def _runs(reads: Sequence[Read], group: int) -> Iterator[tuple[int, int]]:
    """The stretches that read consecutive channels of one group, with one move."""
    begin = 0
    for end, read in enumerate(reads[1:], 1):
        if read._replace(channel=read.channel - 1) != reads[end - 1] or read.channel % group == 0:
            yield begin, end
            begin = end
    yield begin, len(reads)


class Planner:
    """`per_word` is 1 for float32, and 2 for bfloat16."""

    def __init__(self, per_word: int) -> None:
        self.per_word, self.packer = per_word, Packer()
        self.steps: list[tuple[int, ...]] = []
        self.parts: list[tuple[int, ...]] = []
        self.runs: list[tuple[int, ...]] = []

    def plan(self, stem: Conv, blocks: Sequence[Block]) -> list[Tensor]:
        self.parts.append((*self.packer.add(0, stem.weight, stem.bias, 1), 0, 0))
        self.steps.append((STEM, 0, 0, stem.stride, 0, 1, -1, 0, 0))
        x = Map(0, 0, len(stem.weight))
        for block in blocks:
            x = self.block(x, block)
        result = [(x.region, x.first // self.per_word, x.channels // self.per_word)]
        tables = zip((self.steps, self.parts, self.runs, result), (9, 6, 14, 3), strict=True)
        made = [torch.tensor(t, dtype=torch.int64, device="cpu").view(-1, n) for t, n in tables]
        return [*made, self.packer.weights()]

    def block(self, x: Map, block: Block) -> Map:
        source, first, second = x, block.first, block.second
        free = [region for region in range(REGIONS) if region != x.region]
        if first and block.copy:
            mid = Map(free.pop(), 0, len(first.weight))
            self.conv(x, None, shifted(x.channels, [0, 0]), first, mid)
            source, first = mid._replace(region=free.pop()), None
            self.copy(mid, block.copy, source, second.groups)

        out, shortcut = Map(free[0], 0, len(second.weight)), (-1, 0, 0)
        if block.shortcut == "add":
            shortcut = (x.region, x.first // self.per_word, 0)
        elif block.shortcut == "join" and second.stride == 1:  # shortcut shift
            out = Map(x.region, x.first + x.channels, out.channels)
        elif block.shortcut == "join":
            out = out._replace(first=x.channels)
            shortcut = (x.region, x.first // self.per_word, x.channels // self.per_word)
        self.conv(source, first, block.shift, second, out, shortcut)
        return Map(out.region, out.first + out.channels - block.width, block.width)

    def copy(self, x: Map, reads: Sequence[Read], out: Map, groups: int) -> None:
        each = len(reads) // groups
        self.steps.append((COPY, x.region, out.region, 1, len(self.parts), groups, -1, 0, 0))
        for start in range(0, len(reads), each):
            own, first_run = reads[start : start + each], len(self.runs)
            for begin, end in _runs(own, x.channels):
                rows = Layer(x.first + own[begin].channel, end - begin)
                self.runs.append((*rows, *own[begin][1:], *Layer(), *Layer()))
            rows = Layer(out.first + start, each)
            self.parts.append((*rows, first_run, len(self.runs) - first_run))

    def conv(
        self,
        x: Map,
        first: Conv | None,
        reads: Sequence[Read],
        second: Conv,
        out: Map,
        shortcut: tuple[int, int, int] = (-1, 0, 0),
    ) -> None:
        groups = second.groups
        step = (CONV, x.region, out.region, second.stride, len(self.parts), groups, *shortcut)
        self.steps.append(step)
        depth, source_group = second.weight.size(1), len(reads) // (first.groups if first else 1)
        layers = zip(second.weight.chunk(groups), second.bias.chunk(groups), strict=True)
        for group, (weight, bias) in enumerate(layers):
            own, columns, first_run = reads[group * depth :][:depth], [], len(self.runs)
            for begin, end in _runs(own, source_group):
                padding = self.run(x, first, own[begin], end - begin, len(reads))
                columns.append(F.pad(weight[:, begin:end], padding))
            row = (out.first + group * len(weight)) // self.per_word
            layer = self.packer.add(row, torch.cat(columns, 1), bias, self.per_word)
            self.parts.append((*layer, first_run, len(self.runs) - first_run))

    def run(self, x: Map, first: Conv | None, read: Read, count: int, total: int) -> list[int]:
        """Returns how many idle channels fill up its words, before and after."""
        begin, end = read.channel, read.channel + count
        forward = (read.dy, read.dx) > (0, 0)
        if first:  # the idle channel stays clear of the end at which spills come in
            padding = [count % self.per_word, 0][:: 1 if forward else -1]
            layer = self.layer(x, first, begin, end, padding)
        else:
            padding = [begin % self.per_word, end % self.per_word]
            begin, end = begin - padding[0], end + padding[1]
            layer = Layer((x.first + begin) // self.per_word, (end - begin) // self.per_word)
        beyond = (end, end + 1) if forward else (begin - 1, begin - 2)
        incoming = [self.incoming(x, first, channel % total) for channel in beyond]
        self.runs.append((*layer, read.dy, read.dx, *incoming[0], *incoming[1]))
        return padding

    def layer(self, x: Map, conv: Conv, begin: int, end: int, padding: list[int]) -> Layer:
        start = begin // (len(conv.weight) // conv.groups) * conv.weight.size(1)
        weight = F.pad(conv.weight[begin:end], [0, 0, *padding])
        return self.reading(x.first + start, weight, F.pad(conv.bias[begin:end], padding))

    def incoming(self, x: Map, conv: Conv | None, channel: int) -> Layer:
        """One channel, in every place of a word."""
        if conv:
            start = channel // (len(conv.weight) // conv.groups) * conv.weight.size(1)
            weight, bias = conv.weight[channel], conv.bias[channel]
        else:  # maps are never negative, so the ReLU changes nothing
            start, weight, bias = channel, torch.ones(1, device="cpu"), torch.zeros(1, device="cpu")
        copies = self.per_word
        return self.reading(x.first + start, weight.repeat(copies, 1), bias.repeat(copies))

    def reading(self, channel: int, weight: Tensor, bias: Tensor) -> Layer:
        """A layer on the channels from this one on, widened to whole words."""
        padding = [channel % self.per_word, (channel + weight.size(1)) % self.per_word]
        row = channel // self.per_word
        return self.packer.add(row, F.pad(weight, padding), bias, self.per_word)
