"""The hashed head, its index, its optimizers, and `swap_head`."""

from lit_shift.wta.cosine import CosineHashHead
from lit_shift.wta.head import WTAHashHead
from lit_shift.wta.losses.targets import targets
from lit_shift.wta.optim.adamw import HashedAdamW
from lit_shift.wta.optim.sgd import HashedSGD
from lit_shift.wta.parallel.shard import shard_head
from lit_shift.wta.search.model_calibration import calibrate
from lit_shift.wta.swap import swap_head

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
