"""The real toolkit, the real loader, and the machine code that they make. No GPU is needed."""

import json
from pathlib import Path

import pytest
import torch

from lit_shift.native import build, toolkit
from tests.support import ROOT, python
from tools import machine_code, sass

# Between them, these two take every path of the sources.
ARCHITECTURES = {"TORCH_CUDA_ARCH_LIST": "7.5;9.0"}
# Each folder is compiled as one, as on few cores. The emulator's build takes each file by itself.
BUILD = """
import dataclasses, torch
from lit_shift.native import build, schemas
print(dataclasses.replace(build.cuda_library(), unity=True).load())
for schema in schemas.SCHEMAS + schemas.CUDA_SCHEMAS:
    name = "lit_shift_kernels::" + schema.split("(")[0]
    key = "CUDA" if "Tensor" in schema else "CompositeExplicitAutograd"
    assert torch._C._dispatch_has_kernel_for_dispatch_key(name, key), name
"""
PLANTED = """
__global__ void __launch_bounds__(1024, 2) spills(volatile float* p) {
  float v[80];
  _Pragma("unroll") for (int i = 0; i < 80; ++i) v[i] = p[i];
  _Pragma("unroll") for (int i = 0; i < 80; ++i) p[i] = v[79 - i];
}

__global__ void indexes(float* p, int place) {
  float v[64] = {};
  for (int i = 0; i < place; ++i) v[int(p[i])] += 1;
  p[0] = v[place];
}

// As nvcc 13.0 can compile a store through a lambda that captures `this`. It reserves no memory.
__global__ void stores_astray(float* p) { asm volatile("st.local.f32 [%0], 0f00000000;" ::"l"(p)); }

__device__ void wait() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

__global__ void loads_early(float* p) {
  const float early = p[1];
  wait();
  p[0] = early;
}

__global__ void loads_as_constant(const float* __restrict__ p, float* __restrict__ out) {
  wait();
  out[0] = __ldg(p);
}

// Each turn loads 16 bytes for two products: at once, or on a slow arm one by one.
__global__ void multiplies(const uint4* p, float* out, int turns) {
  float c[4] = {};
  _Pragma("unroll 1") for (int i = 0; i < turns; ++i) {
    uint4 v = {};
    if (i != turns / 2) {
      v = p[32 * i + threadIdx.x];
    } else {
      const volatile unsigned char* bytes = reinterpret_cast<const unsigned char*>(p);
      _Pragma("unroll") for (int j = 0; j < 32; ++j) v.x = v.x * v.x + bytes[j];
    }
    _Pragma("unroll") for (int j = 0; j < 2; ++j)
      asm("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0,%1,%2,%3}, {%4,%5}, {%6},"
          "{%0,%1,%2,%3};"
          : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
          : "r"(v.x), "r"(v.y), "r"(j ? v.z : v.w));
  }
  _Pragma("unroll 1") for (int i = 0; i < turns; ++i) out[i] += c[0] + c[1] + c[2] + c[3];
}
"""


def with_local_memory(kernels):
    return {(sass.readable(k.name), k.architecture) for k in kernels if k.uses_local_memory()}


def overtaking(kernels, fetch_ahead=()):
    return {
        sass.readable(k.name)
        for k in kernels
        if k.overtakes_previous_kernel(any(name in k.name for name in fetch_ahead))
    }


@pytest.fixture(scope="module")
def library():
    """Every op compiles, links and loads."""
    result = python("-c", BUILD, env=ARCHITECTURES, cwd=ROOT, timeout=900)
    assert result.returncode == 0, result.stderr[-5000:]
    return Path(result.stdout.strip())


@pytest.fixture(scope="module")
def kernels(library):
    return sass.read(library)


@pytest.fixture(scope="module")
def planted(tmp_path_factory):
    root = tmp_path_factory.mktemp("planted")
    (root / "cuda").mkdir()
    (root / "cuda/planted.cu").write_text(PLANTED)
    with pytest.MonkeyPatch.context() as patch:
        for name, value in {**ARCHITECTURES, "LIT_SHIFT_CACHE": str(root)}.items():
            patch.setenv(name, value)
        return sass.read(build.Library("cuda", root, cuda_flags=toolkit.flags()).load())


@pytest.mark.toolkit
def test_no_kernel_uses_local_memory(kernels):
    assert {kernel.architecture for kernel in kernels} == {75, 90}
    found = with_local_memory(kernels)
    assert not found, "\n".join(f"{name} on sm_{sm}" for name, sm in sorted(found))


@pytest.mark.toolkit
def test_each_planted_use_of_local_memory_is_found(planted):
    names = ("spills", "indexes", "stores_astray")
    assert with_local_memory(planted) == {(name, sm) for name in names for sm in (75, 90)}


@pytest.mark.toolkit
def test_no_kernel_overtakes_the_one_before(kernels):
    assert not overtaking(kernels, fetch_ahead=("folded_conv_kernel", "classifier_kernel"))


@pytest.mark.toolkit
def test_each_planted_way_to_overtake_is_found(planted):
    assert overtaking(planted) == {"loads_early", "loads_as_constant"}
    assert overtaking(planted, fetch_ahead=("loads",)) == {"loads_as_constant"}


@pytest.mark.toolkit
def test_a_planted_main_loop_is_counted(planted):
    kernels = [kernel for kernel in planted if "multiplies" in kernel.name]
    assert len(kernels) == 2
    for figures in map(machine_code.loop_figures, kernels):
        assert figures["path_mma"] == 2
        assert figures["path_instructions"] < 30 < 50 < figures["loop_instructions"]
        assert (figures["bytes_per_global_load"], figures["global_bytes_per_mma"]) == (16, 256)


def test_the_fast_path_follows_a_copy_through_shared_memory():
    """After the copy, one arm skips it, one loads anew from global memory, and one reads it."""
    listing = [
        ("", "LDGSTS", ["128"], ""),
        ("@P0", "BRA", [], "0x7"),
        ("@P1", "BRA", [], "0x5"),
        ("", "LDG", ["128"], ""),
        ("", "BRA", [], "0x7"),
        ("", "LDS", ["128"], ""),
        ("", "SHF", [], ""),
        ("@P2", "BRA", [], "0x0"),
    ]
    kernel = sass.Kernel("", 90, code=[sass.Instruction(i, *own) for i, own in enumerate(listing)])
    assert [own.address for own in kernel.fast_path(kernel.main_loop())] == [0, 1, 2, 5, 6, 7]


@pytest.mark.parametrize(
    ("architecture", "registers", "shared", "blocks"),
    [(90, 32, 0, 8), (90, 81, 0, 2), (90, 32, 75 << 10, 3), (90, 32, 76 << 10, 2), (75, 32, 0, 4)],
)
def test_occupancy_is_set_by_the_scarcest_resource(architecture, registers, shared, blocks):
    gpu = machine_code.GPUS[architecture]
    assert machine_code.occupancy(gpu, 256, registers, shared) == 8 * blocks / gpu.warps


@pytest.mark.toolkit
@pytest.mark.usefixtures("library")
def test_the_report_follows_a_real_step(tmp_path, monkeypatch):
    options = ["--parts", "addressnet_20", "--out", str(tmp_path / "report.json")]
    monkeypatch.setattr("sys.argv", ["machine_code", *options])
    for name, value in ARCHITECTURES.items():
        monkeypatch.setenv(name, value)
    machine_code.main()
    rows = json.loads((tmp_path / "report.json").read_text())["kernels"]["addressnet_20"]
    assert all(row["occupancy"] > 0 for row in rows)
    assert any(row.get("path_mma") and row["shared_bytes"] for row in rows)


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
