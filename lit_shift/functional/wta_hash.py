"""Winner-take-all hashing of rows, and hash tables over the codes.

A section records the place of the first largest value among a window of coordinates. A code joins
several sections' winners as digits, the first one lowest. ops/wta_shapes.h has the codes' layout.
"""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from lit_shift import native
from lit_shift._torch_private import foreach_copy_
from lit_shift.functional.widest import widest

BLOCK = 64
# The references work in chunks of about this many elements.
CHUNK_ELEMENTS = 1 << 22


class HashTables(NamedTuple):
    """In table h, bucket b holds the classes `members[h, starts[h, b] : starts[h, b + 1]]`."""

    starts: Tensor
    members: Tensor


class Hasher(NamedTuple):
    """A code has `sections_per_code` digits in base `radix`, and is stored as `dtype`."""

    coordinates: Tensor  # int32, [sections, window]
    sections_per_code: int
    radix: int
    dtype: torch.dtype

    def allocate_codes(self, rows: int) -> Tensor:
        shape = (-(-rows // BLOCK), -(-len(self.coordinates) // self.sections_per_code), 16, 4)
        return self.coordinates.new_zeros(shape, dtype=self.dtype)

    def allocate_tables(self, rows: int) -> HashTables:
        hashes, buckets = (
            len(self.coordinates) // self.sections_per_code,
            self.radix**self.sections_per_code,
        )
        return HashTables(*(self.coordinates.new_empty(hashes, n) for n in (buckets + 1, rows)))


def lookup_hasher(coordinates: Tensor) -> Hasher:
    """Two sections to a byte."""
    return Hasher(coordinates, 2, 16, torch.uint8)


def votes_hasher(coordinates: Tensor, sections: int) -> Hasher:
    """A code is a hash's bucket."""
    return Hasher(coordinates, sections, coordinates.size(1), torch.int16)


def pack(codes: Tensor) -> Tensor:
    """From [rows, codes] to the stored layout."""
    blocks = F.pad(codes, (0, 0, 0, -len(codes) % BLOCK)).unflatten(0, (-1, 4, 16))
    return blocks.permute(0, 3, 2, 1).contiguous()


def unpack(codes: Tensor, rows: int) -> Tensor:
    return codes.permute(0, 3, 2, 1).flatten(0, 2)[:rows]


def codes_of(codes: Tensor, rows: Tensor) -> Tensor:
    """[rows, codes], from the stored layout."""
    return codes[rows // BLOCK, :, rows % 16, rows % BLOCK // 16]


def winning_coordinates(hasher: Hasher, lookup_codes: Tensor) -> Tensor:
    """[rows, sections], from a look-up hasher's codes as [rows, codes]."""
    sections = torch.arange(len(hasher.coordinates), device=lookup_codes.device)
    winners = torch.stack([lookup_codes & 15, lookup_codes >> 4], 2).flatten(1)[:, : len(sections)]
    return hasher.coordinates[sections, winners.long()]


def hash_reference(
    rows: Tensor, hasher: Hasher, centre: Tensor | None = None, abstain: bool = False
) -> Tensor:
    """[rows, codes]. NaN never wins. With `abstain`, a window of equal values makes its code -1."""
    windows = (rows if centre is None else rows - centre)[:, hasher.coordinates]
    best, winners = windows.masked_fill(windows.isnan(), -math.inf).max(2)

    def by_code(values: Tensor) -> Tensor:
        return F.pad(values, (0, -values.size(1) % hasher.sections_per_code)).unflatten(
            1, (-1, hasher.sections_per_code)
        )

    digit_values = hasher.radix ** torch.arange(hasher.sections_per_code, device=rows.device)
    codes = (by_code(winners) * digit_values).sum(2)
    if abstain:
        codes.masked_fill_(by_code(~(windows < best[..., None]).any(2)).any(2), -1)
    return codes.to(hasher.dtype)


def rms_reference(rows: Tensor, centre: Tensor | None) -> Tensor:
    """Each row's root mean square distance from the centre."""
    squares = (rows if centre is None else rows - centre).square()
    return squares.mean(1, dtype=widest(squares)).sqrt().float()


def hash_into(
    codes: Tensor,
    rows: Tensor,
    hasher: Hasher,
    centre: Tensor | None = None,
    dirty: Tensor | None = None,
    abstain: bool = False,
    rms: Tensor | None = None,
) -> Tensor:
    """Writes the codes and the `rms` of the rows that the mask `dirty` flags, or of all."""
    on_kernels = native.available(rows.device.type, rows.device.index)
    step = BLOCK * max(CHUNK_ELEMENTS // BLOCK // max(rows.size(1), hasher.coordinates.numel()), 1)
    dtype = native.compute_dtype(rows, rows.dtype) if on_kernels else torch.float32
    if on_kernels and rows.dtype == dtype:
        step = max(len(rows), 1)
    for first in range(0, len(rows), step):
        chunk, out = rows[first : first + step].to(dtype), codes[first // BLOCK :]
        out = out[: -(-len(chunk) // BLOCK)]
        flags = None if dirty is None else dirty[first : first + step]
        own = None if rms is None else rms[first : first + step]
        if on_kernels:
            native.kernels(rows).wta_hash(
                chunk.contiguous(),
                centre,
                hasher.coordinates,
                flags,
                hasher.sections_per_code,
                hasher.radix,
                abstain,
                codes=out,
                rms=own,
            )
            continue
        fresh = hash_reference(chunk, hasher, centre, abstain)
        flags = chunk.new_ones(len(chunk), dtype=torch.bool) if flags is None else flags
        out.copy_(pack(torch.where(flags[:, None], fresh, unpack(out, len(chunk)))))
        if own is not None:
            own.copy_(torch.where(flags, rms_reference(chunk, centre), own))
    return codes


def tables_reference(codes: Tensor, classes: int, buckets: int) -> HashTables:
    keys, members = unpack(codes, classes).T.int().contiguous().sort(stable=True)
    edges = torch.arange(buckets + 1, dtype=torch.int32, device=codes.device).repeat(len(keys), 1)
    return HashTables(torch.searchsorted(keys, edges, out_int32=True), members.int())


def fill_tables(tables: HashTables, codes: Tensor) -> HashTables:
    if native.available(codes.device.type, codes.device.index):
        native.kernels(codes).wta_tables(codes, *tables)
    else:
        fresh = tables_reference(codes, tables.members.size(1), tables.starts.size(1) - 1)
        foreach_copy_(tables, fresh)
    return tables
