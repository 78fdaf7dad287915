"""Keeps a run's output to progress, results and the warnings that a user can act on."""

import logging
import re
import sys
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from lightning.pytorch import Callback

# Lightning's routine messages, by their beginnings. Any other is printed.
ROUTINE = (
    r"\W*Tip: ",
    r"[GTHI]PU available: ",
    r"LOCAL_RANK: ",
    r"Seed set to ",
    r"Initializing distributed: ",
    r"-+\ndistributed_backend=",
    r"Using \w+ Automatic Mixed Precision",
    r"You are using a CUDA device .* that has Tensor Cores",
    r"Your model can run with static graph",
    r"The following callbacks returned in .*: ModelCheckpoint$",
    r"Loading `train_dataloader` to estimate",
    r"Restoring states from ",  # "Restored" follows
    r"`weights_only` was not set",
    r"`Trainer\(\w+=1\.0\)` was configured",
    r"`Trainer.fit` stopped: `max_",
    r"(Received|Bypassing) SIGTERM",
    r"Terminating process \d+ via signal SIGTERM",  # torch's, after another has failed
)
# Warnings about what lit_shift itself has chosen.
HARMLESS = (
    r".*does not have many workers",
    r"Consider setting `persistent_workers=True`",
    r"LightningCLI's args parameter",
    r"The number of training batches .* is smaller than the logging interval",
    r"`ModelCheckpoint\(monitor='val/\S+1'\)` could not find",  # before the first validation
    r"The dirpath has changed from",  # each run has a new folder
    r"The TBB threading layer requires",  # numba takes another
)
_LOGGERS = ("lightning", "torch.multiprocessing")
_ROUTINE = re.compile(rf"(\[rank: \d+\] )?({'|'.join(ROUTINE)})")


def _is_news(record: logging.LogRecord) -> bool:
    return not _ROUTINE.match(record.getMessage())


def _without_source(message: Warning | str, *_: Any, **__: Any) -> str:
    return f"lit-shift: warning: {message}\n"


@contextmanager
def quiet() -> Iterator[None]:
    """Python's `-W` and `PYTHONWARNINGS` leave the warnings as they are."""
    names = [name for name in logging.root.manager.loggerDict if name.startswith(_LOGGERS)]
    loggers, format_warning = list(map(logging.getLogger, names)), warnings.formatwarning
    with warnings.catch_warnings():
        if not sys.warnoptions:
            for category in (DeprecationWarning, PendingDeprecationWarning, FutureWarning):
                warnings.simplefilter("ignore", category)
            for message in HARMLESS:
                warnings.filterwarnings("ignore", message)
            warnings.formatwarning = _without_source
        for logger in loggers:
            logger.addFilter(_is_news)
        try:
            yield
        finally:
            warnings.formatwarning = format_warning
            for logger in loggers:
                logger.removeFilter(_is_news)


class QuietWhenSpawned(Callback):
    """A spawned process gets the trainer as a pickle, and prints before any hook has run."""

    def __reduce__(self) -> tuple:
        return QuietWhenSpawned, (), True

    def __setstate__(self, _: object) -> None:
        self.for_life = ExitStack()
        self.for_life.enter_context(quiet())
