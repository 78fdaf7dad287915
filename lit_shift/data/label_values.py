"""Turns a label file's values, which are class names or class numbers, into labels."""

import itertools
import re
from collections import Counter
from pathlib import Path
from typing import NamedTuple

from lit_shift._errors import InputError
from lit_shift.data import folders
from lit_shift.data.label_table import folded

WITH_BOXES = re.compile(r"(.+?)(\s+-?[\d.]+){4}(\s.*)?", re.DOTALL)  # Kaggle's: `oak 1 2 3 4`


class Entry(NamedTuple):
    file: Path
    line: int
    value: str


def number(value: str) -> int | None:
    match = re.fullmatch(r"(\d{1,18})([.,]0+)?", value)
    return int(match[1]) if match else None


def counting_order(name: str) -> str:
    """As people and file managers sort: 2 before 10, and whatever the case."""
    return re.sub(r"\d+", lambda digits: digits[0].zfill(20), name.casefold())


class Classes:
    """`folder_names` are the classes and the folders that were left out for having no images."""

    def __init__(self, names: list[str], folder_names: list[str]) -> None:
        self.names, self.folder_names = names, folder_names
        counts = Counter(map(folded, names))
        self.by_name = {folded(n): label for label, n in enumerate(names) if counts[folded(n)] == 1}
        self.by_name |= {name: label for label, name in enumerate(names)}

    def named(self, value: str) -> int | None:
        label = self.by_name.get(folders.class_name(value), self.by_name.get(folded(value)))
        if label is None and (match := WITH_BOXES.fullmatch(value)):
            return self.named(match[1])
        return label

    def labels(self, source: Path, entries: list[Entry]) -> list[int]:
        named = [self.named(entry.value) for entry in entries]
        if None not in named:
            return [label for label in named if label is not None]
        numbers = [n for entry in entries if (n := number(entry.value)) is not None]
        if len(numbers) == len(entries):
            return self._numbered(source, entries, numbers)
        unknown = (entry for entry, label in zip(entries, named, strict=True) if label is None)
        raise self._lacking(source, min(unknown, key=lambda e: number(e.value) is not None))

    def _lacking(self, source: Path, entry: Entry) -> InputError:
        what = f"the class {entry.value}, which training lacks" if entry.value else "no class"
        if not entry.value.isprintable():
            what = f"the class {entry.value!r}, which training lacks"
        return InputError(
            f"{source}, line {entry.line}, gives {entry.file.name} {what}; give every class by "
            f"its name, such as {self.names[0]}, or every one by its number, from 0 to "
            f"{len(self.names) - 1} or from 1 to {len(self.names)}"
        )

    def _numbered(self, source: Path, entries: list[Entry], numbers: list[int]) -> list[int]:
        readings = {}
        # A spreadsheet writes the class 007 as 7.
        spelt = {number(name): name for name in self.names}
        if is_spelt := len(spelt) == len(self.names) and all(n in spelt for n in numbers):
            readings["as a name"] = [spelt[n] for n in numbers]
        orders = {
            "": self.names,
            " with the folders without images": self.folder_names,
            " in numeric or alphabetical order": sorted(self.names, key=counting_order),
        }
        for (order, names), first in itertools.product(orders.items(), [0] if is_spelt else [0, 1]):
            if first <= min(numbers) and max(numbers) < first + len(names):
                counted = [names[n - first] for n in numbers]
                if {*counted} <= {*self.names}:
                    readings[f"counting from {first}{order}"] = counted
        if not readings:
            raise self._lacking(source, entries[numbers.index(max(numbers))])
        (way, names), *others = readings.items()
        for other_way, other_names in others:
            for entry, name, other in zip(entries, names, other_names, strict=True):
                if name != other:
                    raise InputError(
                        f"{source}, line {entry.line}: the class {entry.value} is {name} {way}, "
                        f"and {other} {other_way}; give the classes' names"
                    )
        return [self.by_name[name] for name in names]
