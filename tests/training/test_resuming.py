"""A run that is resumed from any batch ends with the weights of an unbroken one."""

import random
import signal
from pathlib import Path

import numpy as np
import pytest
import torch
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.callbacks import GradientAccumulationScheduler, LambdaCallback
from torch.utils.data import DataLoader, TensorDataset

from lit_shift.data import CIFAR100DataModule
from lit_shift.inference import Predictor
from lit_shift.training import Classifier
from lit_shift.training.callbacks import resuming
from tests.samples import CLASSES, TINY
from tests.support import using_threads

pytestmark = pytest.mark.filterwarnings("error:.*resuming from a checkpoint")

LAST = "checkpoints/last.ckpt"
HEAD = {"num_active": 8, "rehash_every": 2}
MODERN = {
    "model": {"mixup_alpha": 0.4, "cutmix_alpha": 1.0, "ema_decay": 0.9},
    "data": {"crop_scale": (0.5, 1), "augment_policy": "rand_augment"},
}


@pytest.fixture(autouse=True)
def _own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


class Noisy(Classifier):
    """Draws from every random stream, as mixup and its like do."""

    def compute_loss(self, batch):
        return super().compute_loss(batch) * (1 + random.random() + np.random.rand()) / 2


class Witness(Callback):
    def __init__(self):
        self.batches, self.validations = [], []

    def on_train_batch_end(self, trainer, module, outputs, batch, index):
        step = trainer.fit_loop.epoch_loop._batches_that_stepped
        self.batches.append((trainer.current_epoch, index, step, batch[0].sum().item()))

    def on_validation_end(self, trainer, module):
        self.validations.append(trainer.fit_loop.total_batch_idx + 1)


class SaveAlways(Callback):
    def save(self, trainer, hook):
        trainer.save_checkpoint(f"{hook}{trainer.fit_loop.total_batch_idx + 1}.ckpt")

    def on_train_batch_end(self, trainer, *_):
        self.save(trainer, "batch")

    def on_validation_end(self, trainer, _):
        self.save(trainer, "validation")

    def on_train_epoch_end(self, trainer, _):
        self.save(trainer, "epoch")


@pytest.fixture
def run(cifar_folders):
    def fit(
        *callbacks, model=None, loader="torch", ckpt_path=None, bare=False, data=None, **options
    ):
        for seed in (random.seed, np.random.seed, torch.manual_seed):
            seed(ckpt_path is None)
        kwargs = {**TINY, "drop_rate": 0.2, "drop_path_rate": 0.2}
        module = Noisy(num_classes=200, model_kwargs=kwargs, lr=0.02, **model or {})
        quiet = {"enable_progress_bar": False, "enable_model_summary": False, "logger": False}
        options = {"max_epochs": 2, "num_sanity_val_steps": 0, **quiet, **options}
        trainer = Trainer(accelerator="cpu", callbacks=[seen := Witness(), *callbacks], **options)
        data = CIFAR100DataModule(cifar_folders, 4, loader=loader, num_workers=0, **data or {})
        trainer.fit(module, data.train_dataloader() if bare else data, ckpt_path=ckpt_path)
        seen.weights = module.state_dict()
        return seen

    return fit


def assert_continues(resumed, unbroken, batches):
    assert resumed.batches == unbroken.batches[batches:]
    torch.testing.assert_close(resumed.weights, unbroken.weights, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("options", "saves"),
    [
        ({"val_check_interval": 3}, "batch2 batch3 validation3 batch6 validation6 epoch6 batch8"),
        ({"max_epochs": -1, "max_steps": 14}, "batch6 epoch6 batch7"),
        ({"limit_val_batches": 0, "limit_train_batches": 4}, "batch4 batch5"),
        ({"loader": "ffcv", "model": {"schedule": "cosine"}}, "batch8"),
        ({"model": {"head": HEAD}, "accumulate_grad_batches": 4}, "batch3 batch4 batch11"),
        ({"model": {"head": HEAD, "optimizer": "adamw"}}, "batch3 batch8"),
        ({"model": {"head": {**HEAD, "cosine": True}}, "accumulate_grad_batches": 2}, "batch3"),
        ({"model": {"head": {**HEAD, "scoring": "votes"}}}, "batch3"),
        ({**MODERN, "val_check_interval": 3}, "batch3 validation3 epoch6 batch8"),
        ({"model": {"freeze_backbone": True}}, "batch3"),
        ({"model": {"head": HEAD, "optimizer": "grouped_muon"}}, "batch3"),
    ],
)
def test_from_any_checkpoint(run, options, saves):
    options = {"enable_checkpointing": False, **options}
    unbroken = run(SaveAlways(), **options)
    for name in saves.split():
        hook = name.rstrip("0123456789")
        done, resumed = int(name.removeprefix(hook)), run(ckpt_path=f"{name}.ckpt", **options)
        assert_continues(resumed, unbroken, done)
        first_due = done if hook == "batch" else done + 1
        assert resumed.validations == [at for at in unbroken.validations if at >= first_due]


def test_under_scheduled_accumulation(run):
    unbroken = run(SaveAlways(), GradientAccumulationScheduler({1: 3}))
    resumed = run(GradientAccumulationScheduler({1: 3}), ckpt_path="batch8.ckpt")
    assert_continues(resumed, unbroken, 8)


@pytest.mark.parametrize("decay", [0, 0.9])
def test_after_each_way_to_stop(run, decay):
    def after(batches, action, hook="on_train_batch_end"):
        def check(trainer, *_):
            if trainer.fit_loop.total_batch_idx + 1 == batches:
                action(trainer)

        return LambdaCallback(**{hook: check})

    def terminate(_):
        signal.raise_signal(signal.SIGTERM)

    def out_of_time(trainer):
        trainer.should_stop = True

    def resume(*callbacks, **limits):
        Path(LAST).rename("previous.ckpt")
        return run(*callbacks, ckpt_path="previous.ckpt", **limits, **options)

    options = {"accumulate_grad_batches": 2, "max_epochs": 3, "model": {"ema_decay": decay}}
    run(max_steps=1, **options)
    assert len(resume(after(3, out_of_time)).batches) == 1
    with pytest.raises(SystemExit, match="143"):
        resume(after(6, terminate, "on_validation_batch_start"))
    with pytest.raises(SystemExit, match="143"):
        resume(after(9, terminate, "on_before_backward"))
    assert_continues(resume(), run(**options), 9)


def test_two_processes(run, monkeypatch):
    """They differ in their random streams, their gradients and their samplers' means."""

    def would_not_hang(*_):
        assert torch.get_num_threads() == 1

    monkeypatch.setenv("OMP_NUM_THREADS", "2")  # so that Lightning leaves the number alone
    options = {"devices": 2, "strategy": "ddp_fork", "accumulate_grad_batches": 2}
    model = {"head": HEAD, "ema_decay": 0.9}
    with using_threads(2):
        check = LambdaCallback(on_fit_start=would_not_hang)
        unbroken = run(SaveAlways(), check, model=model, **options)
    assert Predictor(LAST).classes == CLASSES
    resumed = run(ckpt_path="batch9.ckpt", model=model, **options)
    torch.testing.assert_close(resumed.weights, unbroken.weights, rtol=0, atol=0)


def test_a_checkpoint_of_an_earlier_release_resumes_at_its_batch(run):
    unbroken = run(SaveAlways())
    checkpoint = torch.load("batch8.ckpt")
    del checkpoint[resuming.KEY], checkpoint["loops"]["fit_loop"]["state_dict"]["combined_loader"]
    torch.save(checkpoint, "released.ckpt")
    assert run(ckpt_path="released.ckpt").batches == unbroken.batches[8:]


def test_a_loader_without_state_takes_no_step_too_many():
    def steps(*callbacks, ckpt_path=None):
        trainer = Trainer(max_epochs=2, accelerator="cpu", logger=False, callbacks=list(callbacks))
        rows = DataLoader(TensorDataset(torch.randn(3, 4), torch.arange(3)))
        trainer.fit(Classifier("softmax_layer", 3, {"in_features": 4}), rows, ckpt_path=ckpt_path)
        return trainer.global_step

    assert steps(SaveAlways()) == steps(ckpt_path="batch3.ckpt") == 6


@pytest.mark.parametrize(("loader", "bare"), [("torch", True), ("ffcv", False)])
def test_overfitting_repeats_its_batches(run, loader, bare):
    seen = run(loader=loader, bare=bare, overfit_batches=2)
    first, second, *again = (batch[-1] for batch in seen.batches)
    assert again == [first, second] and first != second
