import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from lit_shift import address_shift, channel_shift
from lit_shift.functional.shift import shift_op, shift_reference
from tests.support import OpLog, assert_matches_reference, move_lists, sides, using_backend

both_backends = pytest.mark.parametrize("backend", ["native", "reference"])


@both_backends
def test_address_shift_spills_into_the_next_row_and_plane(backend):
    x = torch.arange(24.0).view(1, 4, 2, 3)
    with using_backend(backend):
        y = address_shift(x, ("left", "up", "right", "down"))
    assert y.flatten(2)[0].tolist() == [
        [1, 2, 3, 4, 5, 6],
        [9, 10, 11, 12, 13, 14],
        [11, 12, 13, 14, 15, 16],
        [15, 16, 17, 18, 19, 20],
    ]


@both_backends
def test_a_sample_wraps_into_itself(backend):
    x = torch.arange(8.0).view(2, 1, 2, 2)
    with using_backend(backend):
        assert address_shift(x, ["left"]).flatten().tolist() == [1, 2, 3, 0, 5, 6, 7, 4]
        assert address_shift(x, ["down"]).flatten().tolist() == [2, 3, 0, 1, 6, 7, 4, 5]


@both_backends
def test_channel_shift_rotates_by_half_a_group(backend):
    x = torch.randn(2, 12, 3, 2)
    with using_backend(backend):
        assert torch.equal(channel_shift(x, 3), x.roll(-2, 1))


@both_backends
def test_an_element_read_twice_gets_both_gradients(backend):
    x = torch.zeros(1, 2, 1, 3, requires_grad=True)
    with using_backend(backend):
        address_shift(x, ["left", "right"]).sum().backward()
    assert x.grad.flatten().tolist() == [0, 1, 2, 2, 1, 0]


def test_both_shifts_at_once_equal_one_after_the_other():
    x = torch.randn(2, 8, 3, 5)
    both = shift_reference(x, [0, 1, 1, 0, 0, -1, -1, 0], 2)
    assert torch.equal(both, address_shift(channel_shift(x, 2)))


@given(st.integers(0, 3), st.integers(1, 3), sides, sides, move_lists, st.integers(0, 5))
def test_kernel_matches_reference(batch, per_slice, height, width, moves, roll):
    x = torch.randn(batch, per_slice * len(moves) // 2, height, width)
    assert_matches_reference(
        lambda x: shift_op(x, moves, roll), lambda x: shift_reference(x, moves, roll), [x]
    )


@pytest.mark.parametrize(
    "change",
    [
        lambda x: x.contiguous(memory_format=torch.channels_last),
        lambda x: x.repeat_interleave(2, 3)[..., ::2],
        lambda x: x.double(),
        lambda x: x.bfloat16(),
        lambda x: x.long(),
    ],
)
def test_layout_and_type_do_not_change_the_result(change):
    x = torch.randint(100, (2, 8, 3, 5)).float()
    y = address_shift(change(x))
    assert y.dtype == change(x).dtype
    assert torch.equal(y.float(), address_shift(x))


def test_public_shifts_run_on_the_kernel():
    with OpLog() as log:
        address_shift(channel_shift(torch.randn(1, 4, 2, 2), 2))
    assert log.ours == ["shift", "shift"]


def test_public_shifts_trace_with_fx_and_compile():
    def both(x):
        return address_shift(channel_shift(x, 2))

    x = torch.randn(2, 8, 3, 5)
    assert torch.equal(torch.fx.symbolic_trace(both)(x), both(x))
    assert torch.equal(torch.compile(both, fullgraph=True, backend="aot_eager")(x), both(x))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: channel_shift(x, 2), r"channels \(6\) must be divisible by 2 \* groups \(4\)"),
        (lambda x: channel_shift(x, 0), "groups must be at least 1"),
        (lambda x: address_shift(x), r"divisible by the number of directions \(4\)"),
        (lambda x: address_shift(x, ["north"]), "unknown direction 'north'"),
        (lambda x: address_shift(x, []), "at least one direction"),
        (lambda x: address_shift(x, "left"), "sequence of names"),
        (lambda x: address_shift(x[0], ["up"]), r"got shape \[6, 2, 2\]"),
        (lambda x: address_shift(x[:, :, :0], ["up"]), "only the batch may be empty"),
    ],
)
def test_errors_name_the_constraint(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call(torch.zeros(1, 6, 2, 2))


@pytest.mark.parametrize("transposed", [False, True])
def test_opcheck(transposed):
    x = torch.randn(2, 4, 3, 5, requires_grad=True)
    torch.library.opcheck(shift_op, (x, [0, 1, -1, 0], 1, transposed))
