from pathlib import Path

import torch

from lit_shift.training import Classifier
from tests.samples import TINY


def tiny(**settings):
    torch.manual_seed(0)
    return Classifier(**{"num_classes": 3, "model_kwargs": TINY, **settings})


def last(trainer):
    return Path(trainer.log_dir, "checkpoints", "last.ckpt")


def weights_of(module):
    return {key: value.clone() for key, value in module.model.state_dict().items()}
