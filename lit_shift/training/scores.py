"""The loss and the accuracies of one split."""

import torch
from torch import Tensor, nn
from torchmetrics import MeanMetric


def classes_of(labels: Tensor) -> Tensor:
    """Soft labels, as mixup makes them, count as their likeliest class."""
    return labels.argmax(1) if labels.is_floating_point() else labels


def _add(metric: MeanMetric, values: Tensor) -> None:
    """A true 16-bit precision converts metrics too, whose sums would then stop growing."""
    if metric.dtype.itemsize < 4:
        metric.set_dtype(torch.float32)
    metric.update(values.detach().float())


class Scores(nn.Module):
    """Each metric weighs samples equally, whatever the batches and devices.

    torchmetrics' own top-k accuracy builds one-hot tensors, which is slow among many classes.
    """

    def __init__(self) -> None:
        super().__init__()
        self.loss, self.top1, self.top5 = (MeanMetric(nan_strategy="disable") for _ in range(3))

    def update_loss(self, mean: Tensor, samples: int) -> None:
        _add(self.loss, mean.expand(samples))

    def update_accuracy(self, logits: Tensor, labels: Tensor) -> None:
        logits, labels = logits.detach(), classes_of(labels)
        best = logits.topk(min(5, logits.size(1))).indices
        _add(self.top1, logits.argmax(1) == labels)
        _add(self.top5, (best == labels[:, None]).any(1))
