"""The loss and the accuracies of one split."""

import torch
from lightning.pytorch import LightningModule
from torch import Tensor, nn
from torchmetrics import MeanMetric

from lit_shift.training.workarounds.logging import log_for_epoch


def _add(metric: MeanMetric, values: Tensor) -> None:
    """A true 16-bit precision converts metrics too, whose sums would then stop growing."""
    if metric.dtype.itemsize < 4:
        metric.set_dtype(torch.float32)
    metric.update(values.detach().float())


class Scores(nn.Module):
    """An epoch's metrics, which weigh samples equally, whatever the batches and devices."""

    def __init__(self, split: str) -> None:
        super().__init__()
        self.split = split
        self.loss, self.at_1, self.at_5 = (MeanMetric(nan_strategy="disable") for _ in range(3))

    def reset(self) -> None:
        """Lightning does so after each epoch, but not after an exception."""
        for metric in (self.loss, self.at_1, self.at_5):
            metric.reset()

    def log_loss(self, module: LightningModule, mean: Tensor, samples: int) -> None:
        _add(self.loss, mean.expand(samples))
        log_for_epoch(module, f"{self.split}/loss", self.loss)

    def log_hits(self, module: LightningModule, hits: dict[str, Tensor]) -> None:
        for metric, (name, values) in zip((self.at_1, self.at_5), hits.items(), strict=True):
            _add(metric, values)
            shows = self.split == "val" and metric is self.at_1
            log_for_epoch(module, f"{self.split}/{name}", metric, prog_bar=shows)
