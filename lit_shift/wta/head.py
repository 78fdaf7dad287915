"""A linear classifier that computes only the classes that a winner-take-all hash selects.

Paper: Speeding Up Neural Networks for Large Scale Classification using WTA Hashing
    Amir H. Bakhtiary, Agata Lapedriza and David Masip, 2015. https://arxiv.org/abs/1504.07488

A sample's *active* classes are those whose logits are computed. Its *forced* classes, the labels,
are always among them. This file checks each call's arguments and routes it: `index.py` chooses the
active classes, `loss.py` and `search.py` use them, and `exact.py` does without.
"""

import dataclasses
import warnings
import weakref
from collections import OrderedDict
from collections.abc import Callable
from functools import partial
from typing import Any, Literal, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from lit_shift.functional.full_logits import full_logits
from lit_shift.native import is_tracing
from lit_shift.wta import growth
from lit_shift.wta.active import ActiveLogits
from lit_shift.wta.calibration import Calibration, find_settings, time_interleaved
from lit_shift.wta.dense_warning import NO_TARGETS, DenseWarning
from lit_shift.wta.exact import ClassReduction, SoftmaxSums, reduce_classes
from lit_shift.wta.index import SearchIndex
from lit_shift.wta.index_cache import IndexCache
from lit_shift.wta.labels import PADDING, Targets, TargetScope, class_indices
from lit_shift.wta.loss import CrossEntropy
from lit_shift.wta.multilabel import BinaryCrossEntropy
from lit_shift.wta.partition import Partition
from lit_shift.wta.product import DOT
from lit_shift.wta.replay import Replay, is_recomputing
from lit_shift.wta.restriction import Restriction
from lit_shift.wta.search import Search
from lit_shift.wta.settings import MAX_CLASSES, check_int, merge_settings, resolve_settings

StepHook = Callable[["WTAHashHead", Tensor, ActiveLogits], None]
# A copied or unpickled head starts these afresh.
_TRANSIENT = ("indexes", "target_scope", "_replay", "_step_hooks", "_optimizer", "_replaced")


def _forget_index(head: "WTAHashHead", *_: Any) -> None:
    """Runs after `load_state_dict`. Pickled heads refer to it by this name."""
    head.rehash()


class Runtime:
    """Heads that earlier releases pickled hold an empty one, which `__setstate__` drops."""


class WTAHashHead(nn.Linear):
    """A replacement for `nn.Linear` as a classifier, with the same state dict.

    A *hashed* call computes the logits of only a few *active* classes for each sample.

    | Call | In training mode | In eval mode |
    |---|---|---|
    | `head(x)` | exact; hashed under `lit_shift.targets` | exact; hashed if not `exact_eval` |
    | `head.loss(x, y)`, `head.multilabel_loss(x, y)` | hashed | exact |
    | `head.active_logits(x, y)` | hashed | exact |
    | `head.topk(x, k)` | hashed unless `exact=True` | the same |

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
        window: The coordinates that a section compares. By default 16, which is also the most.
            Under `votes` the default is 8, the most 128, and `window ** sections` at most 32,768.
        num_active: The active classes of each sample, labels included. By default
            `4 * num_classes / in_features`, from 64 to 256. Under 2,048 classes, 32 features or
            2²⁰ weights the default is to compute densely.
        num_sampled: How many of them are drawn at random in training, so that the loss estimates
            the full softmax's. By default half, and none under `votes`. With none, the softmax
            covers the best classes alone, which suits only labels that are nearly certain.
        scoring: `lookup` sums the sample's values at a class's winning coordinates. `votes` is the
            paper's: it counts collisions in hash tables.
        rehash_every: The most training steps between two rehashes. By default 16.
        seed: Of the coordinates, the draws, and the order among classes with equal scores.
        exact_eval: Whether `head(x)` is exact in eval mode. It always is when labels are given, by
            `lit_shift.targets` or a Hugging Face model's `labels`.
        exact_inference: Whether `topk` is exact too, and `head(x)` whatever `exact_eval` says, so
            that only training hashes. `calibrate` sets it where the dense layer is faster.

    Attributes:
        settings (dict): The settings in force, as plain values. `num_active` is None in a head
            that computes densely.
        samples_seen (int): The samples that training has hashed. The draws follow from it.

    Raises:
        ValueError: A size or a setting has the wrong type, or is out of its range.
    """

    __jit_unused_properties__ = [  # noqa: RUF012
        "num_classes",
        "settings",
        "hashes",
        "evaluates_exactly",
        "has_margin",
    ]
    product = DOT
    partition = cast("Partition | None", None)  # set in a head that `shard_head` gave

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
        width = check_int("in_features", in_features, 1)
        classes = check_int("num_classes", num_classes, 1, MAX_CLASSES)
        settings = {
            "num_hashes": num_hashes,
            "sections": sections,
            "window": window,
            "num_active": num_active,
            "num_sampled": num_sampled,
            "scoring": scoring,
            "rehash_every": rehash_every,
            "seed": seed,
            "exact_eval": exact_eval,
            "exact_inference": exact_inference,
        }
        # `_given` is what the user asked for, and `_settings` has the defaults filled in.
        self._given = merge_settings(width, classes, {}, settings)
        self._settings = resolve_settings(width, classes, self._given)
        super().__init__(width, classes, bias, device, dtype)
        self.samples_seen = 0
        self.dense_warning = DenseWarning()
        self._init_transient_state()
        self.register_load_state_dict_post_hook(_forget_index)

    def _init_transient_state(self) -> None:
        """Each of these changes only through its own methods, or through the head's."""
        self.indexes = IndexCache(self.product.unit_rows)
        self.target_scope, self._replay = TargetScope(), Replay()
        self._step_hooks: dict[int, StepHook] = OrderedDict()
        self._optimizer: weakref.ref | None = None
        self._replaced = growth.ReplacedWeights()

    def __getstate__(self) -> dict[str, Any]:
        return {k: v for k, v in super().__getstate__().items() if k not in _TRANSIENT}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A head that an earlier release pickled lacks the newer settings and attributes."""
        super().__setstate__({"dense_warning": DenseWarning(), **state})
        vars(self).pop("runtime", None)
        self._init_transient_state()
        stored = {**self._given, **vars(self._settings)}
        self._settings = resolve_settings(self.in_features, self.out_features, stored)

    @classmethod
    def from_linear(cls, linear: nn.Linear, **settings: Any) -> "WTAHashHead":
        """Makes a head of a dense layer, without copying, so that ties and optimizers hold.

        Args:
            linear: Gives its weight, its bias and its mode.
            **settings: As for the constructor.

        Returns:
            A head that shares the layer's parameters.

        Raises:
            ValueError: A setting is unknown, or out of its range.
        """
        classes, width = linear.weight.shape[:2]
        head = cls(width, classes, device="meta")
        head.configure(**settings)
        return _share_parameters(head, linear)

    def to_linear(self) -> nn.Module:
        """Undoes `from_linear`.

        Returns:
            A dense layer that shares this head's parameters.
        """
        return _share_parameters(nn.Linear(self.in_features, self.num_classes, device="meta"), self)

    @property
    def num_classes(self) -> int:
        return self.weight.size(0)

    @property
    def settings(self) -> dict[str, Any]:
        return dataclasses.asdict(self._settings)

    @property
    def hashes(self) -> bool:
        """False in a head that always computes densely."""
        return self._settings.num_active is not None

    @property
    def evaluates_exactly(self) -> bool:
        """Whether `head(x)` is exact in eval mode, even without labels."""
        return self._settings.exact_eval or self._settings.exact_inference or not self.hashes

    @property
    def has_margin(self) -> bool:
        """Whether a softmax takes a label's logit otherwise than the others."""
        return False

    def configure(self, **settings: Any) -> None:
        """Changes some settings, and keeps the others.

        A `num_sampled` that was set earlier, or came in a copy of `head.settings`, gives way to the
        default if `num_active` or `scoring` leaves no room for it.

        Args:
            **settings: As for the constructor.

        Raises:
            ValueError: A setting is unknown, or out of its range. The head is then as it was.
        """
        size = self.in_features, self.num_classes
        given = merge_settings(*size, self._given, settings)
        self._settings, self._given = resolve_settings(*size, given), given
        self.rehash()

    def rehash(self) -> None:
        """Has the next call hash all rows again. Needed only after editing rows through `.data`."""
        self.indexes.clear()

    def add_classes(
        self, count_or_rows: int | Tensor, optimizer: torch.optim.Optimizer | None = None
    ) -> Tensor:
        """Appends classes, which the next call can find. The old ones stay as they are.

        The weight and the bias become new parameters, and a new class gets the median bias.
        Settings that were not given follow the new size.

        Args:
            count_or_rows: How many classes to add, with rows drawn as `nn.Linear` draws them; or
                their rows, as [count, in_features] or [in_features].
            optimizer: Takes the new parameters, and keeps its state for the old classes. By default
                the `HashedSGD` or `HashedAdamW` of a head that hashes.

        Returns:
            The indices of the new classes.

        Raises:
            ValueError: The count is negative, the rows have another width or are not finite, or
                the optimizer lacks the head or has state that is not laid out by class. The head
                is then as it was.
        """
        known: Any = optimizer or (self._optimizer and self._optimizer())
        optimizer = getattr(known, "optimizer", known)  # Lightning wraps it
        if optimizer:
            growth.check_optimizer(optimizer, self)
        first = self.num_classes
        with torch.inference_mode(False), torch.no_grad():
            self._append(growth.new_rows(count_or_rows, self.weight, first), optimizer)
        self.configure()
        if optimizer and hasattr(optimizer, "follow_growth"):
            optimizer.follow_growth(self)
        return torch.arange(first, self.num_classes, device=self.weight.device)

    def _append(
        self,
        rows: Tensor,
        optimizer: torch.optim.Optimizer | None,
        append: growth.Append = growth.concatenate,
    ) -> None:
        old, self.weight = self.weight, growth.extended(self.weight, rows, optimizer, append)
        self._replaced.add(old, self.weight)
        self._optimizer = None
        if self.bias is not None:
            typical = self.bias.masked_fill(self.bias.isinf(), torch.nan).nanmedian().nan_to_num()
            self.bias = growth.extended(self.bias, typical.repeat(len(rows)), optimizer, append)
        self.out_features += len(rows)
        if hasattr(self, "out_channels"):
            self.out_channels = self.out_features

    def attach_optimizer(self, optimizer: torch.optim.Optimizer) -> None:
        """While this `HashedOptimizer` lives, a hashed call keeps its gradient as factors."""
        self._optimizer = weakref.ref(optimizer)

    def register_step_hook(self, hook: StepHook) -> RemovableHandle:
        """`hook(head, features, active)` sees each hashed training call, detached, as rows."""
        handle = RemovableHandle(self._step_hooks)
        self._step_hooks[handle.id] = hook
        return handle

    def calibrate(
        self, features: Tensor, recall: float = 0.999, k: int = 1, *, batch_size: int | None = 1
    ) -> Calibration:
        """Sets the cheapest `num_hashes` and `num_active` that reach a recall.

        It tunes on half of the rows, to two standard errors above `recall`, and measures the other
        half. Only if that falls short does it raise `num_active` further. Then it times `topk` on
        the head's device, and sets `exact_inference` if the exact form is faster.

        Args:
            features: [..., in_features], like those that the head will get.
            recall: The share of the exact top `k` classes that must be active.
            k: As `topk` will be called.
            batch_size: The rows of the calls that are timed. None times nothing and always hashes,
                which makes the result repeatable.

        Returns:
            A named tuple of the new `settings`, the `recall` on the `held_out_rows`, the
                `tuning_recall`, and `cost`, the estimated work as a share of the dense layer's.
                The figures are those of hashing, even under `exact_inference`.

        Raises:
            ValueError: An argument is out of its range, or the features are not finite, have
                fewer than two rows, or do not fit the head.

        Warns:
            UserWarning: There are fewer than `2 / (1 - recall)` rows, or hashing does not pay.
        """
        x, k = self._as_rows(features).detach(), check_int("k", k, 1, self.num_classes)
        if batch_size is not None:
            batch_size = check_int("batch_size", batch_size, 1)
        result = find_settings(
            x, *self._detached_parameters(), self._settings, recall, k, self.product
        )
        tuned = {name: result.settings[name] for name in ("num_hashes", "num_active")}
        self.configure(**tuned, exact_inference=False)
        if batch_size:
            batch = x[torch.arange(batch_size, device=x.device) % len(x)]
            with torch.no_grad():
                calls = [partial(self.topk, batch, k, exact=exact) for exact in (False, True)]
                hashed, dense = time_interleaved(calls, x.device)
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
        """Computes the logits of all classes. When hashed, the inactive classes share one.

        Args:
            input: Features [..., in_features].

        Returns:
            Logits [..., num_classes].

        Raises:
            ValueError: The features have another width or device than the head, or the labels of
                `targets` do not fit them.
            TypeError: The features have another dtype, outside autocast.
        """
        if not torch.jit.is_scripting():
            if self._should_hash(input):
                return self._hashed_forward(input)
            return self._dense_forward(input)
        return self._dense_logits(input)

    def _dense_logits(self, features: Tensor) -> Tensor:
        return F.linear(features, self.weight.flatten(1), self.bias)

    def _dense_forward(self, features: Tensor) -> Tensor:
        """`forward` where it does not hash. Unlike `_dense_logits`, it is never scripted."""
        return self._dense_logits(features)

    def _should_hash(self, x: Tensor) -> bool:
        """For `forward`. A traced or exported graph gets the exact layer."""
        if is_tracing(x):
            return False
        self._check_features(x)
        self.dense_warning.note_call()
        has_targets = self.target_scope.targets is not None
        has_loss = has_targets or self.target_scope.in_model_loss
        wanted = has_targets if self.training else not (self._settings.exact_eval or has_loss)
        if wanted and self.hashes:
            return True
        if self.training or has_loss:
            self.dense_warning.warn_once(self, NO_TARGETS)
        return False

    @torch.compiler.disable
    def _hashed_forward(self, features: Tensor) -> Tensor:
        x, leading = self._as_rows(features), features.shape[:-1]
        targets = self.target_scope.targets if self.training else None
        if targets and targets.capture and features.dim() == 2:
            targets.capture(features)
            return x.new_zeros((), dtype=self._logits_dtype()).expand(len(x), self.num_classes)
        if targets:
            forced = self._forced(targets, leading)
            logits, classes, log_weights = self._for_softmax(
                self._training_logits(x, forced), forced
            )
        elif index := self._search_index():
            classes = index.select(x, self._active_count(1))
            logits = self.product.sparse(x, self.weight, self.bias, classes)
            log_weights = torch.zeros_like(logits, dtype=torch.float32)
        else:
            return self._dense_logits(features)
        check_targets = targets is not None and not targets.is_soft
        logits = logits.to(self._logits_dtype())
        logits = full_logits(logits, classes, log_weights, self.num_classes, check_targets)
        return logits.view(*leading, self.num_classes)

    @torch.compiler.disable
    def active_logits(self, features: Tensor, target: Tensor | None = None) -> ActiveLogits:
        """Computes the exact logits of each sample's active classes, from which to write a loss.

        In eval mode, and in a head too small to hash, every class is active.

        Args:
            features: [..., in_features].
            target: Classes that are active for certain: one for each sample as [...], or several
                as [..., n]. -100 stands for none. Wide lists add active classes, to leave room for
                the draws.

        Returns:
            A named tuple of `logits`, `classes` in rising order, and `log_weights`, each as
                [..., active]. For any `f`, `(log_weights.exp() * f(logits)).sum(-1)` estimates its
                sum over all classes without bias.

        Raises:
            ValueError: A shape does not fit, or a class is out of range.
            TypeError: `target` is not an integer tensor, or the features have the wrong dtype.
        """
        x, leading, forced = self._as_rows(features), features.shape[:-1], None
        if target is not None:
            if leading not in (target.shape, target.shape[:-1]):
                raise ValueError(
                    f"target must have the features' leading dimensions {list(leading)}, and at "
                    f"most one more; got {list(target.shape)}"
                )
            labels = class_indices(target.to(x.device), self.num_classes, PADDING)
            if columns := target.shape[len(leading) :].numel():
                forced = labels.reshape(len(x), columns).contiguous()
        active = self._active_logits(x, forced)
        return ActiveLogits(*(tensor.view(*leading, tensor.size(1)) for tensor in active))

    def _all_logits(self, x: Tensor) -> Tensor:
        """Of what `_as_rows` gave."""
        return self.product.dense(x, self.weight.flatten(1), self.bias)

    def _active_logits(
        self, x: Tensor, forced: Tensor | None, may_redraw: bool = False
    ) -> ActiveLogits:
        self.dense_warning.note_call()
        if self.training and self.hashes:
            return self._training_logits(x, forced, may_redraw)
        self.dense_warning.warn_once(self)
        logits = self._all_logits(x)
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
        """Computes `F.cross_entropy` of the logits, without building them in full.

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

        Returns:
            A scalar, or under `none` each sample's loss as [...].

        Raises:
            ValueError: A shape does not fit, or a label or an option is out of range. On a GPU, a
                bad label is a device-side assertion, as in torch.
            TypeError: Class indices are not integers, or the features have the wrong dtype.
        """
        x, leading = self._as_rows(features), features.shape[:-1]
        self.dense_warning.note_call()
        criterion = CrossEntropy(
            self.num_classes, leading, weight, reduction, label_smoothing, lam, self._total
        )
        hashed = self.training and self.hashes
        if criterion.is_soft(target):
            self._check_takes_soft_targets()
            probabilities = criterion.probabilities(target, mix_target)
            forced = self._forced(Targets([probabilities]), x.shape[:1]) if hashed else None
            active = self._active_logits(x, forced, may_redraw=True)
            loss = criterion.soft_loss(active, probabilities)
        else:
            labels = criterion.labels(target, mix_target, ignore_index)
            if hashed:
                active = self._for_softmax(
                    self._training_logits(x, labels, may_redraw=True), labels
                )
                nll = criterion.estimated_nll(active, labels, bool(self._settings.num_sampled))
            else:
                sums = SoftmaxSums(self.num_classes, weight)
                reduced = self._reduce_classes(x, labels, self._softmax_reduction(sums))
                nll = sums.nll(reduced[:, : 2 + labels.size(1)])
            loss = criterion.hard_loss(*nll, labels)
        return _in_loss_dtype(loss, x)

    @torch.compiler.disable
    def multilabel_loss(
        self,
        features: Tensor,
        labels: Tensor,
        *,
        reduction: str = "mean",
        pos_weight: Tensor | float | None = None,
    ) -> Tensor:
        """Computes `F.binary_cross_entropy_with_logits` over all classes, from lists of labels.

        When hashed, every label is active, and the loss and its gradients are estimated without
        bias, unless `num_sampled` is 0.

        Args:
            features: [..., in_features].
            labels: Each sample's classes as [..., n], padded with -100. A sample may have none,
                and a repeated class counts once.
            reduction: `mean` is over the samples and all classes, and so is `sum`. `none` sums
                over the classes alone.
            pos_weight: Of a label's term: one number, or one for each class.

        Returns:
            A scalar, or under `none` each sample's loss as [...].

        Raises:
            ValueError: A shape does not fit, or a label or an option is out of range.
            TypeError: `labels` is not an integer tensor, or the features have the wrong dtype.
        """
        x = self._as_rows(features)
        self.dense_warning.note_call()
        criterion = BinaryCrossEntropy(
            self.num_classes, features.shape[:-1], reduction, pos_weight, self._total
        )
        lists = criterion.labels(labels, x.device)
        if self.training and self.hashes:
            losses = criterion.estimate(self._training_logits(x, lists, may_redraw=True), lists)
        else:
            losses = self._reduce_classes(x, lists, criterion)[:, 0]
        return _in_loss_dtype(criterion.reduce(losses), x)

    def _total(self, value: Tensor) -> Tensor:
        """A sharded head sums it over the processes."""
        return value

    def _reduce_classes(self, x: Tensor, labels: Tensor, reduction: ClassReduction) -> Tensor:
        """An exact loss's sums over all classes."""
        self.dense_warning.warn_once(self)
        return reduce_classes(x, self.weight.flatten(1), self.bias, labels, reduction, self.product)

    # A head with a margin overrides these two.

    def _for_softmax(self, active: ActiveLogits, labels: Tensor) -> ActiveLogits:
        """The active logits as a softmax with these labels takes them."""
        return active

    def _softmax_reduction(self, sums: ClassReduction) -> ClassReduction:
        """The same for an exact loss."""
        return sums

    def _check_takes_soft_targets(self) -> None:
        if self.has_margin:
            raise ValueError(
                "a margin needs class indices, and these targets are probabilities; give mixup's "
                "two labels, or set arc_margin and cos_margin to 0"
            )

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
        """Finds the highest logits, without building them in full. At least `k` classes are active.

        Args:
            features: [..., in_features].
            k: How many classes to return.
            exclude: Classes never to return: indices [..., n], padded with -100 or -1, or a bool
                mask [..., num_classes]. Without the leading dimensions, it holds for all samples.
            allow: The only classes to return, in the same forms.
            exact: Whether to rank by all logits, and not hash.

        Returns:
            The logits and their distinct classes, best first, as [..., k] each. Where fewer than
                `k` classes are permitted, the last places have the value -inf and the class -1.

        Raises:
            ValueError: A shape does not fit, or `k` or a listed class is out of range.
            TypeError: `exclude` or `allow` is neither an integer nor a bool tensor, or the features
                have the wrong dtype.
        """
        x, k = self._as_rows(features), check_int("k", k, 1, self.num_classes)
        if allow is None and exclude is None:
            values, classes = self._search(x, k, None, exact)
        else:
            restriction = Restriction(allow, exclude, features, self.num_classes)
            values, classes = self._search(x, k, restriction, exact)
            classes = classes.masked_fill(values.isneginf(), -1)
        if values.dtype != (dtype := self._logits_dtype()):
            values = values.to(dtype)
        shape = (*features.shape[:-1], k)
        return (values, classes) if x is features else (values.view(shape), classes.view(shape))

    def _search(
        self, x: Tensor, k: int, restriction: Restriction | None, exact: bool
    ) -> tuple[Tensor, Tensor]:
        find_index = partial(self._search_index, exact)
        search = Search(self.weight.flatten(1), self.bias, self.product, find_index)
        return search.restricted_topk(x, k, restriction) if restriction else search.topk(x, k)

    def channels_last(self, x: Tensor) -> Tensor:
        """`forward`'s input or output, with the features or classes as its last dimension."""
        return x

    def _check_features(self, x: Tensor) -> None:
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

    def _as_rows(self, features: Tensor) -> Tensor:
        """Checks the features, and flattens them to [rows, in_features]."""
        self._check_features(features)
        return features if features.dim() == 2 else features.reshape(-1, features.size(-1))

    def _logits_dtype(self) -> torch.dtype:
        """What `F.linear` would give, under autocast too."""
        weight = self.weight
        device, dtype = weight.device.type, weight.dtype
        casts = torch.is_autocast_enabled(device) and dtype != torch.float64
        return torch.get_autocast_dtype(device) if casts else dtype

    def _detached_parameters(self) -> tuple[Tensor, Tensor | None]:
        """The weight as [classes, width], and the bias."""
        bias = self.bias
        return self.weight.detach().flatten(1), None if bias is None else bias.detach()

    def _active_count(self, at_least: int) -> int:
        return self._settings.active_count(at_least, self.num_classes)

    def _search_index(self, exact: bool = False) -> SearchIndex | None:
        """None where inference has to be exact."""
        if exact or not self.hashes or self._settings.exact_inference:
            return None
        parameters = self._detached_parameters()
        index = self.indexes.for_search(self._settings, *parameters, self.samples_seen)
        return None if index.bias_dominates(*parameters) else index

    def _forced(self, targets: Targets, leading: torch.Size) -> Tensor:
        if targets.is_soft:
            self._check_takes_soft_targets()
        return targets.forced(leading, self.num_classes, self._active_count(1), self.weight.device)

    def index_state(self) -> dict[str, Any] | None:
        """The stale codes that the next training step would use, for a checkpoint."""
        if not (index := self.indexes.training):
            return None
        return {"settings": self.settings, "index": index.state_dict(self.weight)}

    def load_index_state(self, state: dict[str, Any] | None) -> None:
        """Takes what `index_state` gave. Under other settings, the next step hashes afresh."""
        if state and state["settings"] == self.settings:
            index = self.indexes.for_training(self._settings, *self._detached_parameters())
            index.load_state_dict(state["index"], self.weight)

    def _draw(self, x: Tensor, count: int, forced: Tensor | None) -> tuple[Tensor, Tensor]:
        """A training step's active classes and their log weights, as [rows, count] each."""
        if not len(x):
            return x.new_empty(0, count, dtype=torch.int64), x.new_empty(0, count).float()
        parameters = self._detached_parameters()
        index = self.indexes.for_training(self._settings, *parameters)
        index.begin_step(x, *parameters)
        return index.draw(x, count, forced, self.samples_seen)

    def _training_count(self, forced: int, classes: int) -> int:
        """How many of so many classes are active. However many are forced, draws have room."""
        settings = self._settings
        unforced = max(min(settings.num_sampled or 0, settings.active_count(1, classes) // 2), 1)
        return settings.active_count(unforced + forced, classes)

    def _training_logits(
        self, x: Tensor, forced: Tensor | None, may_redraw: bool = False
    ) -> ActiveLogits:
        """Draws the active classes and computes their logits.

        When activation checkpointing repeats a call, it gets the first call's classes. If those
        are lost, that is an error unless `may_redraw`: the caller's result then means the same
        whichever classes are active.
        """
        count = self._training_count(0 if forced is None else forced.size(1), len(self.weight))
        recomputing = is_recomputing()
        replayed = self._replay.find(x, count, required=not may_redraw) if recomputing else None
        classes, log_weights = replayed or self._draw(x, count, forced)
        optimizer = self._optimizer and self._optimizer()
        read_error = optimizer.grad_read_error if optimizer and not self.partition else ""
        logits = self.product.sparse(
            x, self.weight, self.bias, classes, bool(optimizer), read_error
        )
        if not replayed:
            self.samples_seen += len(x)
            self._replay.record(x, logits, classes, log_weights)
        if len(x) and not recomputing:
            for hook in self._step_hooks.values():
                hook(self, x.detach(), ActiveLogits(logits.detach(), classes, log_weights))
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
            if self._should_hash(self.channels_last(input)):
                return self._hashed_forward(self.channels_last(input)).movedim(-1, -3)
        return F.conv2d(input, self.weight, self.bias)

    def channels_last(self, x: Tensor) -> Tensor:
        return x.movedim(-3, -1)

    @classmethod
    def from_linear(cls, linear: Any, **settings: Any) -> WTAHashHead:
        head = super().from_linear(linear, **settings)
        head.__dict__.update(in_channels=head.in_features, out_channels=head.out_features)
        return head

    def to_linear(self) -> nn.Module:
        conv = nn.Conv2d(self.in_features, self.num_classes, 1, device="meta")
        return _share_parameters(conv, self)


def _in_loss_dtype(loss: Tensor, x: Tensor) -> Tensor:
    """As torch's losses: the features' type, but at least float32 under autocast."""
    return loss if torch.is_autocast_enabled(x.device.type) else loss.to(x.dtype)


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
