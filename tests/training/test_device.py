"""What crosses to an accelerator, and when the host waits for one. torch's meta device plays it."""

import signal
from collections import Counter
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import yaml
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.accelerators import CPUAccelerator
from lightning.pytorch.callbacks import Timer
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.loops import _TrainingEpochLoop
from lightning.pytorch.strategies import SingleDeviceStrategy
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from lit_shift.cli.recipes import shipped
from lit_shift.data import CIFAR100DataModule, FeatureDataModule, ImageFolderDataModule, delivery
from lit_shift.training import Classifier
from lit_shift.training.workarounds import signals
from tests.samples import write_features, write_folders, write_photos

aten, META = torch.ops.aten, torch.device("meta")
SMALL = {"stages": [[12, 1, 1, 2, 2]], "stem_width": 6}


class Meta(CPUAccelerator):
    def setup_device(self, device):
        pass


class Traffic(TorchDispatchMode):
    """Counts what would make a GPU's host wait: reads of the device, and blocking copies to it."""

    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        given = [t for t in tree_leaves(args) if isinstance(t, torch.Tensor)]
        if func is aten._local_scalar_dense.default and given[0].is_meta:
            self.counts["waits"] += 1
            return 1.0 if given[0].is_floating_point() else 2**62
        if func in (aten._to_copy.default, aten.copy_.default):
            source, is_copy = given[-1], func is aten.copy_.default
            target = given[0].device if is_copy else kwargs.get("device", source.device)
            if target != source.device:
                self.counts["waits"] += not (kwargs.get("non_blocking") or any(args[2:]))
                self.counts["bytes"] += source.nbytes * (target == META)
                if source.is_meta:
                    return func(torch.zeros(source.shape, dtype=source.dtype), **kwargs)
        elif any(t.is_meta for t in given):  # such as an index that is still on the host
            self.counts["waits"] += any(t.is_cpu and t.dim() for t in given)
        return func(*args, **kwargs)


class Literals(TorchFunctionMode):
    """On the meta device these copy nothing, so `Traffic` would miss them."""

    def __init__(self, counts):
        super().__init__()
        self.counts = counts

    def __torch_function__(self, func, types, args=(), kwargs=None):
        out = func(*args, **(kwargs or {}))
        if func in (torch.tensor, torch.as_tensor, torch.Tensor.new_tensor) and out.is_meta:
            self.counts["waits"] += out is not args[0]
        return out


class EnoughError(Exception):
    pass


def steps_of(module, data, folder, **options):
    """The counts from the start of the second, third and fourth step to that of the next."""
    traffic, steps = Traffic(), []

    class Cut(Callback):
        def on_train_batch_start(self, trainer, module, batch, batch_idx):
            assert batch[0].dtype == torch.float32
            steps.append((traffic.counts["waits"], traffic.counts["bytes"]))
            traffic.counts.clear()
            if len(steps) == 5:
                raise EnoughError

    options |= {"limit_val_batches": 0, "enable_checkpointing": False, "callbacks": Cut()}
    options |= {"strategy": SingleDeviceStrategy(META, Meta()), "logger": CSVLogger(folder)}
    trainer = Trainer(max_epochs=9, log_every_n_steps=3, enable_model_summary=False, **options)
    with pytest.raises(EnoughError), traffic, Literals(traffic.counts):
        trainer.fit(module, data)
    assert not next(iter(trainer.train_dataloader))[0].is_meta
    return trainer, steps[2:]


@pytest.fixture(scope="module")
def roots(tmp_path_factory):
    root = tmp_path_factory.mktemp("data")
    tags = write_features(root / "tags") / "train_labels.npy"
    for path in (tags, tags.with_name("test_labels.npy")):
        np.save(path, np.pad(np.load(path)[:, None], [(0, 0), (0, 1)], constant_values=-100))
    photos = write_photos(root / "photos", train=8, val=1)
    rows, cifar = write_features(root / "rows"), write_folders(root / "cifar")
    return {"cifar100": cifar, "finetune": photos, "imagenet10k": rows, "features": tags.parent}


@pytest.fixture(autouse=True)
def _room(monkeypatch):
    monkeypatch.setattr(delivery, "room_on", lambda _: 1e6)


@pytest.mark.parametrize(
    ("name", "more", "sample_bytes"),
    [
        ("cifar100/addressnet_20", {"mixup_alpha": 1, "cutmix_alpha": 1, "ema_decay": 0.9}, 0),
        ("cifar100/enhanced_addressnet_44_augmented", {}, 3 * 32 * 32 + 32),
        ("finetune/folders", {}, 3 * 16 * 16 + 32),
        ("imagenet10k/dense", {}, 0),
        ("imagenet10k/hashed", {}, 0),
        ("features/tags", {}, 0),
    ],
)
def test_only_logging_steps_wait_and_only_bytes_cross(roots, tmp_path, name, more, sample_bytes):
    recipe = yaml.safe_load(shipped()[name].read_text("utf-8"))
    kinds = CIFAR100DataModule, FeatureDataModule, ImageFolderDataModule
    kind = next(k for k in kinds if recipe["data"]["class_path"].endswith(k.__name__))
    options = recipe["data"].get("init_args", {}) | {"batch_size": 4, "num_workers": 0}
    options |= {"image_size": 16, "crop_size": 16} if kind is ImageFolderDataModule else {}
    data = kind(roots[name.partition("/")[0]], **options, loader="torch")
    model = {"name": "addressnet_20", "model_kwargs": SMALL}
    model = {"model_kwargs": {"in_features": 32}} if kind is FeatureDataModule else model
    module = Classifier(**recipe["model"] | model | more, num_classes=5)
    trainer, (second, third, fourth) = steps_of(module, data, tmp_path, gradient_clip_val=1)
    assert second == fourth == (0, 4 * sample_bytes) and third[0] > 0
    assert trainer.progress_bar_metrics["train/batch_loss"] == 1


def test_a_hook_before_the_transfer_gets_floats_on_the_host(roots, tmp_path):
    class Hooked(FeatureDataModule):
        def on_before_batch_transfer(self, batch, dataloader_idx):
            assert batch[0].is_cpu and batch[0].dtype == torch.float32
            return batch

    module = Classifier("softmax_layer", 5, {"in_features": 32})
    _, steps = steps_of(module, Hooked(roots["imagenet10k"], 4, loader="torch"), tmp_path)
    assert steps[0] == (0, 4 * (32 * 4 + 8))


def test_signals_among_accelerators_are_read_two_batches_late_and_once(monkeypatch):
    handled, loop = [], SimpleNamespace()
    strategy = SimpleNamespace(root_device=torch.device("cpu"), reduce=lambda votes, **_: votes)
    trainer = SimpleNamespace(strategy=strategy, world_size=2, is_last_batch=False, callbacks=[])
    trainer.fit_loop, callback = SimpleNamespace(epoch_loop=loop), signals.DeferredSignals()
    monkeypatch.setattr(signals, "is_on_host", lambda _: False)
    numbers = signal.SIGUSR1, signal.SIGTERM
    before = [signal.signal(number, lambda *_: handled.append(batch)) for number in numbers]
    try:
        callback.on_train_start(trainer, None)
        assert hasattr(_TrainingEpochLoop, *vars(loop))  # which would wait at every batch
        for batch in range(8):
            trainer.is_last_batch = batch == 7
            if batch in (1, 7):
                signal.raise_signal(signal.SIGUSR1)
            callback.on_train_batch_end(trainer)
        callback.on_train_end(trainer, None)
    finally:
        for number, handler in zip(numbers, before, strict=True):
            signal.signal(number, handler)
    assert handled == [3, 7] and not vars(loop)


def test_max_time_among_accelerators_is_broadcast_only_once_it_is_up(monkeypatch):
    monkeypatch.setattr(signals.signal, "getsignal", lambda _: None)
    timer, broadcasts, callback = Timer({"hours": 1}), [], signals.DeferredSignals()
    strategy = SimpleNamespace(root_device=torch.device("cpu"), reduce=lambda votes, **_: votes)
    strategy.broadcast = lambda is_up: broadcasts.append(batch) or is_up
    trainer = SimpleNamespace(strategy=strategy, world_size=2, is_global_zero=True)
    trainer.fit_loop, trainer.callbacks = SimpleNamespace(epoch_loop=SimpleNamespace()), [timer]
    trainer.is_last_batch = trainer.should_stop = False
    monkeypatch.setattr(signals, "is_on_host", lambda _: False)
    callback.on_train_start(trainer, None)
    for batch in range(8):
        timer.load_state_dict({"time_elapsed": {"train": 3600 * (batch >= 3)}})
        for each in (timer, callback):
            each.on_train_batch_end(trainer)
        if trainer.should_stop:
            break
    callback.on_train_end(trainer, None)
    assert broadcasts == [batch] == [5]
    callback.on_train_start(trainer, None)
    callback.on_exception(trainer, None, KeyboardInterrupt())
    timer.on_train_batch_end(trainer)
    assert len(broadcasts) == 2
