import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from lit_shift.functional.shift_conv import (
    shift_conv_grad_op,
    shift_conv_op,
    shift_conv_reference,
    strided_size,
)
from tests.support import (
    assert_matches_reference,
    assert_near,
    move_lists,
    sides,
    thread_counts,
    using_threads,
)


@pytest.mark.usefixtures("_each_instruction_set")
@given(st.data(), st.integers(0, 5), st.integers(1, 3), sides, sides, move_lists, thread_counts)
def test_kernel_matches_reference(data, batch, groups, height, width, moves, threads):
    depth = len(moves) // 2 * data.draw(st.integers(1, 7))
    outputs = groups * data.draw(st.integers(1, 15))
    stride = data.draw(st.integers(1, 3))
    settings = (moves, data.draw(st.integers(0, depth)), groups, stride)
    x = torch.randn(batch, groups * depth, height, width)
    inputs = [x, torch.randn(outputs, depth, 1, 1), torch.randn(outputs)]
    inputs.append(torch.randn(batch, data.draw(st.integers(1, 3)), *strided_size(x, stride)))
    count = data.draw(st.integers(2, 4))
    absent = [None] * (4 - count)
    with using_threads(threads):
        assert_matches_reference(
            lambda *t: shift_conv_op(*t, *absent, *settings),
            lambda *t: shift_conv_reference(*t, *absent, *settings),
            inputs[:count],
        )


def test_second_derivatives_match_the_reference():
    def penalty(conv):
        def call(x, weight):
            out = conv(x, weight, None, None, [0, 1, -1, 0], 1, 2, 2)
            return torch.autograd.grad(out.square().sum(), x, create_graph=True)[0]

        return call

    inputs = [torch.randn(2, 4, 5, 3), torch.randn(6, 2, 1, 1)]
    assert_matches_reference(penalty(shift_conv_op), penalty(shift_conv_reference), inputs)


@pytest.mark.cpu_kernels
def test_offsets_past_two_billion_elements():
    """The second sample's output starts past 2**31. Untouched pages take no memory."""
    from lit_shift import native

    x, weight = torch.randn(2, 2, 64, 64), torch.randn(2, 2, 1, 1)
    out = torch.empty(2, 2**18 + 4, 64, 64)
    native.kernels().shift_conv(x, weight, None, torch.tensor([1, -1]), 1, 1, out)
    assert out[1, -2:].storage_offset() > 2**31
    assert_near(out[:, -2:], shift_conv_reference(x, weight, None, None, [0, 1, 0, -1], 0, 1, 1))


@pytest.mark.parametrize("extras", [False, True])
def test_opcheck(extras):
    shapes = [(2, 4, 5, 3), (6, 2, 1, 1), (6,), (2, 3, 3, 2)]
    x, weight, *rest = (torch.randn(shape, requires_grad=True) for shape in shapes)
    settings = ([0, 1, -1, 0], 1, 2, 2)
    torch.library.opcheck(
        shift_conv_op, (x, weight, *(rest if extras else [None, None]), *settings)
    )
    grad = torch.randn(2, 6, 3, 2)
    torch.library.opcheck(
        shift_conv_grad_op, (grad, x.detach(), weight.detach(), *settings, extras)
    )
