"""The stem, the address-shift block, and the sequence of blocks.

Each holds real layers, in running order. Where `fusion.py` allows it, one native op stands in for
them; otherwise they are called one by one, which is also the op's specification.

Paper: Shift-based Primitives for Efficient Convolutional Neural Networks
    Huasong Zhong, Xianggen Liu, Yihui He and Yuchun Ma, 2018. https://arxiv.org/abs/1809.08458
"""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from timm.layers import DropPath
from timm.models import checkpoint_seq
from torch import Tensor, nn

from lit_shift.functional.blocks import Operands, can_pad, for_pooling, fused_blocks
from lit_shift.functional.moves import in_equal_slices
from lit_shift.functional.stem import stem_op
from lit_shift.models import fusion
from lit_shift.models.layers import FeatureMapShift, Shift, check_widths


def _values_per_channel(shape: Sequence[int], stride: int) -> int:
    """The values per channel after a strided convolution."""
    return shape[0] * -(-shape[2] // stride) * -(-shape[3] // stride)


class Stem(nn.Module):
    """3×3 convolution, batch-norm, ReLU."""

    def __init__(self, in_channels: int, out_channels: int, stride: int, **factory: Any) -> None:
        super().__init__()
        self.stride = stride
        self.conv = nn.Conv2d(in_channels, out_channels, 3, stride, 1, bias=False, **factory)
        self.bn = nn.BatchNorm2d(out_channels, **factory)
        self.act = nn.ReLU(inplace=True)

    def forward(self, x: Tensor) -> Tensor:
        if not torch.jit.is_scripting():  # noqa: SIM102  (TorchScript skips only this exact form)
            if self._can_fuse(x):
                return self._fused(x)
        return self.act(self.bn(self.conv(x)))

    def _can_fuse(self, x: Tensor) -> bool:
        return (
            fusion.is_fusable_input(x)
            and fusion.is_fusable_conv(self.conv, 3, self.stride, 1, x)
            and x.size(1) == self.conv.in_channels
            and not x.requires_grad
            and fusion.is_fusable_norm(
                self.bn, self.conv, _values_per_channel(x.shape, self.stride)
            )
            and fusion.is_unmodified(self.act, nn.ReLU)
        )

    def _fused(self, x: Tensor) -> Tensor:
        norm = (self.bn.weight, self.bn.bias, fusion.running_stats(self.bn))
        out, stats, _ = stem_op(
            fusion.to_kernel_dtype(x), self.conv.weight, *norm, self.stride, self.bn.eps
        )
        fusion.update_running_stats([(self.bn, stats, _values_per_channel(x.shape, self.stride))])
        return out


class NoActivation(nn.Identity):
    """Stands where a block has no last ReLU, and says so in the state dict by its one key."""

    absent: Tensor

    def __init__(self, device: Any = None, dtype: torch.dtype | None = None) -> None:
        super().__init__()
        self.register_buffer("absent", torch.ones((), device=device, dtype=dtype))

    def reset_parameters(self) -> None:
        self.absent.fill_(1)


class AddressBlock(nn.Module):
    """Grouped 1×1, batch-norm, ReLU, both shifts, grouped 1×1, batch-norm, shortcut.

    At equal width the input is added. A wider block places the input, average-pooled if strided,
    before a branch that makes up the difference; stochastic depth never drops such a branch.

    Args:
        in_channels: Divisible by `groups`.
        out_channels: At least as many, and more at stride 2.
        expansion: The shifted map has this many times `in_channels`.
        stride: 1 or 2, of the second convolution.
        groups: Of both convolutions and of the channel shift.
        directions: Of the address shift, one for each equal slice of channels.
        drop_path: The probability with which a sample skips the branch.
        output_relu: Whether a ReLU follows the shortcut. By default none does, until weights are
            loaded that were trained with one. Given a value, the block refuses the other kind.
        **factory: `device` and `dtype`.
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        expansion: int,
        stride: int,
        groups: int,
        directions: Sequence[str],
        drop_path: float = 0.0,
        output_relu: bool | None = None,
        **factory: Any,
    ) -> None:
        super().__init__()
        self.concat = out_channels != in_channels
        if stride not in (1, 2):
            raise ValueError(f"a block's stride must be 1 or 2, got {stride}")
        if out_channels < in_channels or (stride == 2 and not self.concat):
            raise ValueError(
                f"a block cannot narrow, and a strided one must widen; got {in_channels} to "
                f"{out_channels} channels at stride {stride}"
            )
        if not isinstance(output_relu, bool | None):
            raise ValueError(f"output_relu must be True, False or None, got {output_relu!r}")
        check_widths(groups, in_channels=in_channels, out_channels=out_channels)
        mid = expansion * in_channels
        branch = out_channels - in_channels if self.concat else out_channels
        self.stride, self.groups, self.follows_weights = stride, groups, output_relu is None

        self.conv1 = nn.Conv2d(in_channels, mid, 1, groups=groups, bias=False, **factory)
        self.bn1 = nn.BatchNorm2d(mid, **factory)
        self.act1 = nn.ReLU(inplace=True)
        self.shift = Shift(mid, groups, directions)
        self.conv2 = nn.Conv2d(mid, branch, 1, stride, groups=groups, bias=False, **factory)
        self.bn2 = nn.BatchNorm2d(branch, **factory)
        self.drop_path = DropPath(0.0 if self.concat else drop_path)
        self.shortcut = nn.AvgPool2d(3, 2, 1) if stride == 2 else nn.Identity()
        self.act2 = nn.ReLU(inplace=True) if output_relu else NoActivation(**factory)

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        """Takes the last activation with which the weights were trained, before its key is read."""
        had_relu = self._was_trained_with_relu(state, prefix)
        if (had_relu, type(self.act2)) in ((True, NoActivation), (False, nn.ReLU)):
            if not self.follows_weights:
                raise RuntimeError(
                    f"the model was built with output_relu={not had_relu}, and these weights were "
                    f"trained with output_relu={had_relu}. Leave that argument out, and the model "
                    "follows the weights"
                )
            like = self.bn2.weight
            act = nn.ReLU(inplace=True) if had_relu else NoActivation(like.device, like.dtype)
            self.act2 = act.train(self.training)
        super()._load_from_state_dict(state, prefix, *rest)

    def _was_trained_with_relu(self, state: dict[str, Any], prefix: str) -> bool | None:
        """None if the state does not say: without buffers, it would lack the mark in any case."""
        mark, statistics = f"{prefix}act2.absent", f"{prefix}bn2.running_mean"
        own, witnesses = self.state_dict(prefix=prefix), (mark, statistics, f"{prefix}conv2.weight")
        # `model.state_dict() | other` has our own mark beside weights that came without one.
        if all(type(state.get(key)) is type(own.get(key)) is Tensor for key in witnesses):
            is_own = [state[key].data_ptr() == own[key].data_ptr() for key in witnesses]
            if is_own == [True, False, False]:
                del state[mark]
        if mark in state:
            return False
        has_weights = any(key.startswith(f"{prefix}conv2.") for key in state)
        return True if statistics in state and has_weights else None

    def forward(self, x: Tensor) -> Tensor:
        if not torch.jit.is_scripting():
            if fusion.is_fusable_input(x) and self.can_fuse(x.shape, x):
                return run_fused([self], x)
            x = for_pooling(x) if self.stride > 1 else x
        y = self.shift(self.act1(self.bn1(self.conv1(x))))
        y = self.drop_path(self.bn2(self.conv2(y)))
        x = self.shortcut(x)
        return self.act2(torch.cat([x, y], 1) if self.concat else x + y)

    def output_shape(self, shape: Sequence[int]) -> list[int]:
        channels = self.conv2.out_channels + (shape[1] if self.concat else 0)
        return [shape[0], channels, *(-(-size // self.stride) for size in shape[2:])]

    def can_fuse(self, shape: Sequence[int], x: Tensor) -> bool:
        """Whether the fused op does what the layers would, for an input like `x` of this shape."""
        act2 = self.act2
        return (
            can_fuse_branch(self, shape, x)
            and (fusion.is_unmodified(act2, NoActivation) or fusion.is_unmodified(act2, nn.ReLU))
            and self.has_unmodified_shortcut()
        )

    def has_unmodified_shortcut(self) -> bool:
        pool = self.shortcut
        if self.stride == 1:
            return fusion.is_unmodified(pool, nn.Identity)
        return (
            fusion.is_unmodified(pool, nn.AvgPool2d)
            and (pool.kernel_size, pool.stride, pool.padding) == (3, 2, 1)
            and (pool.ceil_mode, pool.count_include_pad, pool.divisor_override)
            == (False, True, None)
        )

    def shared_settings(self) -> tuple:
        """What the blocks of one fused op must share."""
        bn1, bn2 = self.bn1, self.bn2
        return (_shift_of(self), self.groups, bn1.training, bn2.training, bn1.eps, bn2.eps)


def can_fuse_branch(block: Any, shape: Sequence[int], x: Tensor) -> bool:
    """`AddressBlock.can_fuse`, of the layers before the shortcut."""
    conv1, conv2, shift = block.conv1, block.conv2, block.shift  # each look-up takes a microsecond
    return (
        fusion.is_fusable_conv(conv1, 1, 1, block.groups, x)
        and fusion.is_fusable_conv(conv2, 1, block.stride, block.groups, x)
        and shape[1] == conv1.in_channels
        and fusion.is_fusable_norm(block.bn1, conv1, _values_per_channel(shape, 1))
        and fusion.is_fusable_norm(block.bn2, conv2, _values_per_channel(shape, block.stride))
        and fusion.is_unmodified(block.act1, nn.ReLU)
        and fusion.is_unmodified(block.drop_path, DropPath)
        and (
            fusion.is_unmodified(shift, Shift)
            or (
                fusion.is_unmodified(shift, FeatureMapShift)
                and -1 <= min(shift.moves) <= max(shift.moves) <= 1
                and can_pad(x, shape[2], shape[3])
            )
        )
    )


def _shift_of(block: Any) -> tuple[list[int], bool]:
    """The op's `moves` and `padded`."""
    if isinstance(shift := block.shift, FeatureMapShift):
        return in_equal_slices(shift.moves, shift.widths), True
    return shift.moves, False


def run_fused(blocks: Sequence[Any], x: Tensor) -> Tensor:
    """Runs consecutive blocks as one op, and updates their running statistics."""
    branch_scale = None
    if any(block.drop_path.training and block.drop_path.drop_prob > 0 for block in blocks):
        ones = x.new_ones(x.size(0), dtype=torch.float32)
        branch_scale = torch.stack([block.drop_path(ones) for block in blocks])
    running1 = [fusion.running_stats(b.bn1) for b in blocks]
    running2 = [fusion.running_stats(b.bn2) for b in blocks]
    first = blocks[0]  # all have its `shared_settings`
    moves, padded = _shift_of(first)
    operands = Operands(
        x=fusion.to_kernel_dtype(x),
        weight1=[b.conv1.weight for b in blocks],
        gamma1=[b.bn1.weight for b in blocks],
        beta1=[b.bn1.bias for b in blocks],
        weight2=[b.conv2.weight for b in blocks],
        gamma2=[b.bn2.weight for b in blocks],
        beta2=[b.bn2.bias for b in blocks],
        running_stats1=[stats for stats in running1 if stats is not None],
        running_stats2=[stats for stats in running2 if stats is not None],
        branch_scale=branch_scale,
        rolls=[0 if padded else b.shift.roll for b in blocks],
        strides=[b.stride for b in blocks],
        concats=[b.concat for b in blocks],
        relus=[isinstance(b.act2, nn.ReLU) for b in blocks],
        moves=moves,
        groups=first.groups,
        eps1=first.bn1.eps,
        eps2=first.bn2.eps,
        bfloat16=fusion.wanted_dtype(x) == torch.bfloat16,
        padded=padded,
    )
    results, batch_stats = fused_blocks(operands), []
    for block, stats1, stats2, out in zip(
        blocks, results.stats1, results.stats2, results.out, strict=True
    ):
        batch_stats.append((block.bn1, stats1, _values_per_channel(x.shape, 1)))
        batch_stats.append((block.bn2, stats2, _values_per_channel(x.shape, block.stride)))
        x = out
    fusion.update_running_stats(batch_stats)
    return x


class Chain(nn.Sequential):
    """Blocks, or chains of them, in sequence.

    In training it runs them as one op, in which one pass over a feature map ends a block and starts
    the next. Without gradients they run one by one, which frees each map as soon as it is used.
    """

    grad_checkpointing = False

    def forward(self, input: Tensor) -> Tensor:
        if not torch.jit.is_scripting():
            if self.grad_checkpointing:
                return checkpoint_seq(list(self), input)
            blocks = self._fusable_blocks(input)
            if blocks:
                return run_fused(blocks, input)
        for module in self:
            input = module(input)
        return input

    def _flattened(self) -> Iterator[nn.Module]:
        """The modules in running order, with unmodified inner chains opened."""
        for module in self:
            if fusion.is_unmodified(module, Chain) and not module.grad_checkpointing:
                yield from module._flattened()
            else:
                yield module

    def _fusable_blocks(self, x: Tensor) -> list[AddressBlock]:
        """All the blocks if one op can run them, or else none."""
        if not (fusion.is_fusable_input(x) and x.requires_grad and torch.is_grad_enabled()):
            return []
        blocks: list[AddressBlock] = []
        shape: Sequence[int] = x.shape
        for block in self._flattened():
            if not (fusion.is_unmodified(block, AddressBlock) and block.can_fuse(shape, x)):
                return []
            blocks.append(block)
            shape = block.output_shape(shape)
        settings = [block.shared_settings() for block in blocks]
        return blocks if all(own == settings[0] for own in settings) else []
