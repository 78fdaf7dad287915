"""Settles one record of preprocessing between a model, its checkpoint and a data module."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from lit_shift._errors import InputError
from lit_shift._torch_private import uncompiled_module
from lit_shift.models.linear import SoftmaxLayer
from lit_shift.models.timm_compat import input_config
from lit_shift.preprocessing.record import Preprocessing
from lit_shift.preprocessing.transforms import Standardise
from lit_shift.storage import checkpoint as checkpoints
from lit_shift.storage import provenance
from lit_shift.storage.provenance import Provenance
from lit_shift.training.settings import primitives


def describe(datamodule: object) -> Preprocessing:
    """Ours give their record. A user's own may have attributes that give a part of one."""
    if description := getattr(datamodule, "description", None):
        return Preprocessing.from_dict(primitives(description()))
    values = {name: getattr(datamodule, name, None) for name in ("classes", "mean", "std")}
    return Preprocessing.from_dict(primitives(values))


def model_defaults(model: Any, has_weights: bool, checkpoint_path: str | None) -> Preprocessing:
    """What the model brings: all of its preprocessing if it was trained."""
    if has_weights and checkpoint_path:
        with suppress(InputError):  # it may be a plain state dict
            return checkpoints.preprocessing_of(checkpoints.read(checkpoint_path, "meta"))
    return (Preprocessing.of_timm_model if has_weights else Preprocessing.needed_by)(model)


def earlier_training(name: str, options: dict[str, Any]) -> Provenance:
    """What the weights that timm loads were trained on, if lit_shift trained them."""
    if path := options.get("checkpoint_path"):
        with suppress(InputError):  # it may be a plain state dict
            return provenance.of(checkpoints.read(path))
    folder = Path(name.removeprefix("local-dir:"))
    is_export = options.get("pretrained") and (folder / provenance.FILE).exists()
    return provenance.read(folder) if is_export else Provenance()


def _layer(model: Any) -> SoftmaxLayer | None:
    plain = uncompiled_module(model)
    return plain if isinstance(plain, SoftmaxLayer) else None


def _check_input(model: Any, record: Preprocessing) -> None:
    """A model that cannot take the data would fail deep inside its first step."""
    if not (shape := record.shape()):
        return
    if layer := _layer(model):
        if shape != [layer.num_features]:
            raise InputError(
                f"softmax_layer takes {layer.num_features} features, and a sample has shape {shape}"
            )
        return
    config = input_config(model)
    own = list(config["input_size"])
    if len(shape) == 3 and (shape[0] != own[0] or (config["fixed_input_size"] and shape != own)):
        raise InputError(
            f"the model takes only images of shape {own}, and the data gives {shape}; set the "
            "data's crop_size, mean and std, or img_size and in_chans in model_kwargs"
        )


def _check_classes(model: Any, trained: list[str] | None, classes: list[str] | None) -> None:
    if classes and len(classes) > model.num_classes:
        raise InputError(
            f"the data has {len(classes)} classes and the model {model.num_classes} outputs; "
            f"set num_classes to {len(classes)}"
        )
    if trained and classes and trained != classes:
        odd = sorted(set(trained) ^ set(classes))[:3] or "their order"
        raise InputError(f"the weights were trained on other classes; they differ in {odd}")


def _check_labels(trained: Preprocessing, own: Preprocessing) -> None:
    if trained.classes and own.takes_features and bool(trained.multilabel) != bool(own.multilabel):
        then, now = ("several labels" if r.multilabel else "one label" for r in (trained, own))
        raise InputError(
            f"the weights were trained on {then} in a row, and the data have {now}; give labels "
            "of the same shape, or start a new run with this checkpoint as initial_checkpoint"
        )


def _followed(
    model: Any, datamodule: Any, record: Preprocessing, is_trained: bool
) -> Preprocessing:
    """Has the data module follow `record` where the user chose nothing, and returns its own.

    A softmax layer that is not yet trained takes the features' scaling into its state, so that it
    answers for raw features wherever it is loaded. The record's scaling is then the identity.
    """
    if not hasattr(datamodule, "follow"):
        return describe(datamodule)
    datamodule.follow(record, is_trained)
    own, layer = describe(datamodule), _layer(model)
    _check_input(model, own)
    if layer and own.mean and own.std and not record.takes_features:
        if layer.mean is None:
            layer.scale_by(torch.tensor(own.mean), torch.tensor(own.std))
        own = replace(own, mean=[0.0] * len(own.mean), std=[1.0])
        datamodule.follow(own, is_trained)
    return own


class DataBinding:
    """Owns the record of the data that a model's weights belong to."""

    def __init__(self, defaults: Preprocessing, earlier: Provenance | None = None) -> None:
        self.defaults, self.provenance = defaults, earlier or Provenance()
        self.record = Preprocessing()
        self.origin: dict[str, Any] | None = None

    def bind(self, model: Any, datamodule: Any, trains: bool, resumes: bool = False) -> None:
        """Training makes the data's record the model's. Evaluation needs the same classes."""
        trained = self.record
        is_trained = bool(trained.mean)
        record = trained if is_trained else replace(self.defaults, classes=trained.classes)
        if trains and not resumes:  # a new run decides from its own data how they are read
            record = replace(record, colour=None)
        elif not record.colour:  # as `Predictor` reads them, with no pass over the training photos
            record = replace(record, colour="srgb" if trained == Preprocessing() else "stored")
        if hasattr(datamodule, "follow"):
            known = trained.classes or self.defaults.classes or ()
            if not {*known} & {*datamodule.classes}:  # other data, with a split of their own
                self.provenance = self.provenance._replace(held_out=None)
            datamodule.provenance = self.provenance
        own = _followed(model, datamodule, record, is_trained)
        _check_classes(model, None if trains and not resumes else trained.classes, own.classes)
        if resumes or not trains:
            _check_labels(trained, own)
        if trains or trained == Preprocessing():
            if resumes and not hasattr(datamodule, "follow"):
                own = replace(trained, **{k: v for k, v in vars(own).items() if v})
            self.record = own
            self.origin = primitives(datamodule.origin()) if hasattr(datamodule, "origin") else None

    def state(self) -> dict[str, Any]:
        data = {"data": self.record.to_dict(), "data_module": self.origin}
        return {**data, provenance.KEY: self.provenance.to_dict()}

    def adopt(self, state: dict[str, Any]) -> None:
        self.record, self.origin = Preprocessing.from_dict(state["data"]), state["data_module"]
        unknown = Provenance(is_complete=False).to_dict()  # in a state dict of format 2
        self.provenance = Provenance.from_dict(state.get(provenance.KEY, unknown))

    def restore(self, model: Any, checkpoint: dict[str, Any], trainer: Any) -> None:
        """Lightning loads a checkpoint after `setup`, and before it asks for a loader."""
        self.record = checkpoints.preprocessing_of(checkpoint)
        self.origin = checkpoints.own_part(checkpoint).get("data_module")
        self.provenance = provenance.of(checkpoint)
        if datamodule := getattr(trainer, "datamodule", None):
            self.bind(model, datamodule, trains=trainer.state.fn == "fit", resumes=True)

    def received(self, model: Any, batch: Any, trainer: Any) -> Any:
        """Sees each batch that did not come through one of our data modules."""
        is_pair = isinstance(batch, list | tuple) and isinstance(batch[0], Tensor)
        if hasattr(trainer.datamodule, "follow") or not is_pair:
            return batch
        x, fits = batch[0], trainer.state.fn == "fit"
        loader = trainer.train_dataloader if trainer.training else trainer.val_dataloaders
        loader = trainer.test_dataloaders if trainer.testing else loader
        transform = getattr(getattr(loader, "dataset", loader), "transform", None)
        layer = _layer(model)
        if layer and layer.mean is not None and isinstance(transform, Standardise):
            # Our loader, without its data module, has scaled what the layer will scale.
            return [x * transform.std.to(x) + transform.mean.to(x), *batch[1:]]
        if fits and not self.record.crop_size and (trainer.validating or not self.record.shape()):
            self.record = replace(self.record, input_shape=list(x.shape[1:]))
        return batch
