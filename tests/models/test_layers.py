import copy

import pytest
import torch
import torch.nn.functional as F

from lit_shift import ShiftConv2d, address_shift, channel_shift
from tests.support import OpLog, assert_near, using_backend


def spelled_out(layer, x):
    shifted = address_shift(channel_shift(x, layer.groups))
    return F.conv2d(shifted, layer.weight, layer.bias, layer.stride, groups=layer.groups)


@pytest.mark.parametrize(
    "x",
    [
        torch.randn(2, 8, 5, 7),
        torch.randn(0, 8, 5, 7),
        torch.randn(3, 8, 1, 1),
        torch.randn(2, 8, 5, 7).contiguous(memory_format=torch.channels_last),
        torch.randn(2, 9, 5, 14)[:, 1:, :, ::2],
        torch.randn(2, 8, 5, 7).double(),
    ],
)
def test_it_equals_its_three_parts(x):
    layer = ShiftConv2d(8, 6, stride=2, groups=2, dtype=x.dtype)
    out = layer(x)
    assert out.dtype == x.dtype
    assert_near(out, spelled_out(layer, x), 1e-12 if x.dtype == torch.float64 else 1e-5)


def test_either_shift_can_be_left_out():
    layer = ShiftConv2d(6, 6, groups=3, directions=None, channel_shift=False)
    x = torch.randn(2, 6, 3, 3)
    assert_near(layer(x), F.conv2d(x, layer.weight, layer.bias, groups=3))


def test_shortcut_shift_concatenates_within_the_one_op():
    layer, x, shortcut = (
        ShiftConv2d(8, 6, groups=2),
        torch.randn(2, 8, 4, 3),
        torch.randn(2, 5, 4, 3),
    )
    with OpLog() as log:
        out = layer(x, shortcut)
    assert log.ours == ["shift_conv"]
    assert not {"aten::cat", "aten::copy_"} & set(log.names)
    assert torch.equal(out, torch.cat([shortcut, layer(x)], 1))


@pytest.mark.parametrize(
    "shortcut", [None, torch.ones(2, 1, 4, 3), torch.ones(2, 1, 4, 3).bfloat16()]
)
@pytest.mark.cpu_kernels
def test_autocast_gives_the_type_and_at_least_the_precision_of_plain_pytorch(shortcut):
    layer, x = ShiftConv2d(8, 6, groups=2), torch.randn(2, 8, 4, 3)
    exact = layer(x, None if shortcut is None else shortcut.float())
    with torch.autocast("cpu"):
        out = layer(x, shortcut)
        with using_backend("reference"):
            plain = layer(x, shortcut)
    assert out.dtype == plain.dtype
    assert (out - exact).norm() <= (plain - exact).norm()
    out.float().sum().backward()
    assert layer.weight.grad.dtype == torch.float32


@pytest.mark.parametrize(
    "convert",
    [
        copy.deepcopy,
        torch.jit.script,
        torch.fx.symbolic_trace,
        lambda model: torch.compile(model, fullgraph=True, backend="aot_eager", dynamic=True),
    ],
)
def test_it_survives_conversion(convert):
    model = torch.nn.Sequential(ShiftConv2d(8, 6, stride=2, groups=2))
    converted = convert(model)
    for x in (torch.randn(2, 8, 5, 7), torch.randn(3, 8, 4, 6)):
        assert_near(converted(x), model(x))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ShiftConv2d(8, 6, groups=4), r"out_channels \(6\) must be .* by groups \(4\)"),
        (lambda: ShiftConv2d(4, 4, groups=4), r"divisible by 2 \* groups"),
        (lambda: ShiftConv2d(6, 6), "number of directions"),
        (lambda: ShiftConv2d(4, 4, stride=0), "stride must be"),
        (lambda: ShiftConv2d(4, 4)(torch.zeros(1, 8, 2, 2)), "expected 4 input channels, got 8"),
        (
            lambda: ShiftConv2d(4, 4)(torch.zeros(2, 4, 2, 2), torch.zeros(1, 4, 2, 2)),
            r"shortcut must have shape \[2, any, 2, 2\]",
        ),
    ],
)
def test_errors_name_the_constraint(call, message):
    with pytest.raises(ValueError, match=message):
        call()
