"""Each of Lightning's private names still does what `workarounds/private.py` assumes."""

import signal
from multiprocessing import Process
from types import SimpleNamespace

import pytest
import torch
from lightning.pytorch import LightningDataModule, LightningModule
from lightning.pytorch.callbacks import LambdaCallback
from lightning.pytorch.cli import LightningCLI
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.plugins import TorchSyncBatchNorm
from torch.utils.data import DataLoader, TensorDataset

from lit_shift.cli.trainer import ClassifierCLI
from lit_shift.data.module import RecipeDataModule
from lit_shift.training import Classifier
from lit_shift.training.workarounds import private

ROWS = DataLoader(TensorDataset(torch.ones(3, 4), torch.arange(3)))


@pytest.fixture
def module():
    return Classifier("softmax_layer", 3, {"in_features": 4})


@pytest.mark.parametrize(
    ("ours", "base"),
    [
        (Classifier, LightningModule),
        (RecipeDataModule, LightningDataModule),
        (ClassifierCLI, LightningCLI),
    ],
)
def test_no_private_method_is_overridden(ours, base):
    """tests/test_private_names.py would take it for ours."""
    shared = vars(ours).keys() & dir(base)
    assert shared and not [name for name in shared if name[0] == "_" and name[-1] != "_"]


def test_the_initial_hparams(module):
    module.hparams["lr"] = 7
    assert module.hparams_initial["lr"] != 7
    private.log_present_hparams(module)
    assert module.hparams_initial["lr"] == 7


def test_the_strategys_layer_sync(trainer):
    run = trainer(strategy="ddp", devices=2, sync_batchnorm=True)
    assert type(private.layer_sync(run)) is TorchSyncBatchNorm
    before = {*vars(run.strategy)}
    private.set_layer_sync(run, own := TorchSyncBatchNorm())
    assert private.layer_sync(run) is own and {*vars(run.strategy)} == before


def test_the_loops_loader_and_counters(trainer, module, tmp_path):
    def at_start(run, _):
        private.set_up_train_loader(run)
        assert run.train_dataloader is ROWS and run.num_training_batches == 3
        private.forget_train_loader(run)
        assert run.train_dataloader is None
        private.set_loggers_step(run, 40)

    begun, logger = [], CSVLogger(tmp_path)
    logger.log_metrics = lambda metrics, step: begun.append(step)
    hooks = LambdaCallback(
        on_fit_start=at_start,
        on_train_batch_end=lambda run, *_: begun.append(private.batches_begun(run)),
    )
    trainer(max_steps=2, callbacks=hooks, logger=logger).fit(module, ROWS)
    assert begun[:4] == [1, 40, 2, 41]


def test_the_broadcast_of_sigterm(trainer):
    loop = (run := trainer()).fit_loop.epoch_loop
    before = {*vars(loop)}
    private.set_sigterm_broadcast(run, is_on=False)
    (name,) = {*vars(loop)} - before
    assert name in type(loop).advance.__code__.co_names
    private.set_sigterm_broadcast(run, is_on=True)
    assert {*vars(loop)} == before


@pytest.mark.parametrize("strategy", ["ddp", "ddp_spawn", "ddp_fork"])
def test_the_launchers(trainer, strategy):
    run, sent = trainer(strategy=strategy, devices=2), []
    assert private.forks(run) == (strategy == "ddp_fork") and not private.only_waits(run)
    run.strategy.launcher.procs.append(
        SimpleNamespace(pid=None, is_alive=bool, send_signal=sent.append)
    )
    private.signal_launched(run, signal.SIGTERM)
    assert sent == [signal.SIGTERM] * (strategy == "ddp")
    run.strategy.launcher.procs.append(Process())
    assert private.only_waits(run)
