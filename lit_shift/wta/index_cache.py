"""Holds a head's two indexes, and builds each when it is first needed."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from lit_shift.wta.index import SearchIndex, TrainingIndex, storage_key
from lit_shift.wta.settings import Settings


class IndexCache:
    """Training and inference have an index each, so that neither disturbs the other."""

    def __init__(self, unit_rows: bool) -> None:
        self.unit_rows = unit_rows
        self.training: TrainingIndex | None = None
        self.search: SearchIndex | None = None

    def clear(self) -> None:
        self.training = self.search = None

    def for_training(
        self, settings: Settings, weight: Tensor, bias: Tensor | None
    ) -> TrainingIndex:
        index = self.training
        if not index or index.storage_key != storage_key(weight, bias):
            index = self.training = TrainingIndex(settings, weight, bias, self.unit_rows)
        return index

    def for_search(
        self, settings: Settings, weight: Tensor, bias: Tensor | None, samples_seen: int
    ) -> SearchIndex:
        """An index whose codes are those of the parameters as they are now."""
        index = self.search
        if index and index.storage_key == storage_key(weight, bias):
            index.rehash_if_changed(weight, bias, samples_seen)
        else:
            index = self.search = SearchIndex(settings, weight, bias, self.unit_rows, samples_seen)
        return index

    @contextmanager
    def updating_rows(self, weight: Tensor) -> Iterator[Tensor]:
        """Gives an optimizer a mask [classes], in which to set the rows that it changes.

        The next rehash can then skip the others.
        """
        index, version = self.training, weight._version
        yield index.dirty if index else weight.new_empty(len(weight), dtype=torch.bool)
        if index:
            index.confirm_dirty_rows(version, weight)
