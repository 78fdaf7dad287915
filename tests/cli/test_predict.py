import json
import shutil

import pytest
import timm
import torch

from lit_shift.cli.main import main
from lit_shift.data import CIFAR100DataModule
from tests.samples import CLASSES, TINY

LAST = "runs/version_0/checkpoints/last.ckpt"


@pytest.mark.parametrize("head", [[], ['--model.head={"num_active": 2}']])
def test_it_agrees_with_the_checkpoint_in_timm(fit, cifar_folders, capsys, head):
    main([*fit, *head])
    images, _ = next(iter(CIFAR100DataModule(cifar_folders, loader="torch").val_dataloader()))
    model = timm.create_model("addressnet_20", num_classes=3, checkpoint_path=LAST, **TINY).eval()
    shutil.move(cifar_folders / "test", "new")
    shutil.rmtree(cifar_folders)
    capsys.readouterr()
    main(["predict", LAST, "new", "--json"])
    lines = [json.loads(line) for line in capsys.readouterr().out.splitlines()]
    assert lines[0]["file"] == "new/apple/000.png"
    found = torch.tensor([[line["top"][name] for name in CLASSES] for line in lines])
    torch.testing.assert_close(found, model(images).softmax(1))


def test_a_bad_file_or_output_is_named_and_the_others_are_still_read(fit, cifar_folders, capsys):
    main(fit)
    shutil.copy(cifar_folders / "test/apple/000.png", "two\nlines.png")
    capsys.readouterr()
    with pytest.raises(SystemExit, match="1 of 2 images could not be read"):
        main(["predict", LAST, "absent.png", "two\nlines.png"])
    printed = capsys.readouterr()
    assert "absent.png" in printed.err
    assert printed.out.count("\n") == 1 and printed.out.count("%") == 3

    checkpoint = torch.load(LAST)
    for value, message in [(1e30, "1 of 1 images"), (torch.nan, "its run diverged")]:
        for name, weights in checkpoint["state_dict"].items():
            if name.endswith("weight"):
                weights.fill_(value)
        torch.save(checkpoint, "diverged.ckpt")
        with pytest.raises(SystemExit, match=message):
            main(["predict", "diverged.ckpt", "two\nlines.png", "--json"])
        assert not capsys.readouterr().out
