"""A picture of some validation images with their predicted classes."""

import math
from typing import Any

import torch
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.loggers import TensorBoardLogger
from PIL import Image, ImageDraw
from torch import Tensor
from torchvision.transforms.functional import pil_to_tensor, to_pil_image
from torchvision.utils import make_grid

from lit_shift.preprocessing.record import Preprocessing
from lit_shift.training.objectives import classes_of

COUNT, SIDE, LINE = 16, 112, 13


def _tile(image: Tensor, predicted: str, true: str) -> Tensor:
    tile = Image.new("RGB", (SIDE, SIDE + 2 * LINE), "white")
    # Enlarged pixels stay squares, which also halves the time that their PNG takes.
    method = Image.Resampling.NEAREST if max(image.shape) < SIDE else Image.Resampling.BICUBIC
    tile.paste(to_pil_image(image).resize((SIDE, SIDE), method))
    draw = ImageDraw.Draw(tile)
    lines = [(predicted, "green")] if predicted == true else [(predicted, "red"), (true, "black")]
    for number, (text, colour) in enumerate(lines):
        # Pillow's own font has Latin letters only.
        draw.text(
            (2, SIDE + number * LINE),
            text.encode("latin-1", "backslashreplace").decode("latin-1"),
            colour,
        )
    return pil_to_tensor(tile)


def _tiles(images: Tensor, labels: Tensor, best: Tensor, *, data: Preprocessing) -> list[Tensor]:
    if not (data.mean and data.std):
        images = (images.float() - images.min()) / (images.max() - images.min())
    else:
        mean, std = (torch.tensor(values).view(-1, 1, 1) for values in (data.mean, data.std))
        images = images.float() * std + mean
    names = dict(enumerate(data.classes or []))
    return [
        _tile(image, *(names.get(label, str(label)) for label in pair))
        for image, *pair in zip(
            images.nan_to_num().clamp(0, 1), best.tolist(), labels.tolist(), strict=True
        )
    ]


def _boards(trainer: Trainer) -> list[TensorBoardLogger]:
    return [logger for logger in trainer.loggers if isinstance(logger, TensorBoardLogger)]


class SampleGrid(Callback):
    """Takes its images from all over the validation set, which is often sorted by class."""

    def __init__(self) -> None:
        self.samples: list[tuple[Tensor, Tensor, Tensor]] = []

    def see(self, trainer: Trainer, number: int, batch: Any, logits: Tensor) -> None:
        """`Classifier.validation_step` calls it, since a subclass's may return anything."""
        if trainer.is_global_zero and _boards(trainer) and not trainer.sanity_checking:
            self.collect(number, trainer.num_val_batches[0], batch[0], classes_of(batch[1]), logits)

    def collect(
        self, number: int, batches: float, images: Tensor, labels: Tensor, logits: Tensor
    ) -> None:
        """Takes the share of batch `number`. Of a loader without a length, it takes the first."""
        if number == 0:
            self.samples = []
        batches = 1 if math.isinf(batches) else int(batches)
        share = min((number + 1) * COUNT // batches, COUNT) - number * COUNT // batches
        if share > 0 and images.dim() == 4 and images.size(1) in (1, 3):
            places = torch.linspace(
                0, len(images) - 1, min(share, len(images)), dtype=torch.float64
            )
            own = places.long().tolist()
            self.samples.append((images[own].cpu(), labels[own].cpu(), logits[own].argmax(1).cpu()))

    def on_validation_epoch_end(self, trainer: Trainer, pl_module: Any) -> None:
        """A right prediction is green. A wrong one is red, with the true class below it."""
        samples, self.samples = self.samples, []
        if samples:
            data = pl_module._lineage.binding.record
            tiles = [tile for batch in samples for tile in _tiles(*batch, data=data)]
            grid = make_grid(tiles, 8, pad_value=255)
            for board in _boards(trainer):
                board.experiment.add_image("val/samples", grid, trainer.global_step)
