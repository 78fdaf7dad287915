import re

import pytest
import torch

from lit_shift.cli import doctor, doctor_benchmark
from lit_shift.cli.main import main
from tests.support import profiled_ops, using_backend


def test_it_races_the_kernels_against_plain_pytorch(monkeypatch, capsys):
    small = {"SERVED": "addressnet_20", "BATCH": 2, "CLASSES": 4096, "SECONDS": 0}
    for name, value in {**small, "FEWEST_ROUNDS": 1, "keep_freed_memory": lambda: None}.items():
        monkeypatch.setattr(doctor_benchmark, name, value)
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", False)
    monkeypatch.setattr(doctor, "_cpu_is_sound", lambda: True)
    medians, use_kernels = doctor_benchmark._medians, []

    def watched(race, device):
        for run, backend in ((race.ours, "native"), (race.plain, "reference")):
            with using_backend(backend), profiled_ops() as ran:
                run()
            use_kernels.append(any(name.startswith("lit_shift_kernels::") for name in ran))
        return medians(race, device)

    monkeypatch.setattr(doctor_benchmark, "_medians", watched)
    main(["doctor", "--benchmark"])
    assert len(re.findall(r"[\d.]+ ms +[\d.]+ ms +[\d.]+x\n", capsys.readouterr().out)) == 3
    assert use_kernels == [True, False] * 3


def test_it_needs_the_kernels():
    with using_backend("reference"), pytest.raises(SystemExit, match="unset LIT_SHIFT_BACKEND"):
        main(["doctor", "--benchmark"])
