"""Runs on a folder of classes, and the commands that come after them."""

import json
import re
import shutil
from pathlib import Path

import pytest
import torch
from lightning.pytorch import LightningDataModule, Trainer

from lit_shift.cli.main import main
from lit_shift.data import ImageFolderDataModule, folders
from lit_shift.training import Classifier
from tests.samples import CLASSES, TINY, photo, write_photos

LAST = "runs/version_{}/checkpoints/last.ckpt"
DATA = {"root": "photos/train", "image_size": 8, "crop_size": 8, "num_workers": 0}
OPTIONS = ["--data=ImageFolderDataModule", "--data.loader=torch", "--trainer.accelerator=cpu"]
OPTIONS += [f"--data.{key}={value}" for key, value in DATA.items()]
MODEL = ["--model.name=addressnet_20", f"--model.model_kwargs={json.dumps(TINY)}"]
ONE_EPOCH = ["--trainer.max_epochs=1", "--trainer.accelerator=cpu"]
FIT = ["fit", *OPTIONS, *MODEL, *ONE_EPOCH, "--data.val_fraction=0.4"]


@pytest.fixture
def root(tmp_path):
    return write_photos(tmp_path / "photos", train=6) / "train"


@pytest.mark.filterwarnings("ignore:left out")
def test_a_checkpoint_keeps_its_numbering(root, monkeypatch):
    (root / "New folder").mkdir()
    with monkeypatch.context() as earlier:  # every folder is a class
        earlier.setattr(folders, "class_names", folders.folder_names)
        main(FIT)
    main([*FIT, "--trainer.max_epochs=2", "--ckpt_path", LAST.format(0)])
    assert torch.load(LAST.format(1))["lit_shift"]["data"]["classes"] == ["New folder", *CLASSES]
    data = ImageFolderDataModule(**DATA, loader="torch")
    trainer = Trainer(accelerator="cpu", logger=False)
    trainer.validate(Classifier.load_from_checkpoint(LAST.format(1)), data)
    assert data.split("train").labels.unique().tolist() == [1, 2, 3]


def test_evaluate_scores_the_photos_that_the_run_held_out(root, capsys):
    main(FIT)
    accuracy = re.search(r"accuracy: (\S+ top-1)", capsys.readouterr().out)[1]
    held = len(ImageFolderDataModule(root, val_fraction=0.4).split("val").labels)
    main(["export", LAST.format(0), "folder"])
    for path in root.glob("*/*"):
        path.rename(path.with_stem(f"IMG_{path.stem}"))
    shutil.move(root, "tidied")
    remark = f", leaving out {18 - held} that the model was trained on"
    for number, model in enumerate([LAST.format(0), "folder"]):
        main(["evaluate", model, "tidied", f"--out={number}"])
        line = f"{accuracy} and 100.00% top-5 on {held} photos in tidied{remark}\n"
        assert line in capsys.readouterr().out
    assert f"{remark}</h1>" in Path("0/report.html").read_text("utf-8")
    main(["evaluate", "folder", "tidied", "--out=all", "--count-duplicates"])
    assert f"on 18 photos in tidied, counting {18 - held} that" in capsys.readouterr().out


def test_last_is_the_last_run_of_these_data_and_this_model(root, caplog):
    def resumed(*options):
        caplog.clear()
        main([*FIT, "--ckpt_path=last", *options])
        return re.findall(r"nothing was trained, since (\S+)", caplog.text)

    main(FIT)
    write_photos(Path("other"), train=5)
    wider = f"--model.model_kwargs={json.dumps({**TINY, 'stem_width': 12})}"
    for difference in ("--data.root=other/train", wider):
        with pytest.warns(UserWarning, match="this model and these data, so training starts"):
            assert not resumed(difference)
    shutil.copytree(root, "copy")
    assert resumed("--data.root=copy") == [LAST.format(0)]
    main(["validate", "--ckpt_path=last", *OPTIONS, "--data.root=other/train"])
    assert f"checkpoint at {LAST.format(1)}" in caplog.text
    photo(0, 99).save(root / "apple/new.png")
    with pytest.raises(SystemExit, match=f"has changed since {LAST.format(0)} was trained on it"):
        resumed()
    with pytest.raises(SystemExit, match=r"nothing was trained, .* on other data"):
        main([*FIT, f"--ckpt_path={LAST.format(0)}"])


class OwnData(LightningDataModule):
    def __init__(self, folder: Path, sides: tuple[int, int] = (8, 8)):
        super().__init__()
        self.batch = torch.rand(2, 3, *sides), torch.arange(2)

    def train_dataloader(self):
        return torch.utils.data.DataLoader([self.batch], None)


@pytest.mark.filterwarnings("ignore:--ckpt_path last finds no")
def test_a_users_own_data_are_told_apart_by_their_options(caplog):
    own = [f"--data={__name__}.OwnData", "--trainer.limit_val_batches=0", "--ckpt_path=last"]
    for folder in "aba":
        main(["fit", *MODEL, *own, f"--data.folder={folder}", *ONE_EPOCH])
    assert re.findall(r"nothing was trained, since (\S+)", caplog.text) == [LAST.format(0)]
