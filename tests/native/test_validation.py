"""Whatever reaches a kernel is checked there, so no mismatch is read out of bounds."""

import pytest
import torch

from lit_shift import native
from lit_shift.functional.blocks import PARAMETERS, Results, blocks_grad_op, fused_blocks
from lit_shift.functional.shift_conv import shift_conv_op
from lit_shift.functional.stem import stem_op
from tests.functional.test_blocks import chain


def one_block():
    return chain(4, 2, [0, 1], [(4, 0, 1)])._replace(x=torch.randn(2, 4, 3, 3))


@pytest.mark.parametrize("name", PARAMETERS)
@pytest.mark.parametrize("spoil", [lambda t: t[:-1], lambda t: t.double(), lambda t: t[None]])
def test_every_block_parameter_is_checked(name, spoil):
    operands = one_block()
    (parameter,) = getattr(operands, name)
    with pytest.raises(RuntimeError, match=r"must|divide"):
        fused_blocks(operands._replace(**{name: [spoil(parameter)]}))


@pytest.mark.parametrize("name", Results._fields)
def test_every_saved_result_is_checked(name):
    operands = one_block()
    results = fused_blocks(operands)
    (result,) = getattr(results, name)
    with pytest.raises(RuntimeError, match=f"{name} must have shape"):
        blocks_grad_op(operands.x, *results._replace(**{name: [result[:-1]]}), *operands)


def test_block_settings_are_checked():
    operands = one_block()
    with pytest.raises(RuntimeError, match="must keep its input's shape"):
        fused_blocks(operands._replace(strides=[2]))
    with pytest.raises(RuntimeError, match=r"branch_scale must have shape \[1, 2\]"):
        fused_blocks(operands._replace(branch_scale=torch.ones(1, 1)))


def test_a_chains_lists_must_have_one_length():
    operands = one_block()
    results = fused_blocks(operands)
    with pytest.raises(RuntimeError, match="for each of the 1 blocks, but one has 2"):
        blocks_grad_op(operands.x, *results._replace(z=results.z * 2), *operands)


def test_an_encoded_struct_of_the_wrong_size_is_refused():
    conv = native.kernels().encode_cpu_conv(row=1)
    with pytest.raises(RuntimeError, match="conv must be 4 encoded words, got 3"):
        native.kernels().encode_cpu_group(conv[:-1])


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
