"""The loss and the accuracies of one split."""

import torch
from lightning.pytorch import LightningModule
from torch import Tensor, nn
from torchmetrics import MeanMetric


def _add(metric: MeanMetric, values: Tensor) -> None:
    """A true 16-bit precision converts metrics too, whose sums would then stop growing."""
    if metric.dtype.itemsize < 4:
        metric.set_dtype(torch.float32)
    metric.update(values.detach().float())


@torch.compiler.disable
def log_for_epoch(
    module: LightningModule, name: str, metric: MeanMetric, prog_bar: bool = False
) -> None:
    """After an update. Lightning keeps the metric itself, and its `log` outlasts a small step."""
    trainer = module._trainer
    if not (trainer and trainer.training) or metric.update_count == 1 or trainer.is_last_batch:
        module.log(name, metric, on_step=False, on_epoch=True, prog_bar=prog_bar)


class Scores(nn.Module):
    """Each metric weighs samples equally, whatever the batches and devices."""

    def __init__(self) -> None:
        super().__init__()
        self.loss, self.at_1, self.at_5 = (MeanMetric(nan_strategy="disable") for _ in range(3))

    def update_loss(self, mean: Tensor, samples: int) -> None:
        _add(self.loss, mean.expand(samples))

    def update_hits(self, at_1: Tensor, at_5: Tensor) -> None:
        _add(self.at_1, at_1)
        _add(self.at_5, at_5)
