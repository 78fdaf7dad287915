"""`lit-shift fit`, `validate` and `test`, on LightningCLI."""

import itertools
import os
import sys
import warnings
from typing import Any

from jsonargparse import Namespace
from lightning.fabric.utilities.cloud_io import get_filesystem
from lightning.pytorch import LightningDataModule, Trainer
from lightning.pytorch.cli import ArgsType, LightningArgumentParser, LightningCLI
from lightning.pytorch.loggers import TensorBoardLogger
from lightning.pytorch.utilities import rank_zero_only

from lit_shift import native
from lit_shift._errors import InputError
from lit_shift.cli.allocator import keep_freed_memory
from lit_shift.cli.recipes import with_recipe_paths
from lit_shift.training import Classifier, checkpoints


@rank_zero_only
def _new_run_folder(root: str) -> str:
    """Creating the folder claims it, so runs that start together do not share one."""
    for number in itertools.count():
        folder = os.path.join(root, f"version_{number}")
        try:
            get_filesystem(folder).makedirs(folder, exist_ok=False)
        except FileExistsError:
            continue
        except OSError as error:
            raise InputError(f"cannot create the run folder {folder}: {error}") from error
        break
    return folder


class ClassifierCLI(LightningCLI):
    @staticmethod
    def subcommands() -> dict[str, set[str]]:
        # Checkpoints always load with weights_only=True, so that is no option.
        known = LightningCLI.subcommands()
        return {name: known[name] | {"weights_only"} for name in ("fit", "validate", "test")}

    def parse_arguments(self, parser: LightningArgumentParser, args: ArgsType) -> None:
        """A checkpoint's settings are defaults: a recipe or a flag overrides them."""
        assert isinstance(args, list)
        self.config = parser.parse_args(args)
        command = self.config.subcommand
        if path := self.config[command].ckpt_path:
            saved = checkpoints.settings_of(checkpoints.read(str(path)))
            self._parser(command).set_defaults({f"model.{k}": v for k, v in saved.items()})
            self.config = parser.parse_args(args)

    def before_instantiate_classes(self) -> None:
        """The number of classes, and a softmax layer's width, come from the data unless given."""
        config = self.config[self.config.subcommand]
        model, kwargs = config.model, config.model.model_kwargs or {}
        wants_width = model.name == "softmax_layer" and "in_features" not in kwargs
        if self.config.subcommand != "fit" or not (model.num_classes is None or wants_width):
            return
        alone = LightningArgumentParser()  # the full one would build a model and a trainer too
        alone.add_lightning_class_args(LightningDataModule, "data", subclass_mode=True)
        built = alone.instantiate_classes(Namespace(data=config.data))
        data = checkpoints.describe_data(built.data)
        if model.num_classes is None and data["classes"] and "num_classes" not in kwargs:
            model.num_classes = len(data["classes"])
        if wants_width and "extractor" not in data:
            raise InputError("softmax_layer takes features; use lit_shift.data.FeatureDataModule")
        if wants_width:
            model.model_kwargs = {**kwargs, "in_features": len(data["mean"])}

    def _parse_ckpt_path(self) -> None:
        """Lightning's version lets the checkpoint override the flags."""

    def instantiate_trainer(self, **kwargs: Any) -> Trainer:
        given = self._get(self.config_init, "trainer")
        root = str(given.default_root_dir or "runs")
        folder = kwargs["default_root_dir"] = _new_run_folder(root) or root
        if given.logger in (None, True):
            kwargs["logger"] = TensorBoardLogger(folder, "", "", default_hp_metric=False)
        return super().instantiate_trainer(**kwargs)

    def _prepare_subcommand_kwargs(self, subcommand: str) -> dict[str, Any]:
        if subcommand != "fit" and not self._get(self.config, "ckpt_path"):
            warnings.warn("no --ckpt_path: evaluating the model as timm creates it", stacklevel=1)
        # Compile, or fail, before the data loads and the progress bar starts.
        device = self.trainer.strategy.root_device
        native.available(device.type, device.index)
        return {**super()._prepare_subcommand_kwargs(subcommand), "weights_only": True}

    def after_fit(self) -> None:
        trainer = self.trainer
        if not trainer.is_global_zero:
            return
        metrics, lines = trainer.callback_metrics, {}
        if "val/top1" in metrics:
            accuracy = f"{metrics['val/top1']:.2%} top-1, {metrics['val/top5']:.2%} top-5"
            lines["Held-out accuracy"] = accuracy
        if "train/images_per_second" in metrics:
            lines["Training speed"] = f"{metrics['train/images_per_second']:.0f} images/s"
        paths = [getattr(c, "best_model_path", "") for c in trainer.checkpoint_callbacks]
        lines["Checkpoints"] = "  ".join(filter(None, paths))
        if isinstance(trainer.logger, TensorBoardLogger):
            lines["TensorBoard log"] = os.path.normpath(trainer.logger.log_dir)
        for name, value in lines.items():
            if value:
                print(f"{name + ':':19}{value}")


def run(args: list[str]) -> None:
    keep_freed_memory()
    # The data modules choose their own.
    warnings.filterwarnings("ignore", message=".*does not have many workers.*")
    # Lightning starts the other DDP processes from sys.argv.
    sys.argv[1:] = args
    warnings.filterwarnings("ignore", message="LightningCLI's args parameter")
    # As a parser default, this class would pass its own defaults on to the one that replaces it.
    command, *options = with_recipe_paths(args)
    args = [command, "--data=lit_shift.data.CIFAR100DataModule", *options]
    ClassifierCLI(
        Classifier,
        LightningDataModule,
        subclass_mode_data=True,
        args=args,
        parser_kwargs={"prog": "lit-shift"},
        auto_configure_optimizers=False,
        load_from_checkpoint_support=False,
    )
