"""A trained network without its classifier."""

import pickle
from pathlib import Path
from typing import Any

import timm
import torch
import torchvision
from torch import Tensor

from lit_shift._errors import InputError
from lit_shift.preprocessing.record import Preprocessing

# What a stored name without a tag means, where the model's default weights are now others.
UNTAGGED = {"addressnet_20": "addressnet_20.short_cifar100"}


class Extractor:
    """`alexnet` is torchvision's FC7, after its ReLU. Other names are timm's, before the logits.

    `weights` is a file with the whole model's state dict, in place of the published weights.
    """

    def __init__(self, model: str, weights: str | None) -> None:
        weights = weights and str(Path(weights).expanduser().absolute())
        self.source = {"model": model, "weights": weights}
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
        if model in UNTAGGED:
            self.source["model"] = f"{model}.{network.pretrained_cfg['tag']}"
        self.network = network.eval().to(self.device)
        self.may_split = False  # whether the network gains nothing from a larger batch
        self.preprocessing = Preprocessing.of_timm_model(network)

    def spec(self) -> dict[str, Any]:
        """What features are stored with."""
        return {**self.source, "preprocessing": self.preprocessing.to_dict()}

    @classmethod
    def from_spec(cls, spec: dict[str, Any]) -> "Extractor":
        """Format 1 stored no preprocessing: it took the model's, with its own way to resize."""
        extractor = cls(UNTAGGED.get(spec["model"], spec["model"]), spec["weights"])
        stored = spec.get("preprocessing") or extractor.preprocessing.to_dict()
        version = None if "preprocessing" in spec else 1
        extractor.preprocessing = Preprocessing.from_dict(stored, version)
        return extractor

    @torch.inference_mode()
    def __call__(self, squares: Tensor, excess: Tensor) -> Tensor:
        """From what its `preprocessing.resize()` gives."""
        x = self.preprocessing.crop()(squares, excess=excess)
        return self.network(x.to(self.device)).flatten(1).cpu()
