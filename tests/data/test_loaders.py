"""Both loaders, and each way in which FFCV's own goes wrong."""

import copy
import os
import pickle
import sys
import threading
from threading import get_ident
from unittest import mock

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch import Trainer

from lit_shift._errors import InputError
from lit_shift.data import (
    CIFAR100DataModule,
    FeatureDataModule,
    GlyphDataModule,
    ImageFolderDataModule,
    delivery,
    ffcv_import,
    glyphs,
)
from lit_shift.data.sampling import EpochSampler
from lit_shift.preprocessing.transforms import Crop
from lit_shift.training import Classifier
from tests.samples import TINY, pixels_and_labels, write_features, write_folders, write_photos
from tests.support import python, using_threads

both = pytest.mark.parametrize("loader", ["torch", "ffcv"])


def whole(loader):
    return [torch.cat(part) for part in zip(*loader, strict=True)]


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    """One of each for the tests that only read, because FFCV compiles each loader anew."""
    data = CIFAR100DataModule(write_folders(tmp_path_factory.mktemp("raw")), 3, loader="ffcv")
    data.prepare(folder := tmp_path_factory.mktemp("prepared") / "cifar")
    plain = CIFAR100DataModule(data.root, 3, loader="torch")
    made = {"ffcv": CIFAR100DataModule(folder, 3), "torch": plain}
    return {name: (own.train_dataloader(), own.val_dataloader()) for name, own in made.items()}


def test_draws_cover_every_crop_and_its_mirror():
    image = torch.arange(1, 28, dtype=torch.uint8).view(1, 3, 3, 3)
    padded = F.pad(image[0], [1] * 4)
    crops = [padded[:, y : y + 3, x : x + 3] for y in range(3) for x in range(3)]
    expected = sorted(c.tolist() for crop in crops for c in (crop, crop.flip(2)))
    crop = Crop(3, 1, True, [0] * 3, [1 / 255] * 3)
    assert sorted(crop(image.expand(18, 3, 3, 3), torch.arange(18)).round().tolist()) == expected


@both
def test_evaluation_is_normalised_and_complete_down_to_a_batch_of_one(shared, loader):
    batches = list(shared[loader][1])  # kept, so a reused buffer would show
    assert [labels.shape for _, labels in batches] == [(3,), (3,), (1,)]
    images, labels = whole(batches)
    pixels, expected = pixels_and_labels("test")
    mean, std = (
        torch.tensor(v).view(3, 1, 1) for v in (CIFAR100DataModule.mean, CIFAR100DataModule.std)
    )
    torch.testing.assert_close(images, (torch.from_numpy(pixels) / 255 - mean) / std)
    assert labels.tolist() == expected.tolist()


def test_both_loaders_train_on_the_same_batches_which_follow_from_seed_and_epoch(shared):
    def epoch(loader, seed, number):
        train = shared[loader][0]
        train.sampler.seed = seed
        train.sampler.set_epoch(number)
        images, labels = whole(train)
        assert torch.equal(images.mean((2, 3)).argmax(1), labels)
        return images

    torch.testing.assert_close(epoch("ffcv", 1, 2), epoch("torch", 1, 2))
    assert torch.equal(epoch("ffcv", 1, 2), epoch("ffcv", 1, 2))
    assert not torch.equal(epoch("ffcv", 1, 2), epoch("ffcv", 1, 3))
    assert not torch.equal(epoch("ffcv", 1, 2), epoch("ffcv", 2, 1))


def assert_same_on_a_device(loader, room):
    """The host plays the device. The pass is a resumed one."""
    passes = []
    for device in (torch.device("cpu"), None):
        loader.deliver_to(device)
        loader.seek(loader.sampler.epoch, 1)
        with (
            mock.patch.object(delivery, "room_on", return_value=room),
            mock.patch.object(torch.Tensor, "is_cpu", not device),
        ):
            passes.append([tuple(batch) for batch in loader])
        assert bool(loader._resident) == bool(device and room and loader.may_reside)
    assert len(passes[0]) == len(loader) - 1 and passes[0][0][0].is_contiguous()
    torch.testing.assert_close(*passes, rtol=0, atol=0)


@both
@pytest.mark.parametrize("room", [0, 1e6])
def test_a_device_makes_the_hosts_pixels_from_streamed_or_resident_bytes(shared, loader, room):
    for own in shared[loader]:
        assert_same_on_a_device(own, room)


def test_ffcvs_thread_takes_the_gpu_of_its_process(shared, monkeypatch):
    taken, loader = [], shared["ffcv"][1]
    monkeypatch.setattr(loader, "pins", True)
    monkeypatch.setattr(loader, "_read", lambda *_: (list(taken), 0))
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 3)
    monkeypatch.setattr(torch.cuda, "set_device", lambda gpu: taken.append((gpu, get_ident())))
    ((gpu, thread),), _ = next(iter(loader))
    assert gpu == 3 and thread != get_ident()


def test_an_error_in_the_loaders_thread_is_raised(shared, monkeypatch):
    train = shared["ffcv"][0]
    monkeypatch.setattr(train, "_read", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        next(iter(train))


def test_a_process_on_one_core_exits_after_it_has_forked():
    program = """
import os
os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
from lit_shift.data import ffcv_import
ffcv_import.require("this")
os.wait() if os.fork() else os._exit(0)
"""
    assert python("-c", program, timeout=90).returncode == 0


def test_abandoned_epochs_leave_no_threads(shared):
    before = threading.active_count()
    for _ in range(3):
        next(iter(shared["ffcv"][0]))
    assert threading.active_count() == before


@pytest.mark.parametrize(("quality", "error"), [(None, 1e-6), (90, 0.03)])
def test_photos_are_equivalent_and_torch_keeps_its_threads(tmp_path, quality, error):
    options = {"image_size": 24, "crop_size": 17, "jpeg_quality": quality, "num_workers": 999}
    root, threads = write_photos(tmp_path / "photos"), torch.get_num_threads()
    with using_threads(threads + 1):
        modules = (ImageFolderDataModule(root, 5, loader=n, **options) for n in ("ffcv", "torch"))
        loaders = [data.train_dataloader() for data in modules]
        (images, labels), (expected, same) = map(whole, loaders)
        assert_same_on_a_device(loaders[0], 1e6)
        assert torch.get_num_threads() == threads + 1
    assert torch.equal(labels, same) and images.shape[1:] == (3, 17, 17)
    assert (images - expected).abs().mean() < error


@pytest.mark.parametrize("dtype", ["<f2", ">f2", "<f8", "<i4"])
def test_features_of_any_type_read_back(tmp_path, dtype):
    root = write_features(tmp_path / "features", dtype)
    rows = torch.from_numpy(np.load(root / "test_features.npy").astype("f4"))
    for loader in ("ffcv", "torch"):
        data = FeatureDataModule(root, 7, loader=loader)
        values, labels = whole(own := data.val_dataloader())
        assert_same_on_a_device(own, 0)
        assert_same_on_a_device(own, 1e6)
        torch.testing.assert_close(values, data.transform()(rows))
        assert labels.tolist() == np.load(root / "test_labels.npy").tolist()
    centred = whole(data.train_dataloader())[0]
    assert centred.mean(0).abs().max() < 1e-4
    assert centred.norm(dim=1).mean().item() == pytest.approx(8, rel=1e-4)


def test_auto_takes_ffcv_and_prepares_again_only_after_a_change(cifar_folders, caplog):
    folders = [CIFAR100DataModule(cifar_folders).ffcv_folder for _ in range(2)]
    assert folders[0] == folders[1] and caplog.text.count("preparing") == 1
    assert "loading with FFCV" in caplog.text
    os.remove(cifar_folders / "train/apple/000.png")
    assert CIFAR100DataModule(cifar_folders).ffcv_folder not in (None, folders[0])


def test_without_ffcv_auto_says_so_and_asking_gives_the_command(cifar_folders, monkeypatch, caplog):
    for name in ("ffcv", "numba"):  # which comes with it
        monkeypatch.setitem(sys.modules, name, None)
    monkeypatch.setattr(ffcv_import, "obstacle", ffcv_import.obstacle.__wrapped__)
    assert len(whole(CIFAR100DataModule(cifar_folders).val_dataloader())[1]) == 7
    assert "torch loader, since FFCV is unavailable (it is not installed)" in caplog.text
    with pytest.raises(InputError, match=r"apt-get install .* pip install \".\[ffcv\]\""):
        CIFAR100DataModule(cifar_folders, loader="ffcv").val_dataloader()


def test_a_data_module_can_be_sent_to_other_processes_after_use(cifar_folders, tmp_path):
    data, before = CIFAR100DataModule(cifar_folders, 4), threading.active_count()
    options = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = Trainer(accelerator="cpu", max_epochs=2, limit_train_batches=1, **options)
    trainer.fit(Classifier(num_classes=3, model_kwargs=TINY), data)
    assert threading.active_count() <= before
    assert pickle.loads(pickle.dumps(copy.copy(data))).classes == data.classes


@pytest.mark.parametrize(("batch_size", "sizes"), [(23, [23]), (22, [22, 2]), (50, [24])])
def test_only_a_last_training_batch_of_one_is_dropped(cifar_folders, batch_size, sizes):
    loader = CIFAR100DataModule(cifar_folders, batch_size, loader="torch").train_dataloader()
    assert [len(labels) for _, labels in loader] == sizes


def test_shards_split_the_single_device_order():
    def shards(training, world_size):
        samplers = [EpochSampler(10, training, 0, world_size, rank) for rank in range(world_size)]
        assert all(len(sampler) == len(list(sampler)) for sampler in samplers)
        return [list(sampler) for sampler in samplers]

    interleaved = [pair for step in zip(*shards(True, 3), strict=True) for pair in step]
    assert interleaved[:10] == shards(True, 1)[0]
    assert sorted(index for shard in shards(False, 3) for index, _ in shard) == list(range(10))


def test_glyphs_are_repeatable_and_held_out_by_typeface():
    first, second = (GlyphDataModule(72, 36).split("train") for _ in range(2))
    assert torch.equal(first.images, second.images)
    assert first.labels.bincount().tolist() == [2] * 36
    assert first.images.float().std((2, 3)).min() > 10
    assert not set(glyphs.TRAINING_FONTS) & set(glyphs.HELD_OUT_FONTS)


def test_batches_are_float32_whatever_torchs_default_type_is(shared):
    """Lightning's `bf16-true` sets it during a step, while the loader's thread is at work."""
    loader = shared["ffcv"][1]
    expected, _ = next(iter(loader))
    torch.set_default_dtype(torch.bfloat16)
    try:
        found, _ = next(iter(loader))
    finally:
        torch.set_default_dtype(torch.float32)
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
