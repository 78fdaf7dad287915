"""How well a head chooses during training."""

import torch
from torch import Tensor

from lit_shift.wta.layer import Layer
from lit_shift.wta.losses.active import Active
from lit_shift.wta.losses.softmax import SoftmaxSums
from lit_shift.wta.selection.selector import Selector

MAX_ROWS = 64


def diagnose(
    selector: Selector, layer: Layer, features: Tensor, active: Active
) -> dict[str, float]:
    """Measures a training step's choice, against the exact logits of at most MAX_ROWS samples.

    `recall` is how often the exact top class is active without labels. `certain_mass` is the
    probability that the certain classes hold. `loss_gap` is the exact loss less the logged one.
    `active_classes` counts the distinct classes of the whole batch. `staleness` is the share of
    codes that a rehash would change. `pooled` is 1 if the batch shared a pool; the recall is then
    that of the pool and the label.
    """
    index, weight = selector.index, layer.detached()[0]
    pooled = selector.is_pooling
    rows = slice(0, None, -(-len(features) // MAX_ROWS))
    x, shape = features[rows], active.logits.shape
    classes, log_weights = (t.expand(shape)[rows] for t in (active.classes, active.log_weights))
    with torch.autocast(x.device.type, enabled=False):
        x = x.to(weight.dtype)
        best = layer.topk(None, x, 1)[1]
        sums = SoftmaxSums(len(weight), None)
        nll = sums.nll(layer.reduce(x, classes, sums))[0]
    unlabelled, staleness = classes, 0.0
    if index and not pooled:
        unlabelled = index.draw(x, shape[1], None, selector.samples_seen)[0]
        staleness = index.staleness(weight).item()
    used = classes.new_zeros(len(weight), dtype=torch.bool).index_fill_(
        0, active.classes.flatten(), True
    )
    return {
        "recall": (unlabelled == best).any(1).float().mean().item(),
        "certain_mass": ((-nll).exp() * (log_weights == 0)).sum(1).mean().item(),
        "loss_gap": -(log_weights - nll).logsumexp(1).mean().item(),
        "active_classes": float(used.sum()),
        "staleness": staleness,
        "pooled": float(pooled),
    }
