"""The logits of a sample's active classes, and sums over all classes that follow from them."""

from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from lit_shift.wta.losses.labels import PADDING, class_indices, positions_among

if TYPE_CHECKING:
    from lit_shift.wta.head import WTAHashHead

NOT_COUNTED = -200.0  # the log weight of a class's second column, whose exponential is 0


class ActiveLogits(NamedTuple):
    """What `WTAHashHead.active_logits` returns. Each is [..., the number of active classes].

    For any function f, `(log_weights.exp() * f(logits)).sum(-1)` is an unbiased estimate of its sum
    over all classes. So the softmax's normaliser is `(logits + log_weights).logsumexp(-1)`.
    """

    logits: Tensor  # exact, and differentiable
    classes: Tensor  # distinct, in rising order
    log_weights: Tensor  # importance weights: -log(probability of being active), 0 if certain


class Choice(NamedTuple):
    """A step's active classes. The first two have a single row where all samples share it."""

    drawn: Tensor  # in rising order
    log_weights: Tensor
    own: Tensor | None = None  # [rows, 1]: the class of one more column, the last


class Active(NamedTuple):
    """A `Choice` with its logits, [rows, columns], as the head's own losses take it."""

    logits: Tensor
    drawn: Tensor
    log_weights: Tensor
    own: Tensor | None = None

    @property
    def classes(self) -> Tensor:
        if self.own is None:
            return self.drawn
        return torch.cat([self.drawn.expand(len(self.own), -1), self.own], 1)

    def positions(self, labels: Tensor) -> Tensor:
        """The column in which each of [rows, n] labels counts, or -1."""
        found = positions_among(self.drawn, labels)
        return found if self.own is None else found.where(labels != self.own, self.drawn.size(1))


def at_classes(values: Tensor, classes: Tensor) -> Tensor:
    """Of `values`, [rows, all classes], those at the active classes."""
    return values.gather(1, classes.expand(len(values), -1))


def all_active(logits: Tensor) -> Active:
    classes = torch.arange(logits.size(1), device=logits.device).expand_as(logits)
    zero = logits.new_zeros((), dtype=torch.promote_types(logits.dtype, torch.float32))
    return Active(logits, classes, zero.expand_as(logits))


def estimate_mean(
    values: Tensor, log_weights: Tensor, classes: int, has_draws: bool, *weights: Tensor
) -> Tensor:
    """Estimates the mean over all classes. Without draws, it is that of the active ones.

    `weights` are those of the active classes, and their mean over all.
    """
    own, mean = weights or (values.new_ones(()),) * 2
    if not has_draws:
        return (values * own).mean(1)
    return estimate_dot(values, own / classes, mean, log_weights)


def estimate_dot(
    values: Tensor, coefficients: Tensor, total: Tensor, log_weights: Tensor
) -> Tensor:
    """Estimates the sum over all classes of `coefficients * values`, from the active ones.

    `total` is the coefficients' true sum. What the estimate of it lacks goes to the drawn classes,
    so that adding a constant to the values adds just `total` times as much.
    """
    weighted = coefficients * log_weights.exp()
    missing = total - weighted.sum(1)
    stood_for = log_weights.expm1().clamp(min=1e-20)  # even, if none was drawn
    shares = stood_for / stood_for.sum(1, keepdim=True)
    return (values * (weighted + missing[:, None] * shares)).sum(1)


@torch.compiler.disable
def active_logits(
    head: "WTAHashHead", features: Tensor, target: Tensor | None = None
) -> ActiveLogits:
    """Computes the exact logits of each sample's active classes, from which to write a loss.

    In eval mode, and in a head too small to hash, every class is active.

    A softmax's log-normaliser, which a z-loss needs, is `(logits + log_weights).logsumexp(-1)`.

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
    x, leading, forced = head.as_rows(features), features.shape[:-1], None
    if target is not None:
        if leading not in (target.shape, target.shape[:-1]):
            raise ValueError(
                f"target must have the features' leading dimensions {list(leading)}, and at "
                f"most one more; got {list(target.shape)}"
            )
        labels = class_indices(target.to(x.device), head.num_classes, PADDING)
        if columns := target.shape[len(leading) :].numel():
            forced = labels.reshape(len(x), columns).contiguous()
    if head.training and head.hashes:
        active = head.layer.active(head.selector, x, forced, is_own=True)
    else:
        active = all_active(head.layer.dense(x))
    return ActiveLogits(*(tensor.view(*leading, tensor.size(1)) for tensor in active[:3]))
