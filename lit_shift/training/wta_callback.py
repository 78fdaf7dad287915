"""Gives an existing LightningModule the hashed head."""

import warnings
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from torch import Tensor

from lit_shift._errors import InputError, check_format
from lit_shift._torch_private import metadata_of
from lit_shift.storage import checkpoint as checkpoints
from lit_shift.wta import WTAHashHead, swap_head, targets
from lit_shift.wta.head import STORED_SETTINGS, heads_in
from lit_shift.wta.layer import Layer
from lit_shift.wta.losses.active import Active
from lit_shift.wta.optim.base import HashedOptimizer
from lit_shift.wta.selection.diagnostics import diagnose

# In nats. A logged perplexity is then two thirds of the true one.
LARGE_GAP = 0.4


class HeadMonitor(Callback):
    """Logs how well the heads choose, warns when they choose badly, and keeps their settings.

    The measurements are taken on the trainer's logging steps. `overrides` are settings that win
    over those of a checkpoint.
    """

    def __init__(self, recall_drop: float = 0.2, overrides: dict[str, Any] | None = None) -> None:
        self.recall_drop, self.overrides = recall_drop, overrides or {}
        self.batch_scope = ExitStack()  # undoes what was set on the heads for one training batch
        self.heads: dict[str, WTAHashHead] = {}
        self.saved: dict[str, Any] = {}  # a checkpoint's state, until there are heads to take it
        self.measured: dict[WTAHashHead, dict[str, float]] = {}
        self.recalls: dict[str, tuple[float, float]] = {}  # smoothed, and its best
        self.gaps: dict[str, float] = {}  # smoothed
        self.warned: set[str] = set()

    @staticmethod
    def of(head: dict[str, Any]) -> "HeadMonitor":
        """For `Classifier`'s `head`."""
        return HeadMonitor(
            overrides={k: head[k] for k in head.keys() - {"path", "cosine", "shard"}}
        )

    def state_dict(self) -> dict[str, Any]:
        heads = {
            name: {"settings": head.settings, "samples_seen": head.samples_seen}
            for name, head in self.heads.items()
        }
        return {"format": checkpoints.FORMAT, "heads": heads or self.saved}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        check_format("the checkpoint", state_dict["format"], checkpoints.FORMAT)
        self.saved = state_dict["heads"]

    def on_save_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        """`load_from_checkpoint` runs no callback, so the settings go with the weights too."""
        metadata = metadata_of(checkpoint["state_dict"])
        for name in self.heads.keys() & metadata.keys():
            metadata[name][STORED_SETTINGS] = self.heads[name].settings

    def restore_heads(self, module: LightningModule, checkpoint: dict[str, Any]) -> None:
        """Without a trainer, gives the heads what this callback or its subclass has saved."""
        for key in (HeadMonitor.__qualname__, WTAHashCallback.__qualname__):
            if state := checkpoint.get("callbacks", {}).get(key):
                self.load_state_dict(state)
        self._take_saved(module)

    def _attach(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._take_saved(pl_module)

    def _take_saved(self, module: LightningModule) -> None:
        self.heads = heads_in(module)
        for name in self.heads.keys() & self.saved.keys():
            head, saved = self.heads[name], self.saved[name]
            scoring = saved["settings"]["scoring"]
            if self.overrides.get("scoring", scoring) == scoring:  # else no saved setting suits
                head.configure(**saved["settings"])
                head.configure(**self.overrides)
            head.samples_seen = saved["samples_seen"]
        self.saved = {}

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._attach(trainer, pl_module)

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.state.fn != "fit":
            self._attach(trainer, pl_module)

    on_test_start = on_predict_start = on_validation_start

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # A resumed run has to hash afresh here, so an unbroken one does too.
        for head in self.heads.values():
            head.rehash()

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int
    ) -> None:
        self.batch_scope.close()  # a batch that the module skips has no end
        every = trainer.log_every_n_steps  # type: ignore[attr-defined]
        if every and (trainer.global_step + 1) % every == 0:
            for head in self.heads.values():
                self.batch_scope.enter_context(
                    head.selector.register_hook(partial(self._measure, head))
                )

    def _measure(self, head: WTAHashHead, layer: Layer, features: Tensor, active: Active) -> None:
        with torch.no_grad():
            self.measured[head] = diagnose(head.selector, layer, features, active)

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        self.batch_scope.close()
        for name, head in self.heads.items():
            if values := self.measured.pop(head, None):
                prefix = "wta/" if len(self.heads) == 1 else f"wta/{name}/"
                pl_module.log_dict({prefix + key: value for key, value in values.items()})
                if values["pooled"]:  # which does not look for the top class
                    self.recalls.pop(name, None)
                else:
                    self._track_recall(name, values["recall"])
                self._track_gap(name, values["loss_gap"])

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.batch_scope.close()

    def on_exception(
        self, trainer: Trainer, pl_module: LightningModule, exception: BaseException
    ) -> None:
        self.batch_scope.close()

    def _track_recall(self, name: str, recall: float) -> None:
        """An untrained head has no clear top class, so recall is held to its own best."""
        smoothed, best = self.recalls.get(name, (recall, recall))
        smoothed = (smoothed + recall) / 2
        self.recalls[name] = smoothed, max(best, smoothed)
        if smoothed < best - self.recall_drop:
            self._warn_once(
                "recall",
                f"the recall of the hashed head {name} has dropped from {best:.0%} to "
                f"{smoothed:.0%}. Raise num_active or num_hashes, or lower rehash_every.",
            )

    def _track_gap(self, name: str, gap: float) -> None:
        """A gap is measured on few samples, so it is smoothed, from zero."""
        self.gaps[name] = smoothed = (self.gaps.get(name, 0.0) + gap) / 2
        if smoothed > LARGE_GAP:
            advice = "Raise num_active or num_hashes, or lower rehash_every"
            if not self.heads[name].settings["num_sampled"]:
                advice = "Unless that gap closes, use lookup scoring with the default num_sampled"
            self._warn_once(
                "gap",
                f"the loss of the hashed head {name} is {gap:.2f} below the exact one, so the "
                f"model may train worse than with a dense layer. {advice}.",
            )

    def _warn_once(self, kind: str, message: str) -> None:
        if kind not in self.warned:
            self.warned.add(kind)
            warnings.warn(message, stacklevel=1)


class WTAHashCallback(HeadMonitor):
    """Swaps the module's classifier for a `WTAHashHead`, and logs how well that chooses.

    A `training_step` that calls `cross_entropy(self(x), y)` is then hashed. The swap happens when
    fitting or evaluation starts, and checkpoints keep the head's settings. If the module has a
    cosine head with margins, each training step runs under `lit_shift.targets`.

    `load_from_checkpoint` runs no callback, so for that, call `swap_head` in the module's
    `__init__` as well. On logging steps, it measures up to 64 samples densely and logs:

    | Name | Meaning |
    |---|---|
    | `wta/pooled` | 1 if the batch shared its classes, and 0 if each sample had its own |
    | `wta/recall` | How often the exact top class is active. It starts low in an untrained layer |
    | `wta/certain_mass` | The exact probability of the classes that are active for certain |
    | `wta/loss_gap` | The exact loss less the logged one. It warns once above 0.4 |
    | `wta/active_classes` | The distinct active classes of the batch |
    | `wta/staleness` | The share of codes that a rehash would change |

    Args:
        path: As for `swap_head`.
        labels: Finds the labels in a batch, for margins. By default they are its second item.
        ignore_index: This label gets no margin.
        recall_drop: Warns once when recall falls this far below its best.
        **settings: As for `WTAHashHead`. They override those of a resumed checkpoint.

    Raises:
        ValueError: When a run starts, as `swap_head` does. In training with margins, if a batch
            has no second item and there is no `labels`.
    """

    def __init__(
        self,
        path: str | None = None,
        labels: Callable[[Any], Any] | None = None,
        ignore_index: int = -100,
        recall_drop: float = 0.2,
        **settings: Any,
    ) -> None:
        if "cosine" in settings:
            raise InputError(
                "the callback swaps too late to drop the bias; call swap_head(self, cosine=True) "
                "in the module's __init__, and add WTAHashCallback() as well"
            )
        super().__init__(recall_drop, overrides=settings)
        self.path, self.labels, self.ignore_index = path, labels, ignore_index
        self.settings = settings

    def _attach(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # Only now is the model complete. Its parameters stay, so DDP and optimizers hold.
        # Heads that are already there, and perhaps calibrated since, stay as they are.
        known = list(self.heads.values())
        if not known or known != list(heads_in(pl_module).values()):
            swap_head(pl_module, self.path, **self.settings)
        super()._attach(trainer, pl_module)
        for optimizer in trainer.optimizers:
            if isinstance(optimizer, HashedOptimizer):
                optimizer.adopt(pl_module)

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int
    ) -> None:
        super().on_train_batch_start(trainer, pl_module, batch, batch_idx)
        if not any(head.margin for head in self.heads.values()):
            return
        if self.labels is None and not (isinstance(batch, Sequence) and len(batch) > 1):
            raise InputError(
                f"the batch is a {type(batch).__name__} with no second item; tell WTAHashCallback "
                'where its labels are, such as labels=lambda batch: batch["label"]'
            )
        labels = self.labels(batch) if self.labels else batch[1]
        self.batch_scope.enter_context(targets(pl_module, labels, ignore_index=self.ignore_index))
