"""A linear classifier that computes only the classes that a winner-take-all hash selects.

Paper: Speeding Up Neural Networks for Large Scale Classification using WTA Hashing
    Amir H. Bakhtiary, Agata Lapedriza and David Masip, 2015. https://arxiv.org/abs/1504.07488

A sample's *active* classes are those whose logits are computed. Its *forced* classes, the labels,
are always among them. A head holds its parameters and its settings, and has three parts: a `layer`
makes logits, a `selector` chooses training's classes, and a `searcher` finds the best ones.
"""

import copy
import dataclasses
from collections.abc import Callable
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lit_shift._errors import InputError
from lit_shift._torch_private import unshare_parameters
from lit_shift.functional.lazy.weight import keep_weight
from lit_shift.wta import growth
from lit_shift.wta.layer import DOT, Layer
from lit_shift.wta.logits import head_logits, is_plain
from lit_shift.wta.losses import active, multilabel, softmax
from lit_shift.wta.losses.margin import Margin
from lit_shift.wta.parallel.layer import ShardedLayer
from lit_shift.wta.parallel.partition import NEEDS_EXACT_EVAL, Partition
from lit_shift.wta.search import calibration, lazy  # noqa: F401  (lazy registers its handlers)
from lit_shift.wta.search import topk as search
from lit_shift.wta.search.searcher import Searcher
from lit_shift.wta.selection.selector import Selector
from lit_shift.wta.settings import (
    MAX_CLASSES,
    NAMES,
    check_int,
    has_default_draws,
    merge_settings,
    resolve_settings,
)

# In the metadata of a checkpoint's state dict, the settings of the head that wrote it.
STORED_SETTINGS = "lit_shift_settings"


class WTAHashHead(nn.Linear):
    """A replacement for `nn.Linear` as a classifier, with the same state dict.

    A *hashed* call computes the logits of only a few *active* classes for each sample.

    | Call | In training mode | In eval mode |
    |---|---|---|
    | `head(x)` | hashed in a cross-entropy, and exact in any other use | exact |
    | `head.loss(x, y)`, `head.multilabel_loss(x, y)` | hashed | exact |
    | `head.active_logits(x, y)` | hashed | exact |
    | `head.topk(x, k)` | searched unless `exact=True` | the same |

    The keywords from `num_hashes` on are its *settings*. Those left at None follow from its size.

    Args:
        in_features: The width of the features.
        num_classes: The number of logits.
        bias: Whether to add a learned bias.
        device: Of the parameters.
        dtype: Of the parameters.
        num_hashes: More hashes choose better, and take longer. By default a quarter of the width,
            from 64 to 256, and up to 1,024 among few classes; 256 under `votes`.
        sections: Of each hash. By default 1, and 3 under `votes`. `num_hashes * sections` is at
            most 65,536.
        window: The coordinates that a section compares. By default 16, which is also the most,
            or 4 below 192 features. Under `votes` the default is 8, the most 128, and
            `window ** sections` at most 32,768.
        num_active: The active classes of each sample, labels included. By default
            `4 * num_classes / in_features`, from 64 to 256. Under 2,048 classes, 32 features or
            2²⁰ weights the default is to compute densely. While this and `num_sampled` are at
            their defaults, a CPU measures what the task needs: one pool for the batch, or more.
        num_sampled: How many of them are drawn at random in training, so that the loss estimates
            the full softmax's. By default half, and none under `votes`. With none, the softmax
            covers the best classes alone, which suits only labels that are nearly certain.
        scoring: `lookup` sums the sample's values at a class's winning coordinates. `votes` is the
            paper's: it counts collisions in hash tables.
        rehash_every: The most training steps between two rehashes. By default 16.
        seed: Of the coordinates, the draws, and the order among classes with equal scores.
        exact_eval: If False, `argmax`, `max` and `topk` of `head(x)` search in eval mode.
        exact_inference: Whether `topk` is exact too, whatever `exact_eval` says, so that only
            training hashes.
        search_effort: Multiplies the margin within which `topk` computes a class; under `votes`,
            its number of classes. `calibrate` sets it, and training never reads it.

    Attributes:
        settings (dict): The settings in force, as plain values. `num_active` is None in a head
            that computes densely.
        samples_seen (int): The samples that training has hashed. The draws follow from it.

    Raises:
        ValueError: A size or a setting has the wrong type, or is out of its range.
    """

    __jit_unused_properties__ = ["hashes", "layer", "margin", "num_classes", "samples_seen", "settings"]  # fmt: skip  # noqa: E501, RUF012
    product = DOT

    # These methods are written beside the code that they run.
    loss = softmax.loss
    multilabel_loss = multilabel.multilabel_loss
    active_logits = active.active_logits
    topk = search.topk
    calibrate = calibration.calibrate
    add_classes = growth.add_classes

    def __init__(
        self,
        in_features: int,
        num_classes: int,
        bias: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        num_hashes: int | None = None,
        sections: int | None = None,
        window: int | None = None,
        num_active: int | None = None,
        num_sampled: int | None = None,
        scoring: Literal["lookup", "votes"] = "lookup",
        rehash_every: int | None = None,
        seed: int = 0,
        exact_eval: bool = True,
        exact_inference: bool = False,
        search_effort: float = 1.0,
    ) -> None:
        arguments = locals()
        width = check_int("in_features", in_features, 1)
        classes = check_int("num_classes", num_classes, 1, MAX_CLASSES)
        # `_given` is what the user asked for, and `_settings` has the defaults filled in.
        self._given = merge_settings(width, classes, {}, {name: arguments[name] for name in NAMES})
        self._settings = resolve_settings(width, classes, self._given)
        super().__init__(width, classes, bias, device, dtype)
        self.partition: Partition | None = None  # set in a head that `shard_head` gave
        self._start_afresh(0)

    def _start_afresh(self, samples_seen: int) -> None:
        """The state that no copy or pickle takes along. `lit_shift.targets` sets `labels_for`."""
        self.labels_for: Callable[[Tensor, int], Tensor] | None = None
        self.selector = Selector(self._settings, samples_seen)
        self.rehash()

    def __getstate__(self) -> dict[str, Any]:
        fresh = dict.fromkeys(("labels_for", "selector", "searcher"))
        return {**super().__getstate__(), **fresh, "samples_seen": self.samples_seen}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A head that an earlier release pickled lacks newer settings, and has retired parts."""
        kept = {k: v for k, v in state.items() if k not in ("runtime", "dense_warning")}
        samples_seen = kept.pop("samples_seen")
        super().__setstate__({"partition": None, **kept})
        stored = {**self._given, **vars(self._settings)}
        self._settings = resolve_settings(self.in_features, self.out_features, stored)
        self._start_afresh(samples_seen)

    @classmethod
    def from_linear(cls, linear: nn.Linear, **settings: Any) -> "WTAHashHead":
        """Makes a head of a dense layer, without copying, so that ties and optimizers hold.

        Args:
            linear: Gives its weight, its bias, its mode and any further attributes.
            **settings: As for the constructor.

        Returns:
            A head that shares the layer's parameters.

        Raises:
            ValueError: A setting is unknown, or out of its range.
        """
        classes, width = linear.weight.shape[:2]
        head = cls(width, classes, device="meta")
        head.configure(**settings)
        vars(head).update({**vars(linear), **vars(head)})
        return _share_parameters(head, linear)

    def to_linear(self) -> nn.Module:
        """Undoes `from_linear`.

        Returns:
            A dense layer that shares this head's parameters.
        """
        linear = nn.Linear(self.in_features, self.num_classes, device="meta")
        return _share_parameters(linear, self.whole())

    def whole(self) -> "WTAHashHead":
        """The head itself; or if it is sharded, a whole copy on the CPU, in every process."""
        if not (partition := self.partition):
            return self
        return self.with_rows({n: partition.whole(p) for n, p in self.named_parameters()}, None)

    def with_rows(self, rows: dict[str, Tensor], partition: Partition | None) -> "WTAHashHead":
        made = copy.copy(self)
        made.partition = partition
        unshare_parameters(made)
        for name, parameter in self.named_parameters():
            made.register_parameter(name, nn.Parameter(rows[name], parameter.requires_grad))
        return made

    @property
    def layer(self) -> Layer:
        parts = self.weight, self.bias, self.product
        return ShardedLayer(*parts, self.partition) if self.partition else Layer(*parts)

    @property
    def num_classes(self) -> int:
        return self.partition.classes if self.partition else self.weight.size(0)

    @property
    def samples_seen(self) -> int:
        return self.selector.samples_seen

    @samples_seen.setter
    def samples_seen(self, count: int) -> None:
        self.selector.samples_seen = count

    @property
    def settings(self) -> dict[str, Any]:
        return dataclasses.asdict(self._settings)

    @property
    def hashes(self) -> bool:
        """False in a head that always computes densely."""
        return self._settings.num_active is not None

    @property
    def margin(self) -> Margin | None:
        return None

    def configure(self, **settings: Any) -> None:
        """Changes some settings, and keeps the others.

        A `num_sampled` that was set earlier, or came in a copy of `head.settings`, gives way to the
        default if `num_active` or `scoring` leaves no room for it.

        Args:
            **settings: As for the constructor.

        Raises:
            ValueError: A setting is unknown, or out of its range. The head is then as it was.
        """
        if self.partition and settings.get("exact_eval") is False:
            raise InputError(NEEDS_EXACT_EVAL)
        size = self.in_features, self.num_classes
        given = merge_settings(*size, self._given, settings)
        self._settings, self._given = resolve_settings(*size, given), given
        self.rehash()

    def tune_search(self, **settings: Any) -> None:
        """Changes settings that only the search reads, and keeps both indexes."""
        self._given |= settings
        self._settings = dataclasses.replace(self._settings, **settings)
        self.selector.settings = self.searcher.settings = self._settings

    def rehash(self) -> None:
        """Drops the indexes and counts. Needed only after writing to a few rows outside torch."""
        adapts = has_default_draws(self._settings, self.in_features, self.num_classes)
        self.selector.restart(self._settings, adapts)
        self.searcher = Searcher(self._settings, self.selector)

    def forward(self, input: Tensor) -> Tensor:
        """Gives the logits. In training they are lazy: a cross-entropy of them is hashed.

        Any other use computes them, and gets the values and the gradients of `nn.Linear`.

        - The logits can be read after `optimizer.step()`, and are those of the forward pass. If
          something other than an optimizer writes to the weight first, reading them is an error.
        - Taking their memory behind torch's dispatcher is an error, and so is `t_` or `unsqueeze_`
          while they have a view. Use `logits + 0` there.
        - A sum of `log_softmax` under weights of both signs is exact on a CPU. A GPU cannot tell
          those from soft targets without waiting, and gives an estimate.
        - Scripting, tracing, export, `torch.func` and `nn.DataParallel` get the exact layer.
          `torch.compile` breaks its graph here, and under `fullgraph=True` gets the exact layer.
        - Activation checkpointing gets the first pass's classes again.
        - On a CPU, 16-bit weights get a dense gradient. Autocast over float32 weights avoids that.

        Args:
            input: Features [..., in_features].

        Returns:
            Logits [..., num_classes].

        Raises:
            ValueError: The features have another width or device than the head.
            TypeError: The features have another dtype, outside autocast.
        """
        if not torch.jit.is_scripting():  # noqa: SIM102  (TorchScript skips only this exact form)
            if not is_plain(self, input):
                return head_logits(self, input)
        return self._plain_logits(input)

    def _plain_logits(self, features: Tensor) -> Tensor:
        return F.linear(features, self.weight.flatten(1), self.bias)

    def channels_last(self, x: Tensor) -> Tensor:
        """`forward`'s input, with the features as its last dimension."""
        return x

    def check_features(self, x: Tensor) -> None:
        weight = self.weight
        if x.dim() == 0 or x.size(-1) != weight.size(1):
            raise ValueError(
                f"features must have shape [..., {weight.size(1)}], got {list(x.shape)}"
            )
        if x.device != weight.device:
            raise ValueError(f"the features are on {x.device} and the head on {weight.device}")
        if x.dtype != weight.dtype and not (
            x.is_floating_point() and torch.is_autocast_enabled(x.device.type)
        ):
            raise TypeError(f"the features are {x.dtype} and the head is {weight.dtype}")

    def as_rows(self, features: Tensor) -> Tensor:
        """Checks the features, and flattens them to [rows, in_features]."""
        self.check_features(features)
        return features if features.dim() == 2 else features.reshape(-1, features.size(-1))

    def _save_to_state_dict(self, state: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(state, prefix, keep_vars)
        if self.partition:
            for name, parameter in self.named_parameters():
                state[prefix + name] = self.partition.distributed(parameter.detach())

    def _load_from_state_dict(self, state: Any, prefix: str, metadata: Any, *rest: Any) -> None:
        own = self.named_parameters(recurse=False)
        keys = [key for name, _ in own if (key := prefix + name) in state]
        if self.partition:
            state = {**state, **{key: self.partition.own_rows(state[key], key) for key in keys}}
        keep_weight(self.weight)
        super()._load_from_state_dict(state, prefix, metadata, *rest)
        stored = metadata.get(STORED_SETTINGS, {}) if keys else {}
        fits = stored.keys() | {"search_effort"} == self.settings.keys()  # format 2 may lack it
        self.configure(**stored) if fits else self.rehash()

    def extra_repr(self) -> str:
        s = self._settings
        how = f"{s.scoring} {s.num_hashes}×{s.sections}×{s.window}, num_active={s.num_active}"
        how += f", num_sampled={s.num_sampled}"
        how += ", exact_inference=True" if s.exact_inference else ""
        share = f", own classes {self.partition.own}" if self.partition else ""
        return f"{super().extra_repr()}, {how if self.hashes else 'dense'}{share}"


def _share_parameters(layer: Any, source: nn.Module) -> Any:
    """Returns `layer`, with the parameters and the mode of `source`."""
    layer.weight, layer.bias = source.weight, source.bias
    return layer.train(source.training)


def heads_in(model: nn.Module, required: bool = False) -> dict[str, WTAHashHead]:
    """The model's heads by name. With `required`, it is an error to have none."""
    heads = {name: m for name, m in model.named_modules() if isinstance(m, WTAHashHead)}
    if required and not heads:
        raise ValueError("the model has no WTAHashHead; call lit_shift.swap_head(model) first")
    return heads
