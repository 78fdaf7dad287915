import re
from pathlib import Path

import pytest
import torch
import yaml
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from lit_shift.cli import recipes, trainer_help
from lit_shift.cli.main import main
from tests.support import ROOT, python

LAST = "runs/version_0/checkpoints/last.ckpt"


def logged(run, tag):
    return EventAccumulator(f"runs/version_{run}").Reload().Scalars(tag)[-1].value


def test_fit_then_validate_and_test_from_the_checkpoint_alone(fit, data, capsys):
    main(fit)
    out = capsys.readouterr().out
    assert f"Held-out accuracy: {logged(0, 'val/top1'):.2%} top-1" in out
    assert LAST in out
    assert "TensorBoard log:   runs/version_0" in out
    main(["validate", "--ckpt_path", LAST, *data])
    main(["test", "--ckpt_path", LAST, *data])
    assert logged(0, "val/loss") == logged(1, "val/loss") == logged(2, "test/loss")


def test_a_saved_config_repeats_the_run(fit):
    main(fit)
    main(["fit", "--config", "runs/version_0/config.yaml"])
    assert logged(0, "val/loss") == logged(1, "val/loss")


@pytest.mark.filterwarnings("error:The dirpath has changed")
@pytest.mark.parametrize("head", [[], ['--model.head={"num_active": 2}']])
def test_flags_override_the_checkpoint(fit, data, head):
    main([*fit, "--model.momentum=0.5", *head])
    changes = ["--model.lr=0.003", "--model.weight_decay=0", "--trainer.max_epochs=2"]
    main(["fit", *changes, "--ckpt_path", LAST, *data])
    resumed = torch.load("runs/version_1/checkpoints/last.ckpt")
    groups = resumed["optimizer_states"][0]["param_groups"]
    assert {(g["lr"], g["weight_decay"], g["momentum"]) for g in groups} == {(0.003, 0, 0.5)}
    assert (resumed["epoch"], resumed["hyper_parameters"]["lr"]) == (1, 0.003)


def test_each_run_has_its_own_folder_without_a_logger(fit):
    for run in range(2):
        main([*fit, "--trainer.logger=false"])
        assert Path(f"runs/version_{run}/config.yaml").is_file()
        assert Path(f"runs/version_{run}/checkpoints/last.ckpt").is_file()


def test_the_demo_recipe_keeps_its_own_data_defaults():
    sizes = ["--data.train_size=128", "--data.held_out_size=36", "--trainer.max_epochs=1"]
    main(["fit", "--config=demo/glyphs", "--trainer.accelerator=cpu", *sizes])
    config = yaml.safe_load(Path("runs/version_0/config.yaml").read_text())
    assert config["data"]["init_args"]["batch_size"] == 64
    assert torch.load(LAST)["global_step"] == 2


def test_a_users_recipe_as_windows_saves_it(fit):
    Path("mine.yaml").write_bytes(
        "model:\r\n  lr: 1e-3\r\ndata:\r\n  flip: no\r\n".encode("utf-8-sig")
    )
    main([*fit, "-c", "mine.yaml"])
    config = yaml.safe_load(Path("runs/version_0/config.yaml").read_text())
    assert (config["model"]["lr"], config["data"]["init_args"]["flip"]) == (0.001, False)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--config", "cifar100/nothing"], "neither a file nor a recipe; see `lit-shift recipes`"),
        (["--data.root", "absent"], "data root absent does not exist"),
        (["--data.batch_size", "0"], "batch_size must be at least 1"),
        (["--model.name", "nothing"], "timm has no model 'nothing'"),
        (["--trainer.strategy", "deepspeed_stage_2"], "deepspeed_stage_2 shards the model"),
        (["--trainer.strategy", "dp"], "invalid strategy name"),
        (["--ckpt_path", "absent.ckpt"], r"checkpoint absent\.ckpt: No such file"),
        (["--ckpt_path", "objects.ckpt"], "more than tensors and plain values"),
        (["--ckpt_path", "weights.ckpt"], "not written by lit_shift's Classifier"),
    ],
)
def test_mistakes_get_one_line(fit, options, message):
    torch.save({"path": Path()}, "objects.ckpt")
    torch.save({"weight": torch.ones(1)}, "weights.ckpt")
    with pytest.raises(SystemExit, match=f"^lit-shift: error: .*{message}"):
        main([*fit, *options])


@pytest.mark.parametrize(
    ("args", "answer"),
    [
        ("--help", "name the classes"),
        ("recipes", "demo/glyphs"),
        ("test --help", "on the test split"),
        ("fit --config demo/glyphs --epochs=3", "there is no option --epochs"),
        ("predict a b --tpo 3", "unrecognized arguments: --tpo"),
        ("prepare images --help", "--jpeg-quality"),
    ],
)
def test_help_and_mistyped_flags_are_answered_without_torch(args, answer):
    result = python("-X", "importtime", ROOT / "lit_shift_launcher.py", *args.split())
    assert answer in result.stdout + result.stderr
    assert "lit_shift.cli.options" in result.stderr and " torch\n" not in result.stderr


def test_the_early_check_knows_every_section(capsys):
    with pytest.raises(SystemExit):
        main(["fit", "--help_all"])
    listed = set(
        re.findall(r"^  (?:-\w, |-\w \w+, )?--(\w+)", capsys.readouterr().out, re.MULTILINE)
    )
    assert listed - {"help"} == set(trainer_help.SECTIONS.split()) - {"help_all"}


def test_a_file_wins_over_a_recipe_of_the_same_name():
    Path("demo").mkdir()
    Path("demo/glyphs.yaml").write_text("seed_everything: 0")
    args = ["--config", "demo/glyphs.yaml", "-c=demo/glyphs"]
    assert recipes.with_recipe_paths(args) == [*args[:2], f"-c={recipes.shipped()['demo/glyphs']}"]
