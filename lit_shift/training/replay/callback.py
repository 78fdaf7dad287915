"""When a step is captured, tried, replayed, or left to Lightning."""

import warnings
from collections.abc import Sequence
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.utilities import rank_zero_info
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from lit_shift.native.loaders import setting
from lit_shift.training.replay import graph
from lit_shift.training.replay.assumptions import Assumptions
from lit_shift.training.replay.obstacles import obstacles
from lit_shift.training.replay.step import CapturedStep, Outputs, Trial
from lit_shift.training.trainers import callback_of

PATIENCE = 3  # batches of one form in a row
WORTHWHILE = 100  # replays. After a graph that had fewer, the next waits twice as long


def is_wanted(trainer: Trainer) -> bool:
    is_on = setting("LIT_SHIFT_CUDA_GRAPH", ("auto", "off"), default="auto") == "auto"
    return is_on and trainer.strategy.root_device.type == graph.DEVICE


def _form(batch: Any) -> list[Any] | None:
    """A graph serves batches of one form."""
    if not isinstance(batch, list | tuple) or len(batch) < 2:
        return None
    if any(
        type(t) is not Tensor or t.requires_grad or t.device.type != graph.DEVICE for t in batch[:2]
    ):
        return None
    return [(part.shape, part.stride(), part.dtype) for part in batch[:2]]


class StepReplay(Callback):
    """Lightning takes the first steps, of which the last three prepare the graph.

    One shows that a step leaves the `Assumptions` alone. Before the next, the graph is captured.
    The third, with another batch and rate, is first replayed, undone, and then compared. So no
    weight ever depends on a graph that has not agreed with an eager step.

    Attributes:
        replays: The steps of this run that a graph has taken.
    """

    def __init__(self) -> None:
        self.assumptions: Assumptions | None = None
        self.captured: CapturedStep | None = None
        self.hook: RemovableHandle | None = None
        self.trial: Trial | None = None
        self.faults: list[str] = []  # of the trial
        self.last_form: list[Any] | None = None  # of the eager steps that `streak` counts
        self.captured_form: list[Any] | None = None
        self.said: set[str] = set()
        self.is_on = self.is_trusted = self.has_replayed = False
        self.patience, self.streak, self.replays, self.earlier_replays = PATIENCE, 0, 0, 0

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.is_on, self.patience, self.replays, self.earlier_replays = True, PATIENCE, 0, 0

    @torch.compiler.disable
    def step(self, module: Any, batch: Any) -> Outputs | None:
        """The whole step, with a loss that leads to no parameter; or None, and nothing changed."""
        self.has_replayed = False
        if not self.is_on or not (form := _form(batch)):
            return None
        if self.assumptions and not self.assumptions.hold():
            self._start_over()
        if self.captured and form == self.captured_form and self.is_trusted:
            self.has_replayed, self.streak, self.replays = True, 0, self.replays + 1
            outputs = self.captured.replay(batch)
            outputs.loss.requires_grad_()
            return outputs
        try:
            self._prepare(module, batch, form)
        except Exception as error:  # an eager step raises it again, if it is not the graph's
            self._give_up(f"{type(error).__name__}: {error}".partition("\n")[0])
        return None

    def _prepare(self, module: Any, batch: Sequence[Tensor], form: list[Any]) -> None:
        self.streak = self.streak + 1 if form == self.last_form else 1
        self.last_form = form
        if self.captured and form == self.captured_form:
            self.trial = self.captured.trial(batch)
        elif self.streak < self.patience:
            return
        elif self.captured:  # the batches have another form now
            self._start_over()
        elif self.assumptions:
            self.captured = CapturedStep(module, batch, self.assumptions.tensors)
            self.captured_form = form
            self.hook = self.assumptions.optimizer.register_step_post_hook(self._after_update)
            self.hook.hooks_dict_ref().move_to_end(self.hook.id, last=False)  # before the user's
        elif reason := next(obstacles(module), None):
            self._say(f"taking steps without a CUDA graph, since {reason}")
            self._start_over()
        else:
            self.assumptions = Assumptions(module)

    def _after_update(self, *_: Any) -> None:
        if self.trial:
            self.faults = self.trial.differences()
        elif self.captured and self.has_replayed:
            self.captured.show_gradients()

    def on_train_batch_end(self, trainer: Trainer, pl_module: Any, outputs: Any, *_: Any) -> None:
        trial, self.trial = self.trial, None
        if not trial:
            return
        if faults := self.faults + ["loss"] * (not trial.has_loss(outputs["loss"])):
            self._give_up(f"a replayed step and an eager one differ in {', '.join(faults)}")
        else:
            self.is_trusted = True
            self._say("replaying the training step as a CUDA graph")

    def _say(self, line: str) -> None:
        if line not in self.said:
            self.said.add(line)
            rank_zero_info(f"lit_shift: {line}")

    def _give_up(self, cause: str) -> None:
        self._drop()
        self.is_on = False
        warnings.warn(
            f"the training step cannot be replayed as a CUDA graph ({cause}). The run has lost "
            "nothing, and goes on without one; LIT_SHIFT_CUDA_GRAPH=off skips the attempt.",
            RuntimeWarning,
            stacklevel=1,
        )

    def _start_over(self) -> None:
        has_paid = self.replays - self.earlier_replays >= WORTHWHILE
        self.patience = PATIENCE if has_paid else 2 * self.patience
        self.earlier_replays = self.replays
        device = self.captured and self.captured.device
        self._drop()
        if device:
            graph.free_memory(device)

    def _drop(self) -> None:
        if self.hook:
            self.hook.remove()
        self.assumptions = self.captured = self.hook = self.trial = None
        self.is_trusted = self.has_replayed = False
        self.streak = 0

    def on_train_end(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        self._drop()
        self.is_on = False

    on_exception = on_train_end


def has_replayed(trainer: Trainer) -> bool:
    """Whether a graph has taken the present step."""
    replay = callback_of(trainer, StepReplay)
    return bool(replay and replay.has_replayed)
