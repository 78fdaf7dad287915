"""The real toolkit and the real loader, which need no GPU."""

from dataclasses import replace
from pathlib import Path

import pytest
import torch

from lit_shift.native import build, toolkit
from tests.support import python

NO_SPILLS = ("-Xptxas=--warn-on-spills,--warn-on-local-memory-usage,--warning-as-error",)
BUILD = f"""
import dataclasses, torch
from lit_shift.native import build, schemas
library = build.cuda_library()
print(dataclasses.replace(library, cuda_flags=library.cuda_flags + {NO_SPILLS}).load())
for name in (schema.split("(")[0] for schema in schemas.SCHEMAS):
    assert torch._C._dispatch_has_kernel_for_dispatch_key("lit_shift_kernels::" + name, "CUDA")
"""


@pytest.mark.toolkit
def test_every_op_compiles_links_and_loads_without_spills():
    result = python("-c", BUILD, env={"TORCH_CUDA_ARCH_LIST": "8.0;9.0"})
    assert result.returncode == 0, result.stderr[-5000:]
    built = Path(result.stdout.strip()).read_bytes()
    assert b"sm_80" in built and b"sm_90" in built


@pytest.mark.toolkit
def test_a_spill_fails_that_build(tmp_path, monkeypatch):
    monkeypatch.setenv("LIT_SHIFT_CACHE", str(tmp_path))
    (tmp_path / "cuda").mkdir()
    (tmp_path / "cuda/hungry.cu").write_text(
        """__global__ void __launch_bounds__(1024, 2) hungry(volatile float* p) {
          float v[64];
          _Pragma("unroll") for (int i = 0; i < 64; ++i) v[i] = p[i];
          _Pragma("unroll") for (int i = 0; i < 64; ++i) p[i] = v[63 - i];
        }"""
    )
    library = build.cuda_library()
    with pytest.raises(RuntimeError, match=r"spilled|[Ll]ocal memory"):
        replace(library, root=tmp_path, cuda_flags=library.cuda_flags + NO_SPILLS).load()


def test_the_toolkit_is_found_behind_a_wrapper(tmp_path, monkeypatch):
    for file in ("real/bin/nvcc", "real/include/cuda_runtime.h", "bin/nvcc"):
        (tmp_path / file).parent.mkdir(parents=True)
        (tmp_path / file).write_text(f"#!/bin/sh\necho '#$ _HERE_={tmp_path}/real/bin' >&2\n")
        (tmp_path / file).chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    assert toolkit.home(str(tmp_path)) == str(tmp_path / "real")
    monkeypatch.setenv("PATH", "")
    with pytest.raises(OSError, match=r"lacks bin/nvcc or cuda_runtime\.h.*set CUDA_HOME"):
        toolkit.home(str(tmp_path))


def test_architectures_come_from_the_setting_or_the_gpus_and_key_the_cache(monkeypatch):
    def with_gpus(*capabilities):
        monkeypatch.setattr(torch.cuda, "device_count", lambda: len(capabilities))
        monkeypatch.setattr(torch.cuda, "get_device_capability", capabilities.__getitem__)
        return toolkit.architectures()

    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.delenv("TORCH_CUDA_ARCH_LIST", raising=False)
    assert with_gpus() == [(7, 5), (8, 0), (9, 0)]
    path = build.cuda_library().path()
    assert with_gpus((12, 0), (8, 6), (8, 6)) == [(8, 6), (12, 0)]
    assert build.cuda_library().path() != path
    assert with_gpus((7, 5)) == [(7, 5)]
    with pytest.raises(OSError, match=r"need compute capability 7\.5, and a GPU has 7\.0"):
        with_gpus((7, 0))
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", "7.0 8.9;10.0+PTX")
    assert with_gpus((8, 9)) == [(8, 9), (10, 0)]
