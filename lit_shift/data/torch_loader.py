"""The loader that needs no system library."""

import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, default_convert

from lit_shift._errors import InputError
from lit_shift.data.delivery import Batch, Delivering
from lit_shift.data.samples import Samples, read_with_excess
from lit_shift.data.sampling import EpochSampler
from lit_shift.preprocessing.threads import on_threads
from lit_shift.preprocessing.transforms import Transform

PIECE = 4096  # samples


class Batches(Dataset):
    """Turns an `EpochSampler`'s pairs into a model's float32 input and its labels."""

    def __init__(
        self, samples: Samples, transform: Transform, augment: bool, threads: int = 1
    ) -> None:
        self.samples, self.transform, self.augment = samples, transform, augment
        self.threads = threads  # that read a batch
        self.is_staged = False  # whether the transform's second half is left to a device

    def __len__(self) -> int:
        return len(self.samples.labels)

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        """One sample, not augmented."""
        stored, excess = read_with_excess(self.samples, torch.tensor([index]))
        return self.transform(stored, None, excess)[0], self.samples.labels[index]

    def _read(self, indices: Tensor) -> tuple[Tensor, Tensor]:
        read = partial(read_with_excess, self.samples)
        if self.threads < 2:
            return read(indices)
        stored, excess = zip(
            *on_threads(read, indices.chunk(self.threads), self.threads), strict=True
        )
        return torch.cat(stored), torch.cat(excess)

    def __getitems__(self, pairs: list[tuple[int, int]]) -> Batch | InputError:
        """An error is handed back, because DataLoader would bury a worker's in a traceback."""
        indices, draws = torch.tensor(pairs).unbind(1)
        try:
            stored, excess = self._read(indices)
        except InputError as error:
            return error
        given, labels = (stored, draws if self.augment else None, excess), self.samples.labels
        inputs = self.transform.staged(*given) if self.is_staged else [self.transform(*given)]
        return *inputs, labels[indices]


class RaisingLoader(DataLoader):
    """Raises the errors that its data set hands back."""

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        for batch in super().__iter__():
            if isinstance(batch, InputError):
                raise batch
            yield batch


class TorchLoader(RaisingLoader, Delivering):
    dataset: Batches

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        return self.counted(self.batches)

    def read_batches(self, is_staged: bool) -> Iterator[Batch]:
        self.dataset.is_staged = is_staged
        return super().__iter__()

    def read_stored(self) -> Iterator[Tensor]:
        return map(self.dataset.samples.read, torch.arange(len(self.labels)).split(PIECE))


def _outlive_sigterm(worker: int) -> None:
    """A cluster signals all of a job's processes, and the run needs its batches until it has saved.

    The loader's own SIGTERM still ends the worker.
    """

    def wait() -> None:
        while signal.sigwaitinfo({signal.SIGTERM}).si_pid != loader:
            pass
        os._exit(0)

    if sys.platform == "linux" and (parent := multiprocessing.parent_process()):
        loader = parent.pid  # under `forkserver`, the system's parent is the server
        signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
        threading.Thread(target=wait, daemon=True).start()


def torch_loader(
    samples: Samples,
    transform: Transform,
    sampler: EpochSampler,
    batch_size: int,
    workers: int,
    threads: int = 1,
) -> DataLoader:
    loader = TorchLoader(
        Batches(samples, transform, sampler.shuffle, threads),
        batch_size,
        sampler=sampler,
        collate_fn=default_convert,
        num_workers=workers,
        worker_init_fn=_outlive_sigterm,
        drop_last=sampler.drops_last(batch_size),
        pin_memory=torch.cuda.is_available(),
        generator=torch.Generator(),  # or each epoch would draw from the model's random stream
    )
    loader.transform, loader.labels = transform, samples.labels
    return loader
