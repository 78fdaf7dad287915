import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.loggers import TensorBoardLogger
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from lit_shift import HashedAdamW, HashedSGD, WTAHashHead, swap_head
from lit_shift.training import Classifier, WTAHashCallback
from lit_shift.training.wta_callback import HeadMonitor
from lit_shift.wta.head import heads_in
from tests.samples import TINY
from tests.support import OpLog, assert_near, clustered

QUIET = {"accelerator": "cpu", "enable_progress_bar": False, "enable_model_summary": False}


class Users(LightningModule):
    """Builds its layers late, as modules that wait for their data do."""

    def __init__(self, hashed_sgd=False):
        super().__init__()
        self.body, self.hashed_sgd = nn.Linear(64, 64), hashed_sgd

    def setup(self, stage):
        if not hasattr(self, "fc"):
            self.fc = nn.Linear(64, 300)

    def forward(self, x):
        return self.fc(x + self.body(x) / 10)

    def training_step(self, batch):
        x, y = batch.values() if isinstance(batch, dict) else batch
        return F.cross_entropy(self(x), y)

    def validation_step(self, batch):
        self.log("accuracy", (self(batch[0]).argmax(1) == batch[1]).float().mean())

    def configure_optimizers(self):
        if self.hashed_sgd:
            return HashedSGD(self, 0.3, 0.9)
        return torch.optim.AdamW(self.parameters(), 0.02)


@pytest.fixture
def loader():
    return DataLoader(TensorDataset(*clustered(rows=1000)[1:]), 48)


@pytest.mark.parametrize("hashed_sgd", [False, True])
def test_one_callback_trains_hashed_and_logs(hashed_sgd, loader, tmp_path):
    module, logger = Users(hashed_sgd), TensorBoardLogger(tmp_path)
    callbacks = [WTAHashCallback(num_active=12)]
    trainer = Trainer(
        max_epochs=3, logger=logger, log_every_n_steps=7, callbacks=callbacks, **QUIET
    )
    with OpLog() as log:
        trainer.fit(module, loader, loader)
    assert log.names.count("lit_shift_kernels::wta_lookup") >= 63
    assert log.names.count("lit_shift_kernels::sparse_sgd") == 63 * hashed_sgd
    assert trainer.callback_metrics["accuracy"] > 0.97
    events = EventAccumulator(logger.log_dir).Reload()
    recall, classes, staleness = (
        [e.value for e in events.Scalars(f"wta/{name}")]
        for name in ("recall", "active_classes", "staleness")
    )
    assert len(recall) == 9 and recall[-1] > 0.9
    assert 12 <= min(classes) <= max(classes) <= 300
    assert 0 <= min(staleness) < max(staleness) < 1

    dense = Users()
    dense.setup("fit")
    path = trainer.checkpoint_callback.best_model_path
    dense.load_state_dict(torch.load(path, weights_only=True)["state_dict"])


def test_calibrated_settings_survive_in_checkpoints(loader, tmp_path):
    options = {"logger": False, "enable_checkpointing": False, **QUIET}
    module = Users()
    trainer = Trainer(max_epochs=1, callbacks=[WTAHashCallback(num_active=12)], **options)
    trainer.fit(module, loader)
    module.fc.configure(scoring="votes")
    settings = module.fc.calibrate(loader.dataset.tensors[0], 0.9).settings
    assert settings["search_effort"] != 1
    trainer.validate(module, loader, verbose=False)
    trainer.save_checkpoint(tmp_path / "a.ckpt")
    for given in ({}, {"seed": 4}):
        again, trainer = Users(), Trainer(callbacks=[WTAHashCallback(**given)], **options)
        trainer.validate(again, loader, tmp_path / "a.ckpt", verbose=False, weights_only=True)
        assert again.fc.settings == settings | given


class Swapped(Users):
    def __init__(self, **settings):
        super().__init__()
        self.fc = swap_head(nn.Linear(64, 300), **settings)


@pytest.mark.parametrize("kind", [Swapped, Classifier])
def test_settings_survive_load_from_checkpoint(kind, loader, tmp_path):
    given = {"model_kwargs": {"in_features": 64}, "num_classes": 300, "head": {}}
    module = Swapped() if kind is Swapped else Classifier("softmax_layer", **given)
    callbacks = [WTAHashCallback()] if kind is Swapped else []
    options = {"max_steps": 1, "logger": False, "enable_checkpointing": False, **QUIET}
    (trainer := Trainer(callbacks=callbacks, **options)).fit(module, loader)
    (head,) = heads_in(module).values()
    head.configure(num_active=17, seed=2)
    trainer.save_checkpoint(tmp_path / "a.ckpt")
    (loaded,) = heads_in(kind.load_from_checkpoint(tmp_path / "a.ckpt", weights_only=True)).values()
    assert loaded.settings == head.settings


def test_only_margins_need_labels_which_come_from_a_function_of_the_batch():
    batches = [{"image": torch.randn(4, 64), "label": torch.arange(4)}]
    options = {"max_epochs": 1, "logger": False, "enable_checkpointing": False, **QUIET}
    with pytest.raises(ValueError, match="labels=lambda batch"):
        Trainer(callbacks=WTAHashCallback(), **options).fit(Swapped(cosine=True), iter(batches))
    for module, labels in ((Users(), None), (Swapped(cosine=True), lambda batch: batch["label"])):
        callback = WTAHashCallback(labels=labels, num_active=5)
        Trainer(callbacks=callback, **options).fit(module, iter(batches))
        assert module.fc.samples_seen == 4 and module.fc.labels_for is None


@pytest.mark.filterwarnings("error:.*compute all its logits")
@pytest.mark.parametrize("hashed_sgd", [False, True])
def test_logits_that_a_step_returns_cost_nothing_unless_they_are_read(hashed_sgd, loader):
    class Returning(Users):
        def training_step(self, batch):
            logits = self(batch[0])
            self.expected = self.fc.to_linear()(batch[0] + self.body(batch[0]) / 10)
            return {"loss": F.cross_entropy(logits, batch[1]), "logits": logits.detach()}

        def on_train_batch_end(self, outputs, batch, batch_idx):
            if batch_idx == 3:
                with pytest.warns(UserWarning, match="compute all its logits"):
                    assert_near(outputs["logits"], self.expected)

    options = {"max_steps": 4, "logger": False, "enable_checkpointing": False, **QUIET}
    Trainer(callbacks=WTAHashCallback(num_active=5), **options).fit(Returning(hashed_sgd), loader)


def test_it_warns_once_when_recall_drops(recwarn):
    monitor = HeadMonitor()
    for recall in (0.1, 0.2, 0.9, 1, 1, 0.8, 1):
        monitor._track_recall("fc", recall)
    assert not recwarn
    for recall in (0.5, 0.4, 0.3):
        monitor._track_recall("fc", recall)
    assert ["has dropped" in str(w.message) for w in recwarn] == [True]


@pytest.mark.parametrize("name", ["addressnet_20", "resnetv2_18"])
def test_classifier_trains_its_head_from_a_setting(name):
    kwargs = TINY if name == "addressnet_20" else None
    module = Classifier(name, 500, kwargs, head={"num_active": 4})
    head = module.model.get_classifier()
    before = head.weight.detach().clone()
    data = DataLoader(TensorDataset(torch.randn(6, 3, 32, 32), torch.arange(6)), 6)
    options = {"logger": False, "enable_checkpointing": False, "gradient_clip_val": 0.5, **QUIET}
    trainer = Trainer(max_epochs=1, **options)
    trainer.fit(module, data, data)
    assert isinstance(head, WTAHashHead) and trainer.optimizers[0].max_grad_norm == 0.5
    assert 6 <= (head.weight != before).flatten(1).any(1).sum() <= 24
    assert {"train/loss", "val/top1"} <= set(trainer.callback_metrics)
    assert "train/top1" not in trainer.callback_metrics


@pytest.mark.parametrize("num_sampled", [None, 0])
def test_it_logs_the_gap_to_the_exact_loss_and_warns_once_if_that_is_large(num_sampled, recwarn):
    data = DataLoader(TensorDataset(torch.randn(192, 64) / 9, torch.randint(300, (192,))), 48)
    callback = WTAHashCallback(num_active=30, num_sampled=num_sampled)
    options = {"logger": False, "enable_checkpointing": False, "log_every_n_steps": 1, **QUIET}
    trainer = Trainer(max_epochs=1, callbacks=callback, **options)
    trainer.fit(Users(), data)
    gap, mass = (trainer.callback_metrics[f"wta/{name}"] for name in ("loss_gap", "certain_mass"))
    warned = [
        "default num_sampled" in str(w.message) for w in recwarn if "exact one" in str(w.message)
    ]
    if num_sampled == 0:  # nearly even probabilities, of which the softmax sees a tenth
        assert 2 < gap < 2.31 and 0.1 <= mass < 0.13 and warned == [True]
    else:
        assert abs(gap) < 0.15 and 0.05 <= mass < 0.07 and not warned


def test_classifier_takes_hashed_adamw_and_logs_an_exact_loss_for_hashed_validation():
    head = {"num_active": 4, "exact_eval": False}
    module = Classifier("addressnet_20", 500, TINY, head=head, optimizer="adamw", lr=0.02)
    x, y = torch.randn(6, 3, 32, 32), torch.arange(6)
    data = DataLoader(TensorDataset(x, y), 6)
    trainer = Trainer(max_epochs=1, logger=False, enable_checkpointing=False, **QUIET)
    trainer.fit(module, data, data)
    optimizer, head = trainer.optimizers[0], module.model.get_classifier()
    assert isinstance(optimizer, HashedAdamW)
    assert [(g["initial_lr"], g["weight_decay"]) for g in optimizer.param_groups] == [
        (0.02, 0),
        (0.02, 5e-4),
    ]
    assert 6 <= optimizer.state[head.weight]["last_steps"].sum() <= 24
    head.configure(exact_eval=True)
    torch.testing.assert_close(
        trainer.callback_metrics["val/loss"], F.cross_entropy(module.eval()(x), y)
    )


def test_under_ddp_the_heads_gradient_is_left_to_whatever_may_read_it():
    class OwnOptimizer(Classifier):
        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters())

    class Reader(Callback):
        def on_before_optimizer_step(self, *_):
            pass

    def withheld(kind, *callbacks):
        module = kind("addressnet_20", 500, TINY, head={"num_active": 4}, optimizer="adamw")
        module.trainer = Trainer(strategy="ddp", callbacks=list(callbacks), logger=False, **QUIET)
        module.setup("fit")
        return hasattr(module, "_ddp_params_and_buffers_to_ignore")

    assert withheld(Classifier)
    assert not withheld(OwnOptimizer) and not withheld(Classifier, Reader())
