"""Checkpoint files that are replaced in one step, and checked before they are loaded."""

import os
import threading
import uuid
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, BinaryIO

import torch
from fsspec.implementations.local import LocalFileSystem
from lightning.fabric.utilities.cloud_io import get_filesystem
from lightning.pytorch.plugins import TorchCheckpointIO

from lit_shift.storage.integrity import check_local_file, weights_are_finite
from lit_shift.training.callbacks.divergence import DivergenceError

FLUSH_EVERY = 0.02  # seconds


def _keep_flushing(file: BinaryIO, is_written: threading.Event) -> None:
    """So that the disk works while torch computes checksums, and not only afterwards."""
    while not is_written.wait(FLUSH_EVERY):
        os.fsync(file.fileno())


def _replace(path: Path, checkpoint: dict[str, Any]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".draft-{uuid.uuid4().hex}")
    try:
        with draft.open("xb") as file, ThreadPoolExecutor(1) as other:
            flushing = other.submit(_keep_flushing, file, is_written := threading.Event())
            try:
                torch.save(checkpoint, file)
            finally:
                is_written.set()
            flushing.result()  # the system reports a failed write only once
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


class AtomicCheckpointIO(TorchCheckpointIO):
    """Writes beside the target, and renames.

    Lightning writes in the temporary folder. From another file system its move is a copy over the
    previous checkpoint. That part ends with
    https://github.com/Lightning-AI/pytorch-lightning/issues/21253, and the check on loading with a
    `torch.load` that reads the checksums.
    """

    def save_checkpoint(
        self, checkpoint: dict[str, Any], path: str | Path, storage_options: Any = None
    ) -> None:
        # Callbacks, and so `DivergenceCheck`, are not told when the weights are saved alone.
        if "callbacks" not in checkpoint and not weights_are_finite(
            checkpoint.get("state_dict", {})
        ):
            raise DivergenceError("the weights are", checkpoint["global_step"] - 1)
        if storage_options is not None or not isinstance(get_filesystem(path), LocalFileSystem):
            return super().save_checkpoint(checkpoint, path, storage_options)
        try:
            _replace(Path(str(path).removeprefix("file://")).expanduser(), checkpoint)
        except (OSError, RuntimeError) as error:
            # After a failed write, torch fails again as it closes the archive.
            cause: BaseException | None = error
            while cause and not isinstance(cause, OSError):
                cause = cause.__context__
            if not isinstance(cause, OSError):
                raise
            raise OSError(cause.errno, cause.strerror, str(path)) from error

    def load_checkpoint(self, path: str | Path, *args: Any, **kwargs: Any) -> dict[str, Any]:
        check_local_file(path)
        return super().load_checkpoint(path, *args, **kwargs)
