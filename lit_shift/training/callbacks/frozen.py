"""The part of `freeze_backbone` that is no parameter."""

from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer

from lit_shift.training.transfer import classifier_modules


class FrozenStatistics(Callback):
    """Batch-norms outside the classifier use their running statistics, and keep them."""

    def on_train_start(self, trainer: Trainer, pl_module: Any) -> None:
        inside = classifier_modules(pl_module.model)
        norms = [m for m in pl_module.model.modules() if hasattr(m, "track_running_stats")]
        self.frozen = [norm for norm in norms if norm.training and norm not in inside]
        for norm in self.frozen:
            norm.training = False  # `eval` would reach the dropout inside timm's `BatchNormAct2d`

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        for norm in self.frozen:
            norm.training = True
