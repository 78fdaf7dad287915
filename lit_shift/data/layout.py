"""Whether a root's folders are splits or classes, and which split each one is.

Contents decide the first: a split holds class folders. Names decide the second.
"""

import json
import re
import warnings
from collections.abc import Sequence
from pathlib import Path

from lit_shift._errors import InputError
from lit_shift.data import folders

SPLITS = ("train", "val", "test")
USUAL_NAMES = ("train", "val", "valid", "validation", "test")  # these win over other spellings
WORDS = {
    "train": "train|training|trn",
    "val": "val|valid|validate|validation|dev|eval|evaluation|holdout|heldout",
    "test": "test|testing|tst",
}

Contents = dict[Path, set[str]]  # each folder of the root, and the class folders in it


def role_of(folder: Path) -> str | None:
    """The split that a name such as `seg_train`, `TestSet` or `val2017` stands for."""
    words = re.findall("[a-z]+", re.sub("(?<=[a-z])(?=[A-Z])", " ", folder.name).lower())
    roles = [
        role
        for role, pattern in WORDS.items()
        if any(re.fullmatch(f"({pattern})(s|set|data|dataset|images)?", word) for word in words)
    ]
    return roles[0] if len(roles) == 1 else None


def _is_usual(folder: Path) -> bool:
    return folder.name.lower() in USUAL_NAMES


def _unwrapped(folder: Path) -> Path:
    """Unpacking an archive often gives `train/train/<class>/`."""
    inner = folders.image_folders(folder)
    if len(inner) == 1 and inner[0].name == folder.name and folders.image_folders(inner[0]):
        return inner[0]
    return folder


def _alike(one: set[str], other: set[str]) -> bool:
    return 2 * len(one & other) > min(len(one), len(other))


def _two_readings(root: Path, found: Sequence[Path], as_splits: str) -> InputError:
    names = folders.some([Path(folder.name) for folder in found])
    return InputError(
        f"the folders of {root} ({names}) could be classes or splits. For classes, give the "
        f"option splits as an empty list. For splits, {as_splits}"
    )


def _listed(found: Sequence[Path]) -> str:
    return json.dumps([folder.name for folder in found], ensure_ascii=False)


def _name_them(found: Sequence[Path]) -> str:
    example = _listed(found[:3])
    return f"list them in that option in the order training, validation, test, such as {example}"


def _pick(candidates: list[Path], split: str) -> Path | None:
    if usual := [folder for folder in candidates if _is_usual(folder)]:
        first = min((folder.name.lower() for folder in usual), key=USUAL_NAMES.index)
        candidates = [folder for folder in usual if folder.name.lower() == first]
    if len(candidates) > 1:
        raise InputError(
            f"{candidates[0]} and {candidates[1]} could each be the {split} split; list the "
            "training, validation and test folders in the option splits"
        )
    return candidates[0] if candidates else None


def _training_folder(root: Path, held: Contents) -> Path | None:
    """None where the root's folders are classes."""
    named = [folder for folder in held if role_of(folder)]
    fewest = 1 if len(named) == len(held) else 2
    trains = [f for f in named if role_of(f) == "train" and len(held[f]) >= fewest]
    if trains:
        return _pick(trains, "training")
    roles = {role_of(folder) for folder in named}
    if "train" in roles and (len(roles) > 1 or len(held) == 1) and 2 * len(named) > len(held):
        raise _two_readings(root, named, "sort their images into class folders: they have none")
    widest = max(held, key=lambda folder: len(held[folder]))
    if len(held[widest]) < 2:
        return None
    twins = [folder for folder in held if _alike(held[folder], held[widest])]
    unnamed = [folder for folder in twins if folder not in named]
    if len(unnamed) == 1 < len(twins):
        return unnamed[0]
    if all(folders.contents(folder)[0] for folder in twins):  # they have images of their own
        return None
    if len(held) == 1:
        raise _two_readings(root, twins, f"give {widest} as the root")
    if {*held} <= {widest, *named} or (len(twins) > 1 and 2 * len(twins) >= len(held)):
        raise _two_readings(root, list(held), _name_them(twins))
    return None


def _held_out_folders(root: Path, held: Contents, train: Path, has_labels: bool) -> list[Path]:
    """The validation folder, and then the test folder."""
    sharing = {folder for folder in held if held[folder] & held[train]}
    vals, tests = ([f for f in held if role_of(f) == role] for role in ("val", "test"))
    unnamed = [folder for folder in held if not role_of(folder) and folder != train]
    evident = has_labels or any(
        folder in sharing or (_is_usual(folder) and _is_usual(train)) for folder in vals + tests
    )
    val = _pick([f for f in vals if f in sharing or _is_usual(f) or has_labels], "validation")
    # A test folder without class folders has no labels, unless they are given.
    tests = [folder for folder in tests if folder in sharing or (has_labels and not val)]
    if not val and not tests and len(unnamed) == 1 and _alike(held[unnamed[0]], held[train]):
        raise InputError(
            f"{unnamed[0]} could hold validation photos, or altered copies of those in {train}. "
            f"To validate on it, give the option splits as {_listed([train, *unnamed])}; to "
            f"leave it out, as {_listed([train])}"
        )
    if unnamed and not evident:
        raise _two_readings(root, list(held), _name_them([train]))
    if val and len(tests) > 1:
        tests = list(filter(_is_usual, tests))
    return [folder for folder in (val, _pick(tests, "test")) if folder]


def find_splits(root: Path, has_labels: bool) -> dict[str, Path]:
    """Each split's folder. `has_labels` says that the validation images have a label file."""
    held = {
        folder: {
            folders.class_name(own.name).casefold()
            for own in folders.image_folders(_unwrapped(folder))
        }
        for folder in folders.image_folders(root)
    }
    if not held or not (train := _training_folder(root, held)):
        return {"train": root}
    found = [train, *_held_out_folders(root, held, train, has_labels)]
    if unused := [
        f for f in folders.subfolders(root) if f not in found and (f in held or role_of(f))
    ]:
        warnings.warn(f"left out, as no labelled split: {folders.some(unused)}", stacklevel=1)
    return dict(zip(SPLITS, map(_unwrapped, found), strict=False))


def named_splits(root: Path, names: Sequence[str]) -> dict[str, Path]:
    """The user's own choice. Without names, the root holds the classes."""
    if isinstance(names, str) or len(names) > len(SPLITS) or len({*names}) < len(names):
        raise InputError(f"splits takes a list of up to three different folders, got {names!r}")
    for name in names:
        if not (root / name).is_dir():
            raise InputError(f"splits names {name}, and {root} has no such folder")
    return dict(zip(SPLITS, [_unwrapped(root / name) for name in names] or [root], strict=False))
