import pytest
import torch
from lightning.pytorch.callbacks import (
    LambdaCallback,
    ModelCheckpoint,
    ModelPruning,
    StochasticWeightAveraging,
)

from lit_shift._errors import InputError
from lit_shift.inference import Predictor
from lit_shift.training import Classifier
from tests.training.support import last, tiny, weights_of


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


@pytest.mark.parametrize("settings", [{}, {"num_classes": 200, "head": {"num_active": 8}}])
def test_it_averages_the_steps_of_an_unchanged_run(trainer, data, settings):
    def after_batch(run, module, outputs, batch, index):
        if index % 2:
            steps.append(weights_of(module))

    options = {"max_epochs": 4, "accumulate_grad_batches": 2}
    module = tiny(**settings)
    steps = [weights_of(module)]
    trainer(callbacks=[LambdaCallback(on_train_batch_end=after_batch)], **options).fit(module, data)
    expected = steps[0]
    for step, weights in enumerate(steps[1:]):
        decay = min(0.3, (step + 1) / (step + 10))
        expected = {
            key: decay * expected[key] + (1 - decay) * value if value.is_floating_point() else value
            for key, value in weights.items()
        }

    module, run = tiny(ema_decay=0.3, **settings), trainer(**options)
    run.fit(module, data)
    checkpoint = torch.load(last(run))
    torch.testing.assert_close(dict(checkpoint["state_dict"]), expected)
    assert_same(weights_of(module), dict(checkpoint["state_dict"]))
    trained = checkpoint["lit_shift"]["moving_average"]["trained"]
    assert_same(trained, {key: steps[-1][key] for key in trained})


@pytest.mark.parametrize("weights_only", [False, True])
@pytest.mark.parametrize("at_epoch_end", [False, True])
def test_what_validation_reported_is_stored(trainer, data, weights_only, at_epoch_end):
    saver = ModelCheckpoint(save_weights_only=weights_only, save_on_train_epoch_end=at_epoch_end)
    run = trainer(max_epochs=2, callbacks=[saver])
    run.fit(tiny(ema_decay=0.99), data)
    path, reported = saver.best_model_path, run.callback_metrics["val/loss"].item()
    accuracy = {key: run.callback_metrics[f"val/{key}"].item() for key in ("top1", "top5")}
    assert torch.load(path)["lit_shift"]["accuracy"] == {**accuracy, "samples": 7}
    loaded = Classifier.load_from_checkpoint(path)
    assert trainer().validate(loaded, data, verbose=False)[0]["val/loss"] == reported
    assert trainer().validate(tiny(), data, path, verbose=False)[0]["val/loss"] == reported
    assert Predictor(path).classes == data.classes


def test_a_resumed_run_may_drop_or_begin_the_average(trainer, data):
    def fit(epochs, decay, path=None):
        run = trainer(max_epochs=epochs)
        run.fit(module := tiny(ema_decay=decay), data, ckpt_path=path)
        return last(run), weights_of(module)

    _, plain = fit(2, 0.0)
    assert_same(fit(2, 0.0, fit(1, 0.9)[0])[1], plain)
    trained = torch.load(fit(2, 0.9, fit(1, 0.0)[0])[0])["lit_shift"]["moving_average"]["trained"]
    assert_same(trained, {key: plain[key] for key in trained})


def test_it_follows_a_growing_head_and_keeps_16_bit_weights_in_32(trainer, data):
    def grow(run, module):
        module.model.get_classifier().add_classes(2, run.optimizers[0])

    run = trainer(max_epochs=2, callbacks=[LambdaCallback(on_train_epoch_start=grow)])
    run.fit(tiny(ema_decay=0.9, head={}), data)
    assert Classifier.load_from_checkpoint(last(run)).model.get_classifier().num_classes == 7

    run = trainer(max_epochs=1, precision="bf16-true")
    run.fit(tiny(ema_decay=0.9), data)
    weight = torch.load(last(run))["state_dict"]["head.fc.weight"]
    assert not torch.equal(weight, weight.bfloat16().float())


@pytest.mark.parametrize(
    "settings", [{"ema_decay": 1}, {"ema_decay": 0.9, "head": {"shard": True}}]
)
def test_wrong_settings_are_named(settings):
    with pytest.raises(InputError, match="ema_decay must be"):
        tiny(**settings)


@pytest.mark.filterwarnings("ignore:SWA is currently only supported")
@pytest.mark.parametrize("has_norms", [False, True])
def test_the_last_checkpoint_holds_the_stochastic_average(trainer, data, has_norms):
    vit = {"name": "test_vit", "model_kwargs": {"img_size": 32, "depth": 1, "embed_dim": 12}}
    module = tiny() if has_norms else tiny(**vit)
    run = trainer(max_epochs=2, callbacks=[StochasticWeightAveraging(0.1, 1)])
    run.fit(module, data)
    checkpoint = torch.load(last(run))
    assert_same(dict(checkpoint["state_dict"]), weights_of(module))
    # Only with batch-norm does Lightning validate the average.
    assert ("accuracy" in checkpoint["lit_shift"]) == has_norms


@pytest.mark.parametrize(
    "options", [{}, {"prune_on_train_epoch_end": False}, {"make_pruning_permanent": False}]
)
def test_a_pruned_average_is_pruned(trainer, data, options):
    pruning = ModelPruning("l1_unstructured", None, ["weight"], amount=0.5, **options)
    module, run = tiny(ema_decay=0.9), trainer(max_epochs=2, callbacks=[pruning])
    run.fit(module, data)
    stored = dict(torch.load(last(run))["state_dict"])
    assert_same(stored, weights_of(module))
    weights = torch.cat([v.flatten() for k, v in stored.items() if k.endswith(("weight", "orig"))])
    assert (weights == 0).float().mean() == pytest.approx(0.75, abs=0.01)
    if not options:
        again = trainer(max_epochs=3)
        again.fit(tiny(ema_decay=0.9), data, ckpt_path=last(run))
        assert again.global_step == 12


@pytest.mark.parametrize("settings", [{"ema_decay": 0.9}, {"freeze_backbone": True}])
def test_what_stochastic_averaging_would_spoil_is_refused(trainer, data, settings):
    with pytest.raises(InputError, match=next(iter(settings))):
        trainer(callbacks=[StochasticWeightAveraging(0.1)]).fit(tiny(**settings), data)
