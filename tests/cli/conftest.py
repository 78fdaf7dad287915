import json
import sys

import pytest

from lit_shift.cli import extract, trainer
from tests.samples import TINY


@pytest.fixture(autouse=True)
def _own_process_state(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["lit-shift"])
    for command in (extract, trainer):
        monkeypatch.setattr(command, "keep_freed_memory", lambda: None)


@pytest.fixture
def data(cifar_folders):
    return ["--data.root", str(cifar_folders), "--data.loader=torch", "--trainer.accelerator=cpu"]


@pytest.fixture
def fit(data):
    small = [f"--model.model_kwargs={json.dumps(TINY)}", "--data.batch_size=8"]
    return ["fit", "--config", "cifar100/addressnet_20", *data, *small, "--trainer.max_epochs=1"]
