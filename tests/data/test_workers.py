"""The loaders' worker processes."""

import multiprocessing
import os
import signal
import time
import warnings
from types import SimpleNamespace

import pytest
import torch

from lit_shift._errors import InputError
from lit_shift.data import ImageFolderDataModule, reading, torch_loader
from tests.samples import write_photos


@pytest.mark.parametrize(
    ("allowed", "on_node", "share"), [(32, None, 8), (8, 32, 8), (32, 32, 8), (2, None, 1)]
)
def test_the_cores_are_divided_among_four_processes_once(monkeypatch, allowed, on_node, share):
    monkeypatch.setattr(reading, "cores", lambda: allowed)
    monkeypatch.setenv("SLURM_CPUS_ON_NODE", str(on_node or ""))
    assert reading.share_of_cores(4) == share


@pytest.mark.parametrize(("most_threads", "processes"), [(4, 1), (1, 2)])
def test_threads_and_processes_give_chunks_and_errors_in_order(
    monkeypatch, most_threads, processes
):
    def read(indices):
        if 325 in indices:
            raise InputError("325 is bad")
        return indices.tolist(), os.getpid()

    monkeypatch.setattr(reading, "MOST_THREADS", most_threads)
    found = []
    with pytest.raises(InputError, match=r"^325 is bad$"):
        found += reading.chunks(read, 400, workers=2, begin=32)
    assert [index for own, _ in found for index in own] == [*range(32, 320)]
    assert len({pid for _, pid in found}) == processes


def test_a_worker_whose_parent_is_a_fork_server_ends_when_its_loader_says_so(monkeypatch):
    def work():
        torch_loader._outlive_sigterm(0)
        ready.set()
        time.sleep(10)
        os._exit(1)

    monkeypatch.setattr(os, "getppid", lambda: 1)
    context = multiprocessing.get_context("fork")
    ready, worker = context.Event(), context.Process(target=work)
    worker.start()
    ready.wait()
    os.kill(worker.pid, signal.SIGTERM)
    worker.join()
    assert worker.exitcode == 0


@pytest.mark.parametrize(
    ("cores", "device", "asked", "processes"),
    [(3, "cpu", None, 0), (3, "cpu", 2, 2), (8, "cpu", None, 8), (3, "cuda", None, 3)],
)
def test_a_few_cores_that_train_read_between_the_steps(
    tmp_path, monkeypatch, cores, device, asked, processes
):
    monkeypatch.setattr(reading, "cores", lambda: cores)
    options = {"root": write_photos(tmp_path), "batch_size": 4, "image_size": 8, "crop_size": 6}
    data = ImageFolderDataModule(**options, loader="torch", num_workers=asked)
    strategy = SimpleNamespace(root_device=torch.device(device))
    data.trainer = SimpleNamespace(
        strategy=strategy, world_size=1, global_rank=0, num_devices=1, current_epoch=0
    )
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that this machine has fewer cores
        loader = data.train_dataloader()
    assert loader.num_workers == processes
    if not processes:
        alone = ImageFolderDataModule(**options, loader="torch", num_workers=0)
        torch.testing.assert_close([*loader], [*alone.train_dataloader()], rtol=0, atol=0)
