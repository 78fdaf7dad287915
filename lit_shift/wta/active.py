"""The logits of a sample's active classes, and sums over all classes that follow from them."""

from typing import NamedTuple

from torch import Tensor

from lit_shift.functional.full_logits import tail_shares


class ActiveLogits(NamedTuple):
    """What `WTAHashHead.active_logits` returns. Each is [..., the number of active classes].

    For any function f, `(log_weights.exp() * f(logits)).sum(-1)` is an unbiased estimate of its sum
    over all classes. So the softmax's normaliser is `(logits + log_weights).logsumexp(-1)`.
    """

    logits: Tensor  # exact, and differentiable
    classes: Tensor  # distinct, in rising order
    log_weights: Tensor  # importance weights: -log(probability of being active), 0 if certain


def estimate_dot(
    values: Tensor, coefficients: Tensor, total: Tensor, log_weights: Tensor
) -> Tensor:
    """Estimates the sum over all classes of `coefficients * values`, from the active ones.

    `total` is the coefficients' true sum. What the estimate of it lacks goes to the drawn classes,
    so that adding a constant to the values adds just `total` times as much.
    """
    weighted = coefficients * log_weights.exp()
    missing = total - weighted.sum(1)
    shares = tail_shares(log_weights.expm1())
    return (values * (weighted + missing[:, None] * shares)).sum(1)
