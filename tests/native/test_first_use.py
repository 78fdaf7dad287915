"""The child process that checks a CUDA build. Its real comparison is tested on the emulator."""

import sys
import time
import warnings
from pathlib import Path

import pytest
import torch

import lit_shift
from lit_shift.native import KernelError, backend, first_use, loaders
from tests.support import using_backend

PASSES = f"print({first_use.VERDICT!r} + '[]')"


@pytest.fixture
def new_process(monkeypatch, tmp_path):
    """Gives the back end a new loader, whose child runs this code. GPU 2 is of another kind."""
    monkeypatch.setattr(first_use, "IMPORT", "import os, sys, time\n")
    monkeypatch.setattr(torch.cuda, "get_device_name", ["T4", "T4", "H100"].__getitem__)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 1)

    def start(code, cache=tmp_path):
        loader = loaders.CudaLoader()
        loader.load = lambda: cache / "cuda.so"
        monkeypatch.setitem(backend.LOADERS, "cuda", loader)
        monkeypatch.setattr(first_use, "COMPARE", code)
        return loader

    return start


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("os.kill(os.getpid(), 9)", "ended by signal 9"),
        ("raise RuntimeError('an illegal memory access')", "(?s)status 1.*an illegal memory"),
        ("pass", "ended with status 0"),
        ("time.sleep(100)", "did not end within 2 s"),
        (f"print({first_use.VERDICT!r} + '[\"stem\"]')", "on T4 they disagree .* in stem"),
    ],
)
def test_a_crash_a_hang_or_a_wrong_result_costs_one_warning(
    new_process, monkeypatch, tmp_path, code, message
):
    monkeypatch.setattr(first_use, "SECONDS", 2)
    new_process(code)
    began = time.monotonic()
    with using_backend("auto"), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert not backend.available("cuda") and not backend.available("cuda")
    assert [w.category for w in caught] == [RuntimeWarning]
    assert time.monotonic() - began < 30 and not list(tmp_path.iterdir())
    with pytest.raises(KernelError, match=message):
        backend.available("cuda")


def test_each_kind_of_gpu_is_checked_once_on_the_one_in_use(new_process, tmp_path):
    log = tmp_path / "log"
    for _ in range(2):
        new_process(f"print(sys.argv[3], file=open({str(log)!r}, 'a'))\n{PASSES}")
        assert all(backend.available("cuda", index) for index in (None, 0, 2, 1))
    assert log.read_text().split() == ["cuda:1", "cuda:2"]


def test_a_cache_that_cannot_be_written_is_checked_by_each_process(new_process, tmp_path):
    (cache := tmp_path / "a file").touch()  # permissions would not stop root
    new_process(PASSES, cache)
    assert backend.available("cuda")
    new_process("pass", cache)
    with pytest.raises(KernelError, match="failed their check"):
        backend.available("cuda")


def test_a_later_failure_withdraws_the_record(new_process, tmp_path):
    assert new_process(PASSES).faults(0) == [] and list(tmp_path.iterdir())
    with pytest.raises(RuntimeError, match="status 3"):
        new_process("sys.exit(3)").faults(0)
    assert not list(tmp_path.iterdir())


def test_a_frozen_program_is_not_started_again(new_process, monkeypatch):
    monkeypatch.setattr(sys, "frozen", True, raising=False)
    new_process(PASSES)
    with pytest.raises(KernelError, match="no Python interpreter"):
        backend.available("cuda")


def test_the_child_has_this_lit_shift_and_the_parents_path(monkeypatch, tmp_path):
    (tmp_path / "lit_shift.py").write_text("raise ImportError('another lit_shift')")
    (tmp_path / "only_here.py").touch()
    monkeypatch.syspath_prepend(tmp_path)
    code = f"""
import json, only_here, sys
from lit_shift.compiler import comparison
assert not {{"jsonargparse", "ffcv", "lightning"}} & set(sys.modules)
print({first_use.VERDICT!r} + json.dumps([comparison.__file__, library, device]))
"""
    monkeypatch.setattr(first_use, "COMPARE", code)
    file, *arguments = first_use.faults(Path("a b.so"), torch.device("cuda", 3))
    assert Path(file).parents[1] == Path(lit_shift.__file__).resolve().parent
    assert arguments == ["a b.so", "cuda:3"]
