"""Checks on tensors' values."""

from collections.abc import Callable

import torch
from torch import Tensor


def raise_if_any(wrong: Tensor, message: str, detail: Callable[[], str] = str) -> None:
    """Raises if any of `wrong` is set. A GPU asserts by itself, so the host never waits."""
    if wrong.device.type != "cpu":
        torch._assert_async(~wrong.any(), message)
    elif wrong.any():
        raise ValueError(message + detail())
