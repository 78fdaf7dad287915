"""A trained network without its classifier."""

import pickle
from pathlib import Path
from typing import Any

import timm
import torch
import torchvision
from torch import Tensor

from lit_shift._errors import InputError
from lit_shift.data.transforms import Crop


class Extractor:
    """`alexnet` is torchvision's FC7, after its ReLU. Other names are timm's, before the logits.

    `weights` is a file with the whole model's state dict, in place of the published weights.
    """

    def __init__(self, model: str, weights: str | None) -> None:
        weights = weights and str(Path(weights).expanduser().absolute())
        self.spec = {"model": model, "weights": weights}
        self.device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
        network: Any
        try:
            if model == "alexnet":
                network = torchvision.models.alexnet(weights=None if weights else "IMAGENET1K_V1")
                if weights:
                    timm.models.load_checkpoint(network, weights, weights_only=True)
                del network.classifier[-1]
            else:
                overlay = {"file": weights} if weights else None
                network = timm.create_model(
                    model, True, pretrained_cfg_overlay=overlay, num_classes=0
                )
        except (OSError, RuntimeError, ValueError, pickle.UnpicklingError) as error:
            raise InputError(
                f"cannot load {model} with {weights or 'its published weights'}: {error}"
            ) from error
        self.network = network.eval().to(self.device)
        config = timm.data.resolve_model_data_config(network)  # ImageNet's, where it has none
        size = min(config["input_size"][1:])
        self.image_size = int(size / min(config["crop_pct"], 1))
        self.crop = Crop(size, 0, False, config["mean"], config["std"])

    @torch.inference_mode()
    def __call__(self, images: Tensor) -> Tensor:
        """From uint8 squares of `image_size`."""
        return self.network(self.crop(images).to(self.device)).flatten(1).cpu()
