"""The labels of a flat validation folder, in the forms in which ImageNet's are handed round."""

from pathlib import Path

from scipy.io import loadmat

from lit_shift._errors import InputError
from lit_shift.data import folders


def _devkit_names(label_file: Path) -> dict[str, str]:
    """The devkit does not number the classes in sorted order. Its meta.mat translates."""
    meta = label_file.with_name("meta.mat")
    if not meta.is_file():
        raise InputError(
            f"{label_file} has the devkit's class numbers, so it needs {meta} beside it"
        )
    synsets = loadmat(meta, squeeze_me=True)["synsets"]
    return {str(s["ILSVRC2012_ID"]): str(s["WNID"]) for s in synsets}


def _rows(label_file: Path, files: list[Path]) -> list[tuple[str, str]]:
    """Each line as (a file's stem, its class's name or number)."""
    try:
        lines = [
            s for line in label_file.read_text("utf-8-sig").splitlines() if (s := line.strip())
        ]
    except (OSError, UnicodeDecodeError) as error:
        raise InputError(f"cannot read the labels {label_file}: {error}") from error
    if lines[:1] == ["ImageId,PredictionString"]:  # Kaggle's: the class, and then its boxes
        return [
            (stem, "".join(rest.split()[:1]))
            for stem, _, rest in (s.partition(",") for s in lines[1:])
        ]
    if all(len(line.split()) == 2 for line in lines):
        return [(Path(name).stem, label) for name, label in map(str.split, lines)]
    if len(lines) != len(files):
        raise InputError(f"{label_file} has {len(lines)} labels for {len(files)} images")
    if all(map(str.isdecimal, lines)):
        names = _devkit_names(label_file)
        lines = [names.get(line, f"number {line} of the devkit") for line in lines]
    return [(file.stem, line) for file, line in zip(files, lines, strict=True)]


def labelled_flat_files(
    folder: Path, label_file: Path, classes: list[str]
) -> list[tuple[Path, int]]:
    files = list(folders.image_files(folder))
    if not files:
        raise InputError(f"{folder} has no images")
    given = dict(_rows(label_file, files))
    labels = {name: label for label, name in enumerate(classes)}
    if not all(folders.class_name(name) in labels for name in given.values()):
        labels |= {str(label): label for label in range(len(classes))}
    found = []
    for file in files:
        if file.stem not in given:
            raise InputError(f"{label_file} has no label for {file}")
        if (name := folders.class_name(given[file.stem])) not in labels:
            raise InputError(
                f"{label_file} gives {file.name} the class {name}, which training lacks"
            )
        found.append((file, labels[name]))
    return found
