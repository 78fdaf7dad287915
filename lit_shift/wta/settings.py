"""The head's settings: their defaults for a layer's size, and their limits."""

import dataclasses
import math
import operator
from dataclasses import dataclass
from numbers import Real
from typing import Any

from lit_shift._errors import InputError

MAX_CLASSES, MAX_SECTIONS, MAX_BUCKETS = 1 << 30, 1 << 16, 1 << 15
MAX_WINDOW = {"lookup": 16, "votes": 128}


@dataclass(frozen=True)
class Settings:
    """`WTAHashHead` describes each. Pickled heads refer to this class and its fields by name."""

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
    search_effort: float = 1.0

    @property
    def buckets(self) -> int:
        return self.window**self.sections

    def active_count(self, at_least: int, classes: int) -> int:
        """How many classes are active in a call that needs so many."""
        return min(max(self.num_active or 0, at_least), classes)


NAMES = tuple(field.name for field in dataclasses.fields(Settings))
# `head.settings` has a value for each of these, and a user seldom gives them all.
_ALWAYS_RESOLVED = ("num_hashes", "sections", "window", "rehash_every")


def check_int(name: str, value: Any, low: int, high: int | None = None, why: str = "") -> int:
    """Returns `value` as an int from `low` to `high`. An error puts `why` after that range."""
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise InputError(f"{name} must be an integer, got {value!r}")
    number = operator.index(value)
    if number < low or (high is not None and number > high):
        span = f"at least {low}" if high is None else f"from {low} to {high}"
        raise InputError(f"{name} must be {span}{why}, got {number}")
    return number


def check_bool(name: str, value: Any) -> bool:
    if not isinstance(value, bool):
        raise InputError(f"{name} must be True or False, got {value!r}")
    return value


def _check_effort(value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, Real) or not 0 <= float(value) < math.inf:
        raise InputError(f"search_effort must be a number that is not negative, got {value!r}")
    return float(value)


def _default_active(width: int, classes: int) -> int | None:
    """Scoring costs in proportion to the classes, and an exact logit to the width."""
    if classes < 2048 or width < 32 or classes * width < 1 << 20:
        return None
    return min(max(4 * classes // width // 16 * 16, 64), 256, classes // 32)


def _default_hashes(width: int, classes: int, active: int) -> int:
    """Wide layers need more. Among few classes, scoring may cost what the exact logits do."""
    affordable = min(10 * active * width // classes // 64 * 64, width // 2, 1024)
    return max(min(max(width // 4, 64), 256), affordable)


def _default_window(width: int) -> int:
    """Among few features, the same few would win every large window, and the rest go unseen."""
    return 4 if width < 192 else 16


def _default_sampled(scoring: str, active: int | None) -> int | None:
    return active and (max(active // 2, 1) if scoring == "lookup" else 0)


def has_default_draws(settings: Settings, width: int, classes: int) -> bool:
    """Whether nobody has chosen how many classes each sample gets, so that probes may."""
    active = _default_active(width, classes)
    default = "lookup", active, _default_sampled("lookup", active)
    return (settings.scoring, settings.num_active, settings.num_sampled) == default


def merge_settings(
    width: int, classes: int, given: dict[str, Any], changes: dict[str, Any]
) -> dict:
    """The settings that the user has given, after these changes.

    A `num_sampled` that was chosen earlier, or came with a copy of a head's `settings`, must not
    stand in the way of a new `num_active` or `scoring`. If it does not fit them, it is dropped.
    """
    merged = {**given, **changes}
    is_copy = all(changes.get(name) is not None for name in _ALWAYS_RESOLVED)
    sampled = merged.get("num_sampled")
    if isinstance(sampled, int) and (is_copy or "num_sampled" not in changes):
        rest = resolve_settings(width, classes, {**merged, "num_sampled": None})
        limit = _max_sampled(rest.scoring, rest.num_active, classes)
        if sampled > limit or (is_copy and sampled == rest.num_sampled):
            merged["num_sampled"] = None
    return merged


def _max_sampled(scoring: str, active: int | None, classes: int) -> int:
    return (active or classes) if scoring == "lookup" else 0


def resolve_settings(width: int, classes: int, given: dict[str, Any]) -> Settings:
    """Checks the given settings, and fills in the default of each that is missing or None."""
    if unknown := sorted(set(given) - set(NAMES)):
        raise InputError(f"the head has no setting {unknown[0]!r}; it has {', '.join(NAMES)}")
    given = {name: value for name, value in given.items() if value is not None}
    scoring = given.get("scoring", "lookup")
    if scoring not in MAX_WINDOW:
        raise InputError(f"scoring must be 'lookup' or 'votes', got {scoring!r}")
    active = given.get("num_active", _default_active(width, classes))
    active = None if active is None else check_int("num_active", active, 1, classes)
    sampled = given.get("num_sampled", _default_sampled(scoring, active))
    if sampled is not None:
        why = ", since num_active includes them" if scoring == "lookup" else " under votes"
        sampled = check_int("num_sampled", sampled, 0, _max_sampled(scoring, active, classes), why)
    hashes, sections, window = (256, 3, 8)
    if scoring == "lookup":
        hashes, sections, window = (
            _default_hashes(width, classes, active or 0),
            1,
            _default_window(width),
        )
    max_window = min(MAX_WINDOW[scoring], width)
    why = f" for {scoring} scoring of {width} features"
    settings = Settings(
        scoring,
        check_int("num_hashes", given.get("num_hashes", hashes), 1),
        check_int("sections", given.get("sections", sections), 1, 15),
        check_int(
            "window", given.get("window", min(window, width)), min(2, width), max_window, why
        ),
        active,
        sampled,
        check_int("rehash_every", given.get("rehash_every", 16), 1),
        check_int("seed", given.get("seed", 0), 0, 2**63 - 1),
        check_bool("exact_eval", given.get("exact_eval", True)),
        check_bool("exact_inference", given.get("exact_inference", False)),
        _check_effort(given.get("search_effort", 1.0)),
    )
    check_int("num_hashes * sections", settings.num_hashes * settings.sections, 1, MAX_SECTIONS)
    if scoring == "votes":
        check_int("window ** sections, a table's buckets,", settings.buckets, 1, MAX_BUCKETS)
    return settings
