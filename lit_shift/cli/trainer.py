"""`lit-shift fit`, `validate` and `test`, on LightningCLI."""

import argparse
import os
import sys
import warnings
from functools import partial
from typing import Any

import yaml
from jsonargparse import Namespace
from lightning.fabric.utilities.cloud_io import get_filesystem
from lightning.pytorch import LightningDataModule, Trainer
from lightning.pytorch.cli import ArgsType, LightningArgumentParser, LightningCLI
from lightning.pytorch.loggers import TensorBoardLogger
from lightning.pytorch.utilities import rank_zero_info

from lit_shift import native
from lit_shift._errors import InputError
from lit_shift.cli import checkpoint_options, console, matching_run, run_folders
from lit_shift.cli.allocator import keep_freed_memory
from lit_shift.cli.recipes import with_recipe_paths
from lit_shift.cli.supervisor import Supervisor
from lit_shift.cli.trainer_help import USAGE
from lit_shift.storage import accuracy, architecture, overlap, provenance
from lit_shift.storage import checkpoint as checkpoints
from lit_shift.training import Classifier
from lit_shift.training.callbacks.checks import check_strategy
from lit_shift.training.data_binding import describe
from lit_shift.training.workarounds import private


def _data_module(config: Namespace) -> Any:
    alone = LightningArgumentParser()  # the full one would build a model and a trainer too
    alone.add_lightning_class_args(LightningDataModule, "data", subclass_mode=True)
    return alone.instantiate_classes(Namespace(data=config.data)).data


def _option(options: list[str], name: str) -> str | None:
    parser = argparse.ArgumentParser("lit-shift", add_help=False)
    parser.add_argument(name, dest="value")
    return parser.parse_known_args(options)[0].value


def _check_has_weights(config: Namespace) -> None:
    """Without a checkpoint, a run's settings would give the weights that it started from."""
    options = config.model.model_kwargs or {}
    is_given = config.model.initial_checkpoint or any(map(options.get, architecture.SOURCES[:2]))
    if not is_given or run_folders.named_run(config):
        raise InputError(
            "there are no trained weights to evaluate; give --ckpt_path a file, `last` or `best`"
        )
    warnings.warn("no --ckpt_path: evaluating the weights that training starts from", stacklevel=1)


class ClassifierCLI(LightningCLI):
    def __init__(self, args: list[str], supervisor: Supervisor) -> None:
        self.supervisor, self.command = supervisor, args[0]
        self.architecture: architecture.Architecture | None = None
        self.resumed: tuple[int, str | None] | None = None  # the step, and the data's fingerprint
        self.ckpt_path: str | None = None
        super().__init__(
            Classifier,
            LightningDataModule,
            subclass_mode_data=True,
            args=args,
            trainer_defaults={"enable_model_summary": False},
            parser_kwargs={
                "prog": "lit-shift",
                self.command: {"usage": USAGE.format(self.command)},
            },
            auto_configure_optimizers=False,
            load_from_checkpoint_support=False,
        )

    def subcommands(self) -> dict[str, set[str]]:  # type: ignore[override]
        """Only the one that was given, since each takes long to build."""
        # Checkpoints always load with weights_only=True, so that is no option.
        return {self.command: LightningCLI.subcommands()[self.command] | {"weights_only"}}

    def add_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        self.subparser = parser

    def parse_arguments(self, parser: LightningArgumentParser, args: ArgsType) -> None:
        """A checkpoint's settings are defaults: a recipe or a flag overrides them."""
        assert isinstance(args, list)
        command, *options = args
        # As a parser default, this class would pass its own defaults on to its replacement.
        cifar = [command, "--data=lit_shift.data.CIFAR100DataModule"]
        evaluates = command != "fit" and options and options[-1].startswith("--ckpt_path=")
        first = checkpoint_options.without_data(options) if evaluates else options
        self.config = parser.parse_args([*cifar, *first])
        config = self.config[command]
        strategy = config.trainer.strategy
        check_strategy(strategy.class_path if isinstance(strategy, Namespace) else str(strategy))
        self.job_mark = mark = run_folders.job_mark(config) if command == "fit" else None
        path = mark and run_folders.before_requeue(config.trainer, mark)
        choose = partial(self._choose, parser, [*cifar, *first], options)
        if path := path or run_folders.resolve(config, command, choose):
            checkpoint = checkpoints.read(path)
            self.resumed = checkpoint["global_step"], provenance.fingerprint_of(checkpoint)
            if command == "fit" and "optimizer_states" not in checkpoint:
                raise InputError(
                    f"{path} holds weights alone, so it cannot be resumed; to start from them, "
                    "pass it as --model.initial_checkpoint"
                )
            self.architecture = checkpoints.architecture_of(checkpoint)
            self.subparser.set_defaults(checkpoint_options.model_defaults(checkpoint))
            data = None
            # Which of its data options apply depends on the module and the root.
            for own in ([o for o in options if not o.startswith("--print_config")], options):
                beneath = checkpoint_options.data_options(checkpoint, data)
                self.config = parser.parse_args([command, *beneath, *own])
                data = self.config[command].data
            sys.argv.append(f"--ckpt_path={path}")  # so that the other processes take the same
        elif evaluates:
            self.config = parser.parse_args([*cifar, *options])
        # Hidden until `before_instantiate_classes`, or the checkpoint would override the flags.
        # That ends with https://github.com/Lightning-AI/pytorch-lightning/pull/21455.
        self.ckpt_path, self.config[command].ckpt_path = path, None

    def _choose(
        self, parser: LightningArgumentParser, args: list[str], options: list[str], paths: list[str]
    ) -> str | None:
        command = args[0]
        name = self.subparser.get_default("model.name")
        self.subparser.set_defaults({"model.name": matching_run.UNNAMED})
        config = parser.parse_args([a for a in args if not a.startswith("--print_config")])[command]
        self.subparser.set_defaults({"model.name": name})
        if command == "fit":
            saved = yaml.safe_load(self.subparser.dump(config, skip_none=False))
            return matching_run.to_resume(paths, config.model, _data_module(config), saved["data"])
        return matching_run.to_evaluate(paths, config.model, _option(options, "--data.root"))

    def instantiate_classes(self) -> None:
        with architecture.restoring(self.architecture):
            super().instantiate_classes()

    def before_instantiate_classes(self) -> None:
        """The number of classes, and a softmax layer's width, come from the data unless given."""
        config = self.config[self.config.subcommand]
        config.ckpt_path = self.ckpt_path
        model, kwargs = config.model, config.model.model_kwargs or {}
        wants_width = model.name == "softmax_layer" and "in_features" not in kwargs
        if self.config.subcommand != "fit" or not (model.num_classes is None or wants_width):
            return
        data = _data_module(config)
        classes = data.classes if hasattr(data, "follow") else describe(data).classes
        if model.num_classes is None and classes and "num_classes" not in kwargs:
            model.num_classes = len(classes)
        if wants_width and not (record := describe(data)).takes_features:
            raise InputError("softmax_layer takes features; use lit_shift.data.FeatureDataModule")
        if wants_width:
            model.model_kwargs = {**kwargs, "in_features": len(record.mean or [])}

    def instantiate_trainer(self, **kwargs: Any) -> Trainer:
        given = self.config_init[self.config.subcommand].trainer
        root = run_folders.root_of(given)
        folder = kwargs["default_root_dir"] = run_folders.create(root, self.job_mark) or root
        if given.logger in (None, True):
            kwargs["logger"] = TensorBoardLogger(folder, "", "", default_hp_metric=False)
        try:
            self.supervisor.trainer = trainer = super().instantiate_trainer(**kwargs)
        except (ImportError, ValueError) as error:
            raise InputError(" ".join(str(error).split())) from error
        return trainer

    def _start(self, **options: Any) -> None:
        command = self.config.subcommand
        if command != "fit" and not self.ckpt_path:
            _check_has_weights(self.config[command])
        # Compile, or fail, before the data loads and the progress bar starts. CUDA cannot be used
        # on both sides of a fork.
        device = self.trainer.strategy.root_device
        if device.type == "cpu" or not private.forks(self.trainer):
            native.available(device.type, device.index)
        getattr(self.trainer, command)(**options, weights_only=True)

    fit = validate = test = _start  # which Lightning calls in place of the trainer's

    def before_fit(self) -> None:
        trainer, weights = self.trainer, sum(p.numel() for p in self.model.parameters())
        where = f"{trainer.world_size} × " * (trainer.world_size > 1)
        where += trainer.strategy.root_device.type
        rank_zero_info(
            f"lit_shift: training {self.model.hparams.name} ({weights:,} weights) on {where}"
        )

    def _report_finished(self, step: int, fingerprint: str | None) -> None:
        path, data = self.ckpt_path, self.datamodule
        finished = f"nothing was trained, since {path} had reached the run's end at step {step}"
        if fingerprint and hasattr(data, "follow") and fingerprint != data.fingerprint():
            raise InputError(
                f"{finished}, on other data. Raise max_epochs, or start a new run with that file "
                "as --model.initial_checkpoint"
            )
        rank_zero_info(f"lit_shift: {finished}")

    def after_fit(self) -> None:
        trainer = self.trainer
        if not trainer.is_global_zero:
            return
        metrics, lines = trainer.callback_metrics, {}
        callbacks = trainer.callbacks  # type: ignore[attr-defined]
        if self.resumed and not metrics:
            self._report_finished(*self.resumed)
        scores = ", ".join(accuracy.phrases(metrics, "val/"))
        if scores and any(getattr(c, "is_outdated", False) for c in callbacks):
            lines["Held-out accuracy"] = "not measured for the final weights; see `validate`"
        elif scores:
            stated = {k: int(metrics[f"val/{k}"]) for k in overlap.REMARKS if f"val/{k}" in metrics}
            lines["Held-out accuracy"] = scores + overlap.remarks(stated)
        if "train/images_per_second" in metrics:
            lines["Training speed"] = f"{metrics['train/images_per_second']:.0f} images/s"
        paths = [getattr(c, "best_model_path", "") for c in trainer.checkpoint_callbacks]
        # Of a spawned process's checkpoints, Lightning reports only the best.
        paths.append(run_folders.newest([(trainer.default_root_dir, run_folders.LAST)]))
        # A resumed run inherits its best checkpoint's path, even from another machine.
        found = (path for path in paths if path and get_filesystem(path).exists(path))
        lines["Checkpoints"] = "  ".join(dict.fromkeys(map(run_folders.shown, found)))
        if isinstance(trainer.logger, TensorBoardLogger):
            lines["TensorBoard log"] = os.path.normpath(trainer.logger.log_dir)
        for name, value in lines.items():
            if value:
                print(f"{name + ':':19}{value}")


def _with_ckpt_path_last(options: list[str]) -> list[str]:
    """A saved config names a `ckpt_path` too, if only as null, and would override the flag."""
    path = _option(options, "--ckpt_path")
    return options if path is None else [*options, f"--ckpt_path={path}"]


def run(args: list[str]) -> None:
    keep_freed_memory()
    # Lightning starts the other DDP processes from sys.argv.
    sys.argv[1:] = args
    command, *options = with_recipe_paths(args)
    options = ["--help" if option == "--help_all" else option for option in options]
    args = [command, *_with_ckpt_path_last(options)]
    supervisor = Supervisor()
    with console.short_warnings(), supervisor.watching():
        ClassifierCLI(args, supervisor)
