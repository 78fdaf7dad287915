"""Turns a folded network into the tables of ops/cuda/network/program.h, for any size of image."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from lit_shift import native
from lit_shift.compiler.folding import Block, Conv, FoldedNetwork, ShiftedRead, shifted
from lit_shift.compiler.program import CONV, COPY, STEM, Encoded, table

MID_REGION, COPY_REGION = 2, 3  # the blocks' results take turns in the first two regions
# As in program.h.
PITCH_STEP, QUAD, UNIT, CHUNK_BYTES, STEP_CHUNKS, STEM_COLUMNS = 8, 4, 16, 16, 4, 32


@dataclass
class MapSpec:
    """As in program.h. `max_move` grows as the map's readers are planned."""

    region: int
    first: int
    channels: int
    pitch: int
    level: int
    max_move: int = 0


class CudaProgram(NamedTuple):
    """The operands of `cuda_network` that follow `x`."""

    maps: Tensor
    steps: Tensor
    constants: Tensor


def fits_dtype(dtype: torch.dtype, network: FoldedNetwork) -> bool:
    """Whether no folded weight overflows this type."""
    convs = [conv for b in network.blocks for conv in (b.conv1, b.conv2, b.projection) if conv]
    return all(conv.weight.to(dtype).isfinite().all() for conv in convs)


class CudaPlanner:
    def __init__(self, dtype: torch.dtype, device: torch.device) -> None:
        self.kernels, self.device = native.kernels(device), device
        self.dtype, self.chunk = dtype, CHUNK_BYTES // dtype.itemsize
        self.maps: list[MapSpec] = []
        self.steps: list[Encoded] = []
        self.constants: list[Tensor] = []
        self.size = 0

    def plan(self, network: FoldedNetwork) -> CudaProgram:
        stem = network.stem
        x = self.new_map(0, len(stem.weight), stem.stride - 1)
        self.add_step(STEM, source=-1, target=x)
        taps = stem.weight.unflatten(1, (9, -1)).mT.flatten(1)
        rows = torch.cat([stem.bias[:, None], taps], 1).T
        self.add_constants(F.pad(rows, [0, -len(taps) % STEM_COLUMNS]))
        for block in network.blocks:
            x = self.block(x, block)
        maps = [self.kernels.encode_cuda_map(**asdict(spec)) for spec in self.maps]
        constants = torch.cat(self.constants).to(self.device)
        return CudaProgram(table(maps), table(self.steps), constants)

    def add_step(self, kind: int, **fields: int) -> None:
        """Its constants are those that are added next."""
        self.steps.append(self.kernels.encode_cuda_step(kind, offset=self.size, **fields))

    def add_reads(self, reads: Sequence[ShiftedRead], size: int) -> None:
        """Filled up with repeats, so that whatever is read has been written."""
        encode = self.kernels.encode_cuda_read
        rows = [encode(column=read.channel, dy=read.dy, dx=read.dx) for read in reads]
        self.add_constants(table(rows + rows[-1:] * (size - len(rows))))

    def add_constants(self, tensor: Tensor) -> None:
        words = tensor.flatten().contiguous().view(torch.int32)
        self.constants.append(F.pad(words, [0, -len(words) % (CHUNK_BYTES // 4)]))
        self.size += len(self.constants[-1])

    def new_map(self, region: int, columns: int, level: int, width: int | None = None) -> int:
        """Its channels are the last `width` of these columns."""
        width = min(width or columns, columns)
        pitch = columns + -columns % PITCH_STEP
        self.maps.append(MapSpec(region, columns - width, width, pitch, level))
        return len(self.maps) - 1

    def block(self, x: int, block: Block) -> int:
        source, given = x, self.maps[x]
        if block.conv1:
            source = self.new_map(MID_REGION, len(block.conv1.weight), given.level)
            self.conv(x, shifted(given.channels, [0, 0]), block.conv1, source)
        if block.copy:
            mid, source = source, self.new_map(COPY_REGION, len(block.copy), given.level)
            self.add_step(COPY, source=mid, target=source)
            self.add_reads(block.copy, self.maps[source].pitch)

        # A shortcut keeps its place within the aligned columns, so it brings a few idle ones along.
        idle = given.first % PITCH_STEP if block.shortcut else 0
        concat_columns = idle + given.channels if block.shortcut == "concat" else 0
        start, level = concat_columns or idle, given.level + block.conv2.stride - 1
        out = self.new_map(1 - given.region, start + len(block.conv2.weight), level, block.width)
        shortcut = {"shortcut": x, "shortcut_column": given.first - idle} if block.shortcut else {}
        if block.projection:
            branch = self.new_map(MID_REGION, block.width, level)
            self.conv(source, block.shift, block.conv2, branch)
            self.conv(x, shifted(given.channels, [0, 0]), block.projection, out, shortcut=branch)
        else:
            self.conv(source, block.shift, block.conv2, out, start, concat_columns, **shortcut)
        return out

    def conv(
        self,
        source: int,
        reads: Sequence[ShiftedRead],
        conv: Conv,
        target: int,
        start: int = 0,
        concat_columns: int = 0,
        **shortcut: int,
    ) -> None:
        """Its output begins at the column `start`. It fills the idle columns on both sides too."""
        x, each, depth = self.maps[source], len(conv.weight) // conv.groups, conv.weight.size(1)
        x.max_move = max(x.max_move, *(max(abs(read.dy), abs(read.dx)) for read in reads))
        starts = [start + group * each for group in range(conv.groups)]
        bounds = [concat_columns, *starts[1:], self.maps[target].pitch]
        bases = [bound - bound % QUAD for bound in bounds[:-1]]
        units = max(-((base - end) // UNIT) for base, end in zip(bases, bounds[1:], strict=True))
        gathers = [self.gather(x, reads[g * depth :][:depth]) for g in range(conv.groups)]
        depth_steps = max(-(-len(chunks) // STEP_CHUNKS) for chunks, _ in gathers)

        self.add_step(
            CONV,
            source=source,
            target=target,
            groups=conv.groups,
            depth_steps=depth_steps,
            units=units,
            concat_columns=concat_columns,
            relu=int(conv.relu),
            **shortcut,
        )
        self.add_constants(torch.tensor(bounds, dtype=torch.int32, device="cpu"))
        for group, (chunks, places) in enumerate(gathers):
            own = slice(group * each, (group + 1) * each)
            rows = slice(starts[group] - bases[group], starts[group] - bases[group] + each)
            bias = conv.bias.new_zeros(units * UNIT)
            weight = conv.weight.new_zeros(units * UNIT, depth_steps * STEP_CHUNKS * self.chunk)
            bias[rows] = conv.bias[own]
            weight[rows].index_add_(1, torch.tensor(places, device="cpu"), conv.weight[own])
            self.add_reads(chunks, depth_steps * STEP_CHUNKS)
            self.add_constants(bias)
            # In product k of a step, lane 4g + t holds words 2k and 2k + 1 of chunk t, for the
            # unit's columns 2g and 2g + 1.
            words = weight.to(self.dtype).view(torch.int32).view(units, 8, 2, depth_steps, 4, 2, 2)
            self.add_constants(words.permute(3, 0, 5, 1, 4, 6, 2))

    def gather(
        self, x: MapSpec, reads: Sequence[ShiftedRead]
    ) -> tuple[list[ShiftedRead], list[int]]:
        """The aligned chunks that hold these channels, and each channel's place among them."""
        chunks: dict[ShiftedRead, int] = {}
        places = []
        for channel, dy, dx in reads:
            within = (x.first + channel) % self.chunk
            number = chunks.setdefault(ShiftedRead(x.first + channel - within, dy, dx), len(chunks))
            places.append(number * self.chunk + within)
        return list(chunks), places
