"""Writes one split as a .beton file. Import it after `ffcv_import.require`.

FFCV's own driver waits for ever when a worker fails, so this one fills the file from the calling
process, with FFCV's allocator and header, while a DataLoader's workers decode and encode.
"""

import io
import shutil
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from ffcv.fields import IntField, NDArrayField, RGBImageField
from ffcv.fields.rgb_image import IMAGE_MODES
from ffcv.memory_allocator import MemoryAllocator
from ffcv.writer import MIN_PAGE_SIZE, DatasetWriter
from PIL import Image
from torch import Tensor
from tqdm import tqdm

from lit_shift._errors import InputError
from lit_shift.data.reading import chunks
from lit_shift.data.samples import Samples, read_with_excess


def _encode(sample: np.ndarray, quality: int | None) -> bytes:
    if sample.ndim == 3:
        sample = sample.transpose(1, 2, 0)
        if quality:
            Image.fromarray(sample).save(jpeg := io.BytesIO(), "JPEG", quality=quality)
            return jpeg.getvalue()
    return sample.tobytes()


def _encoded(samples: Samples, quality: int | None, indices: Tensor) -> list[tuple[bytes, int]]:
    stored, excess = read_with_excess(samples, indices)
    return [(_encode(s.numpy(), quality), e) for s, e in zip(stored, excess.tolist(), strict=True)]


def _field(example: Tensor) -> Any:
    if example.dim() == 3:
        return RGBImageField()
    # FFCV writes float16 but cannot read it.
    return NDArrayField(
        np.dtype(np.int16 if example.dtype == torch.float16 else np.float32), tuple(example.shape)
    )


def write_beton(path: Path, samples: Samples, quality: int | None, workers: int) -> None:
    """Images are stored as JPEG of this quality, or raw without one."""
    example, count = samples.read(torch.tensor([0]))[0], len(samples.labels)
    if not quality and (needed := count * example.nbytes) > shutil.disk_usage(path.parent).free:
        hint = "; jpeg_quality stores training images in less" if example.dim() == 3 else ""
        raise OSError(f"{path.name} needs {needed / 1e9:.3g} GB, which the disk lacks{hint}")
    fields = {"sample": _field(example), "label": IntField(), "excess": IntField()}
    # The header and the last samples each fill a page, which would be most of a small file.
    is_small = count * example.nbytes < 32 * MIN_PAGE_SIZE and example.nbytes < MIN_PAGE_SIZE // 8
    writer = DatasetWriter(str(path), fields, MIN_PAGE_SIZE * (1 if is_small else 4))
    if example.nbytes > writer.page_size // 2:
        raise InputError(
            f"a sample has {example.nbytes} bytes; the most is {writer.page_size // 2}"
        )
    writer.num_samples = 1  # sizes its shared memory, which containers have little of
    writer.prepare()
    writer.metadata_sm.close()
    writer.metadata_sm.unlink()
    metadata = np.zeros(count, writer.metadata_type)
    if samples.labels.dim() == 1:  # lists of tags have a file of their own
        metadata["f1"] = samples.labels.numpy()
    writer.header["num_samples"] = count
    writer.metadata_sm = SimpleNamespace(buf=metadata.view(np.uint8))
    allocator = MemoryAllocator(
        str(path), writer.metadata_start + metadata.nbytes, writer.page_size
    )

    mode, size = IMAGE_MODES["jpg" if quality else "raw"], example.size(-1)
    encoded = (
        each
        for chunk in chunks(partial(_encoded, samples, quality), count, workers)
        for each in chunk
    )
    with allocator:
        for index, (data, excess) in enumerate(tqdm(encoded, path.name, count, unit=" samples")):
            allocator.set_current_sample(index)
            address, buffer = allocator.malloc(len(data))
            buffer[:] = np.frombuffer(data, np.uint8)
            metadata["f0"][index] = (mode, size, size, address) if example.dim() == 3 else address
            metadata["f2"][index] = excess
    # The allocator does not notice a short write.
    if path.stat().st_size != allocator.offset + (allocator.my_page + 1) * writer.page_size:
        raise OSError("the disk took only part of the file")
    writer.finalize(allocator.allocations)
