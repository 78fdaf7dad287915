"""What `fit`, `validate` and `test` answer before Lightning has loaded."""

import argparse
import re

# How the names of their options begin. Only LightningCLI knows what may follow a dot.
SECTIONS = "ckpt_path config data help_all model print_config seed_everything trainer"

USAGE = "lit-shift {} [--config RECIPE] [--ckpt_path FILE] [OPTION ...]"

_FIT = """\
Train a model. Each run writes its settings, checkpoints and log to a new runs/version_<n>.

examples:
  lit-shift fit --config demo/glyphs
  lit-shift fit --config finetune/addressnet --data.root photos/ --trainer.max_epochs 3
  lit-shift fit --config runs/version_0/config.yaml --ckpt_path last

common options, of which a later one overrides an earlier one:
  --config RECIPE         a name from `lit-shift recipes`, or a YAML file
  --ckpt_path FILE        resume from this checkpoint, or from the newest `last` or `hpc`
  --data.root DIR         the data
  --data.batch_size N     the total over all devices
  --model.name NAME       any timm model
  --model.lr RATE         the base learning rate
  --trainer.max_epochs N  how long to train
  --trainer.devices N     how many GPUs or processes"""

_EVALUATE = """\
Evaluate a checkpoint on the {split} split.

examples:
  lit-shift {command} --config runs/version_0/config.yaml --ckpt_path best
  lit-shift {command} --ckpt_path runs/version_0/checkpoints/last.ckpt --data.root DIR

common options, of which a later one overrides an earlier one:
  --config RECIPE         a run's config.yaml, or a name from `lit-shift recipes`
  --ckpt_path FILE        this checkpoint, or the newest `last` or `best`
  --data.root DIR         the data
  --data.batch_size N     the total over all devices"""

_MORE = """\
more:
  --help_all              list every option
  --data.help CLASS       list a data module's, such as lit_shift.data.ImageFolderDataModule
  --print_config          print the settings, as a recipe to start from"""


def first_screen(command: str) -> str:
    split = "validation" if command == "validate" else command
    body = _FIT if command == "fit" else _EVALUATE.format(command=command, split=split)
    return f"usage: {USAGE.format(command)}\n\n{body}\n\n{_MORE}"


def answer_early(command: str, args: list[str]) -> None:
    """Exits after the first screen of help, or at an option that is in no section."""
    parser = argparse.ArgumentParser(f"lit-shift {command}", USAGE.format(command))
    if {"-h", "--help"} & set(args):
        print(first_screen(command))
        parser.exit()
    for arg in args:
        option = re.match(r"--([\w-]+)", arg)
        if option and not any(section.startswith(option[1]) for section in SECTIONS.split()):
            parser.error(f"there is no option {option[0]}; see `lit-shift {command} --help`")
