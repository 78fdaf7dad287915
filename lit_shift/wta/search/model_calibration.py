"""Calibrates a model's heads on the features that they get from some batches."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from lit_shift._torch_private import tree_map_only
from lit_shift.wta.head import WTAHashHead, heads_in
from lit_shift.wta.search.calibration import Calibration
from lit_shift.wta.settings import check_int


def _call_model(model: nn.Module, batch: Any) -> None:
    device = next(model.parameters()).device
    if isinstance(batch, Mapping):
        model(**tree_map_only(Tensor, lambda tensor: tensor.to(device), dict(batch)))
        return
    first = batch[0] if isinstance(batch, Sequence) and batch else batch
    if not isinstance(first, Tensor):
        raise TypeError(
            "a batch must be a tensor, a sequence that starts with one, or a mapping of keyword "
            f"arguments; got {type(batch).__name__}. For others, pass forward=lambda batch: ..."
        )
    model(first.to(device))


def _feature_rows(head: WTAHashHead, features: Tensor, batch: Any) -> Tensor:
    """[rows, width], without the positions that the batch marks as padding."""
    features = head.channels_last(features)
    masks = batch if isinstance(batch, Mapping) else {}
    mask = masks.get("decoder_attention_mask", masks.get("attention_mask"))
    if isinstance(mask, Tensor) and mask.shape == features.shape[:-1]:
        return features[mask.to(features.device) != 0]
    return features.reshape(-1, features.size(-1)).clone()


@torch.no_grad()
def calibrate(
    model: nn.Module,
    batches: Iterable[Any],
    recall: float = 0.999,
    k: int = 1,
    *,
    batch_size: int | None = 1,
    max_rows: int = 20_000,
    forward: Callable[[Any], Any] | None = None,
) -> dict[str, Calibration]:
    """Runs the model in eval mode, and calibrates each head on the features that reach it.

    Args:
        model: Holds one or more heads. Its modules keep their modes.
        batches: Each is the model's input, a sequence that starts with it, or a mapping of keyword
            arguments. They are moved to the model's device. Positions where a mapping's
            `attention_mask` is 0 are left out.
        recall: The share of the exact top `k` classes that must be found.
        k: As `topk` will be called.
        batch_size: The rows of features in one call at inference; see `WTAHashHead.calibrate`.
        max_rows: No more batches are read once each head has this many rows.
        forward: Runs the model on a batch of any other form.

    Returns:
        Each head's report, by its name in `model.named_modules()`. A head that eval mode does not
            call, such as an auxiliary one, has none and stays as it is.

    Raises:
        ValueError: The model has no head, no features reach one, or an argument is out of range.
        TypeError: A batch has none of the forms above, and there is no `forward`.
    """
    heads, max_rows = heads_in(model, required=True), check_int("max_rows", max_rows, 2)
    collected: dict[nn.Module, list[Tensor]] = {}

    def collect(head: WTAHashHead, args: tuple, kwargs: dict[str, Tensor]) -> None:
        features = args[0] if args else kwargs["input"]
        collected.setdefault(head, []).append(_feature_rows(head, features, batch))

    with ExitStack() as undo:
        for module in model.modules():
            undo.callback(setattr, module, "training", module.training)
        for head in heads.values():
            undo.enter_context(head.register_forward_pre_hook(collect, with_kwargs=True))
        model.eval()
        for batch in batches:
            if forward:
                forward(batch)
            else:
                _call_model(model, batch)
            if collected and all(sum(map(len, rows)) >= max_rows for rows in collected.values()):
                break
    if not collected:
        raise ValueError(
            "no features reached a head: there were no batches, or the model does not call "
            "head(x). If it calls head.topk or head.loss, give their features to head.calibrate."
        )
    return {
        name: head.calibrate(
            torch.cat(collected[head])[:max_rows].to(head.weight.dtype),
            recall,
            k=k,
            batch_size=batch_size,
        )
        for name, head in heads.items()
        if head in collected
    }
