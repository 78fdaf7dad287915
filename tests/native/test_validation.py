"""Whatever reaches a kernel is checked there, so no mismatch is read out of bounds."""

import pytest
import torch

from lit_shift import native
from lit_shift.functional.blocks import Settings, blocks_grad_op, blocks_op
from lit_shift.functional.shift_conv import shift_conv_op
from lit_shift.functional.stem import stem_op


def block_arguments():
    shapes = [(8, 2, 1, 1), (8,), (8,), (4, 4, 1, 1), (4,), (4,)]
    settings = Settings([2], [1], [False], [0, 1], 2, True, True, 1e-5, 1e-5)
    return torch.randn(2, 4, 3, 3), [torch.randn(shape) for shape in shapes], settings


@pytest.mark.parametrize("index", range(6))
@pytest.mark.parametrize("spoil", [lambda t: t[:-1], lambda t: t.double(), lambda t: t[None]])
def test_every_block_parameter_is_checked(index, spoil):
    x, parameters, settings = block_arguments()
    parameters[index] = spoil(parameters[index])
    with pytest.raises(RuntimeError, match=r"must|divide"):
        blocks_op(x, parameters, [], None, *settings)


@pytest.mark.parametrize("index", range(5))
def test_every_saved_result_is_checked(index):
    x, parameters, settings = block_arguments()
    results = blocks_op(x, parameters, [], None, *settings)
    results[index] = results[index][:-1]
    with pytest.raises(RuntimeError, match="must have shape"):
        blocks_grad_op(x, x, parameters, results, None, *settings)


def test_block_settings_are_checked():
    x, parameters, settings = block_arguments()
    with pytest.raises(RuntimeError, match="must keep its input's shape"):
        blocks_op(x, parameters, [], None, *settings._replace(strides=[2]))
    with pytest.raises(RuntimeError, match=r"keep must have shape \[1, 2\]"):
        blocks_op(x, parameters, [], torch.ones(1, 1), *settings)


def test_convolutions_check_their_weights():
    x = torch.randn(1, 4, 3, 3)
    with pytest.raises(RuntimeError, match=r"weight must have shape \[2, 2, 1, 1\], got \[2, 4"):
        shift_conv_op(x, torch.randn(2, 4, 1, 1), None, None, [0, 0], 0, 2, 1)
    with pytest.raises(RuntimeError, match=r"bias must have shape \[2\]"):
        shift_conv_op(x, torch.randn(2, 2, 1, 1), torch.randn(1), None, [0, 0], 0, 2, 1)
    with pytest.raises(RuntimeError, match=r"weight must have shape \[2, 4, 3, 3\]"):
        stem_op(x, torch.randn(2, 3, 3, 3), torch.ones(2), torch.ones(2), None, 1, 1e-5)


def test_raw_kernels_check_offsets_and_layout():
    x = torch.randn(1, 2, 3, 3)
    with pytest.raises(RuntimeError, match="longer than a sample"):
        native.kernels().shift(x, torch.tensor([0, 2**62]), torch.empty_like(x))
    with pytest.raises(RuntimeError, match="x must be contiguous"):
        native.kernels().shift(x.mT, torch.tensor([0, 0]), torch.empty_like(x))
