"""As a callback, the learning-rate finder changes `hparams.lr` after the scheduler has been made.

If it called `configure_optimizers` again afterwards, this would end.
"""

from lightning.pytorch import Callback, LightningModule, Trainer

from lit_shift.training.schedules import ScheduledRate


class FoundRate(Callback):
    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        for config in trainer.lr_scheduler_configs:
            if isinstance(config.scheduler, ScheduledRate):
                config.scheduler.rebase(pl_module.hparams["lr"])
