"""The labels of a flat validation folder: a table, or a list in the order of the files."""

import re
from pathlib import Path

from lit_shift._errors import InputError
from lit_shift.data import folders
from lit_shift.data.label_table import Table, find_table, folded, read_rows, sniff_separator
from lit_shift.data.label_values import Classes, Entry, counting_order, number

LABEL_HEADING = re.compile(
    r"(true|gt)?(label|class|category|target|species|synset|wnid|y)(e?s)?(name|id|idx|index)?"
    r"|predictionstring|groundtruth"
)


def _text(source: Path) -> str:
    try:
        return source.read_text("utf-8-sig")
    except OSError as error:
        raise InputError(f"cannot read the labels {source}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise InputError(f"{source} is not UTF-8 text; save it as CSV UTF-8") from error


def _is_label_heading(cell: str) -> bool:
    return bool(LABEL_HEADING.fullmatch(re.sub(r"[\W_]", "", folded(cell))))


def _label_columns(source: Path, table: Table, classes: Classes) -> list[int]:
    """Those that a heading marks, or else any. Names go before numbers."""
    width = max(len(row.cells) for _, row in table.rows)
    columns = [column for column in range(width) if column != table.file_column]
    headed = [c for c in columns if any(_is_label_heading(row.cell(c)) for row in table.above)]
    values = {c: {row.cell(c) for _, row in table.rows} - {""} for c in headed or columns}
    if named := [c for c in values if any(classes.named(v) is not None for v in values[c])]:
        return named
    filled = [column for column in values if values[column]]
    numeric = [c for c in filled if all(number(value) is not None for value in values[c])]
    for row in [] if headed else table.above[-1:]:
        for heading in (row.cell(column) for column in numeric):
            if heading and number(heading) is None:
                raise InputError(
                    f"{source}: the numbers under {heading} could be classes or something else; "
                    "head the column of classes `label`"
                )
    return numeric or filled[:1] or list(values)[:1]


def _from_table(source: Path, table: Table, classes: Classes) -> dict[Path, int]:
    given: dict[Path, tuple[int, str]] = {}
    for column in _label_columns(source, table, classes):
        entries = [Entry(file, row.line, row.cell(column)) for file, row in table.rows]
        for entry, label in zip(entries, classes.labels(source, entries), strict=True):
            place = f"{classes.names[label]} (line {entry.line}, column {column + 1})"
            first, first_place = given.setdefault(entry.file, (label, place))
            if first != label:
                raise InputError(
                    f"{source} gives {entry.file.name} both {first_place} and {place}; keep one"
                )
    return {file: label for file, (label, _) in given.items()}


def _may_be_the_devkits(source: Path, values: list[str], classes: Classes) -> bool:
    """Its numbers start at 1, and its classes are WordNet's."""
    are_synsets = all(re.fullmatch(r"n\d{8}", name) for name in classes.names)
    return all(map(number, values)) and (are_synsets or source.with_name("meta.mat").is_file())


def _devkit_names(source: Path) -> dict[str, str]:
    """The devkit does not number the classes in sorted order. Its meta.mat translates."""
    meta = source.with_name("meta.mat")
    if not meta.is_file():
        raise InputError(
            f"{source} has numbers alone. As the devkit's, it needs {meta} beside it; as the "
            "classes' own, it needs each file's name before its number"
        )
    try:
        from scipy.io import loadmat
    except ImportError as error:
        raise InputError(f"reading the devkit's {meta} needs: pip install scipy") from error
    try:
        synsets = loadmat(meta, squeeze_me=True)["synsets"]
        return {str(s["ILSVRC2012_ID"]): str(s["WNID"]) for s in synsets}
    except Exception as error:  # a damaged file can make the reader raise anything
        raise InputError(f"{meta} is not the ImageNet devkit's list of synsets: {error}") from error


def _lines(text: str, classes: Classes) -> list[tuple[int, str]]:
    """Each line's number and its one value, without a spreadsheet's quotes and empty cells."""
    lines = []
    for line, value in enumerate(map(str.strip, text.split("\n")), 1):
        if classes.named(value) is None:
            value = "\t".join(c for row in read_rows(value.strip(",; "), "\t") for c in row.cells)
        if value.strip():
            lines.append((line, value.strip()))
    return lines


def _check_order(source: Path, files: list[Path]) -> None:
    counted = sorted(files, key=lambda file: [*map(counting_order, file.parts)])
    for file, other in zip(files, counted, strict=True):
        if file != other:
            raise InputError(
                f"{source} names no files, so its lines could be in sorted order, with {file} "
                f"before {other}, or in a file manager's, with the two reversed. Give a table "
                f"of files and classes, with lines such as `{file.name},<class>`"
            )


def _from_list(source: Path, text: str, files: list[Path], classes: Classes) -> dict[Path, int]:
    lines = _lines(text, classes)
    known = (classes.named(v) is not None or number(v) is not None for _, v in lines)
    start = next((index for index, is_label in enumerate(known) if is_label), 0)
    if len(lines) - start == len(files):  # what is above is a title or a header
        lines = lines[start:]
    if len(lines) != len(files):
        raise InputError(
            f"{source}, with {sniff_separator(text, len(files))!r} between its cells, has no row "
            f"with both an image's name, such as {files[0].name}, and a class; and as one class a "
            f"line it has {len(lines)} labels for {len(files)} images"
        )
    _check_order(source, files)
    are_names = all(classes.named(value) is not None for _, value in lines)
    if not are_names and _may_be_the_devkits(source, [value for _, value in lines], classes):
        names = _devkit_names(source)
        lines = [(line, names.get(v, f"number {v} of the devkit")) for line, v in lines]
    entries = [Entry(file, *line) for file, line in zip(files, lines, strict=True)]
    return dict(zip(files, classes.labels(source, entries), strict=True))


def labelled_flat_files(folder: Path, source: Path, classes: Classes) -> list[tuple[Path, int]]:
    files = list(folders.image_files(folder))
    if not files:
        raise InputError(f"{folder} has no images")
    text = _text(source)
    if table := find_table(source, text, folder, files):
        given = _from_table(source, table, classes)
    else:
        given = _from_list(source, text, files, classes)
    if missing := [file for file in files if file not in given]:
        message = f"{source} has no label for {folders.some(missing)}"
        if table and table.others and not any(map(_is_label_heading, table.others[-1].cells)):
            row = table.others[-1]
            message += f"; {row.cell(table.file_column)!r} on line {row.line} is no image's name"
        raise InputError(message)
    return [(file, given[file]) for file in files]
