"""SGD that touches only the rows of a head that a batch chose."""

from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim.sgd import sgd

from lit_shift.functional.row_grad import Factors
from lit_shift.functional.sparse_sgd import SgdOptions, SgdState, sparse_sgd
from lit_shift.wta.optim.base import HashedOptimizer, check_not_negative

# On a GPU, `foreach` gives a head's long bias few blocks. It pays only for this many tensors.
MIN_FOREACH_TENSORS = 5


def _options(group: dict[str, Any]) -> SgdOptions:
    if group["dampening"] or group.get("maximize"):
        raise ValueError("HashedSGD has neither dampening nor maximize")
    return SgdOptions(float(group["lr"]), *(group[name] for name in SgdOptions._fields[1:]))


class HashedSGD(HashedOptimizer):
    """`torch.optim.SGD`, but a head's weight rows are updated, and rehashed, only when touched.

    A row is touched when a sample of the step gives it a gradient. Until then, it stands still.
    Then it first takes the steps that it skipped, with their momentum and weight decay, at today's
    rate. So SGD's settings carry over. Biases, tied weights and all other parameters get ordinary
    SGD. The state dict is SGD's, with a head's `step` and each row's `last_steps`, and either
    optimizer loads the other's.

    Until `step`, a head's `weight.grad` holds the gradient's small factors. `clip_grad_norm_` and
    `GradScaler` work on those. Whatever else reads it gets the dense gradient, at the dense price.
    With a `process_group`, reading it is an error, so clip with `max_grad_norm`. Give the optimizer
    the very module that DDP wraps; `params=head.parameters()` then updates only the head.

    Args:
        model: Searched for heads.
        lr: The learning rate.
        momentum: The momentum factor.
        weight_decay: The L2 penalty.
        nesterov: Whether to use Nesterov momentum.
        params: Parameters or parameter groups; by default all of the model's.
        max_grad_norm: Clips the norm of all gradients together, without making the heads' dense.
        process_group: For data parallelism. The processes then exchange features and classes in
            place of the heads' dense gradients. Make the optimizer before wrapping `model` in DDP.

    Raises:
        TypeError: `model` is not a module.
        ValueError: A number is negative, `nesterov` has no momentum, or there is a `process_group`
            and `model` is already wrapped in DDP.
    """

    def __init__(
        self,
        model: nn.Module,
        lr: float = 1e-3,
        momentum: float = 0.0,
        weight_decay: float = 0.0,
        nesterov: bool = False,
        *,
        params: Iterable[Tensor] | Iterable[dict[str, Any]] | None = None,
        max_grad_norm: float | None = None,
        process_group: "dist.ProcessGroup | None" = None,
    ) -> None:
        numbers = {"lr": lr, "momentum": momentum, "weight_decay": weight_decay}
        check_not_negative(numbers)
        if nesterov and not momentum:
            raise ValueError("nesterov needs a momentum above 0")
        defaults = {**numbers, "nesterov": nesterov, "dampening": 0}
        super().__init__(model, defaults, params, max_grad_norm, process_group)

    def _update_rows(
        self, weight: Tensor, grad: Tensor | Factors, group: dict[str, Any], dirty: Tensor
    ) -> None:
        options, momentum_buffer = _options(group), None
        if options.momentum:
            state = self.state[weight]
            if state.get("momentum_buffer") is None:
                state["momentum_buffer"] = torch.zeros_like(weight)
            momentum_buffer = state["momentum_buffer"].flatten(1)
        row_state = SgdState(momentum_buffer, *self._count_step(weight))
        sparse_sgd(grad, options, weight.detach().flatten(1), row_state, dirty)

    def _update_dense(self, grads: dict[Tensor, Any], group: dict[str, Any]) -> None:
        options = _options(group)
        buffers = [
            self.state[p].get("momentum_buffer") if options.momentum else None for p in grads
        ]
        sparse = any(grad.is_sparse for grad in grads.values())
        kwargs: dict[str, Any] = {"dampening": 0, "maximize": False, **options._asdict()}
        kwargs["foreach"] = False if len(grads) < MIN_FOREACH_TENSORS else None
        sgd(list(grads), list(grads.values()), buffers, sparse, **kwargs)
        if options.momentum:
            for parameter, buffer in zip(grads, buffers, strict=True):
                self.state[parameter]["momentum_buffer"] = buffer
