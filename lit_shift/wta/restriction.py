"""The classes that `topk` may return, from its `allow` and `exclude`."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from lit_shift.functional.checks import refuse
from lit_shift.wta.labels import PADDING

# A set of classes is worth listing while it holds at most one class in so many.
SPARSE = 8


class ClassSet(NamedTuple):
    """One set for each sample, or a single row for all.

    `members` is a mask [rows, classes], or sorted lists [rows, any] that are padded with -1.
    """

    members: Tensor

    @staticmethod
    def of(name: str, given: Tensor, features: Tensor, classes: int) -> "ClassSet":
        if not isinstance(given, Tensor) or given.is_floating_point() or given.is_complex():
            kind = given.dtype if isinstance(given, Tensor) else type(given).__name__
            raise TypeError(f"{name} must be a tensor of class indices or a bool mask, got {kind}")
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
            refuse(wrong, message, lambda: f"; got {given[wrong][0]}")
        if sizes.numel() == 1:
            return ClassSet(given.reshape(1, given.size(-1)))
        rows = given.expand(*leading, -1).reshape(leading.numel(), given.size(-1))
        return ClassSet(rows.contiguous())

    @property
    def is_mask(self) -> bool:
        return self.members.dtype == torch.bool

    def contains(self, classes: Tensor) -> Tensor:
        """For [samples, any] classes, none of them negative."""
        members = self.members
        if self.is_mask:
            return members.expand(len(classes), -1).gather(1, classes)
        if not members.size(1):
            return torch.zeros_like(classes, dtype=torch.bool)
        places = torch.searchsorted(members.squeeze(0), classes.contiguous())
        places = places.clamp_(max=members.size(1) - 1)
        return members.expand(len(classes), -1).gather(1, places) == classes

    def mask(self, first: int, count: int) -> Tensor:
        """[rows, count], for the classes from `first` on."""
        if self.is_mask:
            return self.members[:, first : first + count]
        places = (self.members - first).clamp_(-1, count) + 1
        return places.new_zeros(len(places), count + 2, dtype=torch.bool).scatter_(1, places, True)[
            :, 1:-1
        ]

    def size(self) -> int:
        """No row has more members. For a mask, this waits for the device."""
        return int(self.members.sum(1).max()) if self.is_mask else self.members.size(1)

    def listed(self, size: int) -> Tensor:
        """[rows, size]: each member once, and -1 elsewhere."""
        if self.is_mask:
            found, places = self.members.to(torch.uint8).topk(size)
            return places.masked_fill(found == 0, -1)
        lists = self.members.clone()
        lists[:, 1:].masked_fill_(self.members.diff() == 0, -1)
        return lists


class Restriction:
    """A class is permitted if it is in `allow`, where that is given, and not in `exclude`."""

    def __init__(
        self, allow: Tensor | None, exclude: Tensor | None, features: Tensor, classes: int
    ) -> None:
        self.classes = classes
        self.allow = None if allow is None else ClassSet.of("allow", allow, features, classes)
        self.exclude = (
            None if exclude is None else ClassSet.of("exclude", exclude, features, classes)
        )

    def apply(self, logits: Tensor, classes: Tensor) -> Tensor:
        """The logits of these classes, with -inf for padding and for those not permitted."""
        barred, classes = classes < 0, classes.clamp(min=0)
        if self.allow:
            barred = barred | ~self.allow.contains(classes)
        if self.exclude:
            barred = barred | self.exclude.contains(classes)
        return logits.masked_fill(barred, -math.inf)

    def apply_to_slice(self, logits: Tensor, first: int) -> Tensor:
        """Likewise for the logits of consecutive classes."""
        if self.allow:
            logits = logits.masked_fill(~self.allow.mask(first, logits.size(1)), -math.inf)
        if self.exclude:
            logits = logits.masked_fill(self.exclude.mask(first, logits.size(1)), -math.inf)
        return logits

    def candidates(self) -> Tensor | None:
        """The allowed classes as padded lists, if they are few enough to compute them all."""
        if self.allow and (size := self.allow.size()) * SPARSE <= self.classes:
            return self.allow.listed(size)
        return None

    def for_hashing(self, can_mask: bool) -> tuple[Tensor | None, int] | None:
        """A mask [classes] of those that no sample may have, and the most others that one may not.

        Without `can_mask` there is no mask. None means that too many classes are barred to hash.
        """
        barred, extra = None, 0
        for own, inverse in ((self.allow, True), (self.exclude, False)):
            if own is None:
                continue
            if can_mask and len(own.members) == 1:
                mask = own.mask(0, self.classes)[0] ^ inverse
                barred = mask if barred is None else barred | mask
            elif not inverse:
                extra += own.size()
            elif own.is_mask:
                extra += ClassSet(~own.members).size()
            else:
                return None
        return (barred, extra) if extra * SPARSE <= self.classes else None
