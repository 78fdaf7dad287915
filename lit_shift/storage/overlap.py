"""Samples of a held-out split that a model was trained on."""

import numpy as np

from lit_shift.storage.provenance import Provenance

REMARKS = {
    "left_out": "leaving out {:,} that the model was trained on",
    "trained_on": "counting {:,} that the model was trained on",
    "unchecked": "perhaps counting training samples, of which there is no full record",
}


def scored(
    size: int, ids: np.ndarray | None, provenance: Provenance, counts_all: bool = False
) -> tuple[np.ndarray, dict[str, int]]:
    """Which of `size` samples to score, and the numbers that the result has to state.

    Training samples are left out, unless `counts_all` or there are no others.
    """
    is_new = np.ones(size, bool) if ids is None else ~np.isin(ids, provenance.ids)
    seen, leaves_out = size - int(is_new.sum()), is_new.any() and not counts_all
    overlap = {"left_out" if leaves_out else "trained_on": seen}
    if ids is None or not provenance.is_complete:
        overlap["unchecked"] = size - seen
    indices = np.flatnonzero(is_new) if leaves_out else np.arange(size)
    return indices, {key: count for key, count in overlap.items() if count}


def remarks(overlap: dict[str, int]) -> str:
    """To follow an accuracy."""
    return "".join(f", {REMARKS[key].format(count)}" for key, count in overlap.items())
