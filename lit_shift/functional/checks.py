"""Checks on tensors' values."""

from collections.abc import Callable

from torch import Tensor

from lit_shift._torch_private import assert_async


def raise_if_any(wrong: Tensor, message: str, detail: Callable[[], str] = str) -> None:
    """Raises if any of `wrong` is set. A GPU asserts by itself, so the host never waits."""
    if wrong.device.type != "cpu":
        assert_async(~wrong.any(), message)
    elif wrong.any():
        raise ValueError(message + detail())
