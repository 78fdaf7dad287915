import pytest
import torch
from lightning.pytorch import Trainer
from torch.utils.data import DataLoader, TensorDataset

from lit_shift._errors import InputError
from lit_shift.training import Classifier
from tests.samples import TINY
from tests.training.support import tiny


class Watching(Classifier):
    def compute_loss(self, batch):
        self.seen.append(batch)
        return super().compute_loss(batch)


@pytest.mark.parametrize(
    ("alphas", "kinds"),
    [
        ({"mixup_alpha": 1}, {"blend"}),
        ({"cutmix_alpha": 4.0}, {"patch"}),
        ({"mixup_alpha": 1.0, "cutmix_alpha": 4.0}, {"blend", "patch"}),
    ],
)
def test_a_label_has_each_class_in_the_share_of_its_pixels(trainer, alphas, kinds):
    labels = torch.arange(3).repeat(10)
    images = torch.eye(3)[labels].view(-1, 3, 1, 1).expand(-1, 3, 8, 8)  # a channel for each class
    module = Watching(num_classes=3, model_kwargs=TINY, **alphas)
    module.seen = []
    loader = DataLoader(TensorDataset(images, labels, labels + 10), 3)
    trainer(max_epochs=1).fit(module, loader, loader)
    assert len(module.seen) == 10
    for mixed, shares, extra in module.seen:
        torch.testing.assert_close(mixed.mean((2, 3)), shares)
        assert shares.max() < 1 and extra.tolist() == [10, 11, 12]
    assert {"patch" if x.max() == 1 else "blend" for x, *_ in module.seen} == kinds


@pytest.mark.parametrize(
    ("settings", "options"),
    [({"num_classes": 200, "head": {"num_active": 16}}, {}), ({}, {"precision": "bf16-true"})],
)
def test_it_learns_with_a_hashed_head_and_in_16_bits(trainer, data, settings, options):
    run = trainer(max_epochs=12, check_val_every_n_epoch=12, enable_checkpointing=False, **options)
    run.fit(tiny(lr=0.05, mixup_alpha=0.2, cutmix_alpha=1.0, **settings), data)
    assert run.callback_metrics["val/top1"] == 1


def test_what_cannot_be_mixed_is_refused():
    with pytest.raises(InputError, match="mixup_alpha must be a number that is not negative"):
        tiny(mixup_alpha=-1)
    with pytest.raises(InputError, match="margins take no mixed labels"):
        tiny(cutmix_alpha=1, head={"cosine": True})
    with pytest.raises(InputError, match="sharded head, mixup_alpha must be 0"):
        tiny(mixup_alpha=1, head={"shard": True})
    rows = DataLoader(TensorDataset(torch.randn(3, 4), torch.arange(3)), 3)
    module = Classifier("softmax_layer", 3, {"in_features": 4}, mixup_alpha=1)
    with pytest.raises(InputError, match=r"are for images, and the batch has shape \[3, 4\]"):
        Trainer(barebones=True, accelerator="cpu").fit(module, rows)
