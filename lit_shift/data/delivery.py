"""Makes a loader's batches on the device that trains, from bytes and not from floats."""

from collections.abc import Iterator
from itertools import islice
from typing import Any

import torch
from torch import Tensor

from lit_shift.data.sampling import Resumable

RESIDENT_SHARE = 0.1  # of the device's free memory, for each split

Batch = tuple[Tensor, ...]


def room_on(device: torch.device) -> float:
    return RESIDENT_SHARE * torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else 0


def _sent(values: Tensor, device: torch.device) -> Tensor:
    """Only a copy from pinned memory lets the host go on. On MPS such copies are not safe."""
    values = values.pin_memory() if device.type == "cuda" else values
    return values.to(device, non_blocking=device.type != "mps")


class Delivering(Resumable):
    """Its batches are float32 inputs and labels, with the same values wherever they are made.

    A split that `may_reside` is copied to the device once if it fits, unless Pillow augments it.
    """

    transform: Any
    labels: Tensor
    may_reside = False
    device: torch.device | None = None  # None for the host
    _resident: Batch | None = None  # the stored samples and their labels; empty if they do not fit

    def __len__(self) -> int:
        raise NotImplementedError

    def read_batches(self, is_staged: bool) -> Iterator[Batch]:
        """Inputs and labels; or the two results of `transform.staged`, and labels."""
        raise NotImplementedError

    def read_stored(self) -> Iterator[Tensor]:
        """All the samples as they are stored, in order and in pieces."""
        raise NotImplementedError

    def deliver_to(self, device: torch.device | None) -> None:
        if device != self.device:
            self.device, self._resident = device, None

    def batches(self) -> Iterator[Batch]:
        if not (device := self.device):
            yield from self.read_batches(is_staged=False)
            return
        if self._resident is None:
            self._resident = self._copy_to(device)
        finish = self.transform.finisher(device)
        staged = self._gathered(device) if self._resident else self._streamed(device)
        for stored, places, labels in staged:
            yield finish(stored, places), labels

    def _copy_to(self, device: torch.device) -> Batch:
        if not self.may_reside or (self.sampler.shuffle and self.transform.augment):
            return ()
        whole, done = None, 0
        for piece in self.read_stored():
            if whole is None:
                if len(self.labels) * piece[0].nbytes + self.labels.nbytes > room_on(device):
                    return ()
                whole = piece.new_empty(len(self.labels), *piece.shape[1:], device=device)
            whole[done : done + len(piece)] = piece
            done += len(piece)
        return () if whole is None else (whole, self.labels.to(device))

    def _streamed(self, device: torch.device) -> Iterator[Batch]:
        for batch in self.read_batches(is_staged=True):
            yield tuple(_sent(part, device) for part in batch)

    def _gathered(self, device: torch.device) -> Iterator[Batch]:
        """The epoch's order and crops cross at its start."""
        assert self._resident
        (stored, labels), remaining = self._resident, max(len(self) - self.served, 0)
        indices, draws = self.sampler.pairs().T.contiguous()
        own_draws, excess = draws if self.sampler.shuffle else None, torch.zeros_like(draws)
        places = self.transform.places(stored.size(-1), own_draws, excess)
        parts = [_sent(part, device).split(self.batch_size) for part in (indices, places)]
        for own, own_places in islice(zip(*parts, strict=True), remaining):
            yield stored.index_select(0, own), own_places, labels.index_select(0, own)
