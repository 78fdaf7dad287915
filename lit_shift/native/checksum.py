"""A library ends with the SHA-256 of the bytes before, which the dynamic loader ignores.

That loader maps a file without checking it, so a damaged one kills the process or computes wrongly.
With the sum inside, one rename publishes both, and any copy of the file can be checked.
"""

import hashlib
import os
from pathlib import Path

_SIZE = hashlib.sha256().digest_size


def append(path: Path) -> None:
    """Also waits until the whole file is on the disk."""
    with path.open("rb+") as library:
        library.write(hashlib.sha256(library.read()).digest())
        library.flush()
        os.fsync(library.fileno())


def matches(path: Path) -> bool:
    """False for a file that is missing, too."""
    try:
        content = path.read_bytes()
    except FileNotFoundError:
        return False
    return hashlib.sha256(content[:-_SIZE]).digest() == content[-_SIZE:]
