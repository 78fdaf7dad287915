import json
import shutil
import sys
from pathlib import Path

import pytest

from benchmarks.training import curve as training_curve
from lit_shift.cli.main import main
from tests.cli.test_trainer import LAST, logged


def test_a_resumed_run_extends_the_curve_without_the_earlier_logs(fit, data, monkeypatch):
    def collect(run):
        monkeypatch.setattr(sys, "argv", ["", run, "--out=curve.json", "--plot=curve.png"])
        training_curve.main()
        epochs = json.loads(Path("curve.json").read_text())["epochs"]
        return {epoch: row["val/loss"] for epoch, row in epochs.items()}

    main(fit)
    main(["fit", "--trainer.max_epochs=2", "--ckpt_path", LAST, *data])
    first, second = (pytest.approx(logged(run, "val/loss"), rel=1e-3) for run in range(2))
    assert collect("runs/version_0") == {"1": first}
    shutil.rmtree("runs/version_0")
    assert collect("runs/version_1") == {"1": first, "2": second}
    with pytest.raises(SystemExit, match="runs has no log of a finished epoch"):
        collect("runs")
    assert Path("curve.png").read_bytes().startswith(b"\x89PNG")
