"""Checks on tensors' values, and on writes to them."""

from collections.abc import Callable

import torch
from torch import Tensor


def raise_if_any(wrong: Tensor, message: str, detail: Callable[[], str] = str) -> None:
    """Raises if any of `wrong` is set. A GPU asserts by itself, so the host never waits."""
    if wrong.device.type != "cpu":
        torch._assert_async(~wrong.any(), message)
    elif wrong.any():
        raise ValueError(message + detail())


def version_of(tensor: Tensor | None) -> int:
    """torch's count of in-place writes, or 0 where it keeps none."""
    return 0 if tensor is None or tensor.is_inference() else tensor._version
