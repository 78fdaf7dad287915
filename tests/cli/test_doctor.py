import pytest
import torch

from lit_shift.cli.main import main
from lit_shift.compiler import comparison
from lit_shift.functional import self_check
from lit_shift.native import backend, loaders, schemas
from tests.support import python, recording_kernels, using_backend


def test_it_checks_every_instruction_set_and_names_the_one_in_use():
    result = python("-m", "lit_shift", "doctor", env={"LIT_SHIFT_ISA": "baseline"})
    assert result.returncode == 0, result.stderr
    assert "CPU back end:    native" in result.stdout
    assert "Instruction set: baseline" in result.stdout
    assert (
        result.stdout.count("agrees")
        == len(backend.supported_instruction_sets()) + torch.cuda.device_count()
    )


def test_the_comparison_reaches_every_op(tmp_path):
    with recording_kernels(tmp_path / "reached"):
        assert not comparison.faults(torch.device("cpu"))
    declared = [s.split("(")[0] for s in schemas.SCHEMAS + schemas.CPU_SCHEMAS if "Tensor" in s]
    assert set(declared) <= set((tmp_path / "reached").read_text().split())


def test_it_catches_a_wrong_kernel(monkeypatch, capsys):
    right = self_check.shift_op
    monkeypatch.setattr(self_check, "shift_op", lambda x, moves, roll: right(x, moves, roll + 1))
    with pytest.raises(SystemExit, match="LIT_SHIFT_BACKEND=reference"):
        main(["doctor"])
    assert "WRONG in shift (" in capsys.readouterr().out


def test_it_catches_blocks_that_are_wrong_only_under_autocast(monkeypatch):
    right = self_check.fused_blocks
    monkeypatch.setattr(
        self_check, "fused_blocks", lambda a: right(a._replace(x=-a.x) if a.bfloat16 else a)
    )
    faults = self_check.faults(torch.device("cpu"))
    assert len(faults) == 6 and all("(bfloat16, " in fault for fault in faults)


def test_it_says_why_the_kernels_are_not_in_use(monkeypatch, tmp_path, capsys):
    with using_backend("reference"):
        main(["doctor"])
    assert "because LIT_SHIFT_BACKEND=reference" in capsys.readouterr().out
    monkeypatch.setenv("LIT_SHIFT_CACHE", str(tmp_path))
    monkeypatch.setenv("CXX", "absent-compiler")
    monkeypatch.setitem(backend.LOADERS, "cpu", loaders.CpuLoader())
    with using_backend("auto"), pytest.raises(SystemExit, match="without the kernels"):
        main(["doctor"])
    assert "reference (plain PyTorch), because" in capsys.readouterr().out
