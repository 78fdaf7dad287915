"""A LightningModule for any timm model."""

import inspect
import math
import os
from typing import Any, Literal

import timm
import timm.optim
import torch
import torch.distributed as dist
from lightning.pytorch import Callback, LightningModule
from lightning.pytorch.strategies import DDPStrategy
from lightning.pytorch.utilities.data import extract_batch_size
from lightning.pytorch.utilities.model_helpers import is_overridden
from lightning.pytorch.utilities.types import OptimizerLRScheduler
from torch import Tensor, nn

from lit_shift._errors import InputError
from lit_shift._torch_private import metadata_of
from lit_shift.storage import architecture
from lit_shift.storage import checkpoint as stored
from lit_shift.training import checkpoints, data_binding, final_weights, muon, sharding, transfer
from lit_shift.training.averaging import MovingAverage
from lit_shift.training.device import LOSS, DeviceBatches, LossInBar
from lit_shift.training.hashed_optimizers import HASHED
from lit_shift.training.mixing import Mixing
from lit_shift.training.objectives import TagStart, classes_of, objective_of
from lit_shift.training.own_forward import ForwardCheck
from lit_shift.training.regrouping import regroup
from lit_shift.training.safeguards import safeguards
from lit_shift.training.sample_grid import SampleGrid
from lit_shift.training.schedules import Schedule, ScheduledRate
from lit_shift.training.scores import Scores, log_for_epoch
from lit_shift.training.throughput import Throughput
from lit_shift.training.wta_callback import HeadMonitor
from lit_shift.wta import HashedSGD, swap_head
from lit_shift.wta.head import heads_in
from lit_shift.wta.optim.base import HashedOptimizer, sparse_heads
from lit_shift.wta.parallel.ddp import withhold_from_ddp
from lit_shift.wta.settings import check_bool

DEFAULT_NAME = "addressnet_20"
NOT_NEGATIVE = ("lr", "momentum", "weight_decay", "label_smoothing")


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
        checkpoints.keep_plain(self.hparams, required=inspect.signature(Classifier).parameters)
        self._hparams_initial = dict(self.hparams)
        settings = self.hparams
        alphas = {"mixup_alpha": mixup_alpha, "cutmix_alpha": cutmix_alpha}
        for key, value in ({key: settings[key] for key in NOT_NEGATIVE} | alphas).items():
            if not 0 <= value < math.inf:
                raise InputError(f"{key} must be a number that is not negative, got {value}")
        if not 0 <= ema_decay < 1:
            raise InputError(f"ema_decay must be at least 0 and below 1, got {ema_decay}")
        if num_classes is not None and num_classes < 2:
            raise InputError(f"num_classes must be at least 2, got {num_classes}")
        self.schedule = Schedule(
            schedule,
            settings["milestones"] or [],
            settings["factors"] or [],
            settings["warmup_steps"],
        )
        if optimizer not in (muon.NAME, *timm.optim.list_optimizers()):
            raise InputError(
                f"timm has no optimizer {optimizer!r}; see timm.optim.list_optimizers()"
            )
        # These go by the arguments: `hparams` would have a subclass's own of the same names.
        self._is_frozen = check_bool("freeze_backbone", freeze_backbone)
        self._mixing, self._average = Mixing(mixup_alpha, cutmix_alpha), MovingAverage(ema_decay)
        model = self._create_model(initial_checkpoint, label_smoothing=label_smoothing, **alphas)
        if self._shards():
            sharding.check(model, settings, ema_decay=ema_decay, **alphas)
        self._mixing.check(model)
        self.model, self._scheduled_lr = model, lr
        self._head_sizes = {each.num_classes for each in heads_in(model).values()}
        self.scores = nn.ModuleDict({f"{split}_": Scores() for split in ("train", "val", "test")})
        self.sample_grid = SampleGrid()
        self._has_forward = self._overrides_forward = type(self).forward is not Classifier.forward

    def _create_model(self, path: str | os.PathLike | None, **not_for_tags: float) -> Any:
        settings, name = self.hparams, self.hparams["name"]
        options = {"num_classes": settings["num_classes"], **(settings["model_kwargs"] or {})}
        base, self._initial = architecture.restored(), None
        if path and not base:
            self._initial = transfer.InitialCheckpoint(
                os.fspath(path), None if name == DEFAULT_NAME else name
            )
            base = self._initial.architecture
        if path and base:
            self._architecture = architecture.varied(base, options)
            model, has_weights = architecture.build(self._architecture), False
            settings["name"] = self._hparams_initial["name"] = base["name"]
        else:
            model, self._architecture, has_weights = architecture.create(name, options)
        self._binding = data_binding.DataBinding(
            self._initial.preprocessing
            if self._initial
            else data_binding.model_defaults(model, has_weights, options.get("checkpoint_path")),
            self._initial.provenance
            if self._initial
            else data_binding.earlier_training(name, options),
        )
        if settings["head"] is not None:
            swap_head(model, **stored.whole_head(settings["head"]))
        self._start_tags = TagStart(model, has_weights, **not_for_tags)
        if self._initial:
            self._initial.load_into(model)
        if self._is_frozen:
            transfer.freeze_backbone(model)
        return model

    def _shards(self) -> bool:
        return check_bool("shard", (self.hparams["head"] or {}).get("shard", False))

    @classmethod
    def load_from_checkpoint(cls, checkpoint_path: Any, *args: Any, **kwargs: Any) -> Any:
        """Lightning's, which takes the same arguments. A damaged file is refused.

        The weights, hub or folder that training started from are not needed.
        """
        with architecture.restoring(stored.peek_architecture(checkpoint_path)):
            return super().load_from_checkpoint(checkpoint_path, *args, **kwargs)

    def forward(self, images: Tensor) -> Tensor:
        return self.model(images)

    def setup(self, stage: str) -> None:
        self._follow_growth()
        if datamodule := getattr(self.trainer, "datamodule", None):
            self._binding.bind(self.model, datamodule, trains=stage == "fit")
        if self._initial:
            self._initial.match_classes(self.model, self._binding.record.classes)
            self._initial = None
        if stage == "fit" and self._binding.record.multilabel and hasattr(datamodule, "tags"):
            self._start_tags(self.model, datamodule, self.hparams["head"] or {})
        if self._shards():
            sharding.shard(self)
        if stage == "fit" and self._exchanges_factors():
            withhold_from_ddp(self, sparse_heads(self))

    def _uses_hashed_optimizer(self) -> bool:
        return self.hparams["head"] is not None and self.hparams["optimizer"] in HASHED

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

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        self._follow_growth()
        for key in {"num_classes", "model_kwargs"} & {*checkpoint.get("hyper_parameters", ())}:
            checkpoint["hyper_parameters"][key] = self.hparams[key]
        checkpoints.stamp(checkpoint, {**self._binding.state(), "architecture": self._architecture})
        checkpoint[stored.KEY]["overrides_forward"] = self._overrides_forward
        checkpoint[stored.KEY][transfer.FROZEN] = self._is_frozen
        self._average.save(checkpoint, self)
        final_weights.note(checkpoint, self._trainer)
        sharding.make_whole(checkpoint, self)

    def _follow_growth(self) -> None:
        """After `add_classes`, the data may have more classes, and a checkpoint builds as many."""
        sizes = {head.num_classes for head in heads_in(self.model).values()}
        if len(sizes) == len(self._head_sizes) == 1 and sizes != self._head_sizes:
            self._head_sizes, (classes,), settings = sizes, sizes, self.hparams
            self.model.num_classes = classes
            self._architecture["options"]["num_classes"] = settings["num_classes"] = classes
            if "num_classes" in (settings["model_kwargs"] or {}):
                settings["model_kwargs"] = {**settings["model_kwargs"], "num_classes": classes}

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        self._binding.restore(self.model, checkpoint, self._trainer)
        if self._trainer is not None and self._trainer.state.fn == "fit":
            transfer.check_resumable(checkpoint, self._is_frozen)
            self._average.resume(checkpoint)
            self._follow_weight_decay(checkpoint)
        if self._trainer is None:  # as in load_from_checkpoint, which runs no callback
            self._head_monitor().restore_heads(self, checkpoint)
        checkpoint["state_dict"] = stored.joined_state(checkpoint, self.state_dict())

    def _follow_weight_decay(self, checkpoint: dict[str, Any]) -> None:
        then = checkpoint.get("hyper_parameters", {})
        by_timm = then.get("optimizer", "sgd") not in ("sgd", muon.NAME)
        if by_timm and not is_overridden("configure_optimizers", self, Classifier):
            for state in checkpoint.get("optimizer_states", ()):
                regroup(self.model, state, then["weight_decay"], self.hparams["weight_decay"])

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        """The record goes with the weights: they are all that a spawned run hands its parent."""
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if metadata := metadata_of(destination):
            metadata[prefix[:-1]][stored.KEY] = self._binding.state()

    def _load_from_state_dict(self, state: Any, prefix: str, metadata: Any, *rest: Any) -> None:
        super()._load_from_state_dict(state, prefix, metadata, *rest)
        self._initial = None  # these weights replace its own
        is_running = self._trainer is not None and not self._trainer.state.stopped
        if stored.KEY in metadata and not is_running:
            self._binding.adopt(metadata[stored.KEY])

    def on_train_epoch_start(self) -> None:
        """Dropout follows from the epoch, so a resumed run draws what an unbroken one does."""
        if seed := os.environ.get("PL_GLOBAL_SEED"):
            torch.manual_seed(hash((int(seed), self.current_epoch, self.global_rank)) % 2**32)
        self._follow_lr()

    def _follow_lr(self) -> None:
        """The learning-rate finder changes `hparams.lr` after the scheduler has been made."""
        if self.hparams["lr"] != self._scheduled_lr:
            for config in self.trainer.lr_scheduler_configs:
                if isinstance(config.scheduler, ScheduledRate):
                    config.scheduler.rebase(self.hparams["lr"])
                    self._scheduled_lr = self.hparams["lr"]

    def training_step(self, batch: Any, batch_idx: int) -> Tensor:
        lr = self.trainer.optimizers[0].param_groups[0]["lr"]
        self.log("lr", torch.as_tensor(lr, dtype=torch.float32))  # a number goes to the device
        batch = self._binding.received(self.model, batch, self.trainer)
        loss = self.compute_loss(self._mixing(batch, self.model))
        self._log_loss("train", loss, extract_batch_size(batch))
        self.log(LOSS, loss)
        return loss

    def compute_loss(self, batch: Any) -> Tensor:
        """The training loss, which a subclass may override. Validation keeps the plain one.

        Args:
            batch: Images, and their class indices or probabilities [batch, num_classes]; or
                features, and their tags [batch, n].

        Returns:
            The mean over the batch.
        """
        loss, logits = objective_of(self._binding.record).training_loss(self, batch[0], batch[1])
        if logits is not None and self._trainer is not None and self.trainer.training:
            self._log_accuracy("train", logits, batch[1])
        return loss

    def validation_step(self, batch: tuple[Tensor, Tensor], batch_idx: int) -> None:
        logits = self._evaluate("val", batch)
        if self.trainer.is_global_zero and not self.trainer.sanity_checking:
            batches = self.trainer.num_val_batches[0]
            self.sample_grid.collect(batch_idx, batches, batch[0], classes_of(batch[1]), logits)

    def on_validation_epoch_end(self) -> None:
        self.sample_grid.log(self.loggers, self.global_step, self._binding.record)

    def test_step(self, batch: tuple[Tensor, Tensor], batch_idx: int) -> None:
        self._evaluate("test", batch)

    def _evaluate(self, split: str, batch: Any) -> Tensor:
        images, labels = self._binding.received(self.model, batch, self.trainer)[:2]
        logits = self(images)
        self._log_loss(split, objective_of(self._binding.record).loss(logits, labels), len(labels))
        if not labels.is_floating_point() and (classes := self._binding.record.classes):
            logits = logits[:, : len(classes)]  # an output without a class is never served
        self._log_accuracy(split, logits, labels)
        return logits

    def _log_loss(self, split: str, loss: Tensor, samples: int) -> None:
        scores: Any = self.scores[f"{split}_"]
        scores.update_loss(loss, samples)
        log_for_epoch(self, f"{split}/loss", scores.loss)

    def _log_accuracy(self, split: str, logits: Tensor, labels: Tensor) -> None:
        scores: Any = self.scores[f"{split}_"]
        objective = objective_of(self._binding.record)
        scores.update_hits(*objective.hits(logits.detach(), labels))
        for name, metric in zip(objective.names, (scores.at_1, scores.at_5), strict=True):
            shows = split == "val" and metric is scores.at_1
            log_for_epoch(self, f"{split}/{name}", metric, prog_bar=shows)

    def configure_callbacks(self) -> list[Callback]:
        callbacks = safeguards(self.trainer) + checkpoints.best_and_last(self.trainer)
        present = self.trainer.callbacks  # type: ignore[attr-defined]
        if self._average.decay:
            callbacks.append(self._average)
        kinds = DeviceBatches, LossInBar, Throughput, final_weights.FinalWeights
        for kind in (*kinds, *[ForwardCheck] * self._has_forward):
            if not any(isinstance(c, kind) for c in present):
                callbacks.append(kind())
        if self._is_frozen:
            callbacks.append(transfer.FrozenStatistics())
        if self._shards():
            callbacks += sharding.callbacks(self.trainer)
        if self.hparams["head"] is not None and not any(
            isinstance(c, HeadMonitor) for c in present
        ):
            callbacks.append(self._head_monitor())
        return callbacks

    def _head_monitor(self) -> HeadMonitor:
        given = self.hparams["head"] or {}
        return HeadMonitor(
            overrides={k: given[k] for k in given.keys() - {"path", "cosine", "shard"}}
        )

    def configure_gradient_clipping(
        self,
        optimizer: torch.optim.Optimizer,
        gradient_clip_val: float | None = None,
        gradient_clip_algorithm: str | None = None,
    ) -> None:
        if not isinstance(optimizer, HashedOptimizer) or gradient_clip_algorithm == "value":
            self.clip_gradients(optimizer, gradient_clip_val, gradient_clip_algorithm)
        elif gradient_clip_val:  # a limit that the optimizer was given holds too
            optimizer.max_grad_norm = min(gradient_clip_val, optimizer.max_grad_norm or math.inf)

    def _can_fuse(self) -> bool:
        """Lightning cannot clip a fused optimizer's gradients under mixed precision.

        Fused SGD also leaves its momentum uninitialised if a scaler skips the first step, and some
        torch releases get it wrong in 16 bits on the CPU.
        """
        return (
            self.device.type in ("cpu", "cuda")
            and not self.trainer.gradient_clip_val
            and getattr(self.trainer.precision_plugin, "scaler", None) is None
            and all(p.dtype == torch.float32 for p in self.parameters())
        )

    def _optimizer(self) -> torch.optim.Optimizer:
        settings = {key: self.hparams[key] for key in ("lr", "momentum", "weight_decay")}
        if self._uses_hashed_optimizer():
            group = dist.group.WORLD if self._exchanges_factors() else None
            if self.hparams["optimizer"] == "sgd":
                parameters = sharding.trained_parameters(self)
                return HashedSGD(self, **settings, params=parameters, process_group=group)
            # timm's groups spare biases and norms the decay, as they do without a head.
            name = self.hparams["optimizer"]
            dense = timm.optim.create_optimizer_v2(self.model, name, **settings)
            return HASHED[name](self, params=dense.param_groups, process_group=group)
        if self.hparams["optimizer"] == "sgd":
            return torch.optim.SGD(self.parameters(), **settings, fused=self._can_fuse() or None)
        if self.hparams["optimizer"] == muon.NAME:
            return muon.GroupedMuon(self.model, **settings)
        return timm.optim.create_optimizer_v2(self.model, self.hparams["optimizer"], **settings)

    def configure_optimizers(self) -> OptimizerLRScheduler:
        optimizer, self._scheduled_lr = self._optimizer(), self.hparams["lr"]
        scheduler = ScheduledRate(optimizer, self.schedule, *self.schedule.spans(self.trainer))
        return {
            "optimizer": optimizer,
            "lr_scheduler": {"scheduler": scheduler, "interval": "step"},
        }
