"""Batches from a .beton file, equal to the torch loader's. Import it after `ffcv_import.require`.

FFCV reads and decodes. The order and the augmentation come from our sampler, and our own thread
drives FFCV's pipeline: its thread would swallow exceptions, and outlive an abandoned epoch.
"""

import collections
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numba
import numpy as np
import torch
from ffcv.fields.decoders import NDArrayDecoder, SimpleRGBImageDecoder
from ffcv.fields.rgb_image import IMAGE_MODES
from ffcv.loader import Loader
from ffcv.loader.epoch_iterator import EpochIterator
from torch import Tensor

from lit_shift.data.delivery import Batch, Delivering
from lit_shift.data.ffcv_import import keeping_torch_threads
from lit_shift.data.sampling import EpochSampler
from lit_shift.preprocessing.transforms import Crop, Transform

AHEAD = 3
THREADED_SIDE = 128


def _crop(images: np.ndarray, places: np.ndarray, levels: np.ndarray, out: np.ndarray) -> None:
    """`Crop` in one pass, from channels-last bytes to channels-first floats."""
    stored, size = images.shape[1], out.shape[2]
    for n in numba.prange(len(out)):
        top, left, mirrored = places[n]
        for h in range(size):
            for w in range(size):
                y, x = top + h, left + (size - 1 - w if mirrored else w)
                inside = 0 <= y < stored and 0 <= x < stored
                for c in range(3):
                    out[n, c, h, w] = levels[c, images[n, y, x, c] if inside else 0]


_crop_alone = numba.njit(_crop, nogil=True)
_crop_together = numba.njit(_crop, nogil=True, parallel=True)


def _start_thread(workers: int, gpu: int | None) -> None:
    """A new thread is on GPU 0, where FFCV's streams and pinned memory would make a context."""
    numba.set_num_threads(workers)
    if gpu is not None:
        torch.cuda.set_device(gpu)


class _Pipeline(EpochIterator):
    def start(self) -> None:
        """Its own thread never runs."""


class FfcvLoader(Delivering):
    """Each batch is new memory, so it is safe to keep."""

    batch_sampler = None  # Lightning expects one of any loader that has a sampler

    def __init__(
        self,
        path: Path,
        transform: Transform,
        sampler: EpochSampler,
        batch_size: int,
        workers: int,
        lease: object = None,
        tags: Tensor | None = None,
    ) -> None:
        self.lease = lease  # keeps a cached file from being removed
        self.transform, self.sampler, self.batch_size = transform, sampler, batch_size
        self.workers = min(max(workers, 1), numba.config.NUMBA_NUM_THREADS)
        self.path, self.pins = path, torch.cuda.is_available()
        metadata = self.loader.reader.metadata
        labels = torch.from_numpy(metadata["f1"].copy())
        self.labels = labels if tags is None else tags
        has_excess = "f2" in metadata.dtype.names  # format 1 has none
        self.excess = torch.from_numpy(metadata["f2"].copy()) if has_excess else 0 * labels
        self.is_lossy = (
            isinstance(transform, Crop) and metadata["f0"]["mode"][0] == IMAGE_MODES["jpg"]
        )

    @cached_property
    def loader(self) -> Any:
        decoder = SimpleRGBImageDecoder if isinstance(self.transform, Crop) else NDArrayDecoder
        pipelines = {"sample": [decoder()], "label": None, "excess": None}
        options = {"pipelines": pipelines, "batches_ahead": 0}
        with keeping_torch_threads():
            return Loader(str(self.path), self.batch_size, self.workers, True, seed=0, **options)

    def __getstate__(self) -> dict[str, Any]:
        """FFCV's loader cannot be pickled, so a copy makes its own."""
        return {key: value for key, value in vars(self).items() if key != "loader"}

    def __len__(self) -> int:
        return -(-len(self.sampler) // self.batch_size) - self.sampler.drops_last(self.batch_size)

    def __iter__(self) -> Iterator[Batch]:
        return self.counted(self.batches)

    def read_batches(self, is_staged: bool) -> Iterator[Batch]:
        pairs, remaining = self.sampler.pairs(), max(len(self) - self.served, 0)
        for *inputs, indices in self._ahead(partial(self._read, is_staged), pairs, remaining):
            if not isinstance(self.transform, Crop):  # here, since it takes torch's threads
                values = inputs[0], None, self.excess[indices]
                inputs = (
                    [*self.transform.staged(*values)] if is_staged else [self.transform(*values)]
                )
            yield *inputs, self.labels[indices]

    def read_stored(self) -> Iterator[Tensor]:
        rows = torch.arange(len(self.labels))[:, None]
        return self._ahead(lambda stored, _: self._copied(stored), rows, len(rows))

    def _ahead(self, use: Callable[..., Any], pairs: Tensor, batches: int) -> Iterator[Any]:
        """`use(stored, its pairs)` for the first batches, in a thread that works ahead."""
        pipeline = _Pipeline(self.loader, pairs[:, 0].numpy())
        gpu = torch.cuda.current_device() if self.pins else None
        pool = ThreadPoolExecutor(1, "lit_shift-ffcv", _start_thread, (self.workers, gpu))
        waiting: collections.deque[Future] = collections.deque()

        def read(number: int, own: Tensor) -> Any:
            (stored,) = pipeline.run_pipeline(number, own[:, 0].contiguous().numpy(), 0, None)
            return use(stored, own)

        try:
            for number, own in enumerate(pairs.split(self.batch_size)[:batches]):
                waiting.append(pool.submit(read, number, own))
                if len(waiting) > AHEAD:
                    yield waiting.popleft().result()
            while waiting:
                yield waiting.popleft().result()
        finally:
            pool.shutdown(cancel_futures=True)
            pipeline.close()

    def _copied(self, stored: np.ndarray) -> Tensor:
        """Out of FFCV's buffer. Features in float16 are stored as their bits."""
        stored = stored.view(np.float16) if stored.dtype == np.int16 else stored
        out = torch.empty_like(torch.from_numpy(stored), pin_memory=self.pins)
        np.copyto(out.numpy(), stored)
        return out.permute(0, 3, 1, 2) if out.dim() == 4 else out

    def _read(self, is_staged: bool, stored: np.ndarray, pairs: Tensor) -> Batch:
        """In the loader's thread, which leaves large torch ops, and so torch's threads, alone."""
        (indices, draws), crop = pairs.T.contiguous(), self.transform
        if not isinstance(crop, Crop):
            return self._copied(stored), indices
        own_draws, excess = draws if self.sampler.shuffle else None, self.excess[indices]
        if crop.augment and own_draws is not None:
            stored = self._augment(crop.augment, stored, draws.numpy())
            crop = crop._replace(augment=None)
        if is_staged:
            return *crop.staged(self._copied(stored), own_draws, excess), indices
        if len(crop.mean) == 1:
            return crop(torch.from_numpy(stored).permute(0, 3, 1, 2), own_draws, excess), indices
        places = crop.places(stored.shape[1], own_draws, excess)
        shape = len(indices), 3, crop.size, crop.size
        # Under Lightning's `bf16-true`, torch's default type is not float32 during a step.
        out = torch.empty(shape, dtype=torch.float32, pin_memory=self.pins)
        run = _crop_together if self.workers > 1 else _crop_alone
        run(stored, places.numpy(), crop.levels().numpy(), out.numpy())
        return out, indices

    def _augment(self, augment: Any, images: np.ndarray, draws: np.ndarray) -> np.ndarray:
        """Pillow lets go of the interpreter's lock, which pays on images that are not small."""
        parts = min(self.workers, len(images))
        if parts == 1 or images.shape[1] < THREADED_SIDE:
            return augment(images, draws)
        with ThreadPoolExecutor(parts, "lit_shift-augment") as pool:
            shares = (np.array_split(values, parts) for values in (images, draws))
            return np.concatenate(list(pool.map(augment, *shares)))
