"""Whole runs in their own processes: on two ranks, and killed."""

import json
import signal
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

from lit_shift.cli.main import main
from lit_shift.data import CIFAR100DataModule
from lit_shift.training import Classifier
from tests.samples import TINY
from tests.support import python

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
def _probes():
    Path("probes.py").write_text(PROBES)


@pytest.mark.parametrize(("loader", "head"), [("torch", "null"), ("ffcv", '{"num_active": 4}')])
def test_two_processes(fit, cifar_folders, loader, head):
    options = [f"--data.loader={loader}", f"--model.head={head}", "--model.num_classes=20"]
    options += ["--model.schedule=epochs", "--model.milestones=[1]", "--model.factors=[0.5]"]
    options += ["--trainer.devices=2", "--trainer.callbacks=probes.Dump", "--trainer.max_epochs=2"]
    result = python("-m", "lit_shift", *fit, *options, "--trainer.gradient_clip_val=1")
    assert result.returncode == 0, result.stderr
    assert all(line.startswith("lit_shift: ") for line in result.stderr.splitlines()), result.stderr
    assert ("with FFCV" in result.stderr) == (loader == "ffcv")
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
        ["--data.loader=ffcv", "--model.optimizer=muon", "--model.lr=0.01"],
        ['--model.head={"num_active": 4}', "--model.num_classes=50"],
    ],
)
def test_a_killed_run_resumes_to_the_weights_of_an_unbroken_one(fit, options):
    random = json.dumps({**TINY, "drop_rate": 0.2, "drop_path_rate": 0.2})
    run = [*fit, *options, f"--model.model_kwargs={random}", "--trainer.max_epochs=3"]
    threads = {"OMP_NUM_THREADS": torch.get_num_threads()}
    killed = python("-m", "lit_shift", *run, "--trainer.callbacks=probes.Kill", env=threads)
    assert killed.returncode == -signal.SIGKILL, killed.stderr
    assert torch.load(LAST.format(0))["global_step"] == 3
    main([*run, "--ckpt_path", LAST.format(0)])
    main(run)
    resumed, unbroken = (torch.load(LAST.format(number))["state_dict"] for number in (1, 2))
    torch.testing.assert_close(resumed, unbroken, rtol=0, atol=0)
