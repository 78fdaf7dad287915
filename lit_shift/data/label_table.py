"""Finds the rows of a table that name images, whatever its separator, title and column order."""

import csv
import io
import re
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import NamedTuple

from lit_shift._errors import InputError
from lit_shift.data import folders

SEPARATORS = "\t;|,"  # commas last, since cells often hold one
FILE_HEADING = re.compile("file|image|img|photo|path|^id$|^name$")


class Row(NamedTuple):
    line: int
    cells: list[str]

    def cell(self, column: int) -> str:
        return self.cells[column] if column < len(self.cells) else ""


class Table(NamedTuple):
    above: list[Row]  # the title and the header, if there are any
    rows: list[tuple[Path, Row]]
    file_column: int
    others: list[Row]  # those that name no image


def folded(text: str) -> str:
    return folders.class_name(" ".join(text.split())).casefold()


def read_rows(text: str, separator: str) -> list[Row]:
    """Those that are not empty. A space separates only the first cell from the rest."""
    text = text.replace("\t", " ") if separator == " " else text
    reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True)
    try:
        rows = [Row(reader.line_num, [cell.strip() for cell in cells]) for cells in reader]
    except csv.Error:  # a stray quote has swallowed more than a cell can hold
        return []
    if separator == " ":
        rows = [Row(line, [*cells[:1], " ".join(cells[1:]).strip()]) for line, cells in rows]
    return [row for row in rows if any(row.cells)]


def sniff_separator(text: str, count: int) -> str:
    """That of a row of median length among the last `count`, which are below any title."""
    lines = sorted([line for line in text.split("\n") if re.search(r"\w", line)][-count:], key=len)
    sniffer = csv.Sniffer()
    sniffer.preferred = list(SEPARATORS)
    try:
        return sniffer.sniff(lines[len(lines) // 2][:1000] if lines else "", SEPARATORS).delimiter
    except csv.Error:
        return " "


def _own_rows(rows: list[Row], column: int, folder: Path) -> list[Row]:
    """A table of all splits may have both `train/1.jpg` and `val/1.jpg`."""
    parents = [folded(row.cell(column)).replace("\\", "/").split("/")[:-1] for row in rows]
    own = folded(folder.name)
    if not any(own in names for names in parents):
        return rows
    return [row for row, names in zip(rows, parents, strict=True) if own in names or not names]


def _spellings(path: str) -> Iterator[str]:
    """From the most exact to the least: without leading folders, and without the extension."""
    parts = path.replace("\\", "/").split("/")
    for start in range(len(parts)):
        yield (tail := "/".join(parts[start:]))
        yield re.sub(r"\.[A-Za-z]\w*$", "", tail)


class _Finder:
    """The files that a cell can mean."""

    def __init__(self, folder: Path, files: list[Path]) -> None:
        self.exact: dict[str, list[Path]] = {}
        self.any_case: dict[str, list[Path]] = {}
        for file in files:
            for key in {*_spellings(folders.class_name("/".join(file.parts[len(folder.parts) :])))}:
                self.exact.setdefault(key, []).append(file)
                # A spreadsheet writes the name 007 as 7.
                loose = str(int(key)) if key.isdecimal() else folded(key)
                self.any_case.setdefault(loose, []).append(file)

    def __call__(self, cell: str) -> list[Path]:
        for key in _spellings(folders.class_name(cell)):
            if found := self.exact.get(key) or self.any_case.get(folded(key)):
                return found
        return []


def find_table(source: Path, text: str, folder: Path, files: list[Path]) -> Table | None:
    """By the column that names the images best. None if none names any."""
    find, best, table = cache(_Finder(folder, files)), (False, False, 0), None
    rows = read_rows(text, separator := sniff_separator(text, len(files)))
    if separator == "\t":  # lines of `file class` may mix tabs and spaces
        rows = [Row(n, cells if cells[1:] else cells[0].split(None, 1)) for n, cells in rows]
    rows = [row for row in rows if sum(map(bool, row.cells)) > 1]
    for column in range(max((len(row.cells) for row in rows), default=0)):
        own = _own_rows(rows, column, folder)
        named = [(found[0], row) for row in own if (found := find(row.cell(column)))]
        if not named:
            continue
        above = own[: own.index(named[0][1])]
        others = [row for row in own if not find(row.cell(column))]
        # Row numbers can look like the names of 0.png, 1.png and so on.
        has_extension = named[0][1].cell(column).lower().endswith(folders.EXTENSIONS)
        is_headed = any(FILE_HEADING.search(folded(row.cell(column))) for row in above)
        score = (has_extension, is_headed, len({file for file, _ in named}))
        if score > best:
            best, table = score, Table(above, named, column, others)
    if table is None:
        return None
    for _, row in table.rows:
        if len(found := find(cell := row.cell(table.file_column))) > 1:
            raise InputError(
                f"{source}, line {row.line}: {cell} could be {found[0]} or {found[1]}; give its "
                "folder and extension"
            )
    return table
