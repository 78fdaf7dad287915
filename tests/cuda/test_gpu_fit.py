"""`Classifier`'s loop on a real GPU. These tests have not run on one.

`tests/training/test_device.py` and `test_replay.py` have it without one.
"""

import pytest
import torch
import torch.distributed as dist
from lightning.pytorch import Callback, Trainer
from torch.nn.utils import parameters_to_vector
from torch.utils.data import DataLoader, TensorDataset

from lit_shift import HashedSGD, WTAHashHead, shard_head
from lit_shift.data import CIFAR100DataModule, delivery
from lit_shift.training import Classifier
from lit_shift.training.replay import graph as graphs
from lit_shift.training.replay.callback import StepReplay
from lit_shift.training.trainers import callback_of
from tests.samples import TINY

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")

EAGER = 5  # steps, before the first replay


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
    def __init__(self, first):
        self.first = first

    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        torch.cuda.set_sync_debug_mode("error" if self.first <= batch_idx < 10 else "default")


@pytest.mark.parametrize(
    ("head", "graph", "first"),
    [(None, "off", 2), (None, "auto", EAGER), ({"num_active": 8, "rehash_every": 2}, "auto", 2)],
)
def test_fit_does_not_wait_between_logging_steps(cifar_folders, monkeypatch, head, graph, first):
    monkeypatch.setenv("LIT_SHIFT_CUDA_GRAPH", graph)
    module = Classifier(num_classes=900, model_kwargs=TINY, head=head, ema_decay=0.9, mixup_alpha=1)
    options = {"logger": False, "enable_checkpointing": False, "callbacks": ForbidWaits(first)}
    trainer = Trainer(accelerator="cuda", devices=1, max_epochs=1, **options)
    trainer.fit(module, CIFAR100DataModule(cifar_folders, 2))
    assert trainer.global_step == 12


@pytest.mark.parametrize("shards", [False, True])
def test_a_hashed_step_does_not_wait_under_nccl(shards):
    dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
    try:
        head = WTAHashHead(64, 40_000, rehash_every=2).cuda()
        head = shard_head(head) if shards else head
        optimizer = HashedSGD(head, momentum=0.9, max_grad_norm=1, process_group=dist.group.WORLD)
        x, y = torch.randn(8, 64).cuda(), torch.arange(8).cuda()
        for step in range(8):
            torch.cuda.set_sync_debug_mode("error" if step >= 4 else "default")
            head.loss(x, y).backward()
            optimizer.step()
            optimizer.zero_grad()
        assert optimizer.state[head.weight]
    finally:
        torch.cuda.set_sync_debug_mode("default")
        dist.destroy_process_group()


@pytest.fixture
def fit(monkeypatch, tmp_path):
    """The change of the weights, the GPU's random stream, and the number of replays."""

    def run(graph, settings, *, prepare=None, ckpt_path=None, **options):
        monkeypatch.setenv("LIT_SHIFT_CUDA_GRAPH", graph)
        torch.manual_seed(0)
        kwargs = {**TINY, "drop_rate": 0.2, "drop_path_rate": 0.2}
        module = Classifier(**{"num_classes": 7, "model_kwargs": kwargs, "lr": 1e-3, **settings})
        if prepare:
            prepare(module)
        rows = TensorDataset(torch.randn(123, 3, 32, 32), torch.arange(123) % 7)
        before = parameters_to_vector(module.parameters())
        options = {"max_epochs": 2, "logger": False, "default_root_dir": tmp_path, **options}
        trainer = Trainer(accelerator="cuda", devices=1, **options)
        # With pinned memory, another thread calls CUDA during the capture.
        loader = DataLoader(rows, 16, num_workers=1, pin_memory=True)
        trainer.fit(module, loader, DataLoader(rows, 64), ckpt_path=ckpt_path)
        replay = callback_of(trainer, StepReplay)
        change = parameters_to_vector(module.parameters()) - before
        return change.detach(), torch.cuda.get_rng_state(), replay and replay.replays

    torch.cuda.empty_cache()  # what earlier tests left would count against a graph
    return run


def assert_same_run(own, eager):
    assert (own[0] - eager[0]).norm() <= 0.05 * eager[0].norm()
    assert torch.equal(own[1], eager[1])


@pytest.mark.filterwarnings("error:.*CUDA graph")
@pytest.mark.parametrize(
    ("settings", "options"),
    [
        ({"schedule": "cosine", "ema_decay": 0.9, "mixup_alpha": 1}, {}),
        ({"optimizer": "momentum", "milestones": [9], "factors": [0.1]}, {"gradient_clip_val": 1}),
        ({"optimizer": "adamw", "label_smoothing": 0.1}, {"precision": "bf16-mixed"}),
        ({"optimizer": "grouped_muon", "schedule": "linear"}, {"precision": "bf16-mixed"}),
        ({"name": "resnet10t", "model_kwargs": {"drop_rate": 0.2}}, {}),
    ],
)
def test_a_replayed_run_is_the_eager_one(fit, settings, options):
    own, eager = (fit(graph, settings, **options) for graph in ("auto", "off"))
    assert own[2] == 2 * 7 - EAGER  # each epoch's eighth batch is short
    assert_same_run(own, eager)


def test_a_replayed_run_resumes(fit, tmp_path):
    settings = {"optimizer": "adamw"}
    fit("auto", settings, max_epochs=1)
    first = (tmp_path / "checkpoints/last.ckpt").rename(tmp_path / "first.ckpt")
    resumed = fit("auto", settings, ckpt_path=first)
    assert resumed[2] == 7 - EAGER
    assert_same_run(resumed, fit("auto", settings))


class Reads(torch.nn.Module):
    def forward(self, x):
        return torch.nn.functional.dropout(x, 0.1, self.training) * (x.sum().item() < 1e30)


@pytest.mark.parametrize("is_foreseen", [True, False])
def test_a_failed_capture_loses_nothing_and_spoils_no_later_one(fit, monkeypatch, is_foreseen):
    def prepare(module):
        module.model.stem = torch.nn.Sequential(module.model.stem, Reads())

    if not is_foreseen:
        monkeypatch.setattr(graphs, "WAIT", "no such warning")
    with pytest.warns(RuntimeWarning, match="waits for the GPU" if is_foreseen else "CUDA graph"):
        own = fit("auto", {}, prepare=prepare)
    assert own[2] == 0 and torch.cuda.current_stream() == torch.cuda.default_stream()
    assert_same_run(own, fit("off", {}, prepare=prepare))
    assert fit("auto", {})[2] > 0
