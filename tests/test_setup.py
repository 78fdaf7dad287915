"""The set-up of `make` and `.ci/run`, on a PATH whose installers only write down their calls."""

import shutil
import subprocess

import pytest

from tests.support import ROOT

STUBS = {
    "id": "echo ${USER_ID:-0}",
    "g++": "",
    "git": "",
    "cmake": "",
    "aarch64-linux-gnu-g++": "",
    "qemu-aarch64": "",
    "nvcc": "",
    "pkg-config": '[ "$2" != opencv4 ] || [ -z "$NO_OPENCV" ]',
    "sudo": 'echo sudo >>"$LOG"; exec "$@"',
    "apt-get": """echo "apt-get $*" >>"$LOG"; [ -z "$APT_FAILS" ] || exit 100
        case "$*" in *" make") ln -s "$MAKE_ITSELF" "$PATH/make";; esac""",
    "tool": 'echo "${0##*/} $CUDA_HOME" >>"$LOG"; [ "${0##*/}" != "$FAILS" ]',
    "python3": """case "$*" in
        *ensurepip*) [ -z "$BARE_PYTHON" ];;
        *version_info*) echo python3.11;;
        *sysconfig*) echo "$PATH$BARE_PYTHON";;
        *torch*) echo "${TORCH_CUDA-13.0}";;
        "-m venv "*) echo venv >>"$LOG"; mkdir -p "$3/bin"; ln -s "$PATH/python3" "$3/bin/python"
            for name in pip ruff mypy pytest lit-shift; do ln -s "$PATH/tool" "$3/bin/$name"; done;;
        *cuda-toolkit*) echo "pip $4" | tee -a "$LOG"
            lib=.venv/lib/python3.11/site-packages/nvidia/cu13/lib
            mkdir -p $lib; touch $lib/libcudart.so.13;;
        "-m pip "*) echo "pip $5" >>"$LOG";;
        esac""",
    "Python.h": "",
}
REAL = ("sh", "bash", "make", "env", "cat", "dirname", "ln", "mkdir", "sed", "tee", "touch")
CHECKS = ["ruff", "ruff", "mypy", "pytest", "pytest"]
INSTALLS = ["pip .[dev]", "pip timm==1.0.26"]
DEPLOY = "cmake g++-aarch64-linux-gnu qemu-user libjpeg-dev libpng-dev liblcms2-dev"
FFCV = "pkg-config libopencv-dev libturbojpeg0-dev libgl1 libglib2.0-0"


def apt(packages):
    return ["apt-get update", f"apt-get install --yes --no-install-recommends {packages}"]


@pytest.fixture
def run(tmp_path):
    """Runs a command in a fresh clone. Gives its result, and the calls that it made."""
    clone, tools, log = tmp_path / "a clone", tmp_path / "bin", tmp_path / "log"
    for name in (".ci", "scripts"):
        shutil.copytree(ROOT / name, clone / name)
    for name in ("Makefile", "pyproject.toml", "setup.py"):
        shutil.copy2(ROOT / name, clone)
    tools.mkdir()
    for name, body in STUBS.items():
        (tools / name).write_text(f"#!/bin/sh\n{body}\n")
        (tools / name).chmod(0o755)
    for name in REAL:
        (tools / name).symlink_to(shutil.which(name))

    def run(command, without=(), **env):
        for name in without:
            (tools / name).unlink()
        log.write_text("")
        env |= {"PATH": str(tools), "LOG": str(log), "MAKE_ITSELF": shutil.which("make")}
        result = subprocess.run(command.split(), cwd=clone, env=env, capture_output=True, text=True)
        calls = [line.strip() for line in log.read_text().splitlines()]
        at_once = sorted(call for call in calls if call.startswith("pytest"))  # beside mypy
        return result, [call for call in calls if call not in at_once] + at_once

    return run


@pytest.mark.parametrize("check", ["ruff", "mypy", "pytest"])
def test_any_check_that_fails_fails_the_run(run, check):
    result, calls = run("make test", FAILS=check)
    assert result.returncode and check in calls


def test_ci_on_a_bare_machine_installs_everything_in_order(run, tmp_path):
    absent = ["make", "g++", "cmake", "aarch64-linux-gnu-g++", "qemu-aarch64", "pkg-config", "nvcc"]
    result, calls = run("bash .ci/run", absent, BARE_PYTHON="1")
    home = tmp_path / "a clone/.venv/lib/python3.11/site-packages/nvidia/cu13"
    assert result.returncode == 0, result.stderr
    assert calls == [
        *apt("make"),
        *apt("python3.11-venv"),
        "venv",
        *apt(f"g++ {DEPLOY} {FFCV} python3.11-dev"),
        *INSTALLS,
        "pip cuda-toolkit[nvcc,cccl]==13.0.*",
        *CHECKS[:-1],
        f"pytest {home}",
    ]
    assert (home / "lib/libcudart.so").exists()


def test_what_is_there_is_not_installed_again(run):
    assert run("make test")[1] == ["venv", *INSTALLS, *CHECKS]
    assert run("make test")[1] == CHECKS


def test_a_toolkit_in_cuda_home_is_used(run, tmp_path):
    (tmp_path / "cuda/bin").mkdir(parents=True)
    shutil.move(tmp_path / "bin/nvcc", tmp_path / "cuda/bin")
    _, calls = run("make test", CUDA_HOME=str(tmp_path / "cuda"))
    assert calls == ["venv", *INSTALLS, *(f"{name} {tmp_path}/cuda" for name in CHECKS)]


def test_the_demo_needs_neither_ffcv_nor_nvcc(run):
    result, calls = run("make demo", ["apt-get", "nvcc"], NO_OPENCV="1")
    assert calls == ["venv", "pip .[demo]", "lit-shift"]
    assert len(result.stdout.splitlines()) == 1 and run("make demo")[0].stdout == ""


def test_a_user_installs_through_sudo(run):
    _, calls = run("make -j4 test", NO_OPENCV="1", USER_ID="1000")
    update, install = apt(FFCV)
    assert calls == ["venv", "sudo", update, "sudo", install, *INSTALLS, *CHECKS]


@pytest.mark.parametrize("tool", ["apt-get", "sudo"])
def test_packages_that_cannot_be_installed_are_named(run, tool):
    result, calls = run("make test", [tool], NO_OPENCV="1", USER_ID="1000")
    assert result.returncode and calls == ["venv"]
    assert FFCV in result.stderr and f"no {tool}" in result.stderr


def test_a_failed_step_stops_the_run_and_is_tried_again(run):
    result, calls = run("bash .ci/run", ["nvcc"], NO_OPENCV="1", APT_FAILS="1")
    assert result.returncode and calls == ["venv", "apt-get update"]
    result, calls = run("make test", TORCH_CUDA="")
    assert result.returncode and calls == INSTALLS and "not toolkit" in result.stderr
    assert run("make test")[1][0] == "pip cuda-toolkit[nvcc,cccl]==13.0.*"
