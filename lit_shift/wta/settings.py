"""The head's settings: their defaults for a layer's size, and their limits."""

import dataclasses
import operator
from dataclasses import dataclass
from typing import Any

from lit_shift._errors import InputError

MOST_SECTIONS, MOST_BUCKETS = 1 << 16, 1 << 15
WIDEST_WINDOW = {"lookup": 16, "votes": 128}


@dataclass(frozen=True)
class Settings:
    scoring: str
    num_hashes: int
    sections: int
    window: int
    num_active: int | None  # None computes densely
    num_sampled: int | None  # None only in a dense head
    rehash_every: int
    seed: int
    exact_eval: bool
    exact_inference: bool

    @property
    def buckets(self) -> int:
        return self.window**self.sections

    def count(self, at_least: int, classes: int) -> int:
        """How many classes are active in a call that needs so many."""
        return min(max(self.num_active or 0, at_least), classes)


NAMES = tuple(field.name for field in dataclasses.fields(Settings))
_SIZED = ("num_hashes", "sections", "window", "rehash_every")


def whole(name: str, value: Any, least: int, most: int | None = None, why: str = "") -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise InputError(f"{name} must be an integer, got {value!r}")
    number = operator.index(value)
    if number < least or (most is not None and number > most):
        span = f"at least {least}" if most is None else f"from {least} to {most}"
        raise InputError(f"{name} must be {span}{why}, got {number}")
    return number


def _flag(name: str, value: Any) -> bool:
    if not isinstance(value, bool):
        raise InputError(f"{name} must be True or False, got {value!r}")
    return value


def _default_active(width: int, classes: int) -> int | None:
    """Scoring costs in proportion to the classes, and an exact logit to the width."""
    if classes < 2048 or width < 32 or classes * width < 1 << 20:
        return None
    return min(max(4 * classes // width // 16 * 16, 64), 256, classes // 32)


def _default_hashes(width: int, classes: int, active: int) -> int:
    """Wide layers need more. Among few classes, scoring may cost what the exact logits do."""
    affordable = min(10 * active * width // classes // 64 * 64, width // 2, 1024)
    return max(min(max(width // 4, 64), 256), affordable)


def _default_sampled(scoring: str, active: int | None) -> int | None:
    return active and (max(active // 2, 1) if scoring == "lookup" else 0)


def with_changes(width: int, classes: int, given: dict[str, Any], changes: dict[str, Any]) -> dict:
    """The given settings after these changes.

    A `num_sampled` that was chosen earlier, or came with a copy of a head's `settings`, must not
    stand in the way of a new `num_active` or `scoring`. If it does not fit them, it is dropped.
    """
    merged = {**given, **changes}
    is_copy = all(changes.get(name) is not None for name in _SIZED)
    sampled = merged.get("num_sampled")
    if isinstance(sampled, int) and (is_copy or "num_sampled" not in changes):
        rest = resolve(width, classes, {**merged, "num_sampled": None})
        most = _most_sampled(rest.scoring, rest.num_active, classes)
        if sampled > most or (is_copy and sampled == rest.num_sampled):
            merged["num_sampled"] = None
    return merged


def _most_sampled(scoring: str, active: int | None, classes: int) -> int:
    return (active or classes) if scoring == "lookup" else 0


def resolve(width: int, classes: int, given: dict[str, Any]) -> Settings:
    """A setting that is missing or None gets its default."""
    if unknown := sorted(set(given) - set(NAMES)):
        raise InputError(f"the head has no setting {unknown[0]!r}; it has {', '.join(NAMES)}")
    given = {name: value for name, value in given.items() if value is not None}
    scoring = given.get("scoring", "lookup")
    if scoring not in WIDEST_WINDOW:
        raise InputError(f"scoring must be 'lookup' or 'votes', got {scoring!r}")
    active = given.get("num_active", _default_active(width, classes))
    active = None if active is None else whole("num_active", active, 1, classes)
    sampled = given.get("num_sampled", _default_sampled(scoring, active))
    if sampled is not None:
        why = ", since num_active includes them" if scoring == "lookup" else " under votes"
        sampled = whole("num_sampled", sampled, 0, _most_sampled(scoring, active, classes), why)
    hashes, sections, window = (256, 3, 8)
    if scoring == "lookup":
        hashes, sections, window = (_default_hashes(width, classes, active or 0), 1, 16)
    widest = min(WIDEST_WINDOW[scoring], width)
    why = f" for {scoring} scoring of {width} features"
    settings = Settings(
        scoring,
        whole("num_hashes", given.get("num_hashes", hashes), 1),
        whole("sections", given.get("sections", sections), 1, 15),
        whole("window", given.get("window", min(window, width)), min(2, width), widest, why),
        active,
        sampled,
        whole("rehash_every", given.get("rehash_every", 16), 1),
        whole("seed", given.get("seed", 0), 0, 2**63 - 1),
        _flag("exact_eval", given.get("exact_eval", True)),
        _flag("exact_inference", given.get("exact_inference", False)),
    )
    whole("num_hashes * sections", settings.num_hashes * settings.sections, 1, MOST_SECTIONS)
    if scoring == "votes":
        whole("window ** sections, a table's buckets,", settings.buckets, 1, MOST_BUCKETS)
    return settings
