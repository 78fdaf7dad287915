"""The hashed head, its index, its optimizers, and `swap_head`."""

from lit_shift.wta.adamw import HashedAdamW
from lit_shift.wta.cosine import CosineHashHead
from lit_shift.wta.head import WTAHashHead
from lit_shift.wta.model_calibration import calibrate
from lit_shift.wta.sgd import HashedSGD
from lit_shift.wta.sharding import shard_head
from lit_shift.wta.swap import swap_head
from lit_shift.wta.targets import targets

__all__ = [
    "CosineHashHead",
    "HashedAdamW",
    "HashedSGD",
    "WTAHashHead",
    "calibrate",
    "shard_head",
    "swap_head",
    "targets",
]
