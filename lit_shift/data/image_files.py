"""A split of photos, which stay on disk."""

import copy
import os
import warnings
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from lit_shift._errors import InputError
from lit_shift.data import file_index
from lit_shift.data.reading import chunks
from lit_shift.preprocessing.resize import Resize


class ImageFiles:
    """Samples that are read when asked for.

    The paths are one array: each worker would copy Python objects as it counts references.
    """

    def __init__(self, folder: Path, files: Sequence[tuple[Path, int]], workers: int) -> None:
        self.paths = np.array([os.fsencode(path) for path, _ in files])
        self.labels = torch.tensor([label for _, label in files])
        self.entries = file_index.index(folder, self.paths, workers)
        self.resize, self.exact = Resize(8), True

    @property
    def ids(self) -> np.ndarray:
        return self.entries["id"]

    def contents(self) -> np.ndarray:
        return np.stack([self.ids, self.labels.numpy()], 1)

    def path(self, index: int) -> Path:
        return Path(os.fsdecode(self.paths[index]))

    def read(self, indices: Tensor) -> Tensor:
        return self.read_with_excess(indices)[0]

    def read_with_excess(self, indices: Tensor) -> tuple[Tensor, Tensor]:
        return self.resize.batch(map(self.path, indices.tolist()), self.exact)

    def keep(self, mask: np.ndarray) -> "ImageFiles":
        kept = copy.copy(self)
        kept.paths, kept.entries = self.paths[mask], self.entries[mask]
        kept.labels = self.labels[torch.from_numpy(mask)]
        return kept

    def _faults(self, indices: Tensor) -> list[str]:
        faults = []
        for index in indices.tolist():
            try:
                self.resize._replace(image_size=8)(self.path(index), exact=False)
                faults.append("")
            except InputError as error:
                faults.append(str(error))
        return faults

    def without_corrupt(self, workers: int) -> "ImageFiles":
        """Reads every file, and names each one that it leaves out."""
        faults = [f for chunk in chunks(self._faults, len(self.labels), workers) for f in chunk]
        for fault in filter(None, faults):
            warnings.warn(f"skipped: {fault}", stacklevel=1)
        if all(faults):
            raise InputError(f"no image of a split can be read: {faults[0]}")
        return self.keep(np.array([not fault for fault in faults]))
