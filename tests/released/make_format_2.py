"""Made format_2.tar.xz. It runs at commit dc8c57b, in an empty folder.

The archive holds a run's checkpoint, its exported folder, its bare state dict, and their logits.
"""

import json
import tarfile
from pathlib import Path

import torch

from lit_shift.cli.main import main
from lit_shift.training import Classifier
from tests.samples import TINY, write_folders

data = ["--data=lit_shift.data.CIFAR100DataModule", f"--data.root={write_folders(Path('cifar'))}"]
options = [f"--model.model_kwargs={json.dumps(TINY)}", "--seed_everything=0", "--data.batch_size=4"]
main(["fit", *data, *options, "--data.loader=torch", "--trainer.max_epochs=2"])
checkpoint = torch.load("runs/version_0/checkpoints/last.ckpt")
del checkpoint["callbacks"]  # they name this folder
checkpoint["lit_shift"]["data_module"]["options"]["root"] = "cifar"
torch.save(checkpoint, "images.ckpt")
main(["export", "images.ckpt", "folder"])
model = Classifier.load_from_checkpoint("images.ckpt").model.eval()
torch.save(model.state_dict(), "state.pt")
x = torch.randn(2, 3, 9, 8)
torch.save((x, model(x).detach()), "answers.pt")

with tarfile.open("format_2.tar.xz", "w:xz") as archive:
    for name in ("images.ckpt", "folder", "state.pt", "answers.pt"):
        archive.add(name)
