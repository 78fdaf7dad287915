"""How well a head chooses during training."""

import torch
from torch import Tensor

from lit_shift.wta.calibration import recall_of
from lit_shift.wta.exact import exact_topk
from lit_shift.wta.head import WTAHashHead

ROWS = 64


def diagnose(head: WTAHashHead, features: Tensor, active: Tensor) -> dict[str, float]:
    """Measures a training step's choice.

    `recall` is how often the exact top class is active without labels, over at most ROWS samples.
    `active_classes` counts the distinct classes of the whole batch. `staleness` is the share of
    codes that a rehash would change.
    """
    index, weight = head.runtime.index, head.weight.flatten(1)
    assert index is not None
    x = features[:: max(len(features) // ROWS, 1)][:ROWS]
    best = exact_topk(x, weight, head.bias, 1)[1]
    used = torch.zeros_like(index.dirty).index_fill_(0, active.flatten(), True)
    return {
        "recall": recall_of(index, x, best, active.size(1)),
        "active_classes": float(used.sum()),
        "staleness": index.staleness(weight).item(),
    }
