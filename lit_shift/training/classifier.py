"""A LightningModule for any timm model."""

import difflib
import math
import os
from typing import Any, Literal

import timm
import timm.optim
import torch
import torch.distributed as dist
import torch.nn.functional as F
from lightning.pytorch import Callback, LightningModule
from lightning.pytorch.strategies import DDPStrategy
from lightning.pytorch.utilities.model_helpers import is_overridden
from lightning.pytorch.utilities.types import OptimizerLRScheduler
from torch import Tensor, nn
from torchmetrics import MeanMetric
from torchmetrics.classification import MulticlassAccuracy

from lit_shift._errors import InputError
from lit_shift.training import checkpoints
from lit_shift.training.sample_grid import log_samples
from lit_shift.training.schedules import Schedule, ScheduledRate
from lit_shift.training.throughput import Throughput
from lit_shift.training.wta_callback import HeadMonitor
from lit_shift.wta import HashedAdamW, HashedSGD, swap_head, targets
from lit_shift.wta.exchange import withhold_from_ddp
from lit_shift.wta.features import features_for
from lit_shift.wta.head import ConvHead, heads_in
from lit_shift.wta.optimizer import HashedOptimizer, sparse_heads


class _Scores(nn.Module):
    """One split's metrics. Each weighs samples equally, whatever the batches and devices."""

    def __init__(self, num_classes: int) -> None:
        super().__init__()
        self.loss = MeanMetric(nan_strategy="disable")
        self.top1, self.top5 = (
            MulticlassAccuracy(num_classes, min(k, num_classes), "micro", validate_args=False)
            for k in (1, 5)
        )

    def update(self, losses: Tensor, logits: Tensor, labels: Tensor) -> None:
        self.loss.update(losses)
        self.top1.update(logits, labels)
        self.top5.update(logits, labels)


class Classifier(LightningModule):
    """Trains a timm model with cross-entropy on batches of (images, labels).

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
        warmup_steps: The rate rises linearly over this many optimizer steps.
        head: Settings for a `WTAHashHead` in place of the classifier; `{}` takes its defaults. The
            optimizers `sgd` and `adamw` are then `HashedSGD` and `HashedAdamW`.
        optimizer: `sgd`, or the name of any other of timm's, such as `adamw` or `muon`.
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
    ) -> None:
        super().__init__()
        self.save_hyperparameters()
        self.hparams.update(checkpoints.primitives(dict(self.hparams)))
        self._hparams_initial = dict(self.hparams)
        settings = self.hparams
        for key in ("lr", "momentum", "weight_decay", "label_smoothing"):
            if not 0 <= settings[key] < math.inf:
                raise InputError(
                    f"{key} must be a number that is not negative, got {settings[key]}"
                )
        if num_classes is not None and num_classes < 2:
            raise InputError(f"num_classes must be at least 2, got {num_classes}")
        self.schedule = Schedule(
            schedule,
            settings["milestones"] or [],
            settings["factors"] or [],
            settings["warmup_steps"],
        )
        if optimizer not in timm.optim.list_optimizers():
            raise InputError(
                f"timm has no optimizer {optimizer!r}; see timm.optim.list_optimizers()"
            )
        if ":" not in name and not timm.is_model(name):  # a colon starts a hub or folder source
            close = ", ".join(difflib.get_close_matches(name, timm.list_models()))
            raise InputError(f"timm has no model {name!r}" + (f"; it has {close}" if close else ""))
        options = {"num_classes": settings["num_classes"], **(settings["model_kwargs"] or {})}
        try:
            model: Any = timm.create_model(name, **options)
        except (OSError, RuntimeError, TypeError, ValueError) as error:
            raise InputError(f"timm cannot create {name}: {error}") from error
        if head is not None:
            swap_head(model, **settings["head"])
        self.model = model
        self.scores = nn.ModuleDict(
            {f"{split}_": _Scores(model.num_classes) for split in ("train", "val", "test")}
        )
        self.data_description = checkpoints.describe_data(None)

    def forward(self, images: Tensor) -> Tensor:
        return self.model(images)

    def setup(self, stage: str) -> None:
        if datamodule := getattr(self.trainer, "datamodule", None):
            self._adopt(checkpoints.describe_data(datamodule), replace=stage == "fit")
        if stage == "fit" and self._exchanges_factors():
            withhold_from_ddp(self, sparse_heads(self))

    def _uses_hashed_optimizer(self) -> bool:
        return self.hparams["head"] is not None and self.hparams["optimizer"] in ("sgd", "adamw")

    def _exchanges_factors(self) -> bool:
        """Our optimizer averages the heads' gradients, unless something may read them before."""
        trainer: Any = self.trainer
        hooked = any(
            is_overridden(hook, owner)
            for hook in ("on_after_backward", "on_before_optimizer_step")
            for owner in (self, *trainer.callbacks)
        )
        return (
            self._uses_hashed_optimizer()
            and not (hooked or is_overridden("configure_optimizers", self, Classifier))
            and isinstance(trainer.strategy, DDPStrategy)
            and getattr(trainer.precision_plugin, "scaler", None) is None
            and trainer.gradient_clip_algorithm != "value"
        )

    def _adopt(self, data: dict[str, Any], replace: bool) -> None:
        """Records the data that the weights belong to, and refuses labels that mean otherwise."""
        known, classes = self.data_description["classes"], data["classes"]
        if classes and len(classes) > self.model.num_classes:
            raise InputError(
                f"the data has {len(classes)} classes and the model {self.model.num_classes} "
                f"outputs; set num_classes to {len(classes)}"
            )
        if known and classes and known != classes and not replace:
            odd = sorted(set(known) ^ set(classes))[:3] or "their order"
            raise InputError(f"the weights were trained on other classes; they differ in {odd}")
        if replace or not known:
            self.data_description = data

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoints.stamp(checkpoint, self.data_description)

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        self._adopt(checkpoints.stamped_data(checkpoint), replace=False)
        checkpoints.with_module_keys(checkpoint)

    def on_train_epoch_start(self) -> None:
        """Dropout follows from the epoch, so a resumed run draws what an unbroken one does."""
        if seed := os.environ.get("PL_GLOBAL_SEED"):
            torch.manual_seed(hash((int(seed), self.current_epoch, self.global_rank)) % 2**32)

    def training_step(self, batch: tuple[Tensor, Tensor], batch_idx: int) -> Tensor:
        self.log("lr", self.trainer.optimizers[0].param_groups[0]["lr"])
        smoothing = self.hparams["label_smoothing"]
        if any(head.hashes for head in heads_in(self).values()):
            loss = self._hashed_step(batch, smoothing)
        else:
            loss = self._score("train", self(batch[0]), batch, smoothing)
        self.log("train/batch_loss", loss, prog_bar=True)
        return loss

    def _hashed_step(self, batch: tuple[Tensor, Tensor], smoothing: float) -> Tensor:
        """Accuracy is not logged: among a few active classes it would be inflated."""
        images, labels = batch
        head, *others = heads_in(self).values()
        options: dict[str, Any] = {"reduction": "none", "label_smoothing": smoothing}
        x = None if others or isinstance(head, ConvHead) else features_for(head, self.model, images)
        if x is not None and x.dim() == 2:
            losses = head.loss(x, labels, **options)
        else:  # the model averages or pools its heads' logits
            with targets(self, labels):
                losses = F.cross_entropy(self(images), labels, **options)
        scores: Any = self.scores["train_"]
        scores.loss.update(losses.detach())
        self.log("train/loss", scores.loss, on_step=False, on_epoch=True)
        return losses.mean()

    def validation_step(self, batch: tuple[Tensor, Tensor], batch_idx: int) -> None:
        logits = self(batch[0])
        self._score("val", logits, batch)
        if batch_idx == 0 and self.trainer.is_global_zero and not self.trainer.sanity_checking:
            log_samples(self.loggers, self.global_step, batch, logits, self.data_description)

    def test_step(self, batch: tuple[Tensor, Tensor], batch_idx: int) -> None:
        self._score("test", self(batch[0]), batch)

    def _score(
        self, split: str, logits: Tensor, batch: tuple[Tensor, Tensor], smoothing: float = 0.0
    ) -> Tensor:
        inputs, labels = batch[0], batch[1]
        exact = logits
        if not self.training and not all(h.evaluates_exactly for h in heads_in(self).values()):
            with targets(self, labels):  # hashed logits rank, but give no loss
                exact = self(inputs)
        losses = F.cross_entropy(exact, labels, reduction="none", label_smoothing=smoothing)
        scores: Any = self.scores[f"{split}_"]
        scores.update(losses.detach(), logits.detach(), labels)
        for name, metric in scores.named_children():
            key = f"{split}/{name}"
            self.log(key, metric, on_step=False, on_epoch=True, prog_bar=key == "val/top1")
        return losses.mean()

    def configure_callbacks(self) -> list[Callback]:
        callbacks = checkpoints.best_and_last(self.trainer)
        present = self.trainer.callbacks  # type: ignore[attr-defined]
        if not any(isinstance(c, Throughput) for c in present):
            callbacks.append(Throughput())
        if self.hparams["head"] is not None and not any(
            isinstance(c, HeadMonitor) for c in present
        ):
            callbacks.append(monitor := HeadMonitor())
            monitor.overrides = {k: v for k, v in self.hparams["head"].items() if k != "path"}
        return callbacks

    def configure_gradient_clipping(
        self,
        optimizer: torch.optim.Optimizer,
        gradient_clip_val: float | None = None,
        gradient_clip_algorithm: str | None = None,
    ) -> None:
        if isinstance(optimizer, HashedOptimizer) and gradient_clip_algorithm != "value":
            optimizer.max_grad_norm = gradient_clip_val
        else:
            self.clip_gradients(optimizer, gradient_clip_val, gradient_clip_algorithm)

    def _schedule_span(self) -> float:
        if self.schedule.kind == "steps":
            return 0
        trainer = self.trainer
        span = trainer.estimated_stepping_batches
        if self.schedule.kind == "epochs":
            trainer.fit_loop.setup_data()
            span = trainer.num_training_batches / trainer.accumulate_grad_batches
        if not 0 <= span < math.inf:
            raise InputError(
                f"the {self.schedule.kind} schedule needs the trainer's max_epochs or max_steps, "
                "and a loader with a length"
            )
        return math.ceil(span)

    def _optimizer(self) -> torch.optim.Optimizer:
        settings = {key: self.hparams[key] for key in ("lr", "momentum", "weight_decay")}
        if self._uses_hashed_optimizer():
            group = dist.group.WORLD if self._exchanges_factors() else None
            if self.hparams["optimizer"] == "sgd":
                return HashedSGD(self, **settings, process_group=group)
            # timm's groups spare biases and norms the decay, as they do without a head.
            dense = timm.optim.create_optimizer_v2(self.model, "adamw", **settings)
            return HashedAdamW(self, params=dense.param_groups, process_group=group)
        if self.hparams["optimizer"] == "sgd":
            # Lightning cannot clip a fused optimizer's gradients under mixed precision.
            fused = self.device.type in ("cpu", "cuda") and not self.trainer.gradient_clip_val
            return torch.optim.SGD(self.parameters(), **settings, fused=fused or None)
        return timm.optim.create_optimizer_v2(self.model, self.hparams["optimizer"], **settings)

    def configure_optimizers(self) -> OptimizerLRScheduler:
        optimizer = self._optimizer()
        scheduler = ScheduledRate(optimizer, self.schedule, self._schedule_span())
        return {
            "optimizer": optimizer,
            "lr_scheduler": {"scheduler": scheduler, "interval": "step"},
        }
