"""A head's parameters, and the ways to make logits of them.

A layer holds no state of its own. Its product says whether logits are dot products or cosines, and
`parallel/layer.py` has the same methods for rows that lie in several processes. They take features
as [rows, width].
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from lit_shift.functional.cosine_linear import cosine_linear, safe_norms, sparse_cosine_linear
from lit_shift.functional.highest import highest
from lit_shift.functional.sparse_linear import sparse_linear
from lit_shift.functional.take_rows import take_rows
from lit_shift.wta.losses.active import Active, Choice

if TYPE_CHECKING:
    from lit_shift.wta.search.restriction import Restriction
    from lit_shift.wta.search.searcher import Searcher
    from lit_shift.wta.selection.selector import Selector

# A chunk holds about this many logits, and at least so many classes.
CHUNK_LOGITS, MIN_CHUNK_CLASSES = 1 << 21, 1024
# `topk` takes so many rows at a time. Merging costs little if a chunk has so many times k classes,
# but that takes no more than so many logits.
TOPK_ROWS, CLASSES_PER_BEST, MOST_LOGITS = 4096, 1024, 1 << 26


class Product(NamedTuple):
    dense: Callable[..., Tensor]  # with the arguments of `F.linear`
    sparse: Callable[..., Tensor]  # with those of `sparse_linear`
    unit_rows: bool  # whether each row is divided by its norm


DOT = Product(F.linear, sparse_linear, False)
COSINE = Product(cosine_linear, sparse_cosine_linear, True)


class ClassReduction(Protocol):
    """Reduces each sample's logits to a few numbers, a range of classes at a time."""

    def of_range(self, logits: Tensor, first: int, labels: Tensor) -> Tensor:
        """[rows, any], from the logits of the classes from `first` on, in at least float32."""

    def merge(self, parts: Tensor) -> Tensor:
        """[rows, any], from those of several ranges as [ranges, rows, any]."""


@dataclass(eq=False)
class Layer:
    weight: Tensor  # [classes, width], or a 1×1 convolution's [classes, width, 1, 1]
    bias: Tensor | None
    product: Product

    def holding(self, weight: Tensor, bias: Tensor | None) -> "Layer":
        return replace(self, weight=weight, bias=bias)

    def detached(self) -> tuple[Tensor, Tensor | None]:
        """The weight as [classes, width], and the bias."""
        return self.weight.detach().flatten(1), None if self.bias is None else self.bias.detach()

    def logits_dtype(self) -> torch.dtype:
        """What `F.linear` would give, under autocast too."""
        weight = self.weight
        device, dtype = "cpu" if weight.is_cpu else weight.device.type, weight.dtype
        casts = torch.is_autocast_enabled(device) and dtype != torch.float64
        return torch.get_autocast_dtype(device) if casts else dtype

    def dense(self, x: Tensor) -> Tensor:
        return self.product.dense(x, self.weight.flatten(1), self.bias)

    def sparse(self, x: Tensor, classes: Tensor, *grad_options: Any) -> Tensor:
        """Of each sample's own classes, [rows, any]; or of the same for all, [1, any]."""
        if len(classes) == len(x):
            return self.product.sparse(x, self.weight, self.bias, classes, *grad_options)
        bias = None if self.bias is None else self.bias.index_select(0, classes[0])
        return self.holding(take_rows(self.weight, classes[0], *grad_options), bias).dense(x)

    def chosen(self, x: Tensor, choice: Choice, *grad_options: Any) -> Tensor:
        """A pool's rows and the labels' are taken together, so the weight gets one gradient."""
        if choice.own is None:
            return self.sparse(x, choice.drawn, *grad_options)
        sizes, classes = (
            (choice.drawn.size(1), len(x)),
            torch.cat([choice.drawn[0], choice.own[:, 0]]),
        )
        shared, own = take_rows(self.weight, classes, *grad_options).flatten(1).split(sizes)
        last, bias = (x * own).sum(1, dtype=torch.promote_types(own.dtype, torch.float32)), None
        if self.product.unit_rows:
            last = last / safe_norms(own)
        if self.bias is not None:
            bias, own_bias = self.bias.to(last.dtype).index_select(0, classes).split(sizes)
            last, bias = last + own_bias, bias.to(own.dtype)
        logits = self.product.dense(x, shared, bias)
        return torch.cat([logits, last[:, None].to(logits.dtype)], 1)

    def chunks(self, x: Tensor, least: int = 0) -> Iterator[tuple[int, "Layer"]]:
        """Ranges of the classes whose logits take little memory, each with its first class."""
        size = max(CHUNK_LOGITS // max(len(x), 1), MIN_CHUNK_CLASSES, least)
        weights = self.weight.split(size)
        biases: Any = [None] * len(weights) if self.bias is None else self.bias.split(size)
        return zip(
            range(0, len(self.weight), size), map(self.holding, weights, biases), strict=True
        )

    def reduce(self, x: Tensor, labels: Tensor, how: ClassReduction, start: int = 0) -> Tensor:
        """Exact sums over the classes, which count from `start`. The backward pass recomputes."""

        def of_chunk(first: int, chunk: Layer) -> Tensor:
            logits = chunk.dense(x)
            logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
            return how.of_range(logits, start + first, labels)

        chunks = list(self.chunks(x))
        if len(chunks) > 1 and torch.is_grad_enabled():
            parts = [checkpoint(of_chunk, *each, use_reentrant=False) for each in chunks]
        else:
            parts = [of_chunk(*each) for each in chunks]
        return how.merge(torch.stack(parts))

    def active(
        self, selector: "Selector", x: Tensor, forced: Tensor | None, **options: Any
    ) -> Active:
        return selector.active_logits(self, x, forced, **options)

    def topk(
        self, searcher: "Searcher | None", x: Tensor, k: int, only: "Restriction | None" = None
    ) -> tuple[Tensor, Tensor]:
        """Without a searcher, the dense logits' `topk(k)`."""
        if (count := x.size(0)) > TOPK_ROWS and count * self.weight.size(0) > CHUNK_LOGITS:
            pieces = (slice(first, first + TOPK_ROWS) for first in range(0, count, TOPK_ROWS))
            found = [self.topk(searcher, x[own], k, only and only.of_rows(own)) for own in pieces]
            values, classes = map(torch.cat, zip(*found, strict=True))
            return values, classes
        if only and count and (candidates := only.candidates()) is not None:
            return self._topk_among(x, k, only, candidates)
        return (searcher and searcher.topk(self, x, k, only)) or self.dense_topk(x, k, only)

    def _topk_among(
        self, x: Tensor, k: int, only: "Restriction", candidates: Tensor
    ) -> tuple[Tensor, Tensor]:
        candidates = F.pad(candidates, (0, max(k - candidates.size(1), 0)), value=-1)
        rows, classes = candidates.clamp(min=0), candidates.expand(len(x), -1)
        values, positions = only.apply(self.sparse(x, rows), classes).topk(k)
        return values, classes.gather(1, positions)

    def dense_topk(self, x: Tensor, k: int, only: "Restriction | None") -> tuple[Tensor, Tensor]:
        if only is None and x.size(0) * self.weight.size(0) <= CHUNK_LOGITS:
            return highest(self.dense(x), k)
        best = None
        for first, chunk in self.chunks(
            x, min(CLASSES_PER_BEST * k, MOST_LOGITS // max(len(x), 1))
        ):
            logits = only.apply_to_chunk(chunk.dense(x), first) if only else chunk.dense(x)
            values, indices = highest(logits, min(k, logits.size(1)))
            indices = indices + first
            if best is not None:
                values, indices = torch.cat([best[0], values], 1), torch.cat([best[1], indices], 1)
                values, positions = values.topk(min(k, values.size(1)))
                indices = indices.gather(1, positions)
            best = values, indices
        assert best is not None
        return best

    def total(self, value: Tensor) -> Tensor:
        """The sum over the processes that share the layer."""
        return value
