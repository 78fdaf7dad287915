"""The hashed head, its index, its optimizer, and `swap_head`."""

from lit_shift.wta.head import WTAHashHead
from lit_shift.wta.model_calibration import calibrate
from lit_shift.wta.optimizer import HashedSGD
from lit_shift.wta.swap import swap_head
from lit_shift.wta.targets import targets

__all__ = ["HashedSGD", "WTAHashHead", "calibrate", "swap_head", "targets"]
