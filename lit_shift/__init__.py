"""Fast classifiers for PyTorch Lightning.

Importing this package registers its models with timm. It compiles nothing and loads no Lightning.
"""

import importlib
from types import ModuleType

from lit_shift._version import __version__ as __version__
from lit_shift.compiler import comparison, optimize_for_inference
from lit_shift.functional.shift import address_shift, channel_shift
from lit_shift.models import ShiftConv2d
from lit_shift.native import first_use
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
first_use.CHECKS.append(comparison.faults)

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
