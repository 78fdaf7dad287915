import errno
import os
import signal
import zipfile
from pathlib import Path

import pytest
import torch
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint
from lightning.pytorch.plugins import MixedPrecision
from lightning.pytorch.strategies import FSDPStrategy
from torch.utils.data import DataLoader, TensorDataset

from lit_shift._errors import InputError
from lit_shift.storage import checkpoint as checkpoints
from lit_shift.training import Classifier
from lit_shift.training.callbacks.divergence import CHECK_EVERY, DivergenceCheck
from lit_shift.training.workarounds.checkpoint_io import AtomicCheckpointIO
from tests.support import OpLog

LAST = Path("checkpoints/last.ckpt")


@pytest.fixture(autouse=True)
def _own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def trainer(*callbacks, **options):
    quiet = {"enable_progress_bar": False, "enable_model_summary": False, "logger": False}
    options = {"max_epochs": 3, "num_sanity_val_steps": 0, **quiet, **options}
    return Trainer(accelerator="cpu", callbacks=list(callbacks), **options)


def fit(run, batches=2, optimizer="nesterov", **options):
    module = Classifier("softmax_layer", 3, {"in_features": 4}, optimizer=optimizer)
    rows = TensorDataset(torch.randn(batches, 4), torch.arange(batches) % 3)
    run.fit(module, DataLoader(rows), DataLoader(rows, batches), **options)
    return module


class BadInput(Callback):
    def __init__(self, *steps):
        self.steps = steps

    def on_train_batch_start(self, trainer, module, batch, index):
        if trainer.global_step in self.steps:
            batch[0].fill_(torch.nan)


def after_step(step, action):
    def hook(trainer, module, *_):
        if trainer.global_step == step + 1:
            action(module)

    return LambdaCallback(on_train_batch_end=hook)


def bad_weights(step, value):
    return after_step(step, lambda module: [p.data.fill_(value) for p in module.parameters()])


def assert_good(path, step):
    checkpoint = checkpoints.read(str(path))
    assert checkpoint["global_step"] == step
    assert all(weights.isfinite().all() for weights in checkpoint["state_dict"].values())


@pytest.mark.parametrize(
    ("fault", "options", "message"),
    [
        (BadInput(2), {}, "the loss is NaN or infinite at step 2. Lower lr"),
        (bad_weights(3, torch.inf), {"limit_val_batches": 0}, "weights are .* at step 3"),
        (bad_weights(3, 3e38), {}, "validation loss is .* at step 3"),
    ],
)
def test_divergence_stops_before_the_next_save(fault, options, message):
    with pytest.raises(FloatingPointError, match=message):
        fit(trainer(fault, **options))
    assert_good(LAST, 2)


@pytest.mark.parametrize(
    "options", [{}, {"save_weights_only": True}, {"save_on_exception": True, "save_last": True}]
)
def test_divergence_spares_a_users_own_checkpoints(options):
    own = ModelCheckpoint("own", every_n_train_steps=1, **options)
    with pytest.raises(FloatingPointError, match="at step 2"):
        fit(trainer(BadInput(2), own))
    for path in ["own/epoch=0-step=2.ckpt", *Path("own").iterdir()]:
        assert_good(path, 2)


def test_a_long_epoch_stops_early_though_no_step_waits_for_the_device():
    run, check = trainer(BadInput(1)), DivergenceCheck()
    with pytest.raises(FloatingPointError, match="at step 1"):
        fit(run, batches=2 * CHECK_EVERY)
    assert run.global_step == CHECK_EVERY
    with OpLog() as log:
        check.on_train_batch_end(run, None, {"loss": torch.ones(())}, None, 0)
    assert log.names and "aten::_local_scalar_dense" not in log.names


def test_a_scaler_may_skip_some_steps_but_not_all():
    def scaled(*steps):
        plugin = MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu"))
        return trainer(BadInput(*steps), plugins=plugin, max_epochs=1)

    fit(scaled(0, 3), batches=4)
    assert_good(LAST, 4)
    with pytest.raises(FloatingPointError, match="at step 2"):
        fit(scaled(0, *range(2, 99)), batches=CHECK_EVERY)


def test_a_save_leaves_the_previous_file_alone_until_it_is_complete(monkeypatch):
    """So SIGKILL can come at any time, and a full disk costs nothing."""
    run, save = trainer(max_epochs=1), torch.save
    fit(run)
    before = LAST.read_bytes()

    class Full:
        def __init__(self, file):
            assert Path(file.name).parent == LAST.parent
            self.room, self.flush = 500, file.flush

        def write(self, data):
            assert LAST.read_bytes() == before
            self.room -= len(data)
            if self.room < 0:
                raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(torch, "save", lambda checkpoint, file: save(checkpoint, Full(file)))
    with pytest.raises(OSError, match=r"No space left on device: .*last\.ckpt"):
        run.save_checkpoint(LAST)
    assert LAST.read_bytes() == before
    assert sorted(os.listdir(LAST.parent)) == ["best.ckpt", "last.ckpt"]


def test_a_bad_crc_is_refused_and_no_crc_is_not():
    weights = fit(trainer(max_epochs=1)).model.fc.weight.detach().numpy().tobytes()
    whole = LAST.read_bytes()
    for damaged in (whole.replace(weights, weights[::-1]), whole[:-100]):
        Path("bad.ckpt").write_bytes(damaged)
        loads = checkpoints.read, Classifier.load_from_checkpoint
        for load in (*loads, lambda path: fit(trainer(), ckpt_path=path)):
            with pytest.raises(InputError, match=r"bad\.ckpt: it is damaged"):
                load("bad.ckpt")
    torch.serialization.set_crc32_options(False)
    try:
        AtomicCheckpointIO().save_checkpoint(torch.load(LAST), "unchecked.ckpt")
    finally:
        torch.serialization.set_crc32_options(True)
    assert zipfile.ZipFile("unchecked.ckpt").testzip()
    assert_good("unchecked.ckpt", 2)


def test_sigterm_saves_and_is_a_failure():
    with pytest.raises(SystemExit) as stop:
        fit(trainer(after_step(2, lambda _: signal.raise_signal(signal.SIGTERM))))
    assert stop.value.code == 143
    assert_good(LAST, 3)


@pytest.mark.parametrize(
    ("name", "message"),
    [("adahessian", "second derivatives"), ("fusedadam", "CUDA"), ("bnbadam8bit", "CUDA")],
)
def test_an_optimizer_that_cannot_work_is_refused(name, message):
    with pytest.raises(InputError, match=f"{name} needs {message}"):
        fit(trainer(), optimizer=name)


def test_a_sharding_strategy_is_refused(monkeypatch):
    class Own(FSDPStrategy):
        pass

    module = Classifier("softmax_layer", 3, {"in_features": 4})
    module.trainer = trainer()
    monkeypatch.setattr(Trainer, "strategy", Own())
    module.trainer.state.fn = "fit"
    with pytest.raises(InputError, match="FSDPStrategy shards the model"):
        module.configure_callbacks()
