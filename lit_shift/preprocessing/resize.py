"""From an image of any shape to the square of bytes that is stored or cropped."""

from collections.abc import Iterable
from typing import NamedTuple

import torch
from PIL import Image, ImageOps
from torch import Tensor

from lit_shift.preprocessing.images import ImageSource, opened, to_tensor, upright_rgb

INTERPOLATIONS = {
    name: Image.Resampling[name.upper()]
    for name in ("bilinear", "bicubic", "lanczos", "hamming", "box", "nearest")
}
CROP_MODES = ("center", "squash", "square")
MOST_ASPECT = 32  # beyond it only the centre is scaled, which bounds the memory


class Resize(NamedTuple):
    """`center` and `squash` give timm's pixels, byte for byte. `square` is format 1's rule.

    | `crop_mode` | Scales | Keeps |
    | `center` | the shorter side to `image_size` | the central square |
    | `squash` | both sides | everything |
    | `square` | the central square, from a JPEG that is decoded at a reduced scale | that |
    """

    image_size: int
    interpolation: str = "bilinear"
    crop_mode: str = "center"

    def __call__(self, source: ImageSource, exact: bool = True) -> tuple[Tensor, int]:
        """The square, [3, image_size, image_size], and the scaled width less the scaled height.

        `Crop` needs that difference to round a central crop's place as torchvision does. Unless
        `exact`, a large JPEG is decoded at a reduced scale, which is several times faster.
        """
        size, method = self.image_size, INTERPOLATIONS[self.interpolation]
        with opened(source) as file:
            if file is not source and (self.crop_mode == "square" or not exact):
                file.draft(None, (2 * size, 2 * size))
            image = upright_rgb(file)
        short, long = sorted(image.size)
        if self.crop_mode == "squash":
            return to_tensor(image.resize((size, size), method)), 0
        if self.crop_mode == "square" or long > MOST_ASPECT * short:
            return to_tensor(ImageOps.fit(image, (size, size), method)), 0
        width, height = (size if side == short else int(size * side / short) for side in image.size)
        left, top = round((width - size) / 2), round((height - size) / 2)
        scaled = to_tensor(image.resize((width, height), method))
        return scaled[:, top : top + size, left : left + size].clone(), width - height

    def batch(self, sources: Iterable[ImageSource], exact: bool = True) -> tuple[Tensor, Tensor]:
        """Each one's square and difference, stacked."""
        squares, excess = zip(*(self(source, exact) for source in sources), strict=True)
        return torch.stack(squares), torch.tensor(excess)
