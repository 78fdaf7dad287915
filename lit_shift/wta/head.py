"""A linear classifier that computes only the classes that a winner-take-all hash selects.

Paper: Speeding Up Neural Networks for Large Scale Classification using WTA Hashing.
"""

import dataclasses
import warnings
import weakref
from functools import partial
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lit_shift.functional.full_logits import full_logits
from lit_shift.functional.sparse_linear import sparse_linear
from lit_shift.native import runs_elsewhere
from lit_shift.wta.active import ActiveLogits
from lit_shift.wta.calibration import Calibration, calibrate, race
from lit_shift.wta.exact import exact_loss_terms
from lit_shift.wta.index import SearchIndex, TrainingIndex, identity
from lit_shift.wta.labels import PADDING, Shown, class_indices
from lit_shift.wta.loss import CrossEntropy
from lit_shift.wta.replay import WITHOUT_GRAPH, Replay, is_recomputing
from lit_shift.wta.restriction import Restriction
from lit_shift.wta.search import Search
from lit_shift.wta.settings import resolve, whole, with_changes


class Runtime:
    """What a head holds beside its weights and settings. A copy or a pickle starts afresh."""

    def __init__(self) -> None:
        self.index: TrainingIndex | None = None
        self.search_index: SearchIndex | None = None
        self.replay = Replay()
        self.shown: Shown | None = None
        self.optimizer: weakref.ref | None = None  # the optimizer that takes factored gradients
        self.watcher: Any = None  # called with each hashed training step's features and logits
        self.labelled = False  # whether a Hugging Face model is computing a loss on `labels`
        self.called = False  # whether its forward pass or its loss has ever run
        self.warn_if_dense = False  # set by `swap_head`, until the head has warned

    def __reduce__(self) -> tuple:
        return Runtime, (), {"warn_if_dense": self.warn_if_dense}


def _forget_index(head: "WTAHashHead", *_: Any) -> None:
    head.runtime.index = head.runtime.search_index = None


class WTAHashHead(nn.Linear):
    """A replacement for `nn.Linear` as a classifier, with the same state dict.

    | Call | In training mode | In eval mode |
    |---|---|---|
    | `head(x)` | exact; hashed under `lit_shift.targets` | exact; hashed if not `exact_eval` |
    | `head.loss(x, y)` | hashed | exact |
    | `head.active_logits(x, y)` | hashed | exact |
    | `head.topk(x, k)` | hashed unless `exact=True` | the same |

    Settings left at None follow from the layer's size.

    Args:
        in_features: The width of the features.
        num_classes: The number of logits.
        bias: Whether to add a learned bias.
        num_hashes: More hashes choose better, and take longer.
        sections: Of each hash.
        window: The coordinates that a section compares.
        num_active: The classes that get exact logits, for each sample. Without it, a small layer
            computes densely.
        num_sampled: How many of them are drawn at random in training, so that the loss estimates
            the full softmax's. By default half, and none under `votes`. With none, the softmax
            covers the best classes alone, which suits only labels that are nearly certain.
        scoring: `lookup` sums the sample's values at a class's winning coordinates. `votes` is the
            paper's: it counts collisions in hash tables.
        rehash_every: The most training steps between two rehashes.
        seed: Of the coordinates, the draws, and the order among classes with equal scores.
        exact_eval: Whether `head(x)` is exact in eval mode. It always is when labels are given, by
            `lit_shift.targets` or a Hugging Face model's `labels`.
        exact_inference: Whether `topk` is exact too, and `head(x)` whatever `exact_eval` says, so
            that only training hashes. `calibrate` sets it where the dense layer is faster.
    """

    __jit_unused_properties__ = ["num_classes", "settings", "hashes", "evaluates_exactly"]  # noqa: RUF012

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
    ) -> None:
        shape = whole("in_features", in_features, 1), whole("num_classes", num_classes, 1, 1 << 30)
        given = {"num_hashes": num_hashes, "sections": sections, "window": window}
        given |= {"num_active": num_active, "rehash_every": rehash_every, "seed": seed}
        given |= {"num_sampled": num_sampled, "exact_inference": exact_inference}
        self._given = with_changes(
            *shape, {}, {**given, "scoring": scoring, "exact_eval": exact_eval}
        )
        self._settings = resolve(*shape, self._given)
        super().__init__(*shape, bias, device, dtype)
        self.runtime = Runtime()
        self.samples_seen = 0
        self.register_load_state_dict_post_hook(_forget_index)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A head that an earlier release pickled lacks the newer settings."""
        super().__setstate__(state)
        known = {**self._given, **vars(self._settings)}
        self._settings = resolve(self.in_features, self.out_features, known)

    @classmethod
    def from_linear(cls, linear: nn.Linear, **settings: Any) -> "WTAHashHead":
        """A head with the very parameters of `linear`, so that ties and optimizers hold."""
        classes, width = linear.weight.shape[:2]
        head = cls(width, classes, device="meta")
        head.configure(**settings)
        return _adopt(head, linear)

    def to_linear(self) -> nn.Module:
        """The dense layer with this head's very parameters."""
        return _adopt(nn.Linear(self.in_features, self.num_classes, device="meta"), self)

    @property
    def num_classes(self) -> int:
        return self.weight.size(0)

    @property
    def settings(self) -> dict[str, Any]:
        """The settings in force, as plain values. `num_active` is None for a dense head."""
        return dataclasses.asdict(self._settings)

    @property
    def hashes(self) -> bool:
        return self._settings.num_active is not None

    @property
    def evaluates_exactly(self) -> bool:
        """Whether `head(x)` is exact in eval mode, even without labels."""
        return self._settings.exact_eval or self._settings.exact_inference or not self.hashes

    def configure(self, **settings: Any) -> None:
        """Changes these settings, and keeps the others."""
        given = with_changes(self.in_features, self.num_classes, self._given, settings)
        self._settings, self._given = resolve(self.in_features, self.num_classes, given), given
        self.rehash()

    def rehash(self) -> None:
        """Has the next call hash all rows again. Needed only after editing rows through `.data`."""
        _forget_index(self)

    def calibrate(
        self, features: Tensor, recall: float = 0.999, k: int = 1, *, batch_size: int | None = 1
    ) -> Calibration:
        """Adopts the cheapest `num_hashes` and `num_active` that reach a recall.

        It tunes on half of the rows, and reports the recall on the other half. Then it times
        `topk`. If the exact form is faster, it warns and sets `exact_inference`.

        Args:
            features: [..., in_features], like those that the head will get.
            recall: The share of the exact top `k` classes that must be active.
            k: As `topk` will be called.
            batch_size: The rows of the calls that are timed. None times nothing, and always hashes.
        """
        x, k = self._rows(features).detach(), whole("k", k, 1, self.num_classes)
        if batch_size is not None:
            batch_size = whole("batch_size", batch_size, 1)
        result = calibrate(x, *self._layer(), self._settings, recall, k)
        tuned = {name: result.settings[name] for name in ("num_hashes", "num_active")}
        self.configure(**tuned, exact_inference=False)
        if batch_size:
            batch = x[torch.arange(batch_size, device=x.device) % len(x)]
            with torch.no_grad():
                calls = [partial(self.topk, batch, k, exact=exact) for exact in (False, True)]
                hashed, dense = race(calls, x.device)
            if dense < hashed:
                self.configure(exact_inference=True)
                warnings.warn(
                    f"at a recall of {recall} and a batch of {batch_size}, hashing is "
                    f"{dense / hashed:.2f} times as fast as the dense layer, so this head's "
                    "inference is now exact. Pass the batch_size that you will use.",
                    stacklevel=2,
                )
        return result._replace(settings=self.settings)

    def forward(self, input: Tensor) -> Tensor:
        if not torch.jit.is_scripting():  # noqa: SIM102  (TorchScript skips only this exact form)
            if self._forward_hashes(input):
                return self._hashed_forward(input)
        return F.linear(input, self.weight.flatten(1), self.bias)

    def _forward_hashes(self, x: Tensor) -> bool:
        """A graph that will run elsewhere gets the exact layer."""
        if runs_elsewhere(x):
            return False
        self._check(x)
        self.runtime.called = True
        shown = self.runtime.shown is not None
        labelled = shown or self.runtime.labelled
        wanted = shown if self.training else not (self._settings.exact_eval or labelled)
        if wanted and self.hashes:
            return True
        if self.training or labelled:
            self._explain_dense(
                "it was not shown the labels. Call the model inside lit_shift.targets(model, "
                "labels), or add WTAHashCallback"
            )
        return False

    def _explain_dense(self, otherwise: str = "") -> None:
        """Warns once if a swapped head is being trained, and has yet to hash a step.

        Its size or its mode may be the reason; `otherwise` is the caller's.
        """
        if torch.compiler.is_compiling() or self.samples_seen or not self.runtime.warn_if_dense:
            return
        if not (torch.is_grad_enabled() and (self.training or self.weight.requires_grad)):
            return
        reason = otherwise
        if not self.hashes:
            reason = (
                f"{self.num_classes} classes of {self.in_features} features are too few for "
                "hashing to pay. Set num_active to hash all the same"
            )
        elif not self.training:
            reason = "it is in eval mode, as from_pretrained leaves a model. Call model.train()"
        self.runtime.warn_if_dense = False
        warnings.warn(f"the swapped head is not hashing, because {reason}.", stacklevel=2)

    @torch.compiler.disable
    def _hashed_forward(self, features: Tensor) -> Tensor:
        x, leading = self._rows(features), features.shape[:-1]
        shown = self.runtime.shown if self.training else None
        if shown:
            logits, active, log_weights = self._train(x, self._forced(shown, leading))
        elif index := self._inference_index():
            active = index.select(x, self._count(1))
            logits = sparse_linear(x, self.weight, self.bias, active)
            log_weights = torch.zeros_like(logits, dtype=torch.float32)
        else:
            return F.linear(features, self.weight.flatten(1), self.bias)
        guard = shown is not None and not shown.soft
        logits = logits.to(self._result_type())
        return full_logits(logits, active, log_weights, self.num_classes, guard).view(
            *leading, self.num_classes
        )

    @torch.compiler.disable
    def active_logits(self, features: Tensor, target: Tensor | None = None) -> ActiveLogits:
        """The exact logits of each sample's active classes, from which to write a loss.

        In eval mode, and in a head too small to hash, every class is active.

        Args:
            features: [..., in_features].
            target: Classes that are active for certain: one for each sample as [...], or several
                as [..., n]. -100 stands for none.

        Returns:
            `logits`, `classes` and `log_weights`, as [..., the number of active classes] each.
        """
        x, leading, forced = self._rows(features), features.shape[:-1], None
        if target is not None:
            if leading not in (target.shape, target.shape[:-1]):
                raise ValueError(
                    f"target must have the features' leading dimensions {list(leading)}, and at "
                    f"most one more; got {list(target.shape)}"
                )
            labels = class_indices(target.to(x.device), self.num_classes, PADDING)
            if columns := target.shape[len(leading) :].numel():
                forced = labels.reshape(len(x), columns).contiguous()
        active = self._active(x, forced)
        return ActiveLogits(*(tensor.view(*leading, tensor.size(1)) for tensor in active))

    def _active(self, x: Tensor, forced: Tensor | None, any_draw: bool = False) -> ActiveLogits:
        self.runtime.called = True
        if self.training and self.hashes:
            return self._train(x, forced, any_draw)
        self._explain_dense()
        logits = F.linear(x, self.weight.flatten(1), self.bias)
        classes = torch.arange(self.num_classes, device=x.device).expand_as(logits)
        zero = logits.new_zeros((), dtype=torch.promote_types(logits.dtype, torch.float32))
        return ActiveLogits(logits, classes, zero.expand_as(logits))

    @torch.compiler.disable
    def loss(
        self,
        features: Tensor,
        target: Tensor,
        *,
        weight: Tensor | None = None,
        ignore_index: int = -100,
        reduction: str = "mean",
        label_smoothing: float = 0.0,
        mix_target: Tensor | None = None,
        lam: float | Tensor = 1.0,
    ) -> Tensor:
        """`F.cross_entropy` of the logits, without building them in full.

        When hashed, it estimates the softmax's normaliser without bias; see `num_sampled`.

        Args:
            features: [..., in_features].
            target: Class indices [...], or probabilities [..., num_classes].
            weight: Of each class, as in `F.cross_entropy`.
            ignore_index: A label that counts for nothing.
            reduction: `mean`, `sum` or `none`.
            label_smoothing: The share of the target that is spread over all classes.
            mix_target: For mixup: `lam * loss(target) + (1 - lam) * loss(mix_target)`.
            lam: One number, or one for each sample.
        """
        x, leading, self.runtime.called = self._rows(features), features.shape[:-1], True
        rule = CrossEntropy(self.num_classes, leading, weight, reduction, label_smoothing, lam)
        hashed = self.training and self.hashes
        if rule.is_soft(target):
            probabilities = rule.probabilities(target, mix_target)
            forced = self._forced(Shown([probabilities], PADDING), x.shape[:1]) if hashed else None
            loss = rule.soft(self._active(x, forced, any_draw=True), probabilities)
        elif hashed:
            labels = rule.labels(target, mix_target, ignore_index)
            active = self._train(x, labels, any_draw=True)
            terms = rule.terms(active, labels, bool(self._settings.num_sampled))
            loss = rule.reduce(*terms, labels)
        else:
            self._explain_dense()
            labels = rule.labels(target, mix_target, ignore_index)
            terms = exact_loss_terms(x, self.weight.flatten(1), self.bias, labels, weight)
            loss = rule.reduce(*terms, labels)
        return loss if torch.is_autocast_enabled(x.device.type) else loss.to(x.dtype)

    @torch.compiler.disable
    def topk(
        self,
        features: Tensor,
        k: int,
        exclude: Tensor | None = None,
        allow: Tensor | None = None,
        *,
        exact: bool = False,
    ) -> tuple[Tensor, Tensor]:
        """The `k` highest logits and their distinct classes, best first, as [..., k] each.

        Args:
            features: [..., in_features].
            k: How many classes to return.
            exclude: Classes never to return: indices [..., n], padded with -100 or -1, or a bool
                mask [..., num_classes]. Without the leading dimensions, it holds for all samples.
            allow: The only classes to return, in the same forms. Where fewer than `k` are left,
                the last places have the value -inf and the class -1.
            exact: Whether to rank by all logits, and not hash.
        """
        x, k = self._rows(features), whole("k", k, 1, self.num_classes)
        search = Search(self.weight.flatten(1), self.bias, partial(self._inference_index, exact))
        if allow is None and exclude is None:
            values, classes = search.among_all(x, k)
        else:
            restriction = Restriction(allow, exclude, features, self.num_classes)
            values, classes = search.restricted(x, k, restriction)
            classes = classes.masked_fill(values.isneginf(), -1)
        if values.dtype != (dtype := self._result_type()):
            values = values.to(dtype)
        shape = (*features.shape[:-1], k)
        return (values, classes) if x is features else (values.view(shape), classes.view(shape))

    def _check(self, x: Tensor) -> None:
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

    def _rows(self, features: Tensor) -> Tensor:
        self._check(features)
        return features if features.dim() == 2 else features.reshape(-1, features.size(-1))

    def _result_type(self) -> torch.dtype:
        weight = self.weight
        device, dtype = weight.device.type, weight.dtype
        casts = torch.is_autocast_enabled(device) and dtype != torch.float64
        return torch.get_autocast_dtype(device) if casts else dtype

    def _layer(self) -> tuple[Tensor, Tensor | None]:
        bias = self.bias
        return self.weight.detach().flatten(1), None if bias is None else bias.detach()

    def _count(self, at_least: int) -> int:
        return self._settings.count(at_least, self.num_classes)

    def _inference_index(self, exact: bool = False) -> SearchIndex | None:
        """None where inference has to be exact."""
        if exact or not self.hashes or self._settings.exact_inference:
            return None
        layer, index = self._layer(), self.runtime.search_index
        if index and index.identity == identity(*layer):
            index.make_current(*layer, self.samples_seen)
        else:
            index = self.runtime.search_index = SearchIndex(
                self._settings, *layer, self.samples_seen
            )
        return None if index.bias_dominates(*layer) else index

    def _forced(self, shown: Shown, leading: torch.Size) -> Tensor:
        return shown.forced(leading, self.num_classes, self._count(1), self.weight.device)

    def _training_state(self) -> dict[str, Any] | None:
        """The stale codes that the next training step would use, for a checkpoint."""
        if not (index := self.runtime.index):
            return None
        return {"settings": self.settings, "index": index.state_dict(self.weight)}

    def _restore_training_state(self, state: dict[str, Any] | None) -> None:
        """Under other settings, the next step hashes afresh."""
        if state and state["settings"] == self.settings:
            self.runtime.index = index = TrainingIndex(self._settings, *self._layer())
            index.load_state_dict(state["index"], self.weight)

    def _draw(self, x: Tensor, count: int, forced: Tensor | None) -> tuple[Tensor, Tensor]:
        if not len(x):
            return x.new_empty(0, count, dtype=torch.int64), x.new_empty(0, count).float()
        layer, index = self._layer(), self.runtime.index
        if not index or index.identity != identity(*layer):
            index = self.runtime.index = TrainingIndex(self._settings, *layer)
        index.begin_step(x, *layer)
        return index.draw(x, count, forced, self.samples_seen)

    def _train(self, x: Tensor, forced: Tensor | None, any_draw: bool = False) -> ActiveLogits:
        """With `any_draw`, the caller's result means the same whichever classes are active."""
        runtime, settings, again = self.runtime, self._settings, is_recomputing()
        # However many labels there are, they leave room for draws.
        free = max(min(settings.num_sampled or 0, self._count(1) // 2), 1)
        count = self._count(free + (0 if forced is None else forced.size(1)))
        draw = runtime.replay.recall(x, count) if again else None
        if again and not (draw or any_draw):
            raise RuntimeError(
                "activation checkpointing has called the hashed head again, but not with the "
                f"features of one of its last {WITHOUT_GRAPH} calls. Pass use_reentrant=False and "
                "keep preserve_rng_state, or leave the head outside the checkpoint."
            )
        classes, log_weights = draw or self._draw(x, count, forced)
        optimizer = runtime.optimizer and runtime.optimizer()
        factored = optimizer.refusal if optimizer else None
        logits = sparse_linear(x, self.weight, self.bias, classes, factored)
        if not draw:
            self.samples_seen += len(x)
            runtime.replay.remember(x, logits, classes, log_weights)
        if runtime.watcher and len(x) and not again:
            runtime.watcher(self, x.detach(), ActiveLogits(logits.detach(), classes, log_weights))
        return ActiveLogits(logits, classes, log_weights)

    def extra_repr(self) -> str:
        s = self._settings
        how = f"{s.scoring} {s.num_hashes}×{s.sections}×{s.window}, num_active={s.num_active}"
        how += f", num_sampled={s.num_sampled}"
        how += ", exact_inference=True" if s.exact_inference else ""
        return f"{super().extra_repr()}, {how if self.hashes else 'dense'}"


class ConvHead(WTAHashHead):
    """Stands for a 1×1 convolution. The weight keeps its shape, and `forward` takes NCHW."""

    def forward(self, input: Tensor) -> Tensor:
        if not torch.jit.is_scripting():  # noqa: SIM102  (TorchScript skips only this exact form)
            if self._forward_hashes(input.movedim(-3, -1)):
                return self._hashed_forward(input.movedim(-3, -1)).movedim(-1, -3)
        return F.conv2d(input, self.weight, self.bias)

    @classmethod
    def from_linear(cls, linear: Any, **settings: Any) -> WTAHashHead:
        head = super().from_linear(linear, **settings)
        head.__dict__.update(in_channels=head.in_features, out_channels=head.out_features)
        return head

    def to_linear(self) -> nn.Module:
        return _adopt(nn.Conv2d(self.in_features, self.num_classes, 1, device="meta"), self)


def _adopt(layer: Any, source: nn.Module) -> Any:
    layer.weight, layer.bias = source.weight, source.bias
    return layer.train(source.training)


def heads_in(model: nn.Module) -> dict[str, WTAHashHead]:
    return {name: m for name, m in model.named_modules() if isinstance(m, WTAHashHead)}
