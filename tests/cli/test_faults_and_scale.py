"""Whole runs in their own processes: on two ranks, and killed."""

import json
import multiprocessing
import signal
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

from lit_shift.cli.main import main
from lit_shift.data import CIFAR100DataModule
from lit_shift.training import Classifier
from tests.samples import TINY
from tests.support import python, using_threads

LAST = "runs/version_{}/checkpoints/last.ckpt"
PROBES = """
import os, signal, lightning, torch

class Dump(lightning.Callback):
    batches, rates = [], []
    def on_train_batch_start(self, trainer, module, batch, index):
        self.batches.append(batch[1].tolist())
        self.rates.append(trainer.optimizers[0].param_groups[0]["lr"])
        # With a process group, a gradient that does not stay in factors is an error.
        assert module.hparams.head is None or trainer.optimizers[0].process_group
    def on_train_end(self, trainer, module):
        loss = trainer.callback_metrics["val/loss"].item()
        seen = dict(module.named_parameters()), self.batches, self.rates, loss
        torch.save(seen, f"rank{trainer.global_rank}")

class Kill(lightning.Callback):
    def on_train_batch_end(self, trainer, *_):
        if trainer.global_step == 5:
            os.kill(os.getpid(), signal.SIGKILL)
"""


@pytest.fixture(autouse=True)
def _probes(monkeypatch):
    Path("probes.py").write_text(PROBES)
    monkeypatch.syspath_prepend(Path.cwd())


@pytest.mark.parametrize(
    ("strategy", "loader", "head"),
    [("ddp_fork", "torch", "null"), ("ddp", "ffcv", '{"num_active": 4}')],
)
def test_two_processes(fit, cifar_folders, strategy, loader, head):
    options = [f"--data.loader={loader}", f"--model.head={head}", "--model.num_classes=20"]
    options += ["--model.schedule=epochs", "--model.milestones=[1]", "--model.factors=[0.5]"]
    options += ["--trainer.devices=2", "--trainer.callbacks=probes.Dump", "--trainer.max_epochs=2"]
    options += [f"--trainer.strategy={strategy}", "--trainer.gradient_clip_val=1"]
    if strategy == "ddp_fork":
        main([*fit, *options])
    else:
        result = python("-m", "lit_shift_launcher", *fit, *options)
        assert result.returncode == 0, result.stderr
        assert "with FFCV" in result.stderr
    assert [p.name for p in Path("runs").iterdir()] == ["version_0"]
    (weights, first, rates, loss), (replica, second, *_) = (
        torch.load(f"rank{rank}") for rank in range(2)
    )
    torch.testing.assert_close(weights, replica, rtol=0, atol=0)
    assert rates == [0.1] * 3 + [0.05] * 3

    alone = CIFAR100DataModule(cifar_folders, 8, loader="torch")
    together = torch.tensor([first, second]).permute(1, 2, 0).flatten(1)
    assert together[:3].tolist() == [labels.tolist() for _, labels in alone.train_dataloader()]
    images, labels = next(iter(alone.val_dataloader()))  # seven, so the shards are uneven
    logits = Classifier.load_from_checkpoint(LAST.format(0)).eval()(images)
    assert loss == pytest.approx(F.cross_entropy(logits, labels).item(), rel=1e-5)


@pytest.mark.parametrize(
    "options",
    [
        ["--model.optimizer=muon", "--model.lr=0.01"],
        ['--model.head={"num_active": 4}', "--model.num_classes=50"],
    ],
)
def test_a_killed_run_resumes_to_the_weights_of_an_unbroken_one(fit, options):
    random = json.dumps({**TINY, "drop_rate": 0.2, "drop_path_rate": 0.2})
    run = [*fit, *options, f"--model.model_kwargs={random}", "--trainer.max_epochs=3"]
    run.append("--data.num_workers=0")
    with using_threads(1):  # OpenMP's workers do not survive a fork
        fatal = [*run, "--trainer.callbacks=probes.Kill"]
        killed = multiprocessing.get_context("fork").Process(target=main, args=[fatal])
        killed.start()
        killed.join()
        assert killed.exitcode == -signal.SIGKILL
        assert torch.load(LAST.format(0))["global_step"] == 3
        main([*run, "--ckpt_path", LAST.format(0)])
        main(run)
    resumed, unbroken = (torch.load(LAST.format(number))["state_dict"] for number in (1, 2))
    torch.testing.assert_close(resumed, unbroken, rtol=0, atol=0)
