"""Checkpoints stand alone, whatever model or subclass wrote them."""

import inspect
import io
import re
import shutil
from pathlib import Path

import pytest
import timm
import torch
from lightning.pytorch import Trainer
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from lit_shift.cli.main import main
from lit_shift.data import CIFAR100DataModule
from lit_shift.storage import architecture
from lit_shift.storage import checkpoint as checkpoints
from lit_shift.training import Classifier
from tests.samples import CLASSES, TINY

X = torch.randn(4, 3, 10, 10, generator=torch.Generator().manual_seed(0))
EXPORT = ["export", "own.ckpt", "folder", "--mean=0", "--std=1", "--image-size=10"]


@pytest.fixture(autouse=True)
def _own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def train(module, steps=1, **resume):
    """Through a user's own loader. Returns the logits."""
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = Trainer(accelerator="cpu", max_steps=steps, enable_model_summary=False, **quiet)
    trainer.fit(module, DataLoader(TensorDataset(X, torch.arange(4) % 3), 4), **resume)
    trainer.save_checkpoint("own.ckpt")
    return module.eval()(X)


def assert_reloads(expected, kind=Classifier, **arguments):
    main(EXPORT)
    for model in (
        kind.load_from_checkpoint("own.ckpt", **arguments),
        kind.load_from_checkpoint(io.BytesIO(Path("own.ckpt").read_bytes()), **arguments),
        checkpoints.model_of(checkpoints.read("own.ckpt")),
        timm.create_model("local-dir:folder", pretrained=True),
    ):
        torch.testing.assert_close(model.eval()(X), expected)


@pytest.mark.timm
@pytest.mark.parametrize("source", ["folder", "file", "checkpoint_path"])
def test_the_starting_weights_may_go(source):
    start = timm.create_model("addressnet_20", num_classes=3, **TINY)
    timm.models.save_for_hf(start, "start", model_args=TINY, safe_serialization=True)
    file = "start/model.safetensors"
    name, arguments = {
        "folder": ("local-dir:start", {"pretrained": True}),
        "file": ("addressnet_20", {"pretrained": True, "pretrained_cfg_overlay": {"file": file}}),
        "checkpoint_path": ("addressnet_20", {"checkpoint_path": file}),
    }[source]
    logits = train(Classifier(name, 3, arguments | (TINY if source != "folder" else {})))
    shutil.rmtree("start")
    assert_reloads(logits)


@pytest.mark.slow
@pytest.mark.parametrize("is_pretrained", [False, True])
def test_a_network_that_timm_builds_otherwise_when_pretrained(is_pretrained):
    state = timm.create_model("fbnetc_100", num_classes=3, bn_eps=1e-3).state_dict()
    torch.save(state, "start.pt")
    start = {"pretrained": is_pretrained, "pretrained_cfg_overlay": {"file": "start.pt"}}
    module = Classifier("fbnetc_100", 3, start, lr=0)
    train(module)
    main(EXPORT)
    loaded = Classifier.load_from_checkpoint("own.ckpt").model
    exported = timm.create_model("local-dir:folder", pretrained=True)
    assert {m.bn1.eps for m in (module.model, loaded, exported)} == {
        1e-3 if is_pretrained else 1e-5
    }


@pytest.mark.timm
def test_timm_has_no_other_such_network():
    sources = {name: inspect.getsource(timm.model_entrypoint(name)) for name in timm.list_models()}
    branching = {name for name, text in sources.items() if re.search(r"if .*\bpretrained\b", text)}
    assert branching == set(architecture.FOLLOWS_PRETRAINED)


class Distilled(Classifier):
    def __init__(self, teacher, compiles=False):
        super().__init__("addressnet_20", 3, TINY)
        self.teacher, self.temperature = teacher, nn.Parameter(torch.ones(()))
        if compiles:
            self.model = torch.compile(self.model, backend="eager")

    def compute_loss(self, batch):
        soft = (self.teacher(batch[0].flatten(1)) / self.temperature).softmax(1)
        return super().compute_loss((batch[0], soft))


@pytest.mark.parametrize("compiles", [False, True])
def test_a_subclass_keeps_its_own_state(compiles):
    module = Distilled(nn.Linear(300, 3), compiles)
    with torch.compiler.set_stance("force_eager"):
        assert_reloads(train(module), Distilled, teacher=nn.Linear(300, 3), compiles=not compiles)
        resumed = Distilled(nn.Linear(300, 3), compiles)
        train(resumed, ckpt_path="own.ckpt")
    assert resumed.temperature == module.temperature != 1
    assert torch.equal(resumed.teacher.weight, module.teacher.weight)
    timm.create_model("addressnet_20", num_classes=3, checkpoint_path="own.ckpt", **TINY)


def test_a_subclass_with_its_own_forward_is_not_served_silently():
    class Mirrored(Classifier):
        def forward(self, images):
            return self.model(images.flip(3))

    train(Mirrored("addressnet_20", 3, TINY))
    with pytest.raises(SystemExit, match="with its own forward"):
        main(EXPORT)
    checkpoint = torch.load("own.ckpt")
    checkpoint["lit_shift"]["format"] = 2
    torch.save(checkpoint, "own.ckpt")
    with pytest.warns(UserWarning, match="with its own forward"):
        main(EXPORT)


def test_the_parent_of_forked_processes_saves_their_record(cifar_folders):
    options = {"devices": 2, "strategy": "ddp_fork", "enable_checkpointing": False}
    trainer = Trainer(accelerator="cpu", max_epochs=1, logger=False, **options)
    trainer.fit(
        Classifier("addressnet_20", 3, TINY), CIFAR100DataModule(cifar_folders, loader="torch")
    )
    trainer.save_checkpoint("parent.ckpt")
    record = checkpoints.preprocessing_of(checkpoints.read("parent.ckpt"))
    assert record.classes == CLASSES and not record.gaps()
