"""Turns the failures that are no bug into one line."""

import errno

from lit_shift._errors import InputError, KernelError

_CANNOT_WRITE = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS)


def cause_of(error: BaseException | None) -> str | None:
    """None where only a traceback can explain. The parser wraps what a constructor raises."""
    while error:
        if isinstance(error, InputError | KernelError):
            return str(error)
        if isinstance(error, OSError) and error.errno in _CANNOT_WRITE:
            return f"cannot write {error.filename or 'to the disk'}: {error.strerror}"
        error = error.__cause__
    return None
