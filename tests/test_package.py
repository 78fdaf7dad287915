"""The package as users get it, and the direction of its imports."""

import ast
import json
import re
import shutil
import subprocess
import zipfile

import pytest

import lit_shift
from lit_shift.inference.export_cpp import copy_sources
from lit_shift.native.build import CPU
from tests.samples import TINY
from tests.support import ROOT, python

LAYERS = [
    {"native"},
    {"functional"},
    {"models", "wta"},
    {"preprocessing", "compiler"},
    {"storage"},
    {"training", "data", "inference"},
    {"cli"},
]
DEPTH = {name: depth for depth, names in enumerate(LAYERS) for name in names}
ROOT_NAMES = {name: getattr(lit_shift, name).__module__.split(".")[1] for name in lit_shift.__all__}
# In a string, what a child process or importlib would import.
IMPORTED = re.compile(
    r"(?:^|\b(?:from|import|-m) )(lit_shift\.\w+)|from lit_shift import (\w+)", re.M
)


def layers_named(source: str) -> set[str]:
    """The root's own names, such as `swap_head`, stand for the layers that define them."""
    names = []
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.ImportFrom):
            assert not node.level, "imports are absolute"
            names += [f"{node.module}.{alias.name}" for alias in node.names]
        elif isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.Constant) and isinstance(node.value, str):
            names += [path or f"lit_shift.{name}" for path, name in IMPORTED.findall(node.value)]
        elif isinstance(node, ast.List | ast.Tuple | ast.Call):
            names += ["lit_shift.cli"] * bool(re.search("'-m', 'lit_shift", ast.unparse(node)))
    parts = {name.split(".")[1] for name in names if name.startswith("lit_shift.")}
    return {ROOT_NAMES.get(part, part) for part in parts} & DEPTH.keys()


def test_imports_point_one_way():
    files = [*ROOT.glob("lit_shift/*/**/*.py"), *ROOT.glob("lit_shift/_[a-z]*.py")]
    assert files
    for file in files:
        own = file.relative_to(ROOT).parts[1]
        for other in layers_named(file.read_text("utf-8")) - {own}:
            assert DEPTH[other] < DEPTH.get(own, -1), f"{file} reaches {other}"


@pytest.mark.parametrize(
    ("source", "layer"),
    [
        ("import lit_shift.cli.main", "cli"),
        ("from lit_shift import swap_head", "wta"),
        ("CHILD = 'import sys; from lit_shift.cli.doctor import run'", "cli"),
        ("CHILD = f'from lit_shift import training; print({path})'", "training"),
        ("importlib.import_module(f'lit_shift.data.{name}')", "data"),
        ("subprocess.run([sys.executable, '-m', 'lit_shift', 'doctor'])", "cli"),
    ],
)
def test_each_way_of_importing_is_found(source, layer):
    assert layers_named(source) == {layer}


@pytest.mark.slow
def test_serving_loads_no_lightning():
    commands = ", ".join(f"lit_shift.cli.{name}" for name in ("predict", "evaluate", "export"))
    result = python("-c", f"import sys, {commands}; print('lightning' in sys.modules)")
    assert result.stdout == "False\n", result.stderr


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    """Built by pip from a git URL, out of a repository with this checkout's files."""
    work = tmp_path_factory.mktemp("package")
    source = work / "source"
    for name in ("lit_shift", "ops", "recipes"):
        shutil.copytree(ROOT / name, source / name)
    for name in ("setup.py", "pyproject.toml", "README.md", ".gitignore", "lit_shift_launcher.py"):
        shutil.copy(ROOT / name, source)
    git = ["git", "-C", source, "-c", "user.name=test", "-c", "user.email=test@example.com"]
    for command in (["init", "-q"], ["add", "."], ["commit", "-qm", "test", "--no-gpg-sign"]):
        subprocess.run([*git, *command], check=True)
    options = ["--no-deps", "--no-build-isolation", "--no-index", "--wheel-dir", work]
    result = python("-m", "pip", "wheel", *options, f"git+{source.as_uri()}")
    assert result.returncode == 0, result.stderr
    return next(work.glob("*.whl"))


@pytest.mark.slow
def test_the_wheel_is_pure_and_holds_only_the_package_and_its_launcher(wheel):
    assert wheel.name.endswith("py3-none-any.whl")
    names = zipfile.ZipFile(wheel).namelist()
    top = {name.split("/")[0] for name in names if ".dist-info" not in name}
    assert top == {"lit_shift", "lit_shift_launcher.py"}
    for tag in ("addressnet_20.short_cifar100", "enhanced_addressnet_44.augmented_cifar100"):
        assert f"lit_shift/models/weights/{tag}.safetensors" in names


@pytest.mark.slow
def test_the_installed_wheel_compiles_trains_and_exports(wheel, tmp_path, cifar_folders):
    site = tmp_path / "site"
    python("-m", "pip", "install", "--no-deps", "--no-index", "--target", site, wheel)
    # The other tests run these sources optimised, which takes twice as long to compile.
    (compiler := tmp_path / "g++").write_text('#!/bin/sh\nexec g++ "$@" -O0\n')
    compiler.chmod(0o755)
    env = {"PYTHONPATH": site, "LIT_SHIFT_CACHE": tmp_path / "cache", "CXX": compiler}
    where = "import importlib.util; print(importlib.util.find_spec('lit_shift').origin)"
    assert python("-c", where, env=env, cwd=tmp_path).stdout.startswith(str(site))
    options = ["--data.root", cifar_folders, f"--model.model_kwargs={json.dumps(TINY)}"]
    options += ["--trainer.max_epochs=1", "--trainer.accelerator=cpu", "--data.loader=torch"]
    command = [site / "bin/lit-shift", "fit", "--config", "cifar100/addressnet_20", *options]
    result = python(*command, env=env, cwd=tmp_path)
    assert "Held-out accuracy" in result.stdout, result.stderr
    assert len(list((tmp_path / "cache").glob("cpu-*.so"))) == 1
    assert not (tmp_path / "cache" / CPU.path().name).exists()  # it built one instruction set

    export = ["export", "runs/version_0/checkpoints/last.ckpt", "from_wheel", "--format=cpp"]
    result = python(site / "bin/lit-shift", *export, env=env, cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    copy_sources(tmp_path / "from_checkout")  # which tests/deploy builds
    difference = ["diff", "-rq", "from_wheel", "from_checkout"]
    found = subprocess.run(difference, cwd=tmp_path, capture_output=True, env={"LC_ALL": "C"})
    assert found.stdout == b"Only in from_wheel: model.bin\n"
