"""What a model was trained on, as a checkpoint or an exported folder keeps it."""

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from lit_shift._errors import InputError
from lit_shift.storage import checkpoint as checkpoints

KEY, FILE = "trained_on", "training_ids.npz"
NO_IDS = np.zeros(0, np.int64)


class HeldOut(NamedTuple):
    """How a validation split was taken from the training photos."""

    by: str  # a hash of each one's `content`; of its `name`, in format 2; its `place`, in format 1
    fraction: float


class Provenance(NamedTuple):
    """The default is that of a model which has not been trained.

    Attributes:
        ids: Sorted, of the samples that this run and those before it trained on.
        is_complete: False if it was also trained on samples whose ids are not known.
        fingerprint: Of the data of the latest run.
        held_out: Of that run, if it split its photos by itself.
    """

    ids: np.ndarray = NO_IDS
    is_complete: bool = True
    fingerprint: str | None = None
    held_out: HeldOut | None = None

    def having_seen(self, ids: np.ndarray | None) -> "Provenance":
        """None stands for samples that are not known."""
        if ids is None:
            return self._replace(is_complete=False)
        return self._replace(ids=np.union1d(self.ids, ids))

    def to_dict(self) -> dict[str, Any]:
        held_out = self.held_out and self.held_out._asdict()
        return {**self._asdict(), "ids": torch.from_numpy(self.ids), "held_out": held_out}

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> "Provenance":
        held_out = stored["held_out"] and HeldOut(**stored["held_out"])
        return cls(**{**stored, "ids": stored["ids"].cpu().numpy(), "held_out": held_out})


def of(checkpoint: checkpoints.Checkpoint) -> Provenance:
    """Formats 1 and 2 have no ids. Format 1 does not say whether it held any photos out."""
    own = checkpoints.own_part(checkpoint)
    if KEY in own:
        return Provenance.from_dict(own[KEY])
    held_out = HeldOut("place", 1.0) if own["format"] == 1 else None
    for state in checkpoint.values():  # a data module's state is under the name of its class
        if isinstance(state, dict) and (fraction := state.get("held_out_by_name")):
            held_out = HeldOut("name", fraction)
    return Provenance(is_complete=False, held_out=held_out)


def fingerprint_of(checkpoint: checkpoints.Checkpoint) -> str | None:
    """Also of one that was read without its tensors."""
    return checkpoints.own_part(checkpoint).get(KEY, {}).get("fingerprint")


def write(provenance: Provenance, folder: Path) -> None:
    """Beside an exported model."""
    np.savez(folder / FILE, ids=provenance.ids, is_complete=provenance.is_complete)


def read(folder: Path) -> Provenance:
    if not (folder / FILE).exists():
        return Provenance(is_complete=False)
    try:
        with np.load(folder / FILE) as stored:
            return Provenance(stored["ids"], bool(stored["is_complete"]))
    except Exception as error:  # a damaged archive can raise anything
        raise InputError(f"cannot read {folder / FILE}: {error}") from error
