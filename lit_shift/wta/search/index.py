"""The index of `topk`: two bits for each weight, from which each query bounds its logits."""

from collections.abc import Generator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from lit_shift import native
from lit_shift.functional.bounded_topk import Found, RowCodes, Turn, bounded_topk, encode
from lit_shift.functional.cosine_linear import safe_norms
from lit_shift.functional.wta_hash import BLOCK
from lit_shift.wta import seeded
from lit_shift.wta.layer import Layer
from lit_shift.wta.search import turn
from lit_shift.wta.search.restriction import Restriction
from lit_shift.wta.search.watch import Watch

# A class at the very edge of the top k is missed once in 30,000 times. Three would do on average,
# but like queries have like errors, so one unlucky class would then spoil a whole text.
DEVIATIONS = 4.0
# Statistics come from so many rows for each coordinate of a block, and rows are coded in pieces of
# about so many weights: what a CPU's cache holds, or what keeps a GPU busy.
SAMPLE_ROWS, PIECE, GPU_PIECE = 8, 1 << 18, 1 << 22


class SearchIndex(NamedTuple):
    turn: Turn  # of the queries
    rows: RowCodes

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in (*self.turn, *self.rows))

    def bounded(
        self,
        layer: Layer,
        x: Tensor,
        k: int,
        effort: float,
        limit: int,
        only: Restriction | None = None,
    ) -> Found:
        # Even a call that changes nothing would show in a single row's time.
        weight, bias = layer.weight, layer.bias
        x = x if x.dtype is torch.float32 and x.is_contiguous() else x.float().contiguous()
        parts = (
            weight if weight.ndim == 2 else weight.flatten(1),
            bias if bias is None else bias.float(),
        )
        permitted, excluded = only.for_search() if only else (None, None)
        options = k, DEVIATIONS * effort, limit, permitted, excluded
        unit_rows = layer.product.unit_rows
        return bounded_topk(x, self.turn, (*parts, unit_rows), self.rows, *options)

    def topk(
        self, layer: Layer, x: Tensor, k: int, effort: float, only: Restriction | None, watch: Watch
    ) -> tuple[Tensor, Tensor] | None:
        """The dense layer takes the samples whose bounds rule out too few classes.

        It gives None if the watch shows that the weight has changed.
        """
        limit = most_computed(layer.weight.size(0), x.size(0))
        values, classes, computed = self.bounded(layer, x, k, effort, limit, only)
        if (counts := watch.fetch(computed)) is None:
            return None
        # Under k computed, the other biases are -inf, or the restriction leaves no more.
        least = 0 if only else k
        if left := sum(count < least for count in counts):
            rows = computed.topk(left, largest=False).indices  # a list would have to be sent back
            with torch.no_grad():
                best, classes[rows] = layer.dense_topk(x[rows], k, only and only.of_rows(rows))
                values[rows] = best.float()
        tensors = x, layer.weight, layer.bias
        if torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in tensors):
            logits = layer.sparse(x, classes.clamp(min=0)).to(values.dtype)
            values = values + (logits - logits.detach()).masked_fill(~values.isfinite(), 0)
        return values, classes


def most_computed(classes: int, rows: int) -> int:
    """Beyond so many scattered rows for one sample, its share of a dense product is faster."""
    return classes // min(3 + rows // 4, 16)


def _turned(by: Turn, rows: Tensor) -> Tensor:
    """torch may be set to round a float32 product's factors, which the bounds do not allow for."""
    on_cpu: Any = torch.backends.mkldnn
    if native.uses_cuda_kernels(rows) or on_cpu.matmul.fp32_precision not in ("none", "ieee"):
        return Turn(*(matrix.double() for matrix in by))(rows.double()).float()
    return by(rows)


def build(layer: Layer, queries: Tensor, seed: int) -> Generator[None, None, SearchIndex | None]:
    """For queries like these. It pauses after each piece of the work.

    It ends with no index if a weight is not finite.
    """
    weight = layer.detached()[0]
    classes, width = weight.shape

    def as_used(rows: Tensor) -> Tensor:
        return rows / safe_norms(rows)[:, None] if layer.product.unit_rows else rows.float()

    multiplier, offset = seeded.class_order(seed, classes)
    count = min(SAMPLE_ROWS * turn.block_shape(classes, width)[1], classes)
    chosen = (torch.arange(count, device=weight.device) * multiplier + offset) % classes
    sample = as_used(weight[chosen])
    norms = safe_norms(sample)
    if not norms.isfinite().all():
        return None
    centre = sample[norms <= 4 * norms.median()].mean(0)
    yield
    # The host fits the turn, whose matrices are small.
    queries = queries.cpu().float().nan_to_num(0, 0, 0)
    queries = queries / safe_norms(queries)[:, None]
    mean = F.normalize(queries.mean(0, keepdim=True))
    rests = queries - queries @ mean.T * mean if len(queries) > 1 else queries * 0
    of_rows, of_queries = turn.fit((sample - centre).cpu(), rests, classes, seed)
    turned_mean, pieces = of_queries(mean)[0].to(weight.device), []
    piece = GPU_PIECE if native.uses_cuda_kernels(weight) else PIECE
    of_rows, of_queries = (
        Turn(*(matrix.to(weight.device) for matrix in each)) for each in (of_rows, of_queries)
    )
    for rows in weight.split(max(piece // width // BLOCK, 1) * BLOCK):
        yield
        pieces.append(encode(_turned(of_rows, as_used(rows) - centre), turned_mean))
    codes, scales, anchors = map(torch.cat, zip(*pieces, strict=True))
    if not (scales.view(torch.bfloat16).isfinite().all() and anchors.isfinite().all()):
        return None
    return SearchIndex(of_queries, RowCodes(codes, scales, anchors, centre, turned_mean))
