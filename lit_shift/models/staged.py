"""What all our networks share: a stem, stages of blocks, a classifier, and timm's interface."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from timm.layers import ClassifierHead, calculate_drop_path_rates
from timm.models import build_model_with_cfg
from torch import Tensor, nn

from lit_shift.models.blocks import Chain, Stem
from lit_shift.models.layers import factory_of

BLOCK_ARGS = ("groups", "directions", "output_relu")


class Stage(NamedTuple):
    """A stage's first block widens and carries the stride; the others keep their shape."""

    width: int
    depth: int
    stride: int
    first_expansion: int = 3
    expansion: int = 3


def _levels_named(count: int, indices: int | list[int] | None) -> tuple[list[int], int]:
    """By timm's convention, with the deepest of them. TorchScript compiles this."""
    if indices is None:
        indices = count
    if isinstance(indices, int):
        assert 0 < indices <= count, f"indices is {indices}, and there are {count} levels"
        return list(range(count - indices, count)), count - 1
    levels = [index + count if index < 0 else index for index in indices]
    assert min(levels) >= 0 and max(levels) < count, f"indices is {indices}, of {count} levels"
    return levels, max(levels)


class StagedNet(nn.Module):
    """A stem, stages of blocks, and a pooled linear classifier.

    Args:
        block: Called with the input's and the output's width, the expansion and the stride, and
            with `drop_path`, `device` and `dtype` as keywords.
        stages: Rows of (width, depth, stride, first block's expansion, other blocks' expansion).
        stem_width: Channels of the 3×3 stem.
        stem_stride: Its stride.
        in_chans: Channels of the images.
        num_classes: The number of logits. With 0, the model returns its pooled features.
        global_pool: Any of timm's, such as `avg`; or "" for none.
        drop_rate: Dropout before the classifier.
        drop_path_rate: Stochastic depth of the last block; it rises linearly from zero.
        device: Of the parameters.
        dtype: Of the parameters.

    Raises:
        ValueError: A stage is empty, or its widths or stride do not suit its block.
    """

    def __init__(
        self,
        block: Callable[..., nn.Module],
        stages: Sequence[Sequence[int]],
        stem_width: int,
        stem_stride: int = 1,
        in_chans: int = 3,
        num_classes: int = 1000,
        global_pool: str = "avg",
        drop_rate: float = 0.0,
        drop_path_rate: float = 0.0,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        factory: dict[str, Any] = {"device": device, "dtype": dtype}
        rows = [Stage(*row) for row in stages]
        if not rows or any(row.depth < 1 for row in rows):
            raise ValueError(f"stages must be one or more rows with a depth of 1 or more: {stages}")
        self.num_classes, self.in_chans = num_classes, in_chans

        self.stem = Stem(in_chans, stem_width, stem_stride, **factory)
        width, reduction = stem_width, stem_stride
        # The stem is a feature level only where the first stage has another resolution.
        self.first_stage_level = int(rows[0].stride > 1)
        levels: list[dict[str, Any]] = [
            {"num_chs": width, "reduction": reduction, "module": "stem"}
        ]
        self.feature_info = levels[: self.first_stage_level]

        self.stages = Chain()
        rates: Any = iter(calculate_drop_path_rates(drop_path_rate, sum(r.depth for r in rows)))
        for index, row in enumerate(rows):
            shapes = [(width, row.width, row.first_expansion, row.stride)]
            shapes += [(row.width, row.width, row.expansion, 1)] * (row.depth - 1)
            blocks = [block(*s, drop_path=next(rates), **factory) for s in shapes]
            self.stages.append(Chain(*blocks))
            width, reduction = row.width, reduction * row.stride
            level = {"num_chs": width, "reduction": reduction, "module": f"stages.{index}"}
            self.feature_info.append(level)

        self.head = ClassifierHead(width, num_classes, global_pool, drop_rate, **factory)
        self.num_features, self.head_hidden_size = width, self._pooled_width()
        self.init_weights(needs_reset=False)

    def init_weights(self, needs_reset: bool = True) -> None:
        """He initialisation. `needs_reset` first resets every layer, as `to_empty` requires."""
        for module in self.modules():
            reset = getattr(module, "reset_parameters", None)
            if needs_reset and reset:
                reset()
            if isinstance(module, nn.Conv2d):
                nn.init.kaiming_normal_(module.weight, nonlinearity="relu")

    @torch.jit.ignore
    def group_matcher(self, coarse: bool = False) -> dict[str, Any]:
        blocks = r"^stages\.(\d+)" if coarse else r"^stages\.(\d+)\.(\d+)"
        return {"stem": r"^stem", "blocks": blocks}

    @torch.jit.ignore
    def set_grad_checkpointing(self, enable: bool = True) -> None:
        for stage in self.stages:
            if isinstance(stage, Chain):
                stage.grad_checkpointing = enable

    @torch.jit.ignore
    def get_classifier(self) -> nn.Module:
        return self.head.fc

    def reset_classifier(self, num_classes: int, global_pool: str | None = None) -> None:
        self.num_classes = num_classes
        factory, self.head.in_features = factory_of(self), self.num_features
        self.head.reset(num_classes, global_pool)
        self.head.to(**factory).train(self.head.training)
        self.head_hidden_size = self._pooled_width()

    def _pooled_width(self) -> int:
        return self.head.in_features * self.head.global_pool.feat_mult()

    def forward_intermediates(
        self,
        x: Tensor,
        indices: int | list[int] | None = None,
        norm: bool = False,
        stop_early: bool = False,
        output_fmt: str = "NCHW",
        intermediates_only: bool = False,
    ) -> list[Tensor] | tuple[Tensor, list[Tensor]]:
        """Returns the levels of `feature_info` that `indices` names; an int takes the last few.

        There is no final normalisation layer, so `norm` changes nothing.
        """
        if output_fmt != "NCHW":
            raise ValueError(f"output_fmt must be 'NCHW', got '{output_fmt}'")
        take, last = _levels_named(len(self.stages) + self.first_stage_level, indices)
        x = self.stem(x)
        intermediates: list[Tensor] = []
        if self.first_stage_level > 0 and 0 in take:
            intermediates.append(x)
        for index, stage in enumerate(self.stages):  # TorchScript allows no `break` here
            level = index + self.first_stage_level
            if level <= last or not stop_early:
                x = stage(x)
            if level in take:
                intermediates.append(x)
        if intermediates_only:
            return intermediates
        return x, intermediates

    def prune_intermediate_layers(
        self, indices: int | list[int] = 1, prune_norm: bool = False, prune_head: bool = True
    ) -> list[int]:
        """Drops the layers that the levels in `indices` do not need."""
        take, last = _levels_named(len(self.stages) + self.first_stage_level, indices)
        kept = last + 1 - self.first_stage_level
        if prune_head or kept < len(self.stages):
            self.num_features = self.feature_info[last]["num_chs"]
            self.reset_classifier(0, "")
        del self.stages[kept:]
        return take

    def forward_features(self, x: Tensor) -> Tensor:
        return self.stages(self.stem(x))

    def forward_head(self, x: Tensor, pre_logits: bool = False) -> Tensor:
        return self.head(x, pre_logits=pre_logits)

    def forward(self, x: Tensor) -> Tensor:
        return self.forward_head(self.forward_features(x))


def create(name: str, pretrained: bool, model_args: dict[str, Any], **kwargs: Any) -> StagedNet:
    """Builds a registered model through timm, which loads its weights and wraps it for features.

    `model_args` are `StagedNet`'s arguments, and its block's `BLOCK_ARGS`. `kwargs` are the
    user's, and override them.
    """
    model_args = {**model_args, **kwargs}
    block_args = {key: model_args.pop(key) for key in BLOCK_ARGS if key in model_args}
    model_args["block"], stages = partial(model_args["block"], **block_args), model_args["stages"]
    levels = len(stages) + (bool(stages) and Stage(*stages[0]).stride > 1)
    features = {"out_indices": tuple(range(levels)), "flatten_sequential": True}
    features |= model_args.pop("feature_cfg", {})
    return build_model_with_cfg(StagedNet, name, pretrained, feature_cfg=features, **model_args)
