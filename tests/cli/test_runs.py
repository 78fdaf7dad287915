"""How runs resume and fail, and what they print."""

import errno
import multiprocessing
import os
import signal
import subprocess
from pathlib import Path

import pytest
import torch
from jsonargparse import Namespace
from lightning.pytorch.trainer.connectors import signal_connector

from lit_shift._errors import InputError
from lit_shift.cli import run_folders, trainer
from lit_shift.cli.main import main
from lit_shift.data import CIFAR100DataModule

LAST = "runs/version_{}/checkpoints/last.ckpt"


@pytest.fixture
def at_step(monkeypatch):
    """Takes actions by the step before which they happen, and returns the steps that ran."""

    def arrange(actions):
        def hook(self, trainer, *_):
            steps.append(trainer.global_step)
            actions.pop(trainer.global_step, lambda: None)()

        steps = []
        monkeypatch.setattr(
            "lit_shift.training.callbacks.throughput.Throughput.on_train_batch_start", hook
        )
        return steps

    return arrange


def send(number):
    return lambda: signal.raise_signal(number)


def test_a_terminated_run_says_so_and_resumes_with_flags_in_any_order(fit, at_step, capsys):
    steps = at_step({4: send(signal.SIGTERM)})
    with pytest.warns(match="starts afresh"), pytest.raises(SystemExit) as stop:
        main([*fit, "--trainer.max_epochs=2", "--ckpt_path=last"])
    assert stop.value.code == 143
    line = f"lit-shift: error: stopped by SIGTERM. The last good checkpoint is {LAST.format(0)}\n"
    assert capsys.readouterr().err.endswith(line)
    main(["fit", "--ckpt_path", "last", "--config", "runs/version_0/config.yaml"])
    assert steps == [0, 1, 2, 3, 4, 5]


def test_a_moved_run_names_only_the_checkpoints_that_exist(fit, capsys, monkeypatch):
    monkeypatch.setattr(CIFAR100DataModule, "validates_on_test", False)
    main(fit)
    best = "runs/version_0/checkpoints/best.ckpt"
    assert f"{best}  {LAST.format(0)}\n" in capsys.readouterr().out
    os.rename(LAST.format(0), "moved.ckpt")
    os.remove(best)
    main(
        [*fit, "--ckpt_path=moved.ckpt", "--trainer.max_epochs=2", "--trainer.limit_val_batches=0"]
    )
    assert f"Checkpoints:       {LAST.format(1)}\n" in capsys.readouterr().out


def test_sigterm_to_the_loaders_workers_too_costs_no_batch(fit, at_step):
    def terminate_all():
        workers = {*multiprocessing.active_children()} - others
        assert workers
        for process in workers:
            subprocess.run(["sh", "-c", f"kill {process.pid}"], check=True)  # not from its parent
            process.join(0.2)
        signal.raise_signal(signal.SIGTERM)

    others = {*multiprocessing.active_children()}
    at_step({1: terminate_all})
    with pytest.raises(SystemExit, match="143"):
        main([*fit, "--data.num_workers=1"])
    assert torch.load(LAST.format(0))["global_step"] == 2


def test_sigterm_before_training_is_reported_too(fit, monkeypatch, capsys):
    monkeypatch.setattr(trainer, "check_strategy", lambda _: signal.raise_signal(signal.SIGTERM))
    before = signal.getsignal(signal.SIGTERM)
    with pytest.raises(SystemExit, match="143"):
        main(fit)
    assert capsys.readouterr().err == "lit-shift: error: stopped by SIGTERM\n"
    assert signal.getsignal(signal.SIGTERM) == before


def test_a_requeued_slurm_job_resumes(fit, at_step, monkeypatch):
    for name, value in {"JOB_ID": 7, "NTASKS": 1, "PROCID": 0, "LOCALID": 0, "NODEID": 0}.items():
        monkeypatch.setenv(f"SLURM_{name}", str(value))
    monkeypatch.setattr(signal_connector, "call", lambda _: os.kill(os.getpid(), signal.SIGTERM))
    steps = at_step({4: send(signal.SIGUSR1)})
    with pytest.raises(SystemExit, match="143"):
        main([*fit, "--trainer.max_epochs=3"])
    steps.clear()
    monkeypatch.setenv("SLURM_RESTART_COUNT", "1")
    main([*fit, "--trainer.max_epochs=3"])
    assert steps == [6, 7, 8]
    assert torch.load("runs/version_0/hpc_ckpt_1.ckpt")["global_step"] == 5


def touch(*paths):
    for time, path in enumerate(map(Path, paths)):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()
        os.utime(path, (time, time))


def settings(ckpt_path=None, lr=0.1, **trainer):
    trainer = {"default_root_dir": None, "callbacks": None, "logger": None, **trainer}
    return Namespace(ckpt_path=ckpt_path, model=Namespace(lr=lr), trainer=Namespace(**trainer))


def test_only_the_same_job_and_settings_resume_and_only_after_a_restart(monkeypatch):
    def found(job, **changes):
        monkeypatch.setenv("SLURM_JOB_ID", job)
        return run_folders.before_requeue(
            settings().trainer, run_folders.job_mark(settings(**changes))
        )

    assert found("7") is None
    run_folders.create("runs", run_folders.job_mark(settings()))
    touch(LAST.format(0), LAST.format(1))
    assert found("7") is None
    monkeypatch.setenv("SLURM_RESTART_COUNT", "1")
    assert [found("7"), found("8"), found("7", lr=1)] == [LAST.format(0), None, None]


def test_keywords_find_the_newest_checkpoint():
    def resolve(keyword, **trainer):
        return run_folders.resolve(settings(keyword, **trainer), "test", lambda paths: paths[0])

    with pytest.raises(InputError, match="last finds no such checkpoint in runs"):
        resolve("last")
    best, hpc = "runs/version_1/checkpoints/best.ckpt", "runs/version_0/hpc_ckpt_2.ckpt"
    own, logged = "a[1]/last.ckpt", "logs/name/version_0/checkpoints/last.ckpt"
    touch(LAST.format(9), "runs/version_0/hpc_ckpt_1.ckpt", hpc, best, LAST.format(2), own, logged)
    assert [resolve(word) for word in ("last", "best", "hpc")] == [LAST.format(2), best, hpc]
    assert resolve("last", callbacks=[Namespace(init_args=Namespace(dirpath="a[1]"))]) == own
    assert resolve("last", logger=Namespace(init_args=Namespace(save_dir="logs"))) == logged


def test_a_runs_config_confines_the_keywords_to_that_run_and_its_continuations():
    def resolve(run):
        config = settings("last")
        config.config = [f"runs/version_{run}/config.yaml"]
        return run_folders.resolve(config, "test", None)

    touch(*map(LAST.format, range(4)))
    for run, source in enumerate(["null", LAST.format(0), f"/moved/{LAST.format(1)}", "null"]):
        Path(path := f"runs/version_{run}/config.yaml").write_text(f"ckpt_path: {source}")
        os.utime(path, (run, run))
    assert [resolve(run) for run in range(4)] == [LAST.format(2)] * 3 + [LAST.format(3)]


def test_a_spawned_process_that_fails_names_its_cause(fit):
    with pytest.raises(SystemExit, match=r"(?s)^lit-shift: error: .*training diverged"):
        main([*fit, "--model.lr=1e30", "--trainer.strategy=ddp_fork"])


def test_divergence_gets_one_line(fit):
    with pytest.raises(SystemExit, match=r"^lit-shift: error: training diverged: .* at step \d"):
        main([*fit, "--model.lr=1e30"])
    assert not Path(LAST.format(0)).exists()


def test_a_full_disk_gets_one_line(fit, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(SystemExit, match=r"^lit-shift: error: cannot write .*ckpt: No space left"):
        main(fit)


def test_weights_alone_cannot_be_resumed(fit):
    main(
        [*fit, "--trainer.callbacks=ModelCheckpoint", "--trainer.callbacks.save_weights_only=true"]
    )
    (path,) = Path("runs/version_0/checkpoints").iterdir()
    with pytest.raises(SystemExit, match="holds weights alone"):
        main([*fit, f"--ckpt_path={path}"])


def test_help_is_one_screen_and_leads_to_the_rest(capsys):
    def printed(*args):
        with pytest.raises(SystemExit, match="0"):
            main(list(args))
        return capsys.readouterr().out

    everything = printed("fit", "--help_all")
    assert "--trainer.gradient_clip_val" in everything
    for command in ("fit", "validate", "test"):
        short = printed(command, "--help")
        assert short.count("\n") <= 24 and f"  lit-shift {command} --config" in short
        named = {word for word in short.split() if word.startswith(("--model.", "--trainer."))}
        assert all(option in everything for option in named)


def test_only_the_first_node_makes_a_run_folder(monkeypatch):
    for node in ("1", "0"):
        monkeypatch.setenv("NODE_RANK", node)
        run_folders.create("runs", None)
    assert [path.name for path in Path("runs").iterdir()] == ["version_0"]


def test_untrained_weights_are_not_evaluated(fit):
    with pytest.raises(SystemExit, match="no trained weights to evaluate; give --ckpt_path"):
        main(["validate", *fit[1:]])


@pytest.mark.parametrize(("strategy", "devices"), [("ddp_fork", []), ("ddp_spawn", ["cuda"])])
def test_cuda_is_left_alone_before_a_fork(fit, monkeypatch, strategy, devices):
    def note(cli):
        cli.trainer.strategy.parallel_devices = [torch.device("cuda", 0)]

    asked = []
    monkeypatch.setattr(trainer.ClassifierCLI, "after_instantiate_classes", note)
    monkeypatch.setattr(trainer.native, "available", lambda kind, _: asked.append(kind))
    monkeypatch.setattr(
        "lightning.pytorch.trainer.call._call_and_handle_interrupt", lambda *_: None
    )
    main([*fit, f"--trainer.strategy={strategy}"])
    assert asked == devices
