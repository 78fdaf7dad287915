"""A picture of some validation images with their predicted classes."""

from collections.abc import Sequence
from typing import Any

import torch
from lightning.pytorch.loggers import TensorBoardLogger
from PIL import Image, ImageDraw
from torch import Tensor
from torchvision.transforms.functional import pil_to_tensor, to_pil_image
from torchvision.utils import make_grid

COUNT, SIDE, LINE = 16, 112, 13


def _tile(image: Tensor, predicted: str, true: str) -> Tensor:
    tile = Image.new("RGB", (SIDE, SIDE + 2 * LINE), "white")
    tile.paste(to_pil_image(image).resize((SIDE, SIDE)))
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


def log_samples(
    loggers: Sequence[object],
    step: int,
    batch: tuple[Tensor, Tensor],
    logits: Tensor,
    data: dict[str, Any],
) -> None:
    """A right prediction is green. A wrong one is red, with the true class below it."""
    boards = [logger for logger in loggers if isinstance(logger, TensorBoardLogger)]
    if not boards or batch[0].dim() != 4 or batch[0].size(1) not in (1, 3):
        return
    images, labels, best = (
        t[:: max(len(t) // COUNT, 1)][:COUNT].cpu() for t in (*batch, logits.argmax(1))
    )
    if data["mean"] is None:
        images = (images.float() - images.min()) / (images.max() - images.min())
    else:
        mean, std = (torch.tensor(data[key]).view(-1, 1, 1) for key in ("mean", "std"))
        images = images.float() * std + mean
    names = dict(enumerate(data["classes"] or []))
    tiles = [
        _tile(image, *(names.get(label, str(label)) for label in pair))
        for image, *pair in zip(
            images.nan_to_num().clamp(0, 1), best.tolist(), labels.tolist(), strict=True
        )
    ]
    for board in boards:
        board.experiment.add_image("val/samples", make_grid(tiles, 8, pad_value=255), step)
