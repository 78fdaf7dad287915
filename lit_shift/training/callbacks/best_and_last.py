"""When checkpoints are written, unless the user says."""

from fsspec import AbstractFileSystem
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.callbacks import ModelCheckpoint

from lit_shift.storage import accuracy


def _is_default(callback: Callback) -> bool:
    """Its file system is left out: a forked or spawned process has an object of its own."""
    own, default = (
        {key: value for key, value in vars(c).items() if not isinstance(value, AbstractFileSystem)}
        for c in (callback, ModelCheckpoint())
    )
    return own == default


def best_and_last(trainer: Trainer) -> list[Callback]:
    """Replacements for Lightning's default checkpointing. A user's own choice stands."""
    current = trainer.checkpoint_callbacks
    if [type(c) for c in current] != [ModelCheckpoint] or not _is_default(current[0]):
        return []
    last = ModelCheckpoint(filename="last", save_on_train_epoch_end=True)
    data = trainer.datamodule  # type: ignore[attr-defined]
    if getattr(data, "validates_on_test", False):
        last.save_last, last.CHECKPOINT_NAME_LAST = True, "best"
        return [last]
    has_tags = hasattr(data, "follow") and data.multilabel
    score = (accuracy.OF_TAGS if has_tags else accuracy.OF_CLASSES)[0]
    # Two callbacks, because `save_last` writes only in the epochs that bring a new best.
    return [ModelCheckpoint(filename="best", monitor=f"val/{score}", mode="max"), last]
