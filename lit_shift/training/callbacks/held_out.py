"""Notes what a run trains on, so that no result counts those samples as held out unsaid."""

from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer

from lit_shift.storage import overlap
from lit_shift.storage.provenance import Provenance


def _log(module: Any, split: str, loader: Any) -> None:
    """One of our loaders that came without its data module has left nothing out."""
    if not hasattr(loader, "overlap"):
        return
    if loader.overlap is None:
        provenance = module._lineage.binding.provenance
        stated = overlap.scored(loader.sampler.size, loader.ids, provenance, counts_all=True)[1]
    else:
        stated = loader.overlap
    for key, count in stated.items():
        module.log(f"{split}/{key}", float(count), sync_dist=True)


class HeldOutCheck(Callback):
    """The data module leaves out what it is told of, and the metrics say how many those are."""

    def on_fit_start(self, trainer: Trainer, pl_module: Any) -> None:
        """By now any checkpoint is restored, and no validation loader has been made."""
        binding, data = pl_module._lineage.binding, trainer.datamodule  # type: ignore[attr-defined]
        if hasattr(data, "follow"):
            now = binding.provenance.having_seen(data.ids("train"))
            now = now._replace(fingerprint=data.fingerprint(), held_out=data.held_out())
            binding.provenance = data.provenance = now

    def on_train_start(self, trainer: Trainer, pl_module: Any) -> None:
        binding, data = pl_module._lineage.binding, trainer.datamodule  # type: ignore[attr-defined]
        if not hasattr(data, "follow"):
            loader: Any = trainer.train_dataloader
            now = binding.provenance.having_seen(loader.ids if hasattr(loader, "overlap") else None)
            binding.provenance = Provenance(now.ids, now.is_complete)

    def on_validation_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        _log(pl_module, "val", trainer.val_dataloaders)

    def on_test_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        _log(pl_module, "test", trainer.test_dataloaders)
