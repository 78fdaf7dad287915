"""Rewrites a folded network so that the CPU's int8 kernels can run it.

Their maps hold four channels in a word, and a word has one writer. So maps get idle channels, a
convolution whose groups would share a word becomes dense, and a channel shuffle becomes the order
of a convolution's outputs. The network computes what it did, followed by up to three idle channels.
"""

import itertools
from typing import NamedTuple

import torch

from lit_shift._errors import InputError
from lit_shift.compiler.folding import Block, Conv, FoldedNetwork, ShiftedRead, identity, shifted

WORD = 4  # channels


class _Places(NamedTuple):
    """Where the model's channels lie among the `size` channels of a map."""

    used: list[int]
    size: int

    @staticmethod
    def first(channels: int, multiple: int = WORD) -> "_Places":
        return _Places(list(range(channels)), channels + -channels % multiple)

    @property
    def is_full(self) -> bool:
        return len(self.used) == self.size


def align(network: FoldedNetwork) -> FoldedNetwork:
    stem, x = network.stem, _Places.first(len(network.stem.weight))
    stem, blocks, joined = _place(stem, _Places.first(stem.in_channels, 1), x), [], False
    for block in network.blocks:
        # Address shift moves values between channels, and a joined map's parts differ in scale.
        if block.conv1 is None and (joined or not x.is_full):
            block = block._replace(conv1=identity(len(x.used)))
        block, x = _align_block(block, x)
        blocks.append(block)
        joined = block.shortcut == "concat"
    if x.used[-1] >= len(x.used):
        out = _Places.first(len(x.used))
        select = _place(identity(len(x.used)), x, out)
        blocks.append(Block(None, None, shifted(x.size, [0, 0]), select, None, out.size))
    return FoldedNetwork(stem, blocks)


def _align_block(block: Block, x: _Places) -> tuple[Block, _Places]:
    conv1, copy, shift, conv2 = block.conv1, block.copy, block.shift, block.conv2
    mid = _Places.first(len(shift), 1)
    if conv1 and copy and not any(read.dy or read.dx for read in copy):
        order, dense = [read.channel for read in copy], _dense(conv1)
        conv1, copy = dense._replace(weight=dense.weight[order], bias=dense.bias[order]), None
    elif conv1 and copy:
        copy, mid = _align_copy(copy, conv2.groups)
        if not mid.is_full and shift != shifted(len(shift), [0, 0]):
            raise InputError(
                "int8 can follow feature-map shift with address shift only if each direction of "
                f"the former has a multiple of {WORD} channels"
            )
        shift = shift if mid.is_full else shifted(mid.size, [0, 0])
    # The middle is written as a map only if it is then copied.
    conv1 = conv1 and _place(conv1, x, mid, WORD if copy else 1)
    branch = out = x if block.shortcut == "add" else _Places.first(len(conv2.weight))
    if block.shortcut == "concat":
        kept = (x.used + [x.size + place for place in branch.used])[-block.width :]
        cut = kept[0] // WORD * WORD
        out = _Places([place - cut for place in kept], x.size + branch.size - cut)
    aligned = Block(conv1, copy, shift, _place(conv2, mid, branch), block.shortcut, out.size)
    return aligned._replace(projection=block.projection and _place(block.projection, x, out)), out


def _align_copy(copy: list[ShiftedRead], groups: int) -> tuple[list[ShiftedRead], _Places]:
    """Feature-map shift, with whole words for each move within each group."""
    reads: list[ShiftedRead] = []
    used: list[int] = []
    each = len(copy) // groups
    for (_, dy, dx), run in itertools.groupby(copy, lambda r: (r.channel // each, r.dy, r.dx)):
        own, start = _Places.first(len(list(run))), len(reads)
        used += [start + place for place in own.used]
        reads += [ShiftedRead(start + place, dy, dx) for place in range(own.size)]
    return reads, _Places(used, len(reads))


def _dense(conv: Conv) -> Conv:
    return conv._replace(weight=torch.block_diag(*conv.weight.chunk(conv.groups)), groups=1)


def _place(conv: Conv, x: _Places, out: _Places, multiple: int = WORD) -> Conv:
    """The convolution between these maps. Each of its groups writes a `multiple` of channels."""
    if x.is_full and out.is_full and out.size // conv.groups % multiple == 0:
        return conv
    dense = _dense(conv)
    rows, bias = dense.weight.new_zeros(out.size, len(x.used)), dense.bias.new_zeros(out.size)
    rows[out.used], bias[out.used] = dense.weight, dense.bias
    weight = rows.new_zeros(out.size, x.size)
    weight[:, x.used] = rows
    return dense._replace(weight=weight, bias=bias)
