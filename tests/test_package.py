"""The package as users get it, and the direction of its imports."""

import ast
import json
import shutil
import subprocess
import zipfile

import pytest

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


def test_imports_point_one_way():
    files = list(ROOT.glob("lit_shift/*/**/*.py"))
    assert files
    for file in files:
        own = file.relative_to(ROOT).parts[1]
        for node in ast.walk(ast.parse(file.read_text(encoding="utf-8"))):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("lit_shift"):
                for alias in node.names:
                    other = f"{node.module}.{alias.name}".split(".")[1]
                    assert other == own or DEPTH.get(other, -1) < DEPTH[own], f"{file}: {other}"


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    """Built by pip from a git URL, out of a repository with this checkout's files."""
    work = tmp_path_factory.mktemp("package")
    source = work / "source"
    for name in ("lit_shift", "ops", "recipes"):
        shutil.copytree(ROOT / name, source / name)
    for name in ("setup.py", "pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(ROOT / name, source)
    git = ["git", "-C", source, "-c", "user.name=test", "-c", "user.email=test@example.com"]
    for command in (["init", "-q"], ["add", "."], ["commit", "-qm", "test", "--no-gpg-sign"]):
        subprocess.run([*git, *command], check=True)
    options = ["--no-deps", "--no-build-isolation", "--no-index", "--wheel-dir", work]
    result = python("-m", "pip", "wheel", *options, f"git+{source.as_uri()}")
    assert result.returncode == 0, result.stderr
    return next(work.glob("*.whl"))


def test_the_wheel_is_pure_and_has_one_top_level_package(wheel):
    assert wheel.name.endswith("py3-none-any.whl")
    names = zipfile.ZipFile(wheel).namelist()
    assert {name.split("/")[0] for name in names if ".dist-info" not in name} == {"lit_shift"}
    for tag in ("addressnet_20.short_cifar100", "enhanced_addressnet_44.augmented_cifar100"):
        assert f"lit_shift/models/weights/{tag}.safetensors" in names


def test_the_installed_wheel_compiles_trains_and_exports(wheel, tmp_path, cifar_folders):
    site = tmp_path / "site"
    python("-m", "pip", "install", "--no-deps", "--no-index", "--target", site, wheel)
    env = {"PYTHONPATH": site, "LIT_SHIFT_CACHE": tmp_path / "cache"}
    where = "from lit_shift.native.build import CPU; print(CPU.root)"
    assert python("-c", where, env=env, cwd=tmp_path).stdout.strip() == str(site / "lit_shift/ops")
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
