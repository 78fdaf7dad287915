"""`initial_checkpoint` and `freeze_backbone`."""

import pytest
import torch

from lit_shift._errors import InputError
from lit_shift.data import FeatureDataModule, ImageFolderDataModule
from lit_shift.inference import Predictor
from lit_shift.training import Classifier
from tests.samples import write_features, write_photos
from tests.training.support import last, tiny, weights_of

FC = ("head.fc.weight", "head.fc.bias")


@pytest.fixture
def earlier(trainer, tmp_path):
    """A run on apple, bear and café, with preprocessing that is not the default."""
    root = write_photos(tmp_path / "first")
    data = ImageFolderDataModule(root, 6, 20, 16, mean=[0.1, 0.2, 0.3], loader="torch")
    (run := trainer(max_epochs=1)).fit(tiny(), data)
    return last(run)


def photos(tmp_path, *classes):
    root = write_photos(tmp_path / "second")
    for split in root.iterdir():
        for number, folder in enumerate(sorted(split.iterdir())):
            folder.rename(split / f"~{number}")
        for number, folder in enumerate(sorted(split.iterdir())):
            folder.rename(split / (classes[number] if number < len(classes) else ".hidden"))
    return ImageFolderDataModule(root, 4, loader="torch", num_workers=0)


@pytest.mark.parametrize(
    ("classes", "kept"),
    [
        (("apple", "bear", "café"), {0: 0, 1: 1, 2: 2}),
        (("bear", "dog", "elk"), {0: 1}),
        (("ant", "café"), {1: 2}),
    ],
)
@pytest.mark.parametrize("head", [None, {}])
def test_the_backbone_the_preprocessing_and_rows_of_the_same_name_carry_over(
    trainer, earlier, tmp_path, classes, kept, head
):
    stored, data = torch.load(earlier)["state_dict"], photos(tmp_path, *classes)
    module = Classifier(num_classes=len(classes), initial_checkpoint=earlier, head=head)
    trainer(max_steps=0).fit(module, data)
    weights = weights_of(module)
    assert all(torch.equal(weights[key], stored[key]) for key in stored if key not in FC)
    for key in FC:
        same = (weights[key][:, None] == stored[key][None]).reshape(len(classes), 3, -1).all(2)
        assert dict(same.nonzero().tolist()) == kept
    assert (data.image_size, data.crop_size, data.mean) == (20, 16, [0.1, 0.2, 0.3])


def test_the_new_run_stands_without_the_earlier_file(trainer, earlier, tmp_path):
    data = photos(tmp_path, "x", "y")
    with pytest.warns(UserWarning, match="holds addressnet_20, which is trained in place of res"):
        module = Classifier("resnet18", 2, {"drop_rate": 0.1}, initial_checkpoint=earlier)
    earlier.unlink()
    (run := trainer(max_epochs=1)).fit(module, data)
    loaded = Classifier.load_from_checkpoint(last(run))
    torch.testing.assert_close(weights_of(loaded), weights_of(module), rtol=0, atol=0)
    assert (loaded.hparams.name, loaded.model.head.drop.p) == ("addressnet_20", 0.1)
    assert Predictor(last(run)).classes == ["x", "y"]
    trainer(max_steps=0).fit(module, data)  # a second fit starts no row anew
    torch.testing.assert_close(weights_of(loaded), weights_of(module), rtol=0, atol=0)


def test_a_softmax_layer_keeps_its_scaling(trainer, tmp_path):
    data = FeatureDataModule(write_features(tmp_path / "rows"), 8, loader="torch", num_workers=0)
    (run := trainer(max_epochs=1)).fit(Classifier("softmax_layer", 5, {"in_features": 32}), data)
    data = FeatureDataModule(data.root, 8, loader="torch", num_workers=0)
    (scores,) = trainer().validate(Classifier(initial_checkpoint=last(run)), data, verbose=False)
    assert scores["val/loss"] == pytest.approx(run.callback_metrics["val/loss"].item())


def test_a_file_or_options_that_do_not_fit_are_named(earlier, tmp_path):
    with pytest.raises(InputError, match=r"cannot read the checkpoint .*absent"):
        Classifier(initial_checkpoint=tmp_path / "absent.ckpt")
    with pytest.raises(InputError, match=r"do not fit the model .* stem\.conv\.weight"):
        Classifier(model_kwargs={"in_chans": 1}, initial_checkpoint=earlier)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"optimizer": "adamw", "lr": 0.01, "ema_decay": 0.9},
        {"num_classes": 200, "head": {"num_active": 8}},
    ],
)
def test_a_frozen_backbone_keeps_its_weights_and_statistics(trainer, data, settings):
    module = tiny(freeze_backbone=True, **settings)
    before = weights_of(module)
    trainer(max_epochs=2).fit(module, data)
    changed = [key for key, value in weights_of(module).items() if not value.equal(before[key])]
    assert changed == list(FC)
    assert all(part.training for part in module.modules())


def test_thawing_takes_a_new_run(trainer, data):
    (run := trainer(max_epochs=1)).fit(tiny(freeze_backbone=True, optimizer="adamw"), data)
    with pytest.raises(InputError, match=r"cannot resume with it false; .* initial_checkpoint"):
        trainer(max_epochs=2).fit(tiny(optimizer="adamw"), data, ckpt_path=last(run))
    assert all(p.requires_grad for p in Classifier(initial_checkpoint=last(run)).parameters())


def test_a_subclass_keeps_its_own_arguments_of_these_names(trainer, data):
    class Own(Classifier):
        def __init__(
            self,
            freeze_backbone=3,
            initial_checkpoint="mine",
            ema_decay=2,
            mixup_alpha=None,
            **settings,
        ):
            super().__init__(**settings)

    module = Own(num_classes=3, name="test_resnet")
    assert all(p.requires_grad for p in module.parameters())
    (run := trainer(max_steps=1)).fit(module, data)
    assert "moving_average" not in torch.load(last(run))["lit_shift"]
