"""How a run prints its warnings and Lightning's notes."""

import logging
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


def _without_source(message: Warning | str, *_: Any, **__: Any) -> str:
    return f"lit-shift: warning: {message}\n"


@contextmanager
def short_warnings() -> Iterator[None]:
    """Python's `-W` or `PYTHONWARNINGS` brings back what is for programmers."""
    before = warnings.formatwarning
    with warnings.catch_warnings():
        if not sys.warnoptions:
            warnings.simplefilter("ignore", FutureWarning)
            warnings.formatwarning = _without_source
        try:
            yield
        finally:
            warnings.formatwarning = before


def _is_about_the_run(record: logging.LogRecord) -> bool:
    """Not advertisements, nor that `best_and_last` replaces Lightning's default checkpointing."""
    text = record.getMessage()
    return not ("Tip: For seamless" in text or text.endswith("passed to Trainer: ModelCheckpoint"))


@contextmanager
def fewer_notes() -> Iterator[None]:
    log = logging.getLogger("lightning.pytorch.utilities.rank_zero")
    log.addFilter(_is_about_the_run)
    try:
        yield
    finally:
        log.removeFilter(_is_about_the_run)
