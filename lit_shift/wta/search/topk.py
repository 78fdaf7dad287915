"""The head's `topk`."""

from typing import TYPE_CHECKING

import torch
import torch.nn.functional as F
from torch import Tensor

from lit_shift.functional.highest import highest
from lit_shift.wta.layer import CHUNK_LOGITS, DOT
from lit_shift.wta.search.restriction import Restriction
from lit_shift.wta.settings import check_int

if TYPE_CHECKING:
    from lit_shift.wta.head import WTAHashHead


def _unchecked_logits(head: "WTAHashHead", features: Tensor, exact: bool) -> Tensor | None:
    """Of a dense call that fits in one chunk, in whose time our checks and choices would show."""
    weight, rows = head.weight, features.numel() // head.in_features
    fits = head.product is DOT and not head.partition and rows * head.out_features <= CHUNK_LOGITS
    if fits and (exact or head.searcher.declines(weight, rows)):
        try:
            return F.linear(features, weight if weight.ndim == 2 else weight.flatten(1), head.bias)
        except RuntimeError:  # the checks will name the cause
            pass
    return None


@torch.compiler.disable
def topk(
    head: "WTAHashHead",
    features: Tensor,
    k: int,
    exclude: Tensor | None = None,
    allow: Tensor | None = None,
    *,
    exact: bool = False,
) -> tuple[Tensor, Tensor]:
    """Finds the highest logits, without building them in full.

    It finds at least 99.9% of them, unless `calibrate` has lowered that or the scoring is `votes`.

    A change to the weight drops the index, and so does any use of its `.data`; to see those uses,
    the first index wraps `nn.Parameter.data`. A weight that was made under `inference_mode` is not
    searched.

    On a GPU it may search in calls of up to 32 rows, and such a call waits for the device once.
    A mask makes it wait too. Under `exact=True` or a CUDA graph's capture it does not search.

    Args:
        features: [..., in_features].
        k: How many classes to return.
        exclude: Classes never to return: indices [..., n], padded with -100 or -1, or a bool
            mask [..., num_classes]. Without the leading dimensions, it holds for all samples.
        allow: The only classes to return, in the same forms.
        exact: Whether to rank by all logits, and not search.

    Returns:
        The logits and their distinct classes, best first, as [..., k] each. Where fewer than
            `k` classes are permitted, the last places have the value -inf and the class -1.

    Raises:
        ValueError: A shape does not fit, or `k` or a listed class is out of range.
        TypeError: `exclude` or `allow` is not a tensor of bools or signed integers, or the
            features have the wrong dtype.
    """
    unrestricted = allow is None and exclude is None
    if type(k) is not int or not 0 < k <= head.out_features:
        k = check_int("k", k, 1, head.num_classes)
    if unrestricted and (logits := _unchecked_logits(head, features, exact)) is not None:
        return highest(logits, k)
    x, layer = head.as_rows(features), head.layer
    if unrestricted:
        values, classes = layer.topk(None if exact else head.searcher, x, k)
    else:
        restriction = Restriction(allow, exclude, features, head.num_classes)
        values, classes = layer.topk(None if exact else head.searcher, x, k, restriction)
        classes = classes.masked_fill(values.isneginf(), -1)
    if values.dtype != (dtype := layer.logits_dtype()):
        values = values.to(dtype)
    shape = (*features.shape[:-1], k)
    return (values, classes) if x is features else (values.view(shape), classes.view(shape))
