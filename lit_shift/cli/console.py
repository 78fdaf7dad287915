"""How a run prints its warnings."""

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
