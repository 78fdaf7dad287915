"""Where a Classifier's model came from, and which data its weights belong to."""

import os
from typing import Any

from lit_shift.storage import architecture
from lit_shift.storage.checkpoint import KEY, whole_head
from lit_shift.training import data_binding, transfer
from lit_shift.training.objectives import TagStart
from lit_shift.training.trainers import trainer_of
from lit_shift.wta import swap_head
from lit_shift.wta.head import heads_in

DEFAULT_NAME = "addressnet_20"


class Lineage:
    """Creates the model, and keeps all that a checkpoint says of it beside its weights.

    It does not hold the model, which a user may replace, as by compiling it.

    Attributes:
        architecture: What builds the model again.
        binding: The record of its data.
        overrides_forward: Whether the module's answers may differ from the model's.
    """

    def __init__(self, is_frozen: bool, overrides_forward: bool) -> None:
        self.is_frozen, self.overrides_forward = is_frozen, overrides_forward
        self.initial: transfer.InitialCheckpoint | None = None  # until it has met the data

    def create(self, module: Any, path: str | os.PathLike | None, **not_for_tags: float) -> Any:
        """The model of the module's `hparams`, or of the initial checkpoint at `path`."""
        settings, name = module.hparams, module.hparams["name"]
        options = {"num_classes": settings["num_classes"], **(settings["model_kwargs"] or {})}
        base = architecture.restored()
        if path and not base:
            asked = None if name == DEFAULT_NAME else name
            self.initial = transfer.InitialCheckpoint(os.fspath(path), asked)
            base = self.initial.architecture
        if path and base:
            self.architecture, settings["name"] = architecture.varied(base, options), base["name"]
            model, has_weights = architecture.build(self.architecture), False
        else:
            model, self.architecture, has_weights = architecture.create(name, options)
        if self.initial:
            defaults, earlier = self.initial.preprocessing, self.initial.provenance
        else:
            source = options.get("checkpoint_path")
            defaults = data_binding.model_defaults(model, has_weights, source)
            earlier = data_binding.earlier_training(name, options)
        self.binding = data_binding.DataBinding(defaults, earlier)
        if settings["head"] is not None:
            swap_head(model, **whole_head(settings["head"]))
        self.head_sizes = _head_sizes(model)
        self.start_tags = TagStart(model, has_weights, **not_for_tags)
        if self.initial:
            self.initial.load_into(model)
        if self.is_frozen:
            transfer.freeze_backbone(model)
        module.register_state_dict_post_hook(_go_with_weights)
        module.register_load_state_dict_pre_hook(_come_with_weights)
        return model

    def meet_data(self, module: Any, trains: bool) -> None:
        self.follow_growth(module)
        if data := getattr(module.trainer, "datamodule", None):
            self.binding.bind(module.model, data, trains)
        if self.initial:
            self.initial.match_classes(module.model, self.binding.record.classes)
            self.initial = None
        if trains and self.binding.record.multilabel and hasattr(data, "tags"):
            self.start_tags(module.model, data, module.hparams["head"] or {})

    def follow_growth(self, module: Any) -> None:
        """After `add_classes`, the data may have more classes, and a checkpoint builds as many."""
        sizes = _head_sizes(module.model)
        if len(sizes) == len(self.head_sizes) == 1 and sizes != self.head_sizes:
            self.head_sizes, (classes,), settings = sizes, sizes, module.hparams
            module.model.num_classes = classes
            self.architecture["options"]["num_classes"] = settings["num_classes"] = classes
            if "num_classes" in (settings["model_kwargs"] or {}):
                settings["model_kwargs"] = {**settings["model_kwargs"], "num_classes": classes}

    def state(self) -> dict[str, Any]:
        own = {"architecture": self.architecture, "overrides_forward": self.overrides_forward}
        return {**self.binding.state(), **own, transfer.FROZEN: self.is_frozen}


def _head_sizes(model: Any) -> set[int]:
    return {head.num_classes for head in heads_in(model).values()}


def _go_with_weights(module: Any, state: Any, prefix: str, metadata: dict[str, Any]) -> None:
    """The record goes with the weights: they are all that a spawned run hands its parent."""
    metadata[KEY] = module._lineage.binding.state()


def _come_with_weights(module: Any, state: Any, prefix: str, metadata: Any, *_: Any) -> None:
    module._lineage.initial = None  # these weights replace its own
    trainer = trainer_of(module)
    if KEY in metadata and (trainer is None or trainer.state.stopped):
        module._lineage.binding.adopt(metadata[KEY])
