"""`Classifier` with `shard: true`, on two forked processes."""

from pathlib import Path

import numpy as np
import pytest
import torch
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.plugins import MixedPrecision

from lit_shift.data import CIFAR100DataModule, FeatureDataModule
from lit_shift.inference import Predictor
from lit_shift.training import Classifier
from tests.samples import TINY, write_features
from tests.support import using_threads

LAST = "checkpoints/last.ckpt"


@pytest.fixture(autouse=True)
def _own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with using_threads(1):
        yield


class SaveInsideAnEpoch(Callback):
    def on_train_batch_end(self, trainer, module, *_):
        head = module.model.get_classifier()
        assert len(head.weight) <= -(-head.num_classes // trainer.world_size)
        if trainer.fit_loop.total_batch_idx == 2:
            trainer.save_checkpoint("inside.ckpt")


def fit(module, data, processes, ckpt_path=None, callback=SaveInsideAnEpoch, **options):
    options |= {"enable_progress_bar": False, "enable_model_summary": False, "logger": False}
    strategy = "ddp_fork" if processes > 1 else "auto"
    options |= {"accelerator": "cpu", "devices": processes, "strategy": strategy}
    trainer = Trainer(max_epochs=2, callbacks=[callback()], **options)
    trainer.fit(module, data, ckpt_path=ckpt_path)
    return module.state_dict(), trainer.callback_metrics


def test_a_sharded_cosine_head_resumes_exactly(cifar_folders):
    def run(ckpt_path=None):
        head = {"shard": True, "cosine": True, "num_active": 8, "rehash_every": 2}
        module = Classifier(
            num_classes=201, model_kwargs=TINY, lr=0.01, head=head, optimizer="adamw"
        )
        data = CIFAR100DataModule(cifar_folders, 4, loader="torch", num_workers=0)
        options = {
            "accumulate_grad_batches": 2,
            "gradient_clip_val": 1,
            "enable_checkpointing": False,
        }
        return fit(module, data, 2, ckpt_path, **options)[0]

    torch.testing.assert_close(run(), run("inside.ckpt"), rtol=0, atol=0)


def test_a_lone_layer_serves_what_was_reported_and_resumes_on_one_process():
    root = write_features(Path("features"), classes=13)
    for part in ("features", "labels"):  # one process gets a batch more
        np.save(root / f"test_{part}.npy", np.load(root / f"test_{part}.npy")[:9])

    def run(processes, ckpt_path=None):
        head = {"shard": True, "num_active": 13}
        module = Classifier("softmax_layer", 13, {"in_features": 32}, lr=0.01, head=head)
        data = FeatureDataModule(root, batch_size=8, loader="torch", num_workers=0)
        return fit(module, data, processes, ckpt_path)

    weights, reported = run(2)
    served = Predictor(LAST).probabilities(root / "test_features.npy")
    loss = -served[range(9), np.load(root / "test_labels.npy")].log().mean()
    torch.testing.assert_close(loss, reported["val/loss"])
    torch.testing.assert_close(run(1, "inside.ckpt")[0], weights)


class OverflowInOneShare(Callback):
    def on_after_backward(self, trainer, module):
        if trainer.global_step == 1 and trainer.global_rank == 1:
            module.model.fc.bias.grad.fill_(torch.inf)

    def on_train_end(self, trainer, module):
        assert trainer.precision_plugin.scaler.get_scale() == 2


def test_under_a_gradient_scaler_all_processes_skip_a_step_together():
    module = Classifier("softmax_layer", 13, {"in_features": 32}, lr=0.01, head={"shard": True})
    data = FeatureDataModule(write_features(Path("features"), classes=13), 32, loader="torch")
    scaled = MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", 4))
    options = {"plugins": scaled, "limit_val_batches": 0, "enable_checkpointing": False}
    weights, _ = fit(module, data, 2, callback=OverflowInOneShare, **options)
    assert weights["model.fc.bias"].isfinite().all()


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"optimizer": "muon"}, "needs the optimizer sgd, momentum or adamw"),
        ({"head": {"shard": 2}}, "True or False"),
        ({"head": {"shard": True, "exact_eval": False}}, "leave exact_eval on"),
    ],
)
def test_bad_settings(options, cause):
    with pytest.raises(ValueError, match=cause):
        Classifier("softmax_layer", 13, {"in_features": 32}, **{"head": {"shard": True}, **options})
