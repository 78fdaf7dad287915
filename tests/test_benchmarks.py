"""What the benchmarks record, rehearsed at toy sizes on the CPU. Speeds are not tested."""

import json
import sys
import time

import pytest

from benchmarks.common import devices
from benchmarks.interfaces import __main__ as features
from benchmarks.interfaces.case import Race
from tools import gpu_check


def run(module, monkeypatch, out, *options):
    arguments = ["--device", "cpu", "--out", out, *options]
    monkeypatch.setattr(sys, "argv", [module.__name__, *map(str, arguments)])
    try:
        module.main()
    except SystemExit as ending:
        return ending.code, json.loads(out.read_text())
    return None, json.loads(out.read_text())


def test_gpu_check_saves_as_it_goes_and_keeps_other_stages(monkeypatch, tmp_path):
    def statuses(code, *options):
        monkeypatch.setattr(gpu_check, "COMPARISON", code)
        failed, saved = run(gpu_check, monkeypatch, out, "--stage", *options)
        return failed, {job["stage"]: job["status"] for job in saved["stages"].values()}

    out = tmp_path / "check.json"
    assert statuses("", "ops", "--seconds=-1") == (True, {"ops": "not run"})
    late = statuses("import time; time.sleep(100)", "sanitizer", "--seconds=1")
    assert late == (True, {"ops": "not run", "sanitizer": "out of time"})
    assert statuses("raise SystemExit(1)", "sanitizer")[1]["sanitizer"] == "failed"
    saved_meanwhile = f"assert 'started' in open({str(out)!r}).read()"
    assert statuses(saved_meanwhile, "sanitizer") == (False, {**late[1], "sanitizer": "passed"})
    assert list(tmp_path.iterdir()) == [out]

    out.write_text('{"another": "file"}')
    message, kept = run(gpu_check, monkeypatch, out, "--stage", "ops")
    assert "not a file of gpu_check" in message and kept == {"another": "file"}


def test_the_features_table_is_sorted_by_the_gap_and_needs_equal_results(tmp_path, monkeypatch):
    monkeypatch.setattr(features, "SECONDS", 1e-6)  # so each side runs once
    names = ("shift_conv_in_a_users_network", "head_add_classes")
    rows = [row for name in names for row in features.run_case(name, tmp_path, [0.1])]
    listed = [line.split("`")[1] for line in features.table(rows).splitlines()[2:]]
    assert listed == [row["case"] for row in sorted(rows, key=lambda row: -row["gap"])]
    assert all(row["ms"].keys() == row["megabytes"].keys() > {"ours"} for row in rows)
    with pytest.raises(SystemExit, match="wrong differs from ours"):
        features.measure(Race("", lambda: [1.0], {"wrong": lambda: [1.1]}))


def test_a_slow_peer_is_dropped_with_its_time_and_ours_never_is():
    def slow():
        time.sleep(0.05)

    turns = {"slow": (slow, 1), "quick": (lambda: None, 1), "native": (slow, 1)}
    result = devices.contest(turns, "cpu", 2, drop_beyond=1.5)
    assert list(result["ms"]) == result["compared"] == ["quick", "native"]
    assert result["dropped_after_first_ms"]["slow"] >= 50
