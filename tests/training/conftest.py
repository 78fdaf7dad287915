import pytest
from lightning.pytorch import Trainer

from lit_shift.data import CIFAR100DataModule


@pytest.fixture
def trainer(tmp_path):
    quiet = {"enable_progress_bar": False, "enable_model_summary": False, "log_every_n_steps": 1}
    return lambda **kwargs: Trainer(accelerator="cpu", default_root_dir=tmp_path, **quiet, **kwargs)


@pytest.fixture
def data(cifar_folders):
    return CIFAR100DataModule(cifar_folders, batch_size=6, loader="torch")
