"""Fast classifiers for PyTorch Lightning.

Importing this package registers its models with timm. It compiles nothing and loads no Lightning.
"""

import importlib
import os
import sys
from types import ModuleType


def _starts_the_command_line() -> bool:
    """It reads its options first, and then loads this module again."""
    program = [os.path.basename(arg) for arg in sys.argv[:1] + sys.orig_argv[-len(sys.argv) :][:1]]
    is_ours = program in (["lit-shift", "lit-shift"], ["-m", "lit_shift"])
    return is_ours and "lit_shift.cli.main" not in sys.modules


if not _starts_the_command_line():
    from lit_shift.compiler import optimize_for_inference
    from lit_shift.functional.shift import address_shift, channel_shift
    from lit_shift.models import ShiftConv2d
    from lit_shift.storage.pickles import register_old_names
    from lit_shift.wta import (
        CosineHashHead,
        HashedAdamW,
        HashedSGD,
        WTAHashHead,
        calibrate,
        shard_head,
        swap_head,
        targets,
    )

    register_old_names()

__version__ = "0.1.0"
__all__ = [
    "CosineHashHead",
    "HashedAdamW",
    "HashedSGD",
    "ShiftConv2d",
    "WTAHashHead",
    "address_shift",
    "calibrate",
    "channel_shift",
    "optimize_for_inference",
    "shard_head",
    "swap_head",
    "targets",
]


def __getattr__(name: str) -> ModuleType:
    if name in ("data", "training"):
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
