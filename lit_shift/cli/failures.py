"""Turns the failures that are no bug into one line."""

import errno
import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from lit_shift._errors import InputError, KernelError

_CANNOT_WRITE = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS)


def _is_failed_write(error: BaseException | None) -> bool:
    return isinstance(error, OSError) and error.errno in _CANNOT_WRITE


def cause_of(error: BaseException | None) -> str | None:
    """None where only a traceback can explain. The parser wraps what a constructor raises."""
    while error:
        if isinstance(error, InputError | KernelError):
            return str(error)
        if isinstance(error, OSError) and _is_failed_write(error):
            return f"cannot write {error.filename or 'to the disk'}: {error.strerror}"
        error = error.__cause__
    return None


def cause_in_traceback(text: str) -> str | None:
    """The same for a spawned process, whose exception arrives as text."""
    numbers = "|".join(map(str, _CANNOT_WRITE))
    if found := re.search(rf"\nOSError: \[Errno (?:{numbers})\] (.*)$", text):
        return f"cannot write to the disk: {found[1]}"
    found = re.search(r"\nlit_shift[\w.]*Error: (.*)$", text)
    return found[1] if found else None


@contextmanager
def quiet_writer_threads() -> Iterator[None]:
    """TensorBoard's thread prints a failed write, which its next call raises again."""
    before = threading.excepthook
    threading.excepthook = lambda args: None if _is_failed_write(args.exc_value) else before(args)
    try:
        yield
    finally:
        threading.excepthook = before
