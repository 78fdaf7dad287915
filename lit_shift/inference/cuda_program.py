"""Turns folded blocks into the tables of ops/cuda/network/program.h, for any size of image."""

from collections.abc import Sequence
from dataclasses import astuple, dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from lit_shift.inference.folding import Block, Conv, Read, shifted

STEM, CONV, COPY = range(3)
MIDDLE, COPIED = 2, 3  # regions; the blocks' results take turns in the first two
PITCH_STEP, QUAD, UNIT, CHUNK_BYTES, STEP_CHUNKS, STEM_COLUMNS = 8, 4, 16, 16, 4, 32


@dataclass
class Map:
    """`MapSpec` in program.h."""

    region: int
    first: int
    channels: int
    pitch: int
    level: int
    reach: int = 0


class Step(NamedTuple):
    """As in program.h."""

    kind: int
    source: int
    target: int
    offset: int
    groups: int = 0
    steps: int = 0
    units: int = 0
    shortcut: int = -1
    shortcut_column: int = 0
    joined: int = 0


class Program(NamedTuple):
    maps: Tensor
    steps: Tensor
    constants: Tensor


def fits(dtype: torch.dtype, blocks: Sequence[Block]) -> bool:
    """Whether no folded weight overflows this type."""
    convs = [conv for block in blocks for conv in (block.first, block.second) if conv]
    return all(conv.weight.to(dtype).isfinite().all() for conv in convs)


def _round_up(size: int, step: int) -> int:
    return size + -size % step


def _read_table(reads: Sequence[Read], size: int) -> Tensor:
    """Filled up with repeats, so that whatever is read has been written."""
    rows = [*reads] + [reads[-1]] * (size - len(reads))
    table = torch.tensor(rows, dtype=torch.int32, device="cpu")
    return torch.cat([table[:, :1], table[:, 1:].short().contiguous().view(torch.int32)], 1)


class CudaPlanner:
    def __init__(self, dtype: torch.dtype) -> None:
        self.dtype, self.chunk = dtype, CHUNK_BYTES // dtype.itemsize
        self.maps: list[Map] = []
        self.steps: list[Step] = []
        self.constants: list[Tensor] = []
        self.size = 0

    def plan(self, stem: Conv, blocks: Sequence[Block], device: torch.device) -> Program:
        x = self.new_map(0, len(stem.weight), stem.stride - 1)
        self.steps.append(Step(STEM, -1, x, self.size))
        taps = stem.weight.unflatten(1, (9, -1)).mT.flatten(1)
        rows = torch.cat([stem.bias[:, None], taps], 1).T
        self.add(F.pad(rows, [0, -len(taps) % STEM_COLUMNS]))
        for block in blocks:
            x = self.block(x, block)
        tables = ([astuple(each) for each in self.maps], self.steps)
        maps, steps = (torch.tensor(table, dtype=torch.int64, device="cpu") for table in tables)
        return Program(maps, steps, torch.cat(self.constants).to(device))

    def add(self, tensor: Tensor) -> None:
        words = tensor.flatten().contiguous().view(torch.int32)
        self.constants.append(F.pad(words, [0, -len(words) % (CHUNK_BYTES // 4)]))
        self.size += len(self.constants[-1])

    def new_map(self, region: int, columns: int, level: int, width: int | None = None) -> int:
        """Its channels are the last `width` of these columns."""
        width = min(width or columns, columns)
        pitch = _round_up(columns, PITCH_STEP)
        self.maps.append(Map(region, columns - width, width, pitch, level))
        return len(self.maps) - 1

    def block(self, x: int, block: Block) -> int:
        source, given = x, self.maps[x]
        if block.first:
            source = self.new_map(MIDDLE, len(block.first.weight), given.level)
            self.conv(x, shifted(given.channels, [0, 0]), block.first, source)
        if block.copy:
            middle, source = source, self.new_map(COPIED, len(block.copy), given.level)
            self.steps.append(Step(COPY, middle, source, self.size))
            self.add(_read_table(block.copy, self.maps[source].pitch))

        # A shortcut keeps its place within the aligned columns, so it brings a few idle ones along.
        idle = given.first % PITCH_STEP if block.shortcut else 0
        joined = idle + given.channels if block.shortcut == "join" else 0
        start, level = joined or idle, given.level + block.second.stride - 1
        out = self.new_map(1 - given.region, start + len(block.second.weight), level, block.width)
        shortcut = (x, given.first - idle, joined) if block.shortcut else (-1, 0, 0)
        self.conv(source, block.shift, block.second, out, start, shortcut)
        return out

    def conv(
        self,
        source: int,
        reads: Sequence[Read],
        conv: Conv,
        target: int,
        start: int = 0,
        shortcut: tuple[int, int, int] = (-1, 0, 0),
    ) -> None:
        """Its output begins at the column `start`. It fills the idle columns on both sides too."""
        x, each, depth = self.maps[source], len(conv.weight) // conv.groups, conv.weight.size(1)
        x.reach = max(x.reach, *(max(abs(read.dy), abs(read.dx)) for read in reads))
        starts = [start + group * each for group in range(conv.groups)]
        bounds = [shortcut[2], *starts[1:], self.maps[target].pitch]
        bases = [bound - bound % QUAD for bound in bounds[:-1]]
        units = max(-((base - end) // UNIT) for base, end in zip(bases, bounds[1:], strict=True))
        gathers = [self.gather(x, reads[g * depth :][:depth]) for g in range(conv.groups)]
        steps = max(-(-len(chunks) // STEP_CHUNKS) for chunks, _ in gathers)

        sizes = (conv.groups, steps, units)
        self.steps.append(Step(CONV, source, target, self.size, *sizes, *shortcut))
        self.add(torch.tensor(bounds, dtype=torch.int32, device="cpu"))
        for group, (chunks, places) in enumerate(gathers):
            own = slice(group * each, (group + 1) * each)
            rows = slice(starts[group] - bases[group], starts[group] - bases[group] + each)
            bias = conv.bias.new_zeros(units * UNIT)
            weight = conv.weight.new_zeros(units * UNIT, steps * STEP_CHUNKS * self.chunk)
            bias[rows] = conv.bias[own]
            weight[rows].index_add_(1, torch.tensor(places, device="cpu"), conv.weight[own])
            self.add(_read_table(chunks, steps * STEP_CHUNKS))
            self.add(bias)
            # In product k of a step, lane 4g + t holds words 2k and 2k + 1 of chunk t, for the
            # unit's columns 2g and 2g + 1.
            words = weight.to(self.dtype).view(torch.int32).view(units, 8, 2, steps, 4, 2, 2)
            self.add(words.permute(3, 0, 5, 1, 4, 6, 2))

    def gather(self, x: Map, reads: Sequence[Read]) -> tuple[list[Read], list[int]]:
        """The aligned chunks that hold these channels, and each channel's place among them."""
        chunks: dict[Read, int] = {}
        places = []
        for channel, dy, dx in reads:
            within = (x.first + channel) % self.chunk
            number = chunks.setdefault(Read(x.first + channel - within, dy, dx), len(chunks))
            places.append(number * self.chunk + within)
        return list(chunks), places
