"""Images in one folder per class."""

import mimetypes
import os
import re
import unicodedata
import warnings
from collections import deque
from collections.abc import Iterator, Sequence
from pathlib import Path

from torchvision.datasets.folder import IMG_EXTENSIONS

from lit_shift._errors import InputError
from lit_shift.preprocessing.images import HEIF_EXTENSIONS

EXTENSIONS = (*IMG_EXTENSIONS, ".jpe", ".jfif", ".gif", ".avif", *HEIF_EXTENSIONS)
SYSTEM_FOLDERS = {"__MACOSX", "@eaDir", "$RECYCLE.BIN", "System Volume Information", "lost+found"}
RUN_CONTENTS = ("checkpoints", "config.yaml", "hparams.yaml")


def visible(name: str) -> bool:
    return not name.startswith(".") and name not in SYSTEM_FOLDERS


def class_name(text: str) -> str:
    """macOS stores accents apart from their letters, and other systems do not."""
    return unicodedata.normalize("NFC", text)


def some(paths: Sequence[Path]) -> str:
    """The first few, for a message."""
    return ", ".join(map(str, paths[:8])) + (f" and {len(paths) - 8} more" if paths[8:] else "")


def _is_lost_folder(link: str) -> bool:
    return not os.path.exists(link) and mimetypes.guess_type(link)[0] is None


def contents(folder: Path) -> tuple[list[str], list[str]]:
    """The sorted names of the images and of the folders that lie directly in `folder`."""
    images, inner = [], []
    try:
        with os.scandir(folder) as entries:
            for entry in (entry for entry in entries if visible(entry.name)):
                if os.path.isdir(entry) if entry.is_symlink() else entry.is_dir():
                    inner.append(entry.name)
                elif entry.name.lower().endswith(EXTENSIONS):
                    images.append(entry.name)
                elif entry.is_symlink() and _is_lost_folder(entry.path):
                    raise InputError(
                        f"the link {entry.path} leads nowhere, so images may be missing; restore "
                        f"{os.readlink(entry)}, or remove the link"
                    )
    except OSError as error:
        raise InputError(f"cannot list {folder}: {error.strerror}") from error
    return sorted(images), sorted(inner)


def subfolders(folder: Path) -> list[Path]:
    return [folder / name for name in contents(folder)[1]]


def _leads_back(link: Path) -> bool:
    target = link.resolve()
    return any(parent.resolve().is_relative_to(target) for parent in link.absolute().parents)


def _walk(top: Path) -> Iterator[tuple[Path, Path, list[str]]]:
    """Each folder once, with its real path and its images' names.

    Links come last, so a folder that can also be reached without one keeps its own name.
    """
    waiting, seen = deque([top]), set()
    while waiting:
        folder = waiting.popleft()
        if (real := folder.resolve()) in seen:
            continue
        seen.add(real)
        images, names = contents(folder)
        yield folder, real, images
        inner = [folder / name for name in names]
        waiting.extendleft(path for path in reversed(inner) if not path.is_symlink())
        waiting.extend(path for path in inner if path.is_symlink() and not _leads_back(path))


def image_files(folder: Path) -> Iterator[Path]:
    """At any depth, in sorted order; then those in linked folders."""
    return (parent / name for parent, _, images in _walk(folder) for name in images)


def _is_run(folder: Path) -> bool:
    is_numbered = re.fullmatch(r"version_\d+", folder.name) is not None
    return is_numbered and any((folder / name).exists() for name in RUN_CONTENTS)


def _holds_samples(folder: Path) -> bool:
    if folder.is_symlink() and _leads_back(folder):
        return False
    images, inner = contents(folder)
    if _is_run(folder) or any(_is_run(folder / name) for name in inner):
        return False
    return bool(images) or any(image_files(folder))


def image_folders(folder: Path) -> list[Path]:
    """The subfolders that hold images, other than those of training runs."""
    return list(filter(_holds_samples, subfolders(folder)))


def folder_names(folder: Path) -> list[str]:
    """Of all subfolders, with images or without."""
    return sorted({class_name(name) for name in contents(folder)[1]})


def class_names(train: Path, *held_out: Path) -> list[str]:
    """The folders of `train` that have images in some split. What is left out is named."""
    filled = {path for split in (train, *held_out) for path in image_folders(split)}
    names = {class_name(path.name) for path in filled} & {*folder_names(train)}
    if not names:
        raise InputError(f"{train} has no class folders with images ({', '.join(EXTENSIONS)})")
    strays = [
        path
        for split in (train, *held_out)
        for path in subfolders(split)
        if path not in filled and class_name(path.name) not in names
    ]
    if strays:
        warnings.warn(f"left out, with no images of a class: {some(strays)}", stacklevel=1)
    if loose := [train / name for name in contents(train)[0]]:
        warnings.warn(f"left out, in no class folder: {some(loose)}", stacklevel=1)
    return sorted(names)


def labelled_files(
    folder: Path, classes: list[str], other_splits: Sequence[Path] = ()
) -> list[tuple[Path, int]]:
    """The images under `folder`, which may lack some of `classes` but may not add any."""
    labels, files = {name: label for label, name in enumerate(classes)}, []
    others = {split.resolve() for split in other_splits} - {folder.resolve()}
    owners: dict[Path, tuple[Path, str]] = {}
    for own in image_folders(folder):
        if (name := class_name(own.name)) not in labels:
            raise InputError(f"{own} is a class that the training split does not have")
        for parent, real, images in _walk(own):
            first, owner = owners.setdefault(real, (parent, name))
            if images and owner != name:
                raise InputError(
                    f"{first} and {parent} are one folder, so its images could be {owner} or "
                    f"{name}; remove a link"
                )
            if images and parent != own and others.intersection(real.parents):
                raise InputError(f"{parent} and {real} are one folder in two splits; remove a link")
            if first == parent:
                files += [(parent / image, labels[name]) for image in images]
    if not files:
        raise InputError(f"{folder} has no images ({', '.join(EXTENSIONS)}) in class folders")
    return files
