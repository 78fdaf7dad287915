"""A change of basis that leaves logits as they are, and makes the error of coding a row small.

That error grows with the product of the row's norm and the query's. The product is least where rows
and queries have the same covariance, so each block of coordinates is stretched until they do. A
seeded rotation within and then across the blocks spreads both evenly. With blocks, the matrices
stay a small part of the weight's size, and turning a weight costs the same at any width.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from lit_shift.functional.bounded_topk import Turn
from lit_shift.wta import seeded

MAX_BLOCK = 128
# These bound the matrices' condition. The second also allows for queries unlike those seen.
ROW_RIDGE, QUERY_RIDGE = 1e-4, 0.1


def block_shape(classes: int, width: int) -> tuple[int, int]:
    """The blocks, and their size. The queries' matrices hold at most a hundredth of the weights."""
    blocks = -(-width // min(MAX_BLOCK, classes // 800 * 8))
    return blocks, -(-width // (8 * blocks)) * 8


def _covariance(vectors: Tensor, blocks: int, size: int, ridge: float) -> Tensor:
    """Of each block. Every variance is raised by `ridge` times their mean."""
    padded = F.pad(vectors, (0, blocks * size - vectors.size(1)))
    parts = padded.view(-1, blocks, size).transpose(0, 1)
    covariance = (parts.mT @ parts).double() / len(vectors)
    variances = covariance.diagonal(0, 1, 2)
    variances += ridge * variances.mean() + 1e-12
    return covariance


def fit(rows: Tensor, queries: Tensor, classes: int, seed: int) -> tuple[Turn, Turn]:
    """The rows' turn and the queries', from a centred sample of each. Queries have norms near 1."""
    blocks, size = block_shape(classes, rows.size(1))
    # A few huge rows must not set the covariance for all the others.
    norms = torch.linalg.vector_norm(rows, dim=1, keepdim=True, dtype=torch.float64)
    usual = norms.mean().minimum(2 * norms.median()) if norms.median() else norms.mean()
    usual = usual.clamp(min=1e-30)
    of_rows = _covariance(rows / norms.maximum(usual).float(), blocks, size, ROW_RIDGE)
    of_queries = _covariance(queries, blocks, size, QUERY_RIDGE)
    # Few queries show their coordinates' variances, and little of how those go together.
    diagonal = of_queries.diagonal(0, 1, 2).diag_embed()
    factor = torch.linalg.cholesky(of_queries.lerp(diagonal, size / (size + len(queries))))
    values, vectors = torch.linalg.eigh(factor.mT @ of_rows @ factor)
    stretch = values.clamp(min=1e-12 * values.max().item())[:, None] ** 0.25
    within, across = seeded.rotation(seed, size).double(), seeded.rotation(seed, blocks)
    for_rows = factor @ (vectors / stretch) @ within / usual
    for_queries = torch.linalg.solve_triangular(factor.mT, vectors * stretch, upper=True) @ within
    # Turned rows get norms near 1, whatever the weight's scale.
    gain = values.sqrt().nansum().rsqrt()
    for_queries, across = (for_queries * usual / gain).float().contiguous(), across.contiguous()
    return Turn((for_rows * gain).float(), across), Turn(for_queries, across)
