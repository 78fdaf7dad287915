from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch.callbacks import LambdaCallback, LearningRateFinder, ModelCheckpoint
from lightning.pytorch.cli import LightningCLI
from lightning.pytorch.plugins import MixedPrecision
from lightning.pytorch.tuner import Tuner
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.nn.utils import parameters_to_vector
from torch.utils.data import DataLoader, TensorDataset

from lit_shift import HashedSGD
from lit_shift._errors import InputError
from lit_shift.data import CIFAR100DataModule
from lit_shift.storage.checkpoint import FORMAT
from lit_shift.training import Classifier, objectives
from lit_shift.training.callbacks.sample_grid import SampleGrid
from tests.samples import CLASSES, TINY
from tests.training.support import last, tiny


def test_it_learns_logs_and_keeps_best_and_last(trainer, data):
    data.validates_on_test = False
    run = trainer(max_epochs=12)
    run.fit(tiny(lr=0.02, milestones=[2], factors=[0.5]), data)
    assert run.callback_metrics["val/top1"] == 1
    events = EventAccumulator(run.log_dir).Reload()
    expected = {f"{s}/{m}" for s in ("train", "val") for m in ("loss", "top1", "top5")}
    assert {*expected, "train/images_per_second", "train/data_wait"} <= set(
        events.Tags()["scalars"]
    )
    assert events.Tags()["images"] == ["val/samples"]
    assert [e.value for e in events.Scalars("lr")[:4]] == pytest.approx([0.02, 0.02, 0.01, 0.01])
    accuracies = [event.value for event in events.Scalars("val/top1")]
    assert sorted(p.name for p in last(run).parent.iterdir()) == ["best.ckpt", "last.ckpt"]
    assert torch.load(last(run).with_name("best.ckpt"))["epoch"] == accuracies.index(1) < 11
    assert torch.load(last(run))["epoch"] == 11


def test_a_users_own_checkpointing_stands(trainer, data):
    run = trainer(max_epochs=1, callbacks=[ModelCheckpoint(save_top_k=-1)])
    run.fit(tiny(), data)
    assert [p.name for p in last(run).parent.iterdir()] == ["epoch=0-step=4.ckpt"]


def test_metrics_of_another_timm_model_weigh_every_sample_alike(trainer):
    module = Classifier("resnet10t", num_classes=9).eval()
    images, labels = torch.randn(23, 3, 8, 8), torch.randint(9, (23,))
    (scores,) = trainer().test(module, DataLoader(TensorDataset(images, labels), 10), verbose=False)
    logits = module(images)
    hits = (logits.topk(5).indices == labels[:, None]).float()
    expected = [F.cross_entropy(logits, labels), hits[:, 0].mean(), hits.sum(1).mean()]
    assert [scores[f"test/{m}"] for m in ("loss", "top1", "top5")] == pytest.approx(
        [value.item() for value in expected], rel=1e-5
    )


def test_a_resumed_run_ends_with_the_same_weights(trainer, data):
    settings = {"milestones": [6], "factors": [0.1]}
    unbroken, resumed, first = tiny(**settings), tiny(**settings), trainer(max_epochs=1)
    trainer(max_epochs=3).fit(unbroken, data)
    first.fit(tiny(**settings), data)
    trainer(max_epochs=3).fit(resumed, data, ckpt_path=last(first))
    torch.testing.assert_close(resumed.state_dict(), unbroken.state_dict(), rtol=0, atol=0)


def test_paths_and_numpy_values_are_saved_as_plain_ones(trainer, data, tmp_path):
    module = tiny(
        lr=np.float32(0.25),
        num_classes=np.int64(3),
        milestones=np.array([1, 2]),
        factors=(0.5, 0.5),
        model_kwargs={**TINY, "cache_dir": tmp_path},
    )
    run = trainer(max_epochs=1)
    run.fit(module, data)
    sizes = {"image_size": 32, "crop_size": 32, "interpolation": "bilinear", "crop_mode": "center"}
    own = torch.load(last(run), weights_only=True)["lit_shift"]
    assert own["format"] == FORMAT
    assert own["data"] == {
        "classes": CLASSES,
        "mean": [*data.mean],
        "std": [*data.std],
        **sizes,
        "colour": "srgb",
    }
    loaded = Classifier.load_from_checkpoint(last(run), weights_only=True)
    assert loaded.hparams.lr == 0.25
    torch.testing.assert_close(loaded.state_dict(), module.state_dict(), rtol=0, atol=0)


def test_other_classes_and_newer_formats_are_refused(trainer, data, cifar_folders):
    run = trainer(max_epochs=1)
    run.fit(tiny(), data)
    for split in ("train", "test"):
        (cifar_folders / split / "apple").rename(cifar_folders / split / "zebra")
    renamed = CIFAR100DataModule(cifar_folders, loader="torch")
    with pytest.raises(InputError, match=r"other classes.*apple.*zebra"):
        trainer().test(tiny(), renamed, ckpt_path=last(run))
    with pytest.raises(InputError, match="other classes"):
        trainer().test(Classifier.load_from_checkpoint(last(run)), renamed)
    with pytest.raises(InputError, match=f"format {FORMAT + 1}; upgrade"):
        tiny().on_load_checkpoint({"lit_shift": {"format": FORMAT + 1}})


def test_wrong_settings_are_named(trainer, data):
    with pytest.raises(InputError, match=r"no model 'adressnet_20'; it has addressnet_20"):
        Classifier("adressnet_20")
    with pytest.raises(InputError, match="lr must be"):
        tiny(lr=float("nan"))
    with pytest.raises(InputError, match="cannot hold the setting"):
        tiny(model_kwargs={"act_layer": torch.nn.ReLU})
    with pytest.raises(InputError, match="set num_classes to 3"):
        trainer().fit(tiny(num_classes=2), data)
    with pytest.raises(InputError, match="needs the trainer's max_epochs"):
        trainer(max_epochs=-1).fit(tiny(schedule="cosine"), data)


@pytest.mark.filterwarnings("ignore:LightningCLI's args parameter")
def test_it_trains_under_a_stock_lightning_cli(cifar_folders, tmp_path):
    config = {
        "seed_everything": False,
        "model": {"num_classes": 3, "model_kwargs": TINY},
        "data": {"root": str(cifar_folders), "loader": "torch"},
        "trainer": {"max_epochs": 1, "accelerator": "cpu", "default_root_dir": str(tmp_path)},
    }
    cli = LightningCLI(Classifier, CIFAR100DataModule, args={"subcommand": "fit", "fit": config})
    loaded = Classifier.load_from_checkpoint(last(cli.trainer), weights_only=True)
    assert torch.equal(loaded.model.stem.conv.weight, cli.model.model.stem.conv.weight)


def loader(labels):
    return DataLoader(TensorDataset(torch.randn(len(labels), 3, 8, 8), labels), 4)


BARE = {"logger": False, "enable_checkpointing": False, "num_sanity_val_steps": 0}


def test_a_subclass_gives_its_own_loss(trainer):
    class Doubled(Classifier):
        def compute_loss(self, batch):
            return 2 * super().compute_loss(batch)

    data, logged = loader(torch.arange(6) % 3), []
    for kind in (Classifier, Doubled):
        torch.manual_seed(0)
        module, run = kind(num_classes=3, model_kwargs=TINY, lr=0), trainer(max_epochs=1, **BARE)
        losses = [module.compute_loss(batch).item() for batch in data]
        run.fit(module, data, data)
        assert run.callback_metrics["train/loss"] == pytest.approx(
            np.average(losses, weights=[4, 2])
        )
        logged.append(run.callback_metrics)
    assert logged[1]["train/loss"] == pytest.approx(2 * logged[0]["train/loss"])
    assert logged[1]["val/loss"] == logged[0]["val/loss"]


@pytest.mark.parametrize("head", [None, {"num_active": 20}])
def test_soft_labels_train_and_count_as_their_likeliest_class(trainer, head):
    module, run = tiny(num_classes=50, head=head), trainer(max_epochs=1, **BARE)
    data = loader(0.8 * F.one_hot(torch.arange(4), 50) + 0.2 / 50)
    run.fit(module, data, data)
    logits = module.eval()(data.dataset.tensors[0])
    assert run.callback_metrics["val/top1"] == (logits.argmax(1) == torch.arange(4)).float().mean()
    torch.testing.assert_close(
        run.callback_metrics["val/loss"], F.cross_entropy(logits, data.dataset.tensors[1])
    )


@pytest.mark.parametrize("precision", ["64-true", "bf16-true", "16-true", "bf16-mixed", "scaler"])
def test_every_precision_trains(trainer, precision):
    options = {"precision": precision}
    if precision == "scaler":  # whose first steps overflow, and are skipped
        scaler = torch.amp.GradScaler("cpu", init_scale=2.0**24, backoff_factor=2**-6)
        options = {"plugins": MixedPrecision("16-mixed", "cpu", scaler)}
    module, data = tiny(lr=0.05), loader(torch.arange(4) % 3)
    before = module.compute_loss(next(iter(data)))
    run = trainer(max_epochs=8, **options, **BARE)
    run.fit(module, data)
    assert run.callback_metrics["train/loss"] < 0.85 * before
    assert run.callback_metrics["train/top1"].dtype.itemsize >= 4


@pytest.mark.parametrize("within_fit", [False, True])
def test_the_rate_that_the_finder_suggests_is_used(trainer, within_fit):
    module, data = tiny(lr=0.123, schedule="cosine"), loader(torch.arange(32) % 3)
    finder = LearningRateFinder(1e-4, 1e-1, 16, early_stop_threshold=None)
    run = trainer(max_epochs=2, callbacks=[finder] * within_fit, **BARE)
    if not within_fit:
        Tuner(run).lr_find(module, data, min_lr=1e-4, max_lr=0.1, num_training=16)
    run.fit(module, data)
    assert module.hparams.lr != 0.123 and run.global_step == 16
    assert run.callback_metrics["lr"] == pytest.approx(
        module.hparams.lr * (1 + np.cos(np.pi * 15 / 16)) / 2
    )


@pytest.mark.parametrize("batches", [1, 5, 40])
def test_the_sample_grid_spans_the_classes(batches):
    grid, labels = SampleGrid(), torch.arange(200) // 10
    for number, own in enumerate(labels.chunk(batches)):
        grid.collect(number, batches, torch.zeros(len(own), 3, 2, 2), own, F.one_hot(own, 20))
    shown = torch.cat([own for _, own, _ in grid.samples])
    assert len(shown) == 16 and len(shown.unique()) >= 15


@pytest.mark.parametrize(("clip", "length"), [(None, 1e-2), (1.0, 1e-2), (1e-3, 1e-3)])
def test_an_optimizers_own_limit_on_the_gradient_holds(trainer, clip, length):
    class Own(Classifier):
        def configure_optimizers(self):
            return HashedSGD(self, lr=1.0, max_grad_norm=1e-2)

    module = Own(num_classes=50, model_kwargs=TINY, head={"num_active": 8})
    before = parameters_to_vector(module.parameters())
    trainer(max_steps=1, gradient_clip_val=clip, **BARE).fit(module, loader(torch.arange(4)))
    step = parameters_to_vector(module.parameters()) - before
    assert step.norm().item() == pytest.approx(length, rel=1e-2)


@pytest.mark.parametrize(
    ("forward", "overrides"),
    [
        (lambda model, x: model(x.contiguous(memory_format=torch.channels_last)), False),
        (lambda model, x: model(x.sub_(1)), True),
        (lambda model, x: model(x).div_(2), True),
        (lambda model, x: model(x) + model(x.flip(3)), True),
    ],
)
def test_a_checkpoint_says_whether_a_subclass_changes_the_answers(trainer, forward, overrides):
    class Own(Classifier):
        def forward(self, images):
            return forward(self.model, images)

    run = trainer(**BARE)
    run.validate(Own(num_classes=3, model_kwargs=TINY), loader(torch.arange(3)), verbose=False)
    run.save_checkpoint(path := Path(run.default_root_dir, "own.ckpt"))
    assert torch.load(path)["lit_shift"]["overrides_forward"] == overrides


def test_an_epochs_training_loss_is_the_mean_of_its_batches(trainer, data):
    """Also across a validation inside it, and when the run ends inside it."""
    losses, means = [], []
    watch = LambdaCallback(
        on_train_batch_end=lambda run, *_: losses.append(run.callback_metrics["train/batch_loss"]),
        on_train_epoch_end=lambda run, _: means.append(run.callback_metrics["train/loss"]),
    )
    options = {"val_check_interval": 2, "enable_checkpointing": False, "logger": False}
    trainer(max_steps=7, callbacks=watch, **options).fit(tiny(), data)
    torch.testing.assert_close(means, [part.mean() for part in torch.stack(losses).split(4)])


def test_a_validation_that_failed_counts_for_nothing_in_the_next(trainer):
    module, data = tiny(), loader(torch.arange(9) % 3)
    expected = trainer(**BARE).validate(module, data, verbose=False)
    failing = LambdaCallback(on_validation_batch_end=lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        trainer(callbacks=failing, **BARE).validate(module, data)
    assert trainer(**BARE).validate(module, data, verbose=False) == expected


@pytest.mark.parametrize("levels", [3, 10**7])
def test_among_many_classes_a_tie_goes_to_the_first(levels):
    logits = torch.randint(levels, (9, objectives.MANY)).float()
    assert objectives.OneClass().hits(logits, logits.argmax(1))["top1"].all()
    assert not objectives.OneClass().hits(logits, logits.argmax(1) + 1)["top1"].any()


@pytest.mark.parametrize("rows", [1, 9])
def test_among_many_classes_validation_has_the_plain_loss(rows):
    logits, labels = torch.randn(rows, objectives.MANY), torch.arange(rows)
    with torch.no_grad():
        torch.testing.assert_close(
            objectives.OneClass().loss(logits, labels), F.cross_entropy(logits, labels)
        )


@pytest.mark.parametrize("calls_super", [False, True])
def test_a_subclasss_own_callbacks_join_those_that_the_options_need(trainer, data, calls_super):
    mine = LambdaCallback()

    class Own(Classifier):
        def configure_callbacks(self):
            return [*super().configure_callbacks(), mine] if calls_super else mine

    class Child(Own):
        pass

    kwargs, runs = {**TINY, "drop_rate": 0.5}, []
    for kind in (Classifier, Child):
        torch.manual_seed(0)
        module = kind(num_classes=3, model_kwargs=kwargs, ema_decay=0.9)
        (run := trainer(max_epochs=1, **BARE)).fit(module, data)
        runs.append([module.state_dict(), sorted(type(c).__name__ for c in run.callbacks)])
    torch.testing.assert_close(runs[0][0], runs[1][0], rtol=0, atol=0)
    assert runs[1][1] == sorted([*runs[0][1], "LambdaCallback"])


@pytest.mark.parametrize("calls_super", [False, True])
def test_the_sample_grid_needs_no_result_of_a_subclasss_validation_step(trainer, data, calls_super):
    class Own(Classifier):
        def validation_step(self, batch, batch_idx):
            if calls_super:
                super().validation_step(batch, batch_idx)
            return {"logits": self(batch[0]).tolist()}

    (run := trainer()).validate(Own(num_classes=3, model_kwargs=TINY), data, verbose=False)
    run.logger.experiment.flush()
    images = EventAccumulator(run.log_dir).Reload().Tags()["images"]
    assert images == ["val/samples"] * calls_super
