"""Learning-rate schedules, as a factor on the base rate at each optimizer step."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from lit_shift._errors import InputError

KINDS = ("steps", "epochs", "cosine", "linear")


@dataclass(frozen=True)
class Schedule:
    kind: str
    milestones: Sequence[int]
    factors: Sequence[float]
    warmup_steps: int

    def __post_init__(self) -> None:
        if self.kind not in KINDS:
            raise InputError(f"schedule must be one of {', '.join(KINDS)}; got {self.kind!r}")
        if len(self.milestones) != len(self.factors):
            raise InputError(
                f"milestones ({len(self.milestones)}) and factors ({len(self.factors)}) must be "
                "equally many"
            )
        if min(*self.milestones, *self.factors, self.warmup_steps, 0) < 0:
            raise InputError("milestones, factors and warmup_steps cannot be negative")
        if self.falls_to_zero and self.milestones:
            raise InputError(
                f"the {self.kind} schedule takes no milestones; set them and factors to []"
            )

    @property
    def falls_to_zero(self) -> bool:
        return self.kind in ("cosine", "linear")

    def factor(self, step: int, span: float) -> float:
        """`span` is the steps of the run, or of an epoch for `epochs`.

        Steps and epochs count from zero, so a milestone is the first one at its new rate.
        """
        warmup = min((step + 1) / max(self.warmup_steps, 1), 1)
        if self.falls_to_zero:
            gone = min(step / max(span, 1), 1)
            return warmup * (
                1 - gone if self.kind == "linear" else (1 + math.cos(math.pi * gone)) / 2
            )
        now = step // span if self.kind == "epochs" else step
        passed = zip(self.milestones, self.factors, strict=True)
        return warmup * math.prod(factor for milestone, factor in passed if now >= milestone)


class ScheduledRate(LRScheduler):
    """Applies a `Schedule`. Its only state is the step.

    Resuming loads the optimizer's old settings and then this scheduler, which puts the present
    ones back. So a changed rate, momentum or weight decay is honoured.
    """

    def __init__(self, optimizer: Optimizer, schedule: Schedule, span: float) -> None:
        self.schedule, self.span = schedule, span
        self.settings = [
            {key: value for key, value in group.items() if key != "params"}
            for group in optimizer.param_groups
        ]
        super().__init__(optimizer)

    def get_lr(self) -> list[Any]:
        factor = self.schedule.factor(self.last_epoch, self.span)
        return [base * factor for base in self.base_lrs]

    def state_dict(self) -> dict[str, Any]:
        return {"step": self.last_epoch}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.last_epoch = state_dict["step"]
        self._apply()

    def rebase(self, lr: float) -> None:
        """Makes `lr` every group's base rate, from this step on."""
        self.base_lrs = [lr] * len(self.base_lrs)
        self._apply()

    def _apply(self) -> None:
        self._last_lr = self.get_lr()
        groups = zip(self.optimizer.param_groups, self.settings, self._last_lr, strict=True)
        for group, settings, lr in groups:
            group.update(settings, lr=lr)
