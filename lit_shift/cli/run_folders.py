"""Where a run writes, and which checkpoint it resumes from.

Lightning looks for `last`, `best` and `hpc` in the run's own folder, which here is always new.
"""

import glob
import hashlib
import itertools
import os
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import yaml
from jsonargparse import Namespace
from lightning.fabric.utilities.cloud_io import get_filesystem
from lightning.pytorch import Trainer
from lightning.pytorch.utilities import rank_zero_only, rank_zero_warn

from lit_shift._errors import InputError

HPC, LAST = "hpc_ckpt_*.ckpt", "checkpoints/last*.ckpt"


def root_of(trainer: Namespace) -> str:
    return str(trainer.default_root_dir or "runs")


@rank_zero_only
def create(root: str, job_mark: str | None) -> str | None:
    """Creating the folder claims it, so runs that start together do not share one."""
    if int(os.environ.get("NODE_RANK") or 0):  # until it joins, each node's first process is rank 0
        return None
    for number in itertools.count():
        folder = os.path.join(root, f"version_{number}")
        try:
            get_filesystem(folder).makedirs(folder, exist_ok=False)
            if job_mark:
                get_filesystem(folder).touch(os.path.join(folder, job_mark))
        except FileExistsError:
            continue
        except OSError as error:
            raise InputError(f"cannot create the run folder {folder}: {error}") from error
        break
    return folder


def _find(folder: str, pattern: str) -> list[str]:
    if "://" not in folder:
        return glob.glob(os.path.join(glob.escape(os.path.expanduser(folder)), pattern))
    files = get_filesystem(folder)
    return [files.unstrip_protocol(path) for path in files.glob(f"{folder.rstrip('/')}/{pattern}")]


def _newest_first(places: Iterable[tuple[str, str]]) -> list[str]:
    """The files in these pairs of a folder and a pattern."""
    paths = [path for folder, pattern in places for path in _find(folder, pattern)]
    return sorted(paths, key=lambda path: (get_filesystem(path).modified(path), path), reverse=True)


def newest(places: Iterable[tuple[str, str]]) -> str | None:
    return next(iter(_newest_first(places)), None)


def latest_checkpoint(trainer: Trainer) -> str | None:
    """What this run saved last, or else what it resumed from."""
    if trainer.state.fn != "fit":
        return None
    savers: list[Any] = [c for c in trainer.checkpoint_callbacks if getattr(c, "dirpath", None)]
    places = [(str(c.dirpath), "last*.ckpt" if c.filename == "last" else "*.ckpt") for c in savers]
    path = newest([*places, (trainer.default_root_dir, LAST)]) or trainer.ckpt_path
    return shown(str(path)) if path else None


def shown(path: str) -> str:
    """Relative, if it lies in the current folder."""
    if "://" in path:
        return path
    return os.path.relpath(path) if Path(path).absolute().is_relative_to(Path.cwd()) else path


def _arguments(classes: object, name: str) -> list[str]:
    """The values of one argument, among a config's callbacks or loggers."""
    listed = classes if isinstance(classes, list) else [classes]
    values = (c.get(f"init_args.{name}") for c in listed if isinstance(c, Namespace))
    return [str(value) for value in values if value]


def _with_continuations(run: Path) -> list[str]:
    """A run's folder, and those of the runs that resumed it, directly or not."""
    folders = [run]
    for file in sorted(run.parent.glob("version_*/config.yaml"), key=os.path.getmtime):
        source = (yaml.safe_load(file.read_bytes()) or {}).get("ckpt_path")
        # By name, since the path is relative to wherever that run was started.
        if source and {folder.name for folder in folders} & {*Path(source).parts[-3:]}:
            folders.append(file.parent)
    return [shown(str(folder)) for folder in folders]


def named_run(config: Namespace) -> Path | None:
    """The run whose `config.yaml` was given."""
    files = (Path(str(file)).absolute() for file in reversed(config.get("config") or []))
    return next((file.parent for file in files if file.match("version_*/config.yaml")), None)


def _places(keyword: str, config: Namespace) -> list[tuple[str, str]]:
    trainer = config.trainer
    root, name = root_of(trainer), HPC if keyword == "hpc" else f"checkpoints/{keyword}*.ckpt"
    if keyword != "hpc" and (own := _arguments(trainer.callbacks, "dirpath")):
        return [(folder, os.path.basename(name)) for folder in own]
    if run := named_run(config):
        return [(folder, name) for folder in _with_continuations(run)]
    if keyword != "hpc":
        root = (*_arguments(trainer.logger, "save_dir"), root)[0]
    # A logger's name and version are folders, unless they are empty.
    return [(root, "*/" * depth + name) for depth in range(3)]


def resolve(
    config: Namespace, command: str, choose: Callable[[list[str]], str | None]
) -> str | None:
    """The file that `ckpt_path` means. `choose` takes those of any runs, the newest first."""
    keyword = config.ckpt_path and str(config.ckpt_path)
    if keyword not in ("last", "best", "hpc"):
        return keyword
    paths = _newest_first(places := _places(keyword, config))
    if paths and (path := paths[0] if named_run(config) else choose(paths)):
        return path
    fault = f"--ckpt_path {keyword} finds no such checkpoint in {places[0][0]}"
    if paths:
        fault += f" that is of this model{' and these data' * (command == 'fit')}"
    if (command, keyword) != ("fit", "last"):
        raise InputError(fault)
    # As in Lightning, so that one command both starts a run and resumes it.
    rank_zero_warn(f"{fault}, so training starts afresh")
    return None


def job_mark(config: Namespace) -> str | None:
    """A file name for this SLURM job and these settings, since one job may hold several runs."""
    if not (job := os.environ.get("SLURM_JOB_ID")):
        return None
    settings = config.clone()
    settings.pop("config", None)
    for key in ("callbacks", "logger", "max_time", "max_steps", "max_epochs"):
        settings.pop(f"trainer.{key}", None)  # a job script may derive these from the time
    digest = hashlib.sha256(repr(sorted(settings.items())).encode()).hexdigest()
    return f".slurm-{job}-{digest[:16]}"


def before_requeue(trainer: Namespace, mark: str) -> str | None:
    """The latest checkpoint that this job wrote before SLURM restarted it."""
    root = root_of(trainer)
    folders = [os.path.dirname(path) for path in _find(root, f"version_*/{mark}")]
    on_signal = [(folder, HPC) for folder in (root, *folders)]
    if os.environ.get("SLURM_RESTART_COUNT", "0") == "0" and not newest(on_signal):
        return None
    own = [(folder, "*.ckpt") for folder in _arguments(trainer.callbacks, "dirpath") if folders]
    return newest([*on_signal, *own, *((folder, "checkpoints/*.ckpt") for folder in folders)])
