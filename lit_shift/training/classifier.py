"""A LightningModule for any timm model."""

import inspect
import os
from typing import Any, Literal

import torch
from lightning.pytorch import Callback, LightningModule
from lightning.pytorch.utilities.data import extract_batch_size
from lightning.pytorch.utilities.model_helpers import is_overridden
from lightning.pytorch.utilities.types import OptimizerLRScheduler
from torch import Tensor, nn

from lit_shift.storage import architecture
from lit_shift.storage.checkpoint import peek_architecture
from lit_shift.training import checkpoints, optimizers, settings, sharding
from lit_shift.training.callbacks.averaging import MovingAverage
from lit_shift.training.callbacks.defaults import callbacks_for, keep_defaults
from lit_shift.training.callbacks.sample_grid import SampleGrid
from lit_shift.training.lineage import Lineage
from lit_shift.training.mixing import Mixing
from lit_shift.training.objectives import objective_of
from lit_shift.training.replay.callback import StepReplay, has_replayed
from lit_shift.training.schedules import Schedule, ScheduledRate
from lit_shift.training.scores import Scores
from lit_shift.training.trainers import callback_of, trainer_of
from lit_shift.training.workarounds import private
from lit_shift.training.workarounds.logging import log_for_step
from lit_shift.wta.optim.base import sparse_heads
from lit_shift.wta.parallel.ddp import withhold_from_ddp
from lit_shift.wta.settings import check_bool


class Classifier(LightningModule):
    """Trains a timm model with cross-entropy on batches of (images, labels).

    On a `FeatureDataModule` whose rows have several labels, it is each tag's binary cross-entropy.

    Args:
        name: The timm model.
        num_classes: Its outputs; by default the model's own number.
        model_kwargs: More arguments for `timm.create_model`, as plain values.
        lr: The base learning rate.
        momentum: For the optimizers that have one.
        weight_decay: Under `sgd` on every parameter, and otherwise not on biases and norms.
        label_smoothing: Of the training loss.
        schedule: `steps` multiplies the rate by each of `factors` at its milestone, and is constant
            without any; `epochs` does the same by epochs. `cosine` and `linear` fall to zero.
        milestones: Optimizer steps or epochs, counted from zero.
        factors: One for each milestone.
        warmup_steps: The rate rises linearly over this many optimizer steps, or over a tenth of the
            run if that is less.
        head: Settings for a `WTAHashHead` in place of the classifier; `{}` takes its defaults, and
            `cosine: true` makes it a `CosineHashHead`. `shard: true` shares its classes out among
            the processes. `sgd` and `momentum` are then `HashedSGD`, and `adamw` is `HashedAdamW`.
        optimizer: `sgd`, `grouped_muon`, or any of timm's by name, such as `adamw` or `muon`.
        mixup_alpha: Above 0, training batches get mixup, with a share from Beta(alpha, alpha).
        cutmix_alpha: The same for CutMix. With both, each batch gets one of them.
        ema_decay: Above 0, such as 0.999, a moving average of the weights is kept. Validation and
            checkpoints take it, and the model holds it after training.
        freeze_backbone: Whether only the classifier is trained. Batch-norm keeps its statistics.
        initial_checkpoint: An earlier run's checkpoint, whose architecture, weights and
            preprocessing start this one, in place of `name`. The classes may differ: one of the
            same name keeps its row of the classifier.

    Raises:
        ValueError: An option is out of its range, timm has no such model or optimizer, or the
            classifier cannot be swapped. When a run starts: the data's classes do not fit the
            model.
    """

    def __init__(
        self,
        name: str = "addressnet_20",
        num_classes: int | None = None,
        model_kwargs: dict[str, Any] | None = None,
        lr: float = 0.1,
        momentum: float = 0.9,
        weight_decay: float = 5e-4,
        label_smoothing: float = 0.0,
        schedule: Literal["steps", "epochs", "cosine", "linear"] = "steps",
        milestones: list[int] | None = None,
        factors: list[float] | None = None,
        warmup_steps: int = 0,
        head: dict[str, Any] | None = None,
        optimizer: str = "sgd",
        mixup_alpha: float = 0.0,
        cutmix_alpha: float = 0.0,
        ema_decay: float = 0.0,
        freeze_backbone: bool = False,
        initial_checkpoint: str | os.PathLike | None = None,
    ) -> None:
        super().__init__()
        self.save_hyperparameters()
        plain = self.hparams
        settings.keep_plain(plain, required=inspect.signature(Classifier).parameters)
        # These go by the arguments: `hparams` would have a subclass's own of the same names.
        alphas = {"mixup_alpha": mixup_alpha, "cutmix_alpha": cutmix_alpha}
        is_frozen = check_bool("freeze_backbone", freeze_backbone)
        settings.check_ranges(plain, num_classes, ema_decay, **alphas)
        optimizers.check_name(optimizer, sharding.is_asked(plain))
        self.schedule = Schedule(
            schedule, plain["milestones"] or [], plain["factors"] or [], plain["warmup_steps"]
        )
        self._mixing, self._average = Mixing(**alphas), MovingAverage(ema_decay)
        self._has_forward = type(self).forward is not Classifier.forward
        self._lineage = Lineage(is_frozen, self._has_forward)
        self.model = self._lineage.create(
            self, initial_checkpoint, label_smoothing=label_smoothing, **alphas
        )
        self._mixing.check(self.model)
        if sharding.is_asked(plain):
            sharding.check(self.model, plain, ema_decay=ema_decay, **alphas)
        self.scores: Any = nn.ModuleDict({f"{s}_": Scores(s) for s in ("train", "val", "test")})
        private.log_present_hparams(self)

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if cls.configure_callbacks is not Classifier.configure_callbacks:
            keep_defaults(cls)

    def forward(self, images: Tensor) -> Tensor:
        return self.model(images)

    def setup(self, stage: str) -> None:
        self._lineage.meet_data(self, trains=stage == "fit")
        if sharding.is_asked(self.hparams):
            sharding.shard(self)
        if stage == "fit" and optimizers.exchanges_factors(self):
            withhold_from_ddp(self, sparse_heads(self))
        for scores in self.scores.values():
            scores.reset()

    def training_step(self, batch: Any, batch_idx: int) -> Tensor:
        batch = self._lineage.binding.received(self.model, batch, self.trainer)
        batch = self._mixing(batch, self.model)
        replay = callback_of(self.trainer, StepReplay)
        if done := replay and replay.step(self, batch):
            loss = done.loss  # the weights have moved already, and it leads to none of them
            self.scores.train_.log_hits(self, done.hits)
        else:
            loss = self.compute_loss(batch)
        self.scores.train_.log_loss(self, loss, extract_batch_size(batch))
        log_for_step(self, loss, is_replayed=bool(done))
        return loss

    def _is_customised(self) -> bool:
        """Whether it is of a subclass, or a method of this instance has been replaced."""
        replaced = (callable(getattr(Classifier, name, None)) for name in vars(self))
        return type(self) is not Classifier or any(replaced)

    def compute_loss(self, batch: Any) -> Tensor:
        """The training loss, which a subclass may override. Validation keeps the plain one.

        Args:
            batch: Images, and their class indices or probabilities [batch, num_classes]; or
                features, and their tags [batch, n].

        Returns:
            The mean over the batch.
        """
        objective = objective_of(self._lineage.binding.record)
        loss, logits = objective.training_loss(self, batch[0], batch[1])
        if logits is not None and (trainer := trainer_of(self)) and trainer.training:
            self.scores.train_.log_hits(self, objective.hits(logits.detach(), batch[1]))
        return loss

    def validation_step(self, batch: tuple[Tensor, Tensor], batch_idx: int) -> None:
        logits = self._evaluate(self.scores.val_, batch)
        if grid := callback_of(self.trainer, SampleGrid):
            grid.see(self.trainer, batch_idx, batch, logits)

    def test_step(self, batch: tuple[Tensor, Tensor], batch_idx: int) -> None:
        self._evaluate(self.scores.test_, batch)

    def _evaluate(self, scores: Scores, batch: Any) -> Tensor:
        binding = self._lineage.binding
        images, labels = binding.received(self.model, batch, self.trainer)[:2]
        logits, objective = self(images), objective_of(binding.record)
        scores.log_loss(self, objective.loss(logits, labels), len(labels))
        if not labels.is_floating_point() and (classes := binding.record.classes):
            logits = logits[:, : len(classes)]  # an output without a class is never served
        scores.log_hits(self, objective.hits(logits.detach(), labels))
        return logits

    def configure_optimizers(self) -> OptimizerLRScheduler:
        optimizer, spans = optimizers.create(self), self.schedule.spans(self.trainer)
        rate = ScheduledRate(optimizer, self.hparams["lr"], self.schedule, *spans)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": rate, "interval": "step"}}

    def _has_own_optimizer(self) -> bool:
        return is_overridden("configure_optimizers", self, Classifier)

    def configure_gradient_clipping(
        self,
        optimizer: torch.optim.Optimizer,
        gradient_clip_val: float | None = None,
        gradient_clip_algorithm: str | None = None,
    ) -> None:
        if not has_replayed(self.trainer):
            optimizers.clip(self, optimizer, gradient_clip_val, gradient_clip_algorithm)

    def configure_callbacks(self) -> list[Callback]:
        return callbacks_for(self)

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoints.complete(checkpoint, self)

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoints.restore(checkpoint, self)

    @classmethod
    def load_from_checkpoint(cls, checkpoint_path: Any, *args: Any, **kwargs: Any) -> Any:
        """Lightning's, which takes the same arguments. A damaged file is refused.

        The weights, hub or folder that training started from are not needed.
        """
        with architecture.restoring(peek_architecture(checkpoint_path)):
            return super().load_from_checkpoint(checkpoint_path, *args, **kwargs)
