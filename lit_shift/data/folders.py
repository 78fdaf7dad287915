"""Images in one folder per class."""

import os
import unicodedata
from collections.abc import Iterator
from pathlib import Path

from torchvision.datasets.folder import IMG_EXTENSIONS

from lit_shift._errors import InputError

EXTENSIONS = (*IMG_EXTENSIONS, ".jpe", ".jfif", ".gif", ".avif", ".heic")


def visible(name: str) -> bool:
    return not name.startswith(".") and name != "__MACOSX"


def class_name(text: str) -> str:
    """macOS stores accents apart from their letters, and other systems do not."""
    return unicodedata.normalize("NFC", text)


def subfolders(folder: Path) -> list[Path]:
    return sorted(path for path in folder.iterdir() if visible(path.name) and path.is_dir())


def class_names(folder: Path) -> list[str]:
    names = sorted({class_name(path.name) for path in subfolders(folder)})
    if not names:
        raise InputError(f"{folder} has no class folders")
    return names


def image_files(folder: Path) -> Iterator[Path]:
    """At any depth, in sorted order."""

    def refuse(error: OSError) -> None:
        raise InputError(f"cannot list {error.filename}: {error.strerror}") from error

    for parent, folders, names in os.walk(folder, onerror=refuse):
        folders[:] = sorted(filter(visible, folders))
        yield from (
            Path(parent, n) for n in sorted(names) if visible(n) and n.lower().endswith(EXTENSIONS)
        )


def labelled_files(folder: Path, classes: list[str]) -> list[tuple[Path, int]]:
    """The images under `folder`, which may lack some of `classes` but may not add any."""
    labels, files = {name: label for label, name in enumerate(classes)}, []
    for own in subfolders(folder):
        if (name := class_name(own.name)) not in labels:
            raise InputError(f"{own} is a class that the training split does not have")
        files += [(path, labels[name]) for path in image_files(own)]
    if not files:
        raise InputError(f"{folder} has no images ({', '.join(EXTENSIONS)}) in class folders")
    return files
