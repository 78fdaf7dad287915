"""The cache and its lock, on a one-line library that builds in a second."""

import ctypes
import os
import shutil
import signal
import subprocess
import sys
import time
from dataclasses import replace

import pytest

from lit_shift.native import backend, checksum
from lit_shift.native.build import Library
from tests.support import DEVICE, ROOT, python

# Empty stand-ins for the two packages spare each child the import of timm and of torch's compiler.
LOAD = f"""
import ctypes, pathlib, sys, types
for name in ("lit_shift", "lit_shift.native"):
    sys.modules[name] = types.ModuleType(name)
    sys.modules[name].__path__ = [str(pathlib.Path({str(ROOT)!r}, *name.split(".")))]
from lit_shift.native.build import Library
print(ctypes.CDLL(str(Library("tiny", pathlib.Path(sys.argv[1])).load())).answer())
"""


@pytest.fixture
def library(tmp_path, monkeypatch):
    monkeypatch.setenv("LIT_SHIFT_CACHE", str(tmp_path / "the cache"))
    root = tmp_path / "the sources"
    (root / "tiny").mkdir(parents=True)
    (root / "shared.h").write_text("#define ANSWER 42\n")
    (root / "tiny" / "answer.cpp").write_text(
        '#include "../shared.h"\n'
        'extern "C" __attribute__((visibility("default"))) int answer() { return ANSWER; }\n'
    )
    return Library("tiny", root)


@pytest.fixture(scope="module")
def real():
    """The bytes of a sound library, for tests to damage."""
    return backend.LOADERS[DEVICE].load().read_bytes()


def start(library, env=None):
    return subprocess.Popen(
        [sys.executable, "-c", LOAD, library.root],
        env={**os.environ, **(env or {})},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    )


def test_the_key_covers_sources_headers_flags_torch_and_platform(library, monkeypatch):
    paths = [library.path(), replace(library, flags=("-O1",)).path()]
    for name in ("shared.h", "tiny/answer.cpp"):
        (library.root / name).write_text("// changed")
        paths.append(library.path())
    for target, value in [
        ("torch.__version__", "0.0"),
        ("torch.version.cuda", "0.0"),
        ("platform.machine", lambda: "other"),
    ]:
        monkeypatch.setattr(target, value)
        paths.append(library.path())
    assert len(set(paths)) == len(paths)


def test_cold_processes_build_once_and_a_warm_cache_needs_nothing(library, tmp_path):
    outputs = [process.communicate(timeout=200) for process in [start(library) for _ in range(2)]]
    assert [out for out, _ in outputs] == ["42\n"] * 2
    assert sum("compiling" in err for _, err in outputs) == 1

    cache = library.path().parent
    for lock in cache.glob("*.lock"):
        lock.unlink()
    before = cache.stat().st_mtime_ns
    moved = shutil.move(library.root, tmp_path / "moved")
    assert python("-c", LOAD, moved, env={"PATH": "", "CXX": "absent"}).stdout == "42\n"
    assert list(cache.iterdir()) == [replace(library, root=moved).path()]
    assert cache.stat().st_mtime_ns == before


def test_a_killed_build_is_recovered_with_no_ninja_on_path(library, tmp_path):
    stuck, started = tmp_path / "stuck-g++", tmp_path / "started"
    stuck.write_text(
        f'#!/bin/sh\ncase "$*" in *answer.cpp*) touch "{started}"; sleep 60;; esac\nexec g++ "$@"\n'
    )
    stuck.chmod(0o755)
    process = start(library, {"CXX": str(stuck)})
    while not started.exists():
        assert process.poll() is None, process.stderr.read()
        time.sleep(0.05)
    process.kill()  # its ninja and compiler live on
    try:
        tools = tmp_path / "tools"
        tools.mkdir()
        for name in ("c++", "as", "ld", "which"):
            (tools / name).symlink_to(shutil.which(name))
        result = python("-c", LOAD, library.root, env={"PATH": tools, "CXX": "c++"})
    finally:
        os.killpg(process.pid, signal.SIGTERM)
        process.communicate()
    assert result.stdout == "42\n", result.stderr
    assert not list(library.path().parent.glob("*.build-*"))


def test_the_compilers_message_is_kept_and_nothing_is_published(library):
    (library.root / "shared.h").write_text("#error planted fault\n")
    with pytest.raises(RuntimeError, match="planted fault"):
        library.load()
    assert not library.path().exists()


def test_a_truncated_library_is_built_again_and_loses_its_gpu_checks(library, real):
    path = library.path()
    path.parent.mkdir()
    path.write_bytes(real[:20_000])  # loading this is a SIGBUS
    path.with_suffix(".gpu.checked").touch()
    assert ctypes.CDLL(str(library.load())).answer() == 42
    assert checksum.matches(path)
    assert not list(path.parent.glob("*.checked"))


@pytest.mark.parametrize(
    "damage",
    [
        lambda whole: b"",
        lambda whole: whole[:-1],
        lambda whole: whole + b"\0",
        lambda whole: bytes(len(whole)),
        lambda whole: whole[:50_000] + bytes([whole[50_000] ^ 1]) + whole[50_001:],
    ],
    ids=["empty", "shorter", "longer", "zeroed", "one bit"],
)
def test_any_damage_is_found_and_named_where_nothing_can_be_built(
    library, real, damage, monkeypatch
):
    monkeypatch.setenv("CXX", "absent")
    library.path().parent.mkdir()
    library.path().write_bytes(damage(real))
    with pytest.raises(OSError, match=r"tiny-\w+\.so is damaged.*'absent' is not on PATH"):
        library.load()


def test_a_whole_library_that_does_not_load_is_named(library):
    library.path().parent.mkdir()
    library.path().write_text("not a library")
    checksum.append(library.path())
    with pytest.raises(OSError, match=r"file too short.*Delete .*tiny-\w+\.so"):
        library.load()
