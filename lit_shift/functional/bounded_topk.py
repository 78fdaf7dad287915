"""The highest logits of a layer, with most classes ruled out by two bits for each weight.

Rows and queries are first *turned*, so that `x · w = x · centre + t · v`, and no direction stands
out among the rows `v`. With `t = along * turned_mean + q`, and a row's code standing for `c`:

    bound = along * anchor + bias + gain * (q · c) + deviations * |q| * deviation

The anchor is `turned_mean · v`. The gain makes the estimate unbiased over the random turn, under
which `|q| * deviation` is its standard deviation, as in RaBitQ (Gao and Long, 2024). Every class
whose bound reaches the k-th exact logit is computed. The kernels are ops/cpu/wta/search.cpp and
ops/cuda/wta/search.cu.
"""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from lit_shift import native
from lit_shift.functional import wta_hash

# Lloyd's best four values for a unit Gaussian, and the edge between the two positive ones.
CODE_VALUES, EDGE = (-1.5104, -0.4528, 0.4528, 1.5104), 0.9816
# A CPU rounds a query's products to so many steps on each side of 0, and a GPU rounds the query to
# int8. That adds under 2% to the deviation, and rounding it to bfloat16 may take under 1% off, so
# it is raised to cover both.
ZERO_LEVEL, SLACK = 31, 1.03


class Turn(NamedTuple):
    within: Tensor  # [blocks, size, size]
    across: Tensor  # [blocks, blocks]

    def __call__(self, vectors: Tensor) -> Tensor:
        """From [rows, width] to [rows, blocks * size]."""
        blocks, size, _ = self.within.shape
        if padding := blocks * size - vectors.size(1):
            vectors = F.pad(vectors, (0, padding))
        turned = torch.bmm(vectors.reshape(-1, blocks, size).transpose(0, 1), self.within)
        mixed = self.across @ turned.view(blocks, -1)
        return mixed.view_as(turned).transpose(0, 1).flatten(1)


class RowCodes(NamedTuple):
    """The first three are padded to whole blocks of classes."""

    codes: Tensor  # four coordinates to a byte, in `wta_hash.pack`'s layout
    scales: Tensor  # int32: the deviation and the gain, as two bfloat16 values
    anchors: Tensor
    centre: Tensor
    turned_mean: Tensor


class Found(NamedTuple):
    """Where fewer than k classes have a logit above -inf, the rest have the class -1."""

    values: Tensor
    classes: Tensor
    computed: Tensor  # each sample's exact logits; or, where it gave up, -1 less that number


def encode(rows: Tensor, turned_mean: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The codes, scales and anchors of these turned rows, whose width is a multiple of 8."""
    rows = (
        F.pad(rows, (0, 0, 0, -len(rows) % wta_hash.BLOCK)) if len(rows) % wta_hash.BLOCK else rows
    )
    width, (small, large) = rows.size(1), CODE_VALUES[2:]
    rms = torch.linalg.vector_norm(rows, dim=1) / math.sqrt(width)
    # -2, -1, 0 or 1, of which the code is 2 more.
    steps = (rows * (1 / EDGE / rms).nan_to_num_(0, 0)[:, None]).floor_().clamp_(-2, 1)
    words = steps.to(torch.int8).add_(2).view(torch.int32)
    words |= words >> 6
    codes = (words & 15 | words >> 12 & 0xF0).to(torch.uint8)
    # An odd cubic goes through the four values.
    cubic = (large / 1.5 - small / 0.5) / 2
    values = steps.add_(0.5).square().mul_(cubic).add_(2 * small - cubic / 4).mul_(steps)
    gains = (width * rms * (rms / torch.linalg.vecdot(values, rows))).nan_to_num_(0, 0).bfloat16()
    residuals = torch.addcmul(rows, values, gains.float()[:, None], value=-1, out=values)
    deviations = torch.linalg.vector_norm(residuals, dim=1) * (SLACK / math.sqrt(width - 1))
    scales = torch.stack([deviations.bfloat16(), gains], 1).view(torch.int32)[:, 0]
    anchors = torch.mul(rows, turned_mean, out=values).sum(1)  # `@` may round its factors
    return wta_hash.pack(codes), scales, anchors


def _products(query: Tensor, codes: Tensor) -> Tensor:
    """`q · c` for codes as [classes, bytes], rounded as the device's kernel does."""
    values = query.new_tensor(CODE_VALUES)
    sections = torch.stack([codes & 15, codes >> 4], 2).flatten(1).long()
    if native.uses_cuda_kernels(query):
        step = (query.abs().amax(1, keepdim=True) / 127).clamp(min=1e-37)
        coded = values[torch.stack([sections & 3, sections >> 2], 2).flatten(1)]
        return step * ((query / step).round() @ coded.T)
    pairs = query.unflatten(1, (-1, 2))
    step = (pairs.abs().sum(2).amax(1, keepdim=True) * values[3] / ZERO_LEVEL).clamp(min=1e-37)
    products = pairs[..., :1, None] * values + pairs[..., 1:, None] * values[:, None]
    tables = (products.flatten(2) / step[..., None]).round()
    return step * tables.gather(2, sections.T.expand(len(query), -1, -1)).sum(1)


def bounds_reference(turned: Tensor, rows: RowCodes, classes: int, deviations: float) -> Tensor:
    """[batch, classes], without the bias and `x · centre`."""
    mean = rows.turned_mean
    along = (turned @ mean / (mean @ mean)).nan_to_num(0, 0, 0)[:, None]
    query = turned - along * mean
    products = _products(query, wta_hash.unpack(rows.codes, classes))
    deviation, gain = rows.scales[:classes, None].view(torch.bfloat16).float().T
    margins = deviations * query.norm(dim=1, keepdim=True) * deviation
    return along * rows.anchors[:classes] + gain * products + margins


def bounded_topk(
    x: Tensor,
    turn: Turn,
    layer: tuple[Tensor, Tensor | None, bool],
    rows: RowCodes,
    k: int,
    deviations: float,
    limit: int,
    permitted: Tensor | None = None,
    excluded: Tensor | None = None,
) -> Found:
    """On the kernels alone, without gradients. A sample that needs over `limit` classes gives up.

    `layer` is the weight, the bias, and whether rows count as unit vectors. The weight may be
    bfloat16, and on a GPU float16; all else is float32. `permitted` is a mask, and `excluded` has
    lists that are padded with -1. Each has a row for each sample, or one for all.
    """
    batch = x.size(0)
    classes = torch.empty(batch, k, dtype=torch.int64, device=x.device)
    found = Found(x.new_empty(batch, k), classes, classes.new_empty(batch))
    search = native.kernels(x).bounded_topk.default
    search(x, *turn, *layer, *rows, permitted, excluded, deviations, limit, *found)
    return found
