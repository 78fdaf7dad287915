"""A trained model with its preprocessing and class names."""

import copy
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from timm.layers import ClassifierHead
from torch import Tensor, nn

from lit_shift._errors import InputError
from lit_shift.compiler.cpu import CpuRunner
from lit_shift.compiler.optimize import optimized_if_ours
from lit_shift.inference import completion
from lit_shift.inference.batching import Result, Sample, map_batches
from lit_shift.inference.export import read_timm
from lit_shift.preprocessing.extractor import Extractor
from lit_shift.preprocessing.images import ImageSource
from lit_shift.preprocessing.inputs import samples
from lit_shift.preprocessing.resize import stacked
from lit_shift.storage import checkpoint as checkpoints
from lit_shift.storage import provenance
from lit_shift.storage.integrity import check_finite


class Prediction(NamedTuple):
    name: str
    probability: float


def _finite(rows: Tensor, batch: list[Sample], what: str) -> Tensor:
    rows = rows.cpu()
    for (source, _), is_finite in zip(batch, rows.isfinite().all(1).tolist(), strict=True):
        if not is_finite:
            name = str(source) if isinstance(source, Path) else "a sample"
            raise InputError(f"the model gives NaN or infinite {what} for {name}")
    return rows


class Predictor:
    """Names the classes of images or features, prepared as they were for the model's validation.

    Threads may call it at once. It runs `optimize_for_inference` where the model allows. The
    arguments from `classes` on say what a checkpoint lacks after training on your own loader. Such
    a model takes images once it has `mean`, `std` and `image_size`.

    Args:
        path: A checkpoint of `Classifier`, or a folder that `lit-shift export` wrote.
        dtype: `torch.bfloat16` or `torch.float16` computes in that type where it can. By default
            float32.
        device: Where the model runs.
        batch_size: The most samples that are computed at a time.
        classes: The name of each label.
        mean: Of each channel, or one for all, on a scale from 0 to 1, as for `Normalize`.
        std: Likewise. They are 0 and 1 if the loader did not normalise.
        image_size: To which the loader scaled the shorter side, as `Resize(image_size)` does.
        crop_size: Of the central crop; by default the size that the model saw.
        interpolation: Pillow's name, in lower case; by default `bilinear`.
        crop_mode: `squash` if the loader scaled both sides to `image_size`; by default `center`.

    Attributes:
        classes: The names, in the order of the model's outputs.

    Raises:
        ValueError: If `path` cannot be read, its run diverged, or an argument contradicts it.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        dtype: torch.dtype | None = None,
        *,
        device: torch.device | str = "cpu",
        batch_size: int = 32,
        classes: Sequence[str] | None = None,
        mean: Sequence[float] | float | None = None,
        std: Sequence[float] | float | None = None,
        image_size: int | None = None,
        crop_size: int | None = None,
        interpolation: str | None = None,
        crop_mode: str | None = None,
    ) -> None:
        if dtype not in (None, torch.float32, torch.bfloat16, torch.float16):
            raise InputError(f"dtype must be torch.float32, bfloat16 or float16, got {dtype}")
        if batch_size < 1:
            raise InputError(f"batch_size must be at least 1, got {batch_size}")
        path = os.path.expanduser(path)
        self._path, self._history = path, None
        if os.path.isdir(path):
            model, record = read_timm(Path(path))
        else:
            stored = checkpoints.read(path)
            model, record = checkpoints.model_of(stored), checkpoints.preprocessing_of(stored)
            self._history = provenance.of(stored), checkpoints.own_part(stored).get("data_module")
        check_finite(model, path)
        sizes = {"image_size": image_size, "crop_size": crop_size, "crop_mode": crop_mode}
        self._record = record = completion.completed(
            record, model, classes=classes, mean=mean, std=std, interpolation=interpolation, **sizes
        )
        self.classes = [str(name) for name in record.classes or range(model.num_classes)]
        self._width = (record.shape() or [model.num_features])[0] if record.takes_features else None
        self._device, self._batch_size = torch.device(device), batch_size
        self._extractor_lock = threading.Lock()
        self._plain = model.to(device)
        self._dtype = dtype if dtype != torch.float32 else None
        self._model = optimized_if_ours(model, dtype)

    def __call__(self, images: Any, top: int = 5) -> list[list[Prediction]]:
        """The likeliest classes of each sample.

        Args:
            images: A path, a PIL image, a uint8 array or tensor of one RGB image or a batch, or an
                iterable of these. Floats, with the channels first, are taken as prepared for the
                model. A model of features takes them raw: as an array [width] or [rows, width], or
                a .npy file. After `lit-shift extract` it takes images too.
            top: How many classes to give, if there are that many.

        Returns:
            For each sample, even a single one, its `(name, probability)` pairs, likeliest first.

        Raises:
            ValueError: If a sample cannot be read, or the model's output for it is not a number;
                or if it is an image, and the preprocessing is not known.
        """
        if top < 1:
            raise InputError(f"top must be at least 1, got {top}")
        return [own for part in self._map(partial(self._top, top=top), images) for own in part]

    def probabilities(self, images: Any) -> Tensor:
        """The probabilities of all classes. Tags each have their own, which need not sum to 1.

        Args:
            images: As for a call.

        Returns:
            Float32 [samples, classes], on the CPU.

        Raises:
            ValueError: As a call does.
        """
        rows = self._map(self._classify, images)
        return torch.cat([torch.empty(0, len(self.classes)), *rows])

    def embeddings(self, images: Any) -> Tensor:
        """What the model's classifier takes: timm's `forward_head(..., pre_logits=True)`.

        Args:
            images: As for a call.

        Returns:
            Float32 [samples, width], on the CPU. They are not scaled to unit length.

        Raises:
            ValueError: As a call does.
        """
        rows = [*self._map(self._embed, images)]
        return torch.cat(rows) if rows else torch.empty(0, self._plain.head_hidden_size)

    def check_takes_images(self) -> None:
        """Internal: the one error that every image would give."""
        if self._record.gaps():
            raise completion.unknown_preparation(self._record)

    def history(self) -> tuple[provenance.Provenance, dict[str, Any] | None]:
        """Internal: what the model was trained on, and a checkpoint's record of its data module."""
        return self._history or (provenance.read(Path(self._path)), None)

    def samples(self, inputs: Any) -> Iterator[ImageSource | Tensor]:
        """Internal: the single samples in what a call takes."""
        return samples(inputs, self._width)

    def outcomes(self, inputs: Any, top: int) -> Iterator[list[Prediction] | InputError]:
        """Internal: as a call, but a bad sample costs only its own answer."""

        def tried(batch: list[Sample]) -> Sequence[list[Prediction] | InputError]:
            try:
                return self._top(batch, top)
            except InputError as error:
                return [error] if len(batch) == 1 else [o for s in batch for o in tried([s])]

        return (outcome for part in self._map(tried, inputs) for outcome in part)

    def _map(self, compute: Callable[[list[Sample]], Result], inputs: Any) -> Iterator[Result]:
        may_split = isinstance(self._model, CpuRunner)  # which gains nothing from a larger batch
        return map_batches(compute, self._decode, self.samples(inputs), self._batch_size, may_split)

    def _decode(self, image: ImageSource) -> tuple[Tensor, int]:
        if not self._record.takes_features:
            self.check_takes_images()
            return self._record.resize()(image)
        with self._extractor_lock:
            extractor = self._extractor
        return extractor.preprocessing.resize()(image)

    def _top(self, batch: list[Sample], top: int) -> list[list[Prediction]]:
        values, labels = self._classify(batch).topk(min(top, len(self.classes)))
        return [
            [Prediction(self.classes[label], share) for label, share in zip(*own, strict=True)]
            for own in zip(labels.tolist(), values.tolist(), strict=True)
        ]

    def _prepared(self, batch: list[Sample]) -> Tensor:
        record = self._record
        if isinstance(batch[0].source, Tensor):
            x = torch.stack([sample.source for sample in batch])
            if not record.takes_features:
                completion.check_prepared(x, record, completion.channels_of(record, self._plain))
        else:
            squares, excess = stacked(sample.decoded() for sample in batch)
            if record.takes_features:
                x = self._extractor(squares, excess).half()  # as extracted features are stored
            else:
                x = record.crop()(squares, excess=excess)
        return (record.standardise()(x) if record.takes_features else x).to(self._device)

    def _autocast(self, enabled: bool = True) -> torch.autocast:
        return torch.autocast(self._device.type, self._dtype, enabled and self._dtype is not None)

    @torch.no_grad()
    def _classify(self, batch: list[Sample]) -> Tensor:
        x = self._prepared(batch)
        with self._autocast(self._model is self._plain):
            logits = self._model(x)[:, : len(self.classes)].float()
        shares = logits.sigmoid() if self._record.multilabel else logits.softmax(1)
        return _finite(shares, batch, "logits")

    @torch.no_grad()
    def _embed(self, batch: list[Sample]) -> Tensor:
        x, model = self._prepared(batch), self._plain
        if model is not self._model and type(model.head) is ClassifierHead:
            rows = self._headless(x)
        else:
            with self._autocast():
                rows = model.forward_head(model.forward_features(x), pre_logits=True)
        return _finite(rows.flatten(1).float(), batch, "features")

    @cached_property
    def _headless(self) -> nn.Module:
        model = copy.deepcopy(self._plain, {id(self._plain.head.fc): nn.Identity()})
        return optimized_if_ours(model, self._dtype)

    @cached_property
    def _extractor(self) -> Extractor:
        """Loaded at the first image, since features need neither it nor its weights."""
        if not self._record.extractor:
            raise InputError(
                "the model takes features, which `lit-shift extract` did not make, so it cannot "
                "take images; give it an array or a .npy file"
            )
        extractor = Extractor.from_spec(self._record.extractor)
        extractor.network = optimized_if_ours(extractor.network)
        return extractor
