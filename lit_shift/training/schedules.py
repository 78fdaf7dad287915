"""Learning-rate schedules, as a factor on the base rate at each optimizer step."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from lightning.pytorch import Trainer
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from lit_shift._errors import InputError
from lit_shift.training.workarounds import private

KINDS = ("steps", "epochs", "cosine", "linear")
MOST_WARMUP = 0.1  # of the run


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

    def spans(self, trainer: Trainer) -> tuple[float, float]:
        """The steps of the run, or of an epoch for `epochs`; and the most that warm-up may take.

        `max_steps` shortens a schedule that falls to zero, and only pauses the others.
        """
        if self.kind == "steps" and not self.warmup_steps:
            return 0, 0
        if self.falls_to_zero:
            span = run = trainer.estimated_stepping_batches
        else:
            private.set_up_train_loader(trainer)
            span = trainer.num_training_batches / trainer.accumulate_grad_batches
            run = span * epochs if (epochs := trainer.max_epochs or 0) > 0 else math.inf
        if self.kind == "steps":
            return 0, MOST_WARMUP * run
        if not 0 <= span < math.inf:
            raise InputError(
                f"the {self.kind} schedule needs the trainer's max_epochs or max_steps, and a "
                "loader with a length"
            )
        return math.ceil(span), MOST_WARMUP * run

    def factor(self, step: int, span: float, most_warmup: float = math.inf) -> float:
        """At a step, given the two `spans`.

        Steps and epochs count from zero, so a milestone is the first one at its new rate.
        """
        warmup = min((step + 1) / max(min(self.warmup_steps, most_warmup), 1), 1)
        if self.falls_to_zero:
            gone = min(step / max(span, 1), 1)
            return warmup * (
                1 - gone if self.kind == "linear" else (1 + math.cos(math.pi * gone)) / 2
            )
        now = step // span if self.kind == "epochs" else step
        passed = zip(self.milestones, self.factors, strict=True)
        return warmup * math.prod(factor for milestone, factor in passed if now >= milestone)


class ScheduledRate(LRScheduler):
    """Applies a `Schedule`. Its state is the step, and whether the run's length limits its warm-up.

    Resuming loads the optimizer's old settings and then this scheduler, which puts the present
    ones back. So a changed rate, momentum or weight decay is honoured.
    """

    def __init__(
        self, optimizer: Optimizer, lr: float, schedule: Schedule, span: float, most_warmup: float
    ) -> None:
        self.lr, self.schedule, self.span, self.most_warmup = lr, schedule, span, most_warmup
        self.limits_warmup = True
        self.settings = [
            {key: value for key, value in group.items() if key != "params"}
            for group in optimizer.param_groups
        ]
        super().__init__(optimizer)

    def get_lr(self) -> list[Any]:
        most_warmup = self.most_warmup if self.limits_warmup else math.inf
        factor = self.schedule.factor(self.last_epoch, self.span, most_warmup)
        return [base * factor for base in self.base_lrs]

    def state_dict(self) -> dict[str, Any]:
        return {"step": self.last_epoch, "limits_warmup": self.limits_warmup}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.last_epoch = state_dict["step"]
        self.limits_warmup = state_dict.get("limits_warmup", False)  # a run keeps its rates
        self._apply()

    def rebase(self, lr: float) -> None:
        """If `lr` is a new one, it is every group's base rate from this step on."""
        if lr != self.lr:
            self.lr, self.base_lrs = lr, [lr] * len(self.base_lrs)
            self._apply()

    def _apply(self) -> None:
        self._last_lr = self.get_lr()
        groups = zip(self.optimizer.param_groups, self.settings, self._last_lr, strict=True)
        for group, settings, lr in groups:
            group.update(settings, lr=lr)
