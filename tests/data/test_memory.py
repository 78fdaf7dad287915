"""A loader's own memory, without the file's pages, which the system takes back at will."""

import ctypes
import re
from pathlib import Path

import numpy as np
import pytest

from lit_shift.data import FeatureDataModule


def megabytes():
    ctypes.CDLL(None).malloc_trim(0)
    return int(re.search(r"RssAnon:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


@pytest.mark.parametrize("loader", ["torch", "ffcv"])
def test_it_is_flat_over_epochs_and_at_ten_times_the_data(tmp_path, loader):
    readings = []
    for rows in (1000, 10_000):  # 16 and 160 MB
        (root := tmp_path / str(rows)).mkdir()
        np.save(root / "train_features.npy", np.ones((rows, 4096), np.float32))
        np.save(root / "train_labels.npy", np.arange(rows) % 2)
        batches = FeatureDataModule(root, 50, 0.02, loader=loader).train_dataloader()
        for _ in range(4):
            readings += [megabytes() for number, _ in enumerate(batches) if number == 15]
    assert len(readings) == 8
    assert max(readings) - readings[0] < 30
    assert readings[-1] - readings[4] < 8
