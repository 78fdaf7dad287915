"""The shipped recipes: their rates at every boundary, and that each family runs."""

import shutil
from pathlib import Path

import pytest
import timm
import torch
import yaml

from lit_shift.cli.main import main
from lit_shift.cli.recipes import shipped, with_recipe_paths
from lit_shift.training import Classifier
from tests.samples import write_features, write_photos

RECIPES = {name: yaml.safe_load(path.read_text()) for name, path in shipped().items()}
OURS = ("_short", "_augmented", "_muon")
PAPERS_CIFAR = [n for n in RECIPES if n.startswith("cifar100/") and not n.endswith(OURS)]
IMAGENET = [name for name in RECIPES if name.startswith("imagenet/")]
LAST = "runs/version_0/checkpoints/last.ckpt"


def assert_rates(recipe, rates, steps, span, weight_decay):
    """`rates` maps the first step of each stretch to its rate."""
    module = Classifier(**recipe["model"], model_kwargs={"device": "meta"})
    assert (module.hparams.momentum, module.hparams.weight_decay) == (0.9, weight_decay)
    for (first, rate), end in zip(rates.items(), [*list(rates)[1:], steps], strict=True):
        for step in (first, end - 1):
            assert module.hparams.lr * module.schedule.factor(step, span) == pytest.approx(rate)


def test_they_are_listed_and_cover_every_model(capsys):
    main(["recipes"])
    lines = capsys.readouterr().out.splitlines()
    assert [line.split()[0] for line in lines] == list(RECIPES)
    assert all(line.endswith(".") for line in lines)
    ours = timm.list_models(module=["addressnet", "mobilenet", "shiftresnet"])
    trained = {RECIPES[name]["model"]["name"].split(".")[0] for name in PAPERS_CIFAR + IMAGENET}
    assert trained == set(ours)


@pytest.mark.parametrize("name", PAPERS_CIFAR)
def test_the_papers_cifar_schedule(name):
    recipe = RECIPES[name]
    assert (recipe["model"]["name"], recipe["trainer"]["max_epochs"]) == (name.split("/")[1], 300)
    assert recipe["data"] == {"class_path": "lit_shift.data.CIFAR100DataModule"}
    rates = {0: 0.1, 32_000: 0.01, 48_000: 1e-3, 64_000: 5e-4, 80_000: 2.5e-4, 96_000: 1.25e-4}
    assert_rates(recipe, {**rates, 112_000: 6.25e-5}, 117_300, 0, 5e-4)


@pytest.mark.parametrize("name", IMAGENET)
def test_the_papers_imagenet_schedule(name):
    recipe, epoch = RECIPES[name], 5005
    assert recipe["trainer"]["max_epochs"] == 90
    assert_rates(recipe, {0: 0.1, 30 * epoch: 0.01, 60 * epoch: 1e-3}, 90 * epoch, epoch, 1e-4)
    size = timm.models.get_pretrained_cfg(recipe["model"]["name"]).input_size[1]
    assert recipe["data"].get("init_args", {}).get("crop_size", 224) == size


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("imagenet/address_mobilenet_160", []),
        ("finetune/folders", ["--model.model_kwargs.pretrained=false", "--data.crop_size=32"]),
        ("finetune/addressnet", []),
    ],
)
def test_photo_recipes_run(name, options, tmp_path):
    data = [f"--data.root={write_photos(tmp_path / 'photos')}", "--data.loader=torch"]
    main(["fit", "--config", name, *data, *options, "--trainer.max_epochs=1"])
    checkpoint = torch.load(LAST)
    assert checkpoint["hyper_parameters"]["num_classes"] == 3 and checkpoint["global_step"] == 1


def test_a_run_starts_from_another_and_then_resumes_without_it(fit, tmp_path):
    main([*fit, "--model.name=addressnet_32"])
    first = Path(LAST).rename("first.ckpt")
    photos = write_photos(tmp_path / "photos")
    for split in ("train", "val"):
        shutil.copytree(photos / split / "bear", photos / split / "dog")
    data = [f"--data.root={photos}", "--data.loader=torch", "--data.augment_policy=rand_augment"]
    start = [f"--model.initial_checkpoint={first}", "--trainer.max_epochs=1"]
    with pytest.warns(UserWarning, match="holds addressnet_32"):
        main(["fit", "--config", "finetune/addressnet", *data, *start])
    first.unlink()
    again = ["--ckpt_path=last", "--trainer.max_epochs=2"]
    main(["fit", "--config", "runs/version_1/config.yaml", *again])
    checkpoint = torch.load(LAST.replace("_0", "_2"))
    assert checkpoint["state_dict"]["head.fc.weight"].shape == (4, 24)
    assert checkpoint["lit_shift"]["data_module"]["options"]["augment_policy"] == "rand_augment"
    main(["validate", f"--ckpt_path={LAST.replace('_0', '_2')}", "--data.loader=torch"])


@pytest.mark.parametrize("name", ["dense", "hashed", "hashed_votes"])
def test_feature_recipes_learn(name, tmp_path, capsys):
    root = write_features(tmp_path / "rows", classes=40, rows=128)
    data = [f"--data.root={root}", "--data.loader=torch"]
    head = ["--model.head.num_active=8"] * (name != "dense")
    main(["fit", "--config", f"imagenet10k/{name}", *data, *head, "--data.batch_size=64"])
    assert "Held-out accuracy: 100.00% top-1" in capsys.readouterr().out
    assert torch.load(LAST)["state_dict"]["fc.weight"].shape == (40, 32)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("model:\n  lr: 1\n".encode("utf-16"), "not UTF-8 text; save it as UTF-8"),
        (b"model:\n\tlr: 1\n", "not valid YAML: .*line 2"),
        (b"My recipe\n\nmodel:\n  lr: 1\n", "not valid YAML: .*line 3"),
        (b"model:\n  lr: 1\nmodel:\n  name: a\n", "sets model on line 1 and on line 3"),
        (b"trainer:\n  max_epochs: 010\n", "line 2: YAML reads 010 as 8"),
        (b"model:\n  milestones: [32,000]\n", "line 2: .* without .* thousands separators"),
        (b"trainer:\n  max_time: 1:12:00:00\n", "line 2: .* as one number; put it in quotes"),
        (b"", "no lines of the form `key: value`"),
        (b"model;lr;1\n", "no lines of the form `key: value`"),
    ],
)
def test_a_recipe_that_an_editor_has_spoilt_names_the_cause(tmp_path, content, message):
    (tmp_path / "mine.yaml").write_bytes(content)
    with pytest.raises(SystemExit, match=f"^lit-shift: error: .*mine.yaml.*{message}"):
        main(["fit", "--config", "mine.yaml"])


def test_a_forgotten_value_is_named(tmp_path):
    (tmp_path / "mine.yaml").write_text("model:\n  head: null\ntrainer:\n  max_epochs:\n")
    with pytest.warns(UserWarning, match="line 4: max_epochs has no value"):
        with_recipe_paths(["--config", "mine.yaml"])
