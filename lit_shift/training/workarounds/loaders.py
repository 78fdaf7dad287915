"""What Lightning does not tell the training loader."""

from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer

from lit_shift.training.workarounds import private


class RestoredLoader(Callback):
    """Lightning restores a loader's state only if no schedule has asked for the loader before.

    Ends with https://github.com/Lightning-AI/pytorch-lightning/issues/20550.
    """

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.ckpt_path and not hasattr(trainer.train_dataloader, "seek"):
            private.forget_train_loader(trainer)


class RepeatedBatches(Callback):
    """A loader of ours that was made without the trainer knows nothing of `overfit_batches`.

    Lightning only turns shuffling off. If it kept the first batches, crops and all, this would end.
    """

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        sampler: Any = getattr(trainer.train_dataloader, "sampler", None)
        if hasattr(sampler, "repeats"):
            sampler.repeats = bool(trainer.overfit_batches)  # type: ignore[attr-defined]
