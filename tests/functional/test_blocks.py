import math
from unittest import mock

import pytest
import torch
from hypothesis import assume, given
from hypothesis import strategies as st

from lit_shift.functional.blocks import (
    Operands,
    blocks_grad_op,
    blocks_op,
    blocks_reference,
    by_name,
    can_pad,
    fused_blocks,
)
from lit_shift.functional.moves import NINE_WAYS, moves_for
from lit_shift.functional.stem import stem_grad_op, stem_op, stem_reference
from tests.support import (
    assert_matches_reference,
    assert_near,
    examples,
    move_lists,
    sides,
    thread_counts,
    using_threads,
)

# Large enough to keep a batch of two well conditioned, and to show if it were left out.
EPS = 0.05


def layer(out, depth, size=1):
    weight = torch.randn(out, depth, size, size) / (size * depth**0.5)
    return [weight, 1 + torch.randn(out) / 2, torch.randn(out) / 2]


def random_stats(channels):
    return torch.stack([torch.randn(channels) / 2, 0.5 + torch.rand(channels)])


def clear_of_zero(reference, inputs):
    """A ReLU input within rounding of zero has no one right gradient."""
    nearest, relu = [1.0], torch.Tensor.relu

    def watching(x):
        nearest.extend(x[x != 0].abs().flatten().sort().values[:1].tolist())
        return relu(x)

    with mock.patch.object(torch.Tensor, "relu", watching):
        reference(*(tensor.double() for tensor in inputs))
    return min(nearest) > 3e-6


def chain(
    channels, groups, moves, shapes, use_batch_stats1=True, use_batch_stats2=True, slices=None
):
    """Operands without an input.

    A shape is (middle width per group and slice, added width per group, stride). By default each
    group has a slice for each move.
    """
    parameters, stats1, stats2, rolls = [], [], [], []
    for per_slice, added, _ in shapes:
        depth = per_slice * (slices or len(moves) // 2)
        branch = added * groups or channels
        parameters += layer(depth * groups, channels // groups) + layer(branch, depth)
        stats1 += [random_stats(depth * groups)] * (not use_batch_stats1)
        stats2 += [random_stats(branch)] * (not use_batch_stats2)
        rolls.append(depth // 2)
        channels += added * groups
    return Operands(
        x=None,
        **by_name(parameters),
        running_stats1=stats1,
        running_stats2=stats2,
        branch_scale=None,
        rolls=rolls,
        strides=[s[2] for s in shapes],
        concats=[s[1] > 0 for s in shapes],
        relus=[True] * len(shapes),
        moves=moves,
        groups=groups,
        eps1=EPS,
        eps2=2 * EPS,
    )


def pair(operands):
    """The op and its reference, as functions of the input and the parameters."""
    return (
        lambda *inputs: fused_blocks(operands.with_inputs(*inputs)).out[-1],
        lambda *inputs: blocks_reference(operands.with_inputs(*inputs)),
    )


block_shapes = st.one_of(
    st.tuples(st.integers(1, 7), st.just(0), st.just(1)),
    st.tuples(st.integers(1, 7), st.integers(1, 9), st.integers(1, 2)),
)


@pytest.mark.usefixtures("_each_instruction_set")
@given(st.data(), st.integers(1, 4), sides, sides, move_lists, thread_counts)
def test_blocks_match_reference(data, groups, height, width, moves, threads):
    torch.manual_seed(data.draw(st.integers(0, 99)))
    shapes = data.draw(st.lists(block_shapes, min_size=1, max_size=3))
    use_batch_stats = data.draw(
        st.sampled_from([(True, True)] * 3 + [(True, False), (False, True), (False,) * 2])
    )
    batch = data.draw(
        st.integers(2 if any(use_batch_stats) else 0, 3 if height * width > 100 else 70)
    )
    channels = groups * data.draw(st.integers(1, 9))
    operands = chain(channels, groups, moves, shapes, *use_batch_stats)
    operands = operands._replace(relus=[data.draw(st.booleans()) for _ in shapes])
    if data.draw(st.booleans()):
        operands = operands._replace(branch_scale=torch.randint(2, (len(shapes), batch)) * 1.25)
    inputs = [torch.randn(batch, channels, height, width), *operands.parameters()]
    last = (-(-side // math.prod(operands.strides[:-1])) for side in (height, width))
    if can_pad(inputs[0], *last) and data.draw(st.booleans()):
        operands = operands._replace(padded=True, rolls=[0] * len(shapes))
    op, reference = pair(operands)
    assume(clear_of_zero(reference, inputs))
    with using_threads(threads):
        assert_matches_reference(op, reference, inputs, 1e-4)


def with_gapped_relus(operands, x):
    """Moves each beta a little, until no ReLU input of its channel is within rounding of zero.

    Among as many values as wide blocks have, chance would leave one there.
    """
    blocks = zip(operands.beta1, operands.beta2, operands.relus, strict=True)
    betas = [beta for *both, relu in blocks for beta in both[: 1 + relu]]

    def moving(y):
        beta = next(remaining)
        own = y[:, -len(beta) :]
        while (close := ((own.abs() < 2e-5) & (own != 0)).any(3).any(2).any(0)).any():
            beta += close * 1e-3
            own += close.view(-1, 1, 1) * 1e-3  # not quite right under a branch's scale
            moved.append(beta)
        return y.clamp(min=0)

    for _ in range(50):
        moved, remaining = [], iter(betas)
        with mock.patch.object(torch.Tensor, "relu", moving):
            pair(operands)[1](x.double(), *(p.double() for p in operands.parameters()))
        if not moved:
            return operands
    raise AssertionError("no betas were found that keep every ReLU input clear of zero")


def runs_channels_last(operands):
    """The first block's output, which no caller sees, is then stored so."""
    first = operands._replace(strides=operands.strides[:1], branch_scale=None)
    expected, stored = blocks_reference(first), fused_blocks(operands).out[0]
    as_last = stored.view(expected.permute(0, 2, 3, 1).shape).permute(0, 3, 1, 2)
    return torch.allclose(as_last, expected, atol=1e-3) and not torch.equal(as_last, stored)


# Channels in a group that fill vectors of any length, some of them but for the last lanes.
wide = st.sampled_from([14, 16, 31, 32, 45, 48, 64])


@pytest.mark.cpu_kernels
@pytest.mark.usefixtures("_each_instruction_set")
@examples(15)
@given(st.data(), st.integers(1, 3), sides, sides, thread_counts)
def test_wide_blocks_match_reference(data, groups, height, width, threads):
    """Each group shifts as one, so the CPU runs all but a narrow first block channels-last."""
    torch.manual_seed(data.draw(st.integers(0, 99)))
    steps = st.lists(st.integers(-1, 1), min_size=2 * groups, max_size=2 * groups)
    moves, inputs = data.draw(steps), data.draw(st.sampled_from([3, 16, 29, 47, 48]))
    shapes, own = [], inputs
    while own < 48 or len(shapes) < 2:
        added = data.draw(st.sampled_from([0, 16, 32] if own % 16 == 0 else [48 - own, 64 - own]))
        added = added or (16 if len(shapes) > 1 else 0)
        shapes.append((data.draw(wide), added, data.draw(st.integers(1, 2)) if added else 1))
        own += added
    shapes += [(data.draw(wide), 0, 1)] * data.draw(st.integers(0, 1))
    use_batch_stats = data.draw(
        st.sampled_from([(True, True)] * 3 + [(True, False), (False, True), (False,) * 2])
    )
    batch = data.draw(st.integers(2, 3 if height * width > 100 else 9))
    operands = chain(inputs * groups, groups, moves, shapes, *use_batch_stats, slices=1)
    operands = operands._replace(rolls=[data.draw(st.integers(0, 2)) * r for r in operands.rolls])
    operands = operands._replace(relus=[data.draw(st.booleans()) for _ in shapes])
    x = torch.randn(batch, inputs * groups, height, width)
    with using_threads(threads):
        assert_matches_reference(
            *pair(with_gapped_relus(operands, x)), [x, *operands.parameters()], 1e-4
        )


@pytest.mark.slow
@pytest.mark.cpu_kernels
@pytest.mark.usefixtures("_each_instruction_set")
@pytest.mark.parametrize(("inputs", "depth", "side"), [(48, 96, 84), (240, 464, 5), (31, 45, 12)])
def test_long_sums_deep_products_and_stochastic_depth_channels_last(inputs, depth, side):
    operands = chain(inputs, 1, [1, -1], [(depth, 0, 1), (depth, 0, 1)])
    x = torch.randn(3, inputs, side, side) + 3
    assert runs_channels_last(operands._replace(x=x))
    operands = operands._replace(branch_scale=torch.tensor([[1.25, 1.25, 1.25], [1.0, 0.0, 1.0]]))
    operands = with_gapped_relus(operands, x)
    assert_matches_reference(*pair(operands), [x, *operands.parameters()], 1e-4)


@pytest.mark.cpu_kernels
@pytest.mark.parametrize(("batch", "threads"), [(1, 2), (1, 4), (2, 5)])
def test_threads_that_outnumber_the_samples_share_their_groups(batch, threads):
    shapes = [(16, 16, 2), (16, 0, 1), (16, 16, 1), (16, 0, 1)]
    operands = chain(48, 3, [1, -1, 0, 1, -1, 0], shapes, slices=1)
    x = torch.randn(batch, 48, 19, 22)
    assert runs_channels_last(operands._replace(x=x))
    operands = with_gapped_relus(operands, x)
    with using_threads(threads):
        assert_matches_reference(*pair(operands), [x, *operands.parameters()], 1e-4)


@pytest.mark.cpu_kernels
@pytest.mark.usefixtures("_each_instruction_set")
@pytest.mark.parametrize("size", [(3, 5), (4, 6), (33, 32)])
def test_a_padded_shift_in_nine_directions(size):
    x, moves = torch.randn(3, 4, *size), moves_for(NINE_WAYS, 9)
    operands = chain(4, 1, moves, [(2, 0, 1), (1, 3, 2), (2, 2, 2)])
    operands = with_gapped_relus(operands._replace(padded=True, rolls=[0] * 3), x)
    assert_matches_reference(*pair(operands), [x, *operands.parameters()], 1e-4)
    with pytest.raises(RuntimeError, match="moves by one pixel"):
        fused_blocks(operands._replace(x=x, rolls=[1] * 3))
    with pytest.raises(RuntimeError, match="2 x 3 or more"):
        fused_blocks(operands._replace(x=x[..., :2]))


@pytest.mark.usefixtures("_each_instruction_set")
def test_planes_of_whole_pages():
    """With AVX2, the GEMM copies such rows apart."""
    x = torch.randn(2, 10, 32, 32)
    operands = with_gapped_relus(chain(10, 1, [0, 1, -1, 0], [(14, 0, 1), (14, 9, 2)]), x)
    assert_matches_reference(*pair(operands), [x, *operands.parameters()], 1e-4)


@pytest.mark.usefixtures("_each_instruction_set")
@given(st.data(), st.integers(1, 4), st.integers(1, 14), sides, sides, st.integers(1, 3))
def test_stem_matches_reference(data, channels, outputs, height, width, stride):
    torch.manual_seed(data.draw(st.integers(0, 99)))
    stats = random_stats(outputs) if data.draw(st.booleans()) else None
    x = torch.randn(data.draw(st.integers(2 if stats is None else 0, 4)), channels, height, width)

    def reference(*parameters):
        return stem_reference(x.double(), *parameters, stats, stride, EPS)

    parameters = layer(outputs, channels, 3)
    assume(clear_of_zero(reference, parameters))
    with using_threads(data.draw(thread_counts)):
        assert_matches_reference(
            lambda *p: stem_op(x, *p, stats, stride, EPS)[0], reference, parameters, 1e-4
        )


def test_stem_gives_the_images_gradient_too():
    assert_matches_reference(
        lambda *t: stem_op(*t, None, 2, EPS)[0],
        lambda *t: stem_reference(*t, None, 2, EPS),
        [torch.randn(2, 3, 5, 4), *layer(4, 3, 3)],
    )


@pytest.mark.parametrize(("channels", "depth"), [(8, 6), (96, 48)])
def test_a_large_mean_does_not_cancel_the_variance(channels, depth):
    x = torch.randn(4, channels, 16, 16) + 1000
    operands = chain(channels, 2, [0, 1], [(depth, 0, 1)])._replace(x=x)
    stats = fused_blocks(operands).stats1[0]
    middle = torch.conv2d(x.double(), operands.weight1[0].double(), groups=2)
    torch.testing.assert_close(
        stats[1].double(), middle.var((0, 2, 3), correction=0), rtol=1e-4, atol=0
    )


@pytest.mark.usefixtures("_each_instruction_set")
@pytest.mark.parametrize(("channels", "depth", "added"), [(8, 3, 2), (96, 15, 16)])
def test_nan_reaches_the_outputs_that_it_reaches_in_the_reference(channels, depth, added):
    x = torch.randn(2, channels, 5, 7)
    x[0, 3, 2, 2] = x[0, -1, 0, 0] = torch.nan
    operands = chain(channels, 2, [0, 1, -1, 0], [(depth, 0, 1), (depth, added, 2)], False, False)
    out, expected = (f(x, *operands.parameters()) for f in pair(operands))
    assert out[0].isnan().any()
    assert torch.equal(out.isnan(), expected.isnan())
    assert_near(out[1], expected[1])


@pytest.mark.parametrize("use_batch_stats", [True, False])
def test_second_derivatives_match_the_reference(use_batch_stats):
    operands = chain(4, 2, [0, 1], [(3, 0, 1), (2, 1, 2)], True, use_batch_stats)

    def penalty(blocks):
        def call(x, *p):
            return torch.autograd.grad(blocks(x, *p).square().sum(), x, create_graph=True)[0]

        return call

    functions = map(penalty, pair(operands))
    assert_matches_reference(*functions, [torch.randn(3, 4, 5, 4), *operands.parameters()], 1e-4)


@pytest.mark.parametrize("use_batch_stats", [True, False])
def test_opcheck(use_batch_stats):
    x = torch.randn(2, 4, 5, 3)
    operands = chain(4, 2, [0, 1], [(3, 0, 1), (2, 1, 2)], use_batch_stats, use_batch_stats)
    operands = operands._replace(x=x)
    results = fused_blocks(operands)
    torch.library.opcheck(blocks_grad_op, (results.out[-1].cos(), *results, *operands))
    learned = [p.clone().requires_grad_() for p in operands.parameters()]
    torch.library.opcheck(blocks_op, tuple(operands.with_inputs(x, *learned)))

    parameters, stats = layer(5, 4, 3), None if use_batch_stats else random_stats(5)
    results = stem_op(x, *parameters, stats, 2, EPS)
    saved = [x, *parameters, *results]
    torch.library.opcheck(stem_grad_op, (results[0].cos(), *saved, use_batch_stats, 2, EPS))
    torch.library.opcheck(stem_op, (x, *(p.requires_grad_() for p in parameters), stats, 2, EPS))
