"""A run whose steps are replayed is the run whose steps are not. `pretend_cuda` plays the GPU."""

import copy
import csv
import json
import random
import sys
import warnings
from collections import Counter
from types import SimpleNamespace

import pytest
import torch
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.callbacks import (
    GradientAccumulationScheduler,
    LambdaCallback,
    ModelCheckpoint,
    Timer,
)
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.plugins import MixedPrecision
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from lit_shift._errors import InputError
from lit_shift._torch_private import version_of
from lit_shift.cli import trainer as command
from lit_shift.training import Classifier
from lit_shift.training.replay import obstacles, step, update
from lit_shift.training.replay.callback import StepReplay
from lit_shift.training.trainers import callback_of
from tests.training import pretend_cuda

SMALL = {"stages": [[12, 2, 1, 2, 2]], "stem_width": 6}
FIRST = 5  # steps are eager
BATCHES = 8  # of an epoch, the last one short


@pytest.fixture(autouse=True)
def cuda(monkeypatch):
    cuda = pretend_cuda.install(monkeypatch)
    yield cuda
    assert cuda.is_sound()


class Witness(Callback):
    """What a user's callback sees after each step and epoch."""

    def __init__(self):
        self.seen = []

    def on_train_batch_end(self, trainer, module, outputs, batch, index):
        logged = [trainer.callback_metrics[name] for name in ("lr", "train/batch_loss")]
        self.seen.append(
            [outputs["loss"], *logged, module.model.get_classifier().weight.grad.clone()]
        )

    def on_train_epoch_end(self, trainer, module):
        names = [
            name for name in trainer.callback_metrics if name.endswith(("loss", "top1", "top5"))
        ]
        self.seen.append({name: trainer.callback_metrics[name] for name in names})


def linear(**settings):
    return Classifier("softmax_layer", 7, {"in_features": 4}, **{"schedule": "cosine", **settings})


def network(**settings):
    kwargs = {**SMALL, "drop_rate": 0.2, "drop_path_rate": 0.2}
    return Classifier(num_classes=7, model_kwargs=kwargs, schedule="cosine", lr=0.02, **settings)


@pytest.fixture
def fit(monkeypatch, tmp_path):
    def run(make, *callbacks, graph="auto", ckpt_path=None, loader=None, **options):
        monkeypatch.setenv("LIT_SHIFT_CUDA_GRAPH", graph)
        torch.manual_seed(0), random.seed(0)
        module = make()
        shape = [4] if module.hparams.name == "softmax_layer" else [3, 6, 6]
        rows = TensorDataset(
            torch.randn(4 * BATCHES - 1, *shape), torch.arange(4 * BATCHES - 1) % 7
        )
        quiet = {"enable_progress_bar": False, "enable_model_summary": False, "logger": False}
        options = {
            "max_epochs": 2,
            "enable_checkpointing": False,
            "num_sanity_val_steps": 0,
            **options,
        }
        trainer = Trainer(
            accelerator="cpu", callbacks=[witness := Witness(), *callbacks], **quiet, **options
        )
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            trainer.fit(
                module, loader or DataLoader(rows, 4), DataLoader(rows, 32), ckpt_path=ckpt_path
            )
        replay = callback_of(trainer, StepReplay)
        state = trainer.optimizers[0].state_dict()["state"]
        return SimpleNamespace(
            result=[module.state_dict(), state, torch.get_rng_state(), random.random()],
            seen=witness.seen,
            replays=replay and replay.replays,
            said=replay and " ".join(replay.said),
            faults=[str(w.message) for w in caught if "CUDA graph" in str(w.message)],
        )

    return run


@pytest.fixture
def as_eager(fit):
    """Runs it both ways. A replayed update is a fused one, so they differ by rounding."""

    def compare(make, callbacks=list, tolerance=2e-5, **options):
        eager, own = (fit(make, *callbacks(), graph=g, **options) for g in ("off", "auto"))
        assert eager.replays is None
        both = ([run.result, run.seen] for run in (own, eager))
        torch.testing.assert_close(*both, rtol=tolerance, atol=tolerance)
        return own

    return compare


@pytest.mark.parametrize(
    ("settings", "options"),
    [
        ({"ema_decay": 0.9, "mixup_alpha": 1, "cutmix_alpha": 1}, {"val_check_interval": 3}),
        ({"optimizer": "momentum", "label_smoothing": 0.1}, {"gradient_clip_val": 0.1}),
        ({"optimizer": "grouped_muon", "warmup_steps": 9}, {"tolerance": 1e-3}),
        ({"freeze_backbone": True}, {"precision": "bf16-mixed"}),
    ],
)
def test_a_network_trains_as_it_does_eagerly(as_eager, cuda, settings, options):
    run = as_eager(lambda: network(**settings), **options)
    assert (run.replays, cuda.captures, run.faults) == (2 * (BATCHES - 1) - FIRST, 1, [])


@pytest.mark.parametrize(
    ("settings", "options"),
    [
        ({"optimizer": "adamw"}, {"gradient_clip_val": 0.1, "precision": "bf16-mixed"}),
        ({"optimizer": "adam"}, {"gradient_clip_val": 0.01, "gradient_clip_algorithm": "value"}),
        ({"optimizer": "grouped_muon"}, {"precision": "bf16-mixed"}),
        ({"momentum": 0, "schedule": "steps", "milestones": [9], "factors": [0.1]}, {}),
        ({"optimizer": "nesterov"}, {}),
    ],
)
def test_each_optimizer_follows_its_schedule(as_eager, settings, options):
    run = as_eager(lambda: linear(**settings), **options)
    assert (run.replays, run.faults) == (2 * (BATCHES - 1) - FIRST, [])


def test_autocast_ends_before_the_update(fit, monkeypatch):
    seen, plain = [], update.Update.step
    monkeypatch.setattr(
        update.Update,
        "step",
        lambda own: seen.append(torch.is_autocast_enabled("cpu")) or plain(own),
    )
    fit(linear, max_epochs=1, precision="bf16-mixed")
    assert seen == [False, False]


def test_a_replay_runs_no_layer_and_reads_nothing(fit, monkeypatch):
    calls, forward, waits = [], nn.Linear.forward, pretend_cuda._WarnOfWaits()
    monkeypatch.setattr(nn.Linear, "forward", lambda *args: calls.append(0) or forward(*args))
    step_of = StepReplay.step

    def watched(self, module, batch):
        if not self.is_trusted:
            return step_of(self, module, batch)
        with warnings.catch_warnings(), waits:
            warnings.simplefilter("error")
            return step_of(self, module, batch)

    monkeypatch.setattr(StepReplay, "step", watched)
    run = fit(linear, limit_val_batches=0, gradient_clip_val=1)
    assert run.replays and len(calls) == 2 * BATCHES - run.replays + 2  # rehearsal and capture


@pytest.mark.parametrize(("first", "second"), [("auto", "auto"), ("auto", "off"), ("off", "auto")])
def test_it_resumes_with_or_without_a_graph(fit, tmp_path, first, second):
    def make():
        return linear(optimizer="adamw", ema_decay=0.9)

    def save(trainer, _):
        trainer.save_checkpoint(tmp_path / f"{trainer.current_epoch}.ckpt")

    unbroken = fit(make, LambdaCallback(on_train_epoch_end=save), graph=first)
    resumed = fit(make, graph=second, ckpt_path=tmp_path / "0.ckpt")
    assert resumed.replays == {"auto": BATCHES - 1 - FIRST, "off": None}[second]
    torch.testing.assert_close(resumed.result[:2], unbroken.result[:2])
    (state,) = torch.load(tmp_path / "1.ckpt")["optimizer_states"]
    assert all(type(group["lr"]) is float and not group["fused"] for group in state["param_groups"])


@pytest.mark.parametrize("reader", [None, Timer("01:00:00:00"), ModelCheckpoint(monitor="lr")])
def test_the_loggers_get_the_same_from_fewer_calls(tmp_path, monkeypatch, reader):
    calls, log, results = Counter(), Classifier.log, []
    monkeypatch.setattr(Classifier, "log", lambda *a, **k: calls.update(a[1:2]) or log(*a, **k))
    for switch in ("off", "auto"):
        monkeypatch.setenv("LIT_SHIFT_CUDA_GRAPH", switch)
        torch.manual_seed(0), calls.clear()
        rows = DataLoader(TensorDataset(torch.randn(20, 4), torch.arange(20) % 7), 2)
        logger = CSVLogger(tmp_path)
        options = {"logger": logger, "log_every_n_steps": 4, "callbacks": copy.deepcopy(reader)}
        (trainer := Trainer(accelerator="cpu", max_steps=17, **options)).fit(linear(), rows)
        names = "step", "lr", "train/batch_loss", "train/loss", "train/top1"
        with open(f"{logger.log_dir}/metrics.csv") as file:
            logged = [[float(row[name] or -1) for name in names] for row in csv.DictReader(file)]
        results.append([logged, [trainer.callback_metrics[name] for name in names[1:]]])
    torch.testing.assert_close(*results, rtol=1e-5, atol=1e-6)
    assert calls["lr"] == (17 if reader else FIRST + len([8, 10, 12, 16, 17]))


def test_the_command_replays_the_papers_recipe(cifar_folders, tmp_path, monkeypatch, cuda):
    replays, replay = [], pretend_cuda.PretendGraph.replay
    monkeypatch.setattr(pretend_cuda.PretendGraph, "replay", lambda g: replays.append(replay(g)))
    monkeypatch.setattr(sys, "argv", ["lit-shift"])
    monkeypatch.setenv("PL_GLOBAL_SEED", "0")  # which the command sets
    monkeypatch.chdir(tmp_path)
    options = [f"--data.root={cifar_folders}", "--data.batch_size=3", "--data.loader=torch"]
    options += [f"--model.model_kwargs={json.dumps(SMALL)}", "--trainer.precision=bf16-mixed"]
    options += ["--trainer.max_epochs=2", "--trainer.accelerator=cpu"]
    command.run(["fit", "--config=cifar100/addressnet_20", *options])
    assert cuda.captures == 1 and len(replays) == 16 - FIRST + 1  # with the trial


def at_step(number, action):
    def hook(trainer, module, *_):
        if trainer.global_step == number:
            action(trainer, module)

    return LambdaCallback(on_train_batch_start=hook)


def with_dropout():
    module = linear()
    module.model.forward_features = nn.Dropout(0.1)
    module.model.__class__ = type("Own", (type(module.model),), {"forward": _dropping})
    return module


def _dropping(model, x):
    return model.fc(model._modules["forward_features"](x))


def _new_memory(trainer, module):
    module.model.fc.weight.data = module.model.fc.weight.data.clone()


def _new_state(trainer, module):
    (optimizer,) = trainer.optimizers
    state = optimizer.state_dict()
    state["state"] = {k: {n: t / 2 for n, t in own.items()} for k, own in state["state"].items()}
    optimizer.load_state_dict(state)


CHANGES = {
    "mode": lambda _, module: module.model.eval(),
    "attribute": lambda _, module: setattr(module.model._modules["forward_features"], "p", 0.5),
    "layer": lambda _, module: setattr(module.model, "forward_features", nn.Tanh()),
    "frozen": lambda _, module: module.model.fc.bias.requires_grad_(False),
    "memory": _new_memory,
    "state": _new_state,
    "momentum": lambda trainer, _: trainer.optimizers[0].param_groups[0].update(momentum=0.5),
    "smoothing": lambda _, module: module.hparams.update(label_smoothing=0.3),
    "clipping": lambda trainer, _: setattr(trainer, "gradient_clip_val", 0.01),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_between_steps_is_captured_anew(as_eager, cuda, name):
    def callbacks():
        return [at_step(FIRST + 1, CHANGES[name])]

    run = as_eager(with_dropout, callbacks, max_epochs=3, limit_train_batches=BATCHES - 1)
    assert cuda.captures == 2 and run.replays > 1 and not run.faults


LATE_OBSTACLES = {
    "layer": lambda _, module: module.model.fc.register_forward_hook(lambda *args: args[2] * 2),
    "gradient": lambda _, module: module.model.fc.bias.register_hook(torch.neg),
    "method": lambda _, module: setattr(
        module, "compute_loss", lambda batch: module(batch[0]).square().mean()
    ),
    "accumulation": lambda trainer, _: setattr(trainer, "accumulate_grad_batches", 2),
}


@pytest.mark.parametrize("name", LATE_OBSTACLES)
def test_an_obstacle_that_comes_later_ends_the_replays(as_eager, name):
    run = as_eager(linear, lambda: [at_step(FIRST + 1, LATE_OBSTACLES[name])])
    assert run.replays == 1 and "without a CUDA graph" in run.said


def test_rates_that_come_to_differ_end_the_replays(as_eager):
    def halve(trainer, *_):
        trainer.optimizers[0].param_groups[1]["lr"] /= 1 + (trainer.global_step > FIRST)

    def callbacks():
        return [LambdaCallback(on_train_batch_start=halve)]

    assert as_eager(lambda: linear(optimizer="adamw"), callbacks).replays == 1


def test_a_replay_counts_as_a_write_to_the_weights(fit):
    """A captured operator's own count is only taken once."""
    versions = []
    note = LambdaCallback(
        on_train_batch_end=lambda _, m, *a: versions.append(version_of(m.model.fc.bias))
    )
    assert fit(linear, note, max_epochs=1).replays
    assert versions[FIRST - 1] < versions[FIRST] < versions[FIRST + 1]


def test_what_callbacks_write_in_place_needs_no_new_graph(as_eager, cuda):
    def shrink(optimizer, *_):
        weight = optimizer.param_groups[0]["params"][0]
        weight.data.sub_(weight.grad, alpha=0.1)

    def callbacks():
        hooked = at_step(
            0, lambda trainer, _: trainer.optimizers[0].register_step_post_hook(shrink)
        )
        unrelated = at_step(9, lambda *_: nn.Identity().register_forward_hook(print))
        return [hooked, unrelated, at_step(10, lambda _, module: module.model.fc.bias.data.zero_())]

    assert as_eager(linear, callbacks).replays == 2 * (BATCHES - 1) - FIRST and cuda.captures == 1


def test_the_graph_follows_a_lasting_change_of_shape(as_eager, cuda):
    torch.manual_seed(0)
    batches = [(torch.randn(size, 4), torch.arange(size)) for size in [4] * 7 + [5] * 14]
    run = as_eager(linear, loader=DataLoader(batches, None), max_epochs=1)
    assert cuda.captures == 2 and run.replays == 2 + 3


def test_frequent_changes_cause_few_captures(fit, cuda):
    def change(trainer, module, *_):
        if trainer.global_step % 7 == 0:
            module.hparams.label_smoothing = trainer.global_step / 100

    fit(linear, LambdaCallback(on_train_batch_start=change), max_epochs=9, limit_train_batches=7)
    assert cuda.captures == 4  # after 3, 6, 12 and 24 steps' wait, and not nine times


class Subclass(Classifier):
    pass


def _prepared(action):
    def make():
        action(module := linear())
        return module

    return make


@pytest.mark.parametrize(
    ("make", "options", "reason"),
    [
        (lambda: Subclass("softmax_layer", 7, {"in_features": 4}), {}, "subclass"),
        (lambda: linear(head={}, optimizer="nadam"), {}, "hashed head"),
        (lambda: linear(optimizer="lamb"), {}, "optimizer is Lamb"),
        (_prepared(lambda m: m.model.compile(backend="eager")), {}, "compiled"),
        (_prepared(lambda m: setattr(m.model, "grad_checkpointing", True)), {}, "checkpointed"),
        (
            _prepared(lambda m: m.model.fc.bias.register_post_accumulate_grad_hook(lambda _: None)),
            {},
            "hook",
        ),
        (linear, {"accumulate_grad_batches": 2}, "accumulated"),
        (linear, {"precision": "bf16-true"}, "precision"),
        (
            linear,
            {"plugins": MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", 1))},
            "precision",
        ),
        (linear, {"detect_anomaly": True}, "detect_anomaly"),
    ],
)
def test_what_forbids_a_graph_is_named(fit, cuda, make, options, reason):
    run = fit(make, max_epochs=1, **options)
    assert (run.replays, cuda.captures, run.faults) == (0, 0, []) and reason in run.said


@pytest.mark.parametrize("hook", obstacles.HOOKS_IN_A_STEP)
def test_a_hook_inside_the_step_runs_at_every_step(fit, hook):
    calls = []
    run = fit(linear, LambdaCallback(**{hook: lambda *_: calls.append(0)}), max_epochs=1)
    assert (len(calls), run.replays) == (BATCHES, 0) and hook in run.said


def test_no_graph_under_ddp_or_determinism_or_with_little_memory(fit, cuda):
    ddp = Trainer(accelerator="cpu", strategy="ddp", devices=2, logger=False)
    assert "DDPStrategy" in next(obstacles.obstacles(SimpleNamespace(trainer=ddp)))
    try:
        assert "deterministic" in fit(linear, max_epochs=1, deterministic=True).said
    finally:
        torch.use_deterministic_algorithms(False)
    cuda.held = 30
    assert "memory" in fit(linear, max_epochs=1).said and not cuda.captures


def test_scheduled_accumulation_has_a_graph_while_it_is_one(as_eager):
    run = as_eager(
        linear,
        lambda: [GradientAccumulationScheduler({0: 2, 1: 1})],
        max_epochs=3,
        limit_train_batches=7,
    )
    assert run.replays > 0 and not run.faults


class Unruly(nn.Module):
    """Before the classifier. It keeps a statistic, and draws on the device."""

    def __init__(self, action):
        super().__init__()
        self.action, self.calls = action, 0
        self.register_buffer("total", torch.zeros(()))

    def forward(self, x):
        self.total.add_(x.sum())
        return self.action(self, x + torch.rand(()))


def unruly(action):
    def make():
        module = with_dropout()
        module.model.forward_features = Unruly(action)
        return module

    return make


@pytest.mark.parametrize(
    ("action", "sees_waits", "captures", "cause"),
    [
        (lambda _, x: x / x.max().item(), True, 0, "waits for the GPU"),
        (lambda _, x: x / x.max().item(), False, 1, "not permitted when stream is capturing"),
        (lambda _, x: x * random.random(), True, 0, "random numbers on the host"),
        (lambda _, x: x * x.tolist()[0][0], True, 1, "differ in weights"),
    ],
)
def test_a_failed_capture_or_trial_loses_nothing(
    as_eager, cuda, action, sees_waits, captures, cause
):
    cuda.sees_waits = sees_waits
    run = as_eager(unruly(action), tolerance=0)
    (fault,) = run.faults
    assert (run.replays, cuda.captures) == (0, captures) and cause in fault


def test_a_layer_that_counts_in_python_is_never_captured(as_eager, cuda):
    def count(layer, x):
        layer.calls += 1
        return x * (1 + layer.calls / 1000)

    run = as_eager(unruly(count), tolerance=0)
    assert (run.replays, cuda.captures, run.faults) == (0, 0, [])


def _stale_input(self, batch, replay=step.CapturedStep.replay):
    return replay(self, self.inputs)


def _baked_rate(self, load=update.Update.load):
    if not self.rate:
        load(self)


@pytest.mark.parametrize(
    ("owner", "name", "broken"),
    [
        (step.CapturedStep, "replay", _stale_input),
        (update.Update, "load", _baked_rate),
        (update.Update, "count", lambda _: None),
        (step, "optimizers", SimpleNamespace(clip=lambda *_: None)),
        (pretend_cuda.PretendGraph, "replay", lambda _: None),
    ],
)
def test_the_trial_finds_a_wrong_graph(as_eager, monkeypatch, owner, name, broken):
    monkeypatch.setattr(owner, name, broken)
    run = as_eager(lambda: linear(optimizer="adamw"), tolerance=0, gradient_clip_val=0.1)
    assert run.replays == 0 and "differ in" in run.faults[0]


def test_the_trial_allows_for_rounding_and_masks_and_no_more():
    before, mask = torch.randn(99), torch.tensor([0, -torch.inf])
    change, still = torch.randn(99) / 10, torch.ones(3, dtype=torch.bool)
    assert step.agree(
        [before, mask, still], [before + 1.01 * change, mask, still], [before + change, mask, still]
    )
    assert not step.agree([before, mask], [before + 1.05 * change, mask], [before + change, mask])
    assert step.agree([before], [before.nextafter(change)], [before])
    assert not step.agree([before], [before * torch.nan], [before + change])


def test_a_wrong_value_of_the_switch_is_named(fit):
    with pytest.raises(InputError, match="LIT_SHIFT_CUDA_GRAPH is 'no'; use one of auto, off"):
        fit(linear, graph="no")
