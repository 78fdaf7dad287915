"""Transfer learning: a start from an earlier run's weights, and a frozen backbone."""

import os
import warnings
from typing import Any

import torch
from torch import Tensor, nn

from lit_shift._errors import InputError
from lit_shift._torch_private import foreach_copy_
from lit_shift.storage import checkpoint as checkpoints
from lit_shift.storage import provenance

FROZEN = "frozen_backbone"  # the key in the checkpoint's own part


def classifier_modules(model: Any) -> set[nn.Module]:
    """The classifier and all inside it. Distilled models have two."""
    found = model.get_classifier()
    classifiers = found if isinstance(found, tuple | list) else [found]
    return {module for classifier in classifiers for module in classifier.modules()}


def _class_rows(model: Any) -> dict[str, Tensor]:
    """The tensors that have a row for each class, by their keys in the state dict."""
    inside = classifier_modules(model)
    return {
        checkpoints.uncompiled(f"{path}.{name}"): value.detach()
        for path, module in model.named_modules()
        if module in inside and not hasattr(module, "track_running_stats")
        for name, value in module.named_parameters(recurse=False)
        if value.shape[:1] == (model.num_classes,)
    }


def _widths(rows: dict[str, Tensor]) -> dict[str, torch.Size]:
    return {key: value.shape[1:] for key, value in rows.items()}


class InitialCheckpoint:
    """An earlier run's model, whose classes may not be those of the new data.

    Attributes:
        architecture: Of the earlier model.
        preprocessing: Its record, which names its classes.
        provenance: What it was trained on.
    """

    def __init__(self, path: str, name: str | None) -> None:
        """`name` is the model that the user asked for, if any."""
        checkpoint = checkpoints.read(os.path.expanduser(path))
        self.path, self.architecture = path, checkpoints.architecture_of(checkpoint)
        if name and name.partition(".")[0] != self.architecture["name"].partition(".")[0]:
            warnings.warn(
                f"initial_checkpoint holds {self.architecture['name']}, which is trained in "
                f"place of {name}",
                stacklevel=1,
            )
        self.preprocessing = checkpoints.preprocessing_of(checkpoint)
        self.provenance = provenance.of(checkpoint)
        earlier = checkpoints.network_of(checkpoint)
        self.rows = _class_rows(earlier)
        self.backbone = {k: v for k, v in earlier.state_dict().items() if k not in self.rows}
        self.fresh: dict[str, Tensor] = {}

    def load_into(self, model: Any) -> None:
        """Until the data's classes are known, a classifier of the same size is taken whole."""
        own = _class_rows(model)
        try:
            missing, unknown = model.load_state_dict(self.backbone, strict=False)
            if odd := [key for key in missing + unknown if key not in own]:
                raise RuntimeError(f"they differ in {', '.join(odd[:3])}")
        except RuntimeError as error:
            raise InputError(
                f"the weights of {self.path} do not fit the model that model_kwargs make of it: "
                + " ".join(str(error).split())[:300]
            ) from error
        self.backbone = {}
        if _widths(own) != _widths(self.rows):  # as between a cosine head and a linear one
            self.rows = {}
        elif all(own[key].shape == rows.shape for key, rows in self.rows.items()):
            self.fresh = {key: value.clone() for key, value in own.items()}
            foreach_copy_([own[key] for key in self.rows], list(self.rows.values()))

    def match_classes(self, model: Any, classes: list[str] | None) -> None:
        """A class that the earlier run knew by the same name keeps its row. The rest start anew."""
        earlier = self.preprocessing.classes
        if not (earlier and classes) or (earlier == classes and self.fresh):
            return
        places = {name: index for index, name in enumerate(earlier)}
        targets = [index for index, name in enumerate(classes) if name in places]
        sources = [places[classes[index]] for index in targets]
        own = _class_rows(model)
        for key, rows in self.rows.items():
            if key in self.fresh:
                own[key].copy_(self.fresh[key])
            own[key][targets] = rows[sources].to(own[key])


def freeze_backbone(model: Any) -> None:
    """Leaves only the classifier's parameters to train."""
    trained = {p for module in classifier_modules(model) for p in module.parameters()}
    if not trained:
        raise InputError("freeze_backbone leaves nothing to train: the model has no classifier")
    for parameter in model.parameters():
        if parameter not in trained:
            parameter.requires_grad_(False)


def check_resumable(checkpoint: checkpoints.Checkpoint, is_frozen: bool) -> None:
    """The stored optimizer's state is for the parameters that were trained then."""
    was_frozen = checkpoints.own_part(checkpoint).get(FROZEN, False)
    if was_frozen != is_frozen:
        raise InputError(
            f"a run with freeze_backbone {str(was_frozen).lower()} cannot resume with it "
            f"{str(is_frozen).lower()}; start a new run, with this file as initial_checkpoint"
        )
