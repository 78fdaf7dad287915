"""The cache and its lock, on a one-line library that builds in a second."""

import os
import shutil
import signal
import subprocess
import sys
import time
from dataclasses import replace

import pytest

from lit_shift.native.build import Library
from tests.support import python

LOAD = """
import ctypes, pathlib, sys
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


def test_a_damaged_library_is_named(library):
    library.path().parent.mkdir()
    library.path().write_text("not a library")
    with pytest.raises(OSError, match=r"file too short.*Delete .*tiny-\w+\.so"):
        library.load()
