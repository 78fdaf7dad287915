"""The classes that `topk` may return, from its `allow` and `exclude`."""

import copy
import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from lit_shift.functional.checks import raise_if_any
from lit_shift.wta.losses.labels import PADDING

# A set of classes is worth listing while it holds at most one class in so many.
MIN_SPARSITY = 8


class ClassSet(NamedTuple):
    """One set for each sample, or a single row for all.

    `members` is a mask [rows, classes], or sorted lists [rows, any] that are padded with -1.
    """

    members: Tensor

    @staticmethod
    def parse(name: str, given: Tensor, features: Tensor, classes: int) -> "ClassSet":
        """Checks `topk`'s argument of this name, and gives it a row for each row of features."""
        if not isinstance(given, Tensor) or given.is_floating_point() or given.is_complex():
            kind = given.dtype if isinstance(given, Tensor) else type(given).__name__
            raise TypeError(f"{name} must be a tensor of class indices or a bool mask, got {kind}")
        if given.dtype == torch.uint8:
            raise TypeError(
                f"{name} is uint8, which could be a mask or class indices; pass {name}.bool() for "
                f"the one, or {name}.long() for the other"
            )
        leading, is_mask = features.shape[:-1], given.dtype == torch.bool
        sizes = given.shape[:-1]
        fits = not sizes or (
            len(sizes) == len(leading)
            and all(size in (1, full) for size, full in zip(sizes, leading, strict=True))
        )
        if not given.dim() or not fits or (is_mask and given.size(-1) != classes):
            last = classes if is_mask else "n"
            shape = ", ".join(map(str, (*leading, last)))
            raise ValueError(
                f"{name} must have shape [{last}] or [{shape}], got {list(given.shape)}"
            )
        given = given.to(features.device)
        if not is_mask:
            given = given.long()
            given = given.masked_fill(given == PADDING, -1).sort().values
            wrong = (given < -1) | (given >= classes)
            message = (
                f"{name} must hold classes from 0 to {classes - 1}, or {PADDING} or -1 as padding"
            )
            raise_if_any(wrong, message, lambda: f"; got {given[wrong][0]}")
        if sizes.numel() == 1:
            return ClassSet(given.reshape(1, given.size(-1)))
        rows = given.expand(*leading, -1).reshape(leading.numel(), given.size(-1))
        return ClassSet(rows.contiguous())

    @property
    def is_mask(self) -> bool:
        return self.members.dtype == torch.bool

    def contains(self, classes: Tensor) -> Tensor:
        """Whether each of [samples, any] classes, none of them negative, is in its sample's set."""
        members = self.members
        if self.is_mask:
            return members.expand(len(classes), -1).gather(1, classes)
        if not members.size(1):
            return torch.zeros_like(classes, dtype=torch.bool)
        positions = torch.searchsorted(members.squeeze(0), classes.contiguous())
        positions = positions.clamp_(max=members.size(1) - 1)
        return members.expand(len(classes), -1).gather(1, positions) == classes

    def mask(self, first: int, count: int) -> Tensor:
        """[rows, count], for the classes from `first` on."""
        if self.is_mask:
            return self.members[:, first : first + count]
        positions = (self.members - first).clamp_(-1, count) + 1
        # The first and the last column take the classes outside the range.
        padded = positions.new_zeros(len(positions), count + 2, dtype=torch.bool)
        return padded.scatter_(1, positions, True)[:, 1:-1]

    def within(self, classes: range) -> "ClassSet":
        """The members in this range, counted from its start."""
        if self.is_mask:
            return ClassSet(self.members[:, classes.start : classes.stop])
        members = self.members - classes.start
        outside = (members < 0) | (members >= len(classes))
        return ClassSet(members.masked_fill_(outside, -1).sort().values)

    def max_size(self) -> int:
        """The most members of any row. For a mask, this waits for the device."""
        return int(self.members.sum(1).max()) if self.is_mask else self.members.size(1)

    def to_indices(self, size: int) -> Tensor:
        """[rows, size]: each member once, and -1 elsewhere."""
        if self.is_mask:
            found, positions = self.members.to(torch.uint8).topk(size)
            return positions.masked_fill(found == 0, -1)
        lists = self.members.clone()
        lists[:, 1:].masked_fill_(self.members.diff() == 0, -1)
        return lists


class Restriction:
    """A class is permitted if it is in `allow`, where that is given, and not in `exclude`."""

    def __init__(
        self, allow: Tensor | None, exclude: Tensor | None, features: Tensor, classes: int
    ) -> None:
        self.classes = classes
        self.allow = None if allow is None else ClassSet.parse("allow", allow, features, classes)
        self.exclude = (
            None if exclude is None else ClassSet.parse("exclude", exclude, features, classes)
        )

    def _mapped(self, change: Callable[[ClassSet], ClassSet]) -> "Restriction":
        made = copy.copy(self)
        made.allow, made.exclude = (
            change(each) if each else None for each in (self.allow, self.exclude)
        )
        return made

    def to(self, device: torch.device | str) -> "Restriction":
        return self._mapped(lambda each: ClassSet(each.members.to(device)))

    def of_rows(self, rows: slice | Tensor) -> "Restriction":
        """For these of the samples."""
        return self._mapped(lambda s: s if len(s.members) == 1 else ClassSet(s.members[rows]))

    def within(self, classes: range) -> "Restriction":
        """For a layer that has only this range of the classes."""
        made = self._mapped(lambda each: each.within(classes))
        made.classes = len(classes)
        return made

    def apply(self, logits: Tensor, classes: Tensor) -> Tensor:
        """The logits of these classes, with -inf for padding and for those not permitted."""
        excluded, classes = classes < 0, classes.clamp(min=0)
        if self.allow:
            excluded = excluded | ~self.allow.contains(classes)
        if self.exclude:
            excluded = excluded | self.exclude.contains(classes)
        return logits.masked_fill(excluded, -math.inf)

    def apply_to_chunk(self, logits: Tensor, first: int) -> Tensor:
        """Writes -inf for those not permitted into the logits of the classes from `first` on."""
        count, exclude = logits.size(1), self.exclude
        if self.allow:
            logits.masked_fill_(~self.allow.mask(first, count), -math.inf)
        if exclude and logits.is_cpu and not exclude.is_mask:  # a GPU would wait for their number
            places = (exclude.members - first).expand(len(logits), -1)
            rows, columns = ((places >= 0) & (places < count)).nonzero(as_tuple=True)
            logits[rows, places[rows, columns]] = -math.inf
        elif exclude:
            logits.masked_fill_(exclude.mask(first, count), -math.inf)
        return logits

    def candidates(self) -> Tensor | None:
        """The allowed classes as padded lists, if they are few enough to compute them all."""
        if self.allow and (size := self.allow.max_size()) * MIN_SPARSITY <= self.classes:
            return self.allow.to_indices(size)
        return None

    def for_search(self) -> tuple[Tensor | None, Tensor | None]:
        """A mask of the permitted classes, and lists of further ones to leave out."""
        permitted, excluded = self.allow and self.allow.mask(0, self.classes), None
        if self.exclude and self.exclude.is_mask:
            others = ~self.exclude.members
            permitted = others if permitted is None else permitted & others
        elif self.exclude and self.exclude.members.size(1):
            excluded = self.exclude.members.contiguous()
        return None if permitted is None else permitted.contiguous(), excluded
