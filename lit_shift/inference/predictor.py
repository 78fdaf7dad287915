"""A trained model with its preprocessing and class names."""

import itertools
import os
import threading
import warnings
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from lit_shift._errors import InputError
from lit_shift.inference.export import read_timm
from lit_shift.inference.optimize import optimize_for_inference
from lit_shift.models.linear import SoftmaxLayer
from lit_shift.preprocessing.extractor import Extractor
from lit_shift.preprocessing.images import ImageSource
from lit_shift.preprocessing.inputs import samples
from lit_shift.preprocessing.record import Preprocessing
from lit_shift.storage import checkpoint as checkpoints
from lit_shift.storage.integrity import check_finite


class Prediction(NamedTuple):
    name: str
    probability: float


def _completed(record: Preprocessing, model: nn.Module) -> Preprocessing:
    """A user's own loader leaves gaps. They are filled for this use alone, and never silently."""
    shape, is_linear = record.shape(), isinstance(model, SoftmaxLayer)
    if not record.takes_features and (len(shape) == 1 if shape else is_linear):
        record = replace(record, takes_features=True)
    if not (gaps := record.gaps()):
        return record
    own = Preprocessing.of_timm_model(model)
    assert own.image_size and own.crop_size
    crop_size = min(shape[1:]) if shape else own.crop_size
    own = replace(own, crop_size=crop_size, image_size=crop_size * own.image_size // own.crop_size)
    assumed = {key: getattr(own, key) for key in gaps}
    warnings.warn(
        "the model was trained through a loader whose preprocessing was not recorded. Assuming "
        f"{assumed} from timm's configuration; if that loader differed, the answers are wrong",
        stacklevel=3,
    )
    return replace(record, **assumed)


class Predictor:
    """Names the classes of images or features, prepared as they were for the model's validation.

    Threads may call it at once. It runs `optimize_for_inference` where the model allows.

    Args:
        path: A checkpoint of `Classifier`, or a folder that `lit-shift export` wrote.
        dtype: `torch.bfloat16` or `torch.float16` computes in that type where it can. By default
            float32.
        device: Where the model runs.
        batch_size: The most samples that are decoded and computed at a time.

    Attributes:
        classes: The names, in the order of the model's outputs.

    Raises:
        ValueError: If `path` cannot be read, or its run diverged.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        dtype: torch.dtype | None = None,
        *,
        device: torch.device | str = "cpu",
        batch_size: int = 32,
    ) -> None:
        if dtype not in (None, torch.float32, torch.bfloat16, torch.float16):
            raise InputError(f"dtype must be torch.float32, bfloat16 or float16, got {dtype}")
        if batch_size < 1:
            raise InputError(f"batch_size must be at least 1, got {batch_size}")
        path = os.path.expanduser(path)
        if os.path.isdir(path):
            model, record = read_timm(Path(path))
        else:
            stored = checkpoints.read(path)
            model, record = checkpoints.model_of(stored), checkpoints.preprocessing_of(stored)
        check_finite(model, path)
        self.classes = [str(name) for name in record.classes or range(model.num_classes)]
        self._record = record = _completed(record, model)
        self._width = (record.shape() or [model.num_features])[0] if record.takes_features else None
        self._device, self._batch_size = torch.device(device), batch_size
        self._extractor_lock = threading.Lock()
        self._model, self._autocast = model.to(device), dtype if dtype != torch.float32 else None
        with suppress(InputError):  # it refuses other networks than ours
            self._model = optimize_for_inference(model, dtype=dtype or torch.float32)
            self._autocast = None

    def __call__(self, images: Any, top: int = 5) -> list[list[Prediction]]:
        """The likeliest classes of each sample.

        Args:
            images: A path, a PIL image, a uint8 array or tensor of one RGB image or a batch, or an
                iterable of these. A model of features takes them raw: as an array [width] or
                [rows, width], or a .npy file. After `lit-shift extract` it takes images too.
            top: How many classes to give, if there are that many.

        Returns:
            For each sample, even a single one, its `(name, probability)` pairs, likeliest first.

        Raises:
            ValueError: If a sample cannot be read, or the model's output for it is not a number.
        """
        if top < 1:
            raise InputError(f"top must be at least 1, got {top}")
        found = []
        for batch in self._batches(images):
            values, labels = (t.tolist() for t in batch.topk(min(top, len(self.classes))))
            for own in zip(labels, values, strict=True):
                found.append([Prediction(self.classes[i], p) for i, p in zip(*own, strict=True)])
        return found

    def probabilities(self, images: Any) -> Tensor:
        """The probabilities of all classes.

        Args:
            images: As for a call.

        Returns:
            Float32 [samples, classes], on the CPU.

        Raises:
            ValueError: As a call does.
        """
        return torch.cat([torch.empty(0, len(self.classes)), *self._batches(images)])

    def samples(self, inputs: Any) -> Iterator[ImageSource | Tensor]:
        """Internal: the single samples in what a call takes."""
        return samples(inputs, self._width)

    def _batches(self, inputs: Any) -> Iterator[Tensor]:
        # An image and a row of features take different ways, so a batch holds one kind.
        for are_rows, run in itertools.groupby(self.samples(inputs), torch.is_tensor):
            while batch := list(itertools.islice(run, self._batch_size)):
                yield self._classify(batch, are_rows)

    @torch.no_grad()
    def _classify(self, batch: list[Any], are_rows: bool) -> Tensor:
        record = self._record
        if record.takes_features:
            x = record.standardise()(torch.stack(batch) if are_rows else self._extract(batch))
        else:
            x = record.inputs(batch)
        autocast = torch.autocast(self._device.type, self._autocast, self._autocast is not None)
        with autocast:
            logits = self._model(x.to(self._device))
        probabilities = logits[:, : len(self.classes)].float().softmax(1).cpu()
        for sample, is_nan in zip(batch, probabilities.isnan().any(1).tolist(), strict=True):
            if is_nan:
                name = str(sample) if isinstance(sample, Path) else "a sample"
                raise InputError(f"the model gives NaN or infinite logits for {name}")
        return probabilities

    @cached_property
    def _extractor(self) -> Extractor:
        """Loaded at the first image, since features need neither it nor its weights."""
        if not self._record.extractor:
            raise InputError(
                "the model takes features, which `lit-shift extract` did not make, so it cannot "
                "take images; give it an array or a .npy file"
            )
        return Extractor.from_spec(self._record.extractor)

    def _extract(self, images: list[ImageSource]) -> Tensor:
        with self._extractor_lock:
            extractor = self._extractor
        squares, excess = extractor.preprocessing.resize().batch(images)
        return extractor(squares, excess).half()  # as extracted features are stored
