"""`Classifier`'s loop on a real GPU. `tests/training/test_device.py` has it without one."""

import pytest
import torch
from lightning.pytorch import Callback, Trainer

from lit_shift.data import CIFAR100DataModule, delivery
from lit_shift.training import Classifier
from tests.samples import TINY

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")


@pytest.fixture(autouse=True)
def _host_by_default():
    with torch.device("cpu"):
        yield
    torch.cuda.set_sync_debug_mode("default")


@pytest.mark.parametrize("share", [0, delivery.RESIDENT_SHARE])
def test_the_gpu_makes_the_hosts_pixels(cifar_folders, monkeypatch, share):
    monkeypatch.setattr(delivery, "RESIDENT_SHARE", share)
    loader = CIFAR100DataModule(cifar_folders, 5).train_dataloader()
    expected = [tuple(batch) for batch in loader]
    loader.deliver_to(torch.device("cuda", 0))
    torch.testing.assert_close([*loader], expected, rtol=0, atol=0, check_device=False)


class ForbidWaits(Callback):
    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        torch.cuda.set_sync_debug_mode("error" if 2 <= batch_idx < 10 else "default")


@pytest.mark.parametrize("head", [None, {"num_active": 8, "rehash_every": 2}])
def test_fit_does_not_wait_between_logging_steps(cifar_folders, head):
    module = Classifier(num_classes=900, model_kwargs=TINY, head=head, ema_decay=0.9, mixup_alpha=1)
    options = {"logger": False, "enable_checkpointing": False, "callbacks": ForbidWaits()}
    trainer = Trainer(accelerator="cuda", devices=1, max_epochs=1, **options)
    trainer.fit(module, CIFAR100DataModule(cifar_folders, 2))
    assert trainer.global_step == 12
