"""Random-resized crops and policies: torchvision's own, the same on both loaders."""

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision.transforms import InterpolationMode, v2

from lit_shift._errors import InputError
from lit_shift.cli.main import main
from lit_shift.data import CIFAR100DataModule, ImageFolderDataModule, ffcv_loader
from lit_shift.data.augmentation import POLICIES, training_crop
from lit_shift.preprocessing.record import Preprocessing
from tests.samples import write_photos

RECORD = Preprocessing(None, [0.0] * 3, [1 / 255] * 3, 20, 12, "bicubic", "center")


def whole(loader):
    return torch.cat([images for images, _ in loader])


@pytest.mark.parametrize("policy", POLICIES)
def test_each_image_is_torchvisions_for_its_draw_and_no_other_stream_is_touched(policy):
    images = torch.randint(256, (60, 3, 20, 20), dtype=torch.uint8)
    draws, crop = torch.randint(2**62, (60,)), training_crop(RECORD, 4, False, [0.2, 0.9], policy)
    before = torch.get_rng_state()
    actual = crop(images, draws)
    assert torch.equal(torch.get_rng_state(), before)

    resized = v2.RandomResizedCrop(12, (0.2, 0.9), interpolation=InterpolationMode.BICUBIC)
    plain = POLICIES[policy](interpolation=InterpolationMode.BILINEAR)
    for image, draw, result in zip(images, draws.tolist(), actual, strict=True):
        torch.manual_seed(draw)
        expected = plain(resized(Image.fromarray(image.permute(1, 2, 0).numpy())))
        assert np.array_equal(result.permute(1, 2, 0).round(), expected)

    torch.set_default_dtype(torch.bfloat16)  # as Lightning's bf16-true does while a batch loads
    try:
        assert torch.equal(crop(images, draws), actual)
    finally:
        torch.set_default_dtype(torch.float32)


def test_both_loaders_give_the_same_batches_and_leave_validation_alone(tmp_path, monkeypatch):
    monkeypatch.setattr(ffcv_loader, "THREADED_SIDE", 0)
    root = write_photos(tmp_path, train=7, val=2)
    options = {"crop_scale": (0.3, 1), "augment_policy": "trivial_augment"}

    def module(loader, **options):
        workers = 2 if loader == "ffcv" else 0
        return ImageFolderDataModule(root, 4, 24, 16, loader=loader, num_workers=workers, **options)

    own, plain = module("torch", **options), module("torch")
    ffcv, train = module("ffcv", **options).train_dataloader(), own.train_dataloader()
    first = whole(train)
    assert first.shape == (20, 3, 16, 16)
    torch.testing.assert_close(whole(ffcv), first)
    assert not torch.allclose(whole(plain.train_dataloader()), first, atol=0.1)
    assert torch.equal(whole(own.val_dataloader()), whole(plain.val_dataloader()))
    ffcv.transform = module("torch", mean=[0.5], std=[0.2], **options).transform()
    train.dataset.transform = ffcv.transform
    assert torch.equal(whole(ffcv), whole(train))


def test_training_photos_may_be_kept_larger(tmp_path):
    def module(root, loader="torch", **options):
        return ImageFolderDataModule(root, 12, 8, 8, False, loader=loader, num_workers=0, **options)

    root, whole_photo = write_photos(tmp_path / "photos"), {"crop_scale": [1, 1]}
    data = module(root, train_image_size=24, **whole_photo)
    assert data.split("train").read(torch.arange(1)).shape == (1, 3, 24, 24)
    assert torch.equal(whole(data.val_dataloader()), whole(module(root).val_dataloader()))
    assert data.digest() != module(root).digest()

    options = ["--image-size=8", "--train-image-size=24"]
    main(["prepare", "images", str(root), str(folder := tmp_path / "prepared"), *options])
    prepared = module(folder, "ffcv", **whole_photo)
    torch.testing.assert_close(whole(prepared.train_dataloader()), whole(data.train_dataloader()))
    for wrong in (module(root, train_image_size=24), module(folder, "ffcv")):
        with pytest.raises(InputError, match="train_image_size 24 need crop_scale"):
            wrong.train_dataloader()
    with pytest.raises(InputError, match="prepared at train_image_size 24, not 16"):
        module(folder, "ffcv", train_image_size=16, **whole_photo).train_dataloader()


def test_on_cifar_a_policy_keeps_the_padded_crop_and_a_resized_crop_replaces_it(cifar_folders):
    def black_rows(**options):
        data = CIFAR100DataModule(cifar_folders, 24, loader="torch", **options)
        assert data.origin()["options"].items() >= options.items()
        images = whole(data.train_dataloader())
        assert images.shape == (24, 3, 32, 32)
        black = data.transform().levels()[:, 0].view(3, 1, 1)
        return int(torch.isclose(images, black).all(3).all(1).sum())

    assert black_rows(augment_policy="auto_augment_cifar10") > 24
    assert black_rows(crop_scale=[0.5, 1.0]) == 0


@pytest.mark.parametrize("module", [ImageFolderDataModule, CIFAR100DataModule])
@pytest.mark.parametrize(
    "options",
    [
        *({"crop_scale": s} for s in (0.5, [0.5], [0, 1], [0.9, 0.5], [8, 100], [np.nan, 1])),
        {"augment_policy": "rand"},
    ],
)
def test_wrong_options_are_named(module, options):
    with pytest.raises(InputError, match=f"{next(iter(options))} must be"):
        module("nowhere", **options)
