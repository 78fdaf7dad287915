import atexit
import gc

import pytest
import torch
from hypothesis import HealthCheck, settings

from lit_shift.native import backend, build
from tests.support import DEVICE, EXAMPLES, HALF, KERNELS

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=EXAMPLES,
    suppress_health_check=list(HealthCheck),
)
settings.register_profile("quick", settings.get_profile("seeded"), max_examples=10)
settings.load_profile("seeded")
# Each full collection walks the millions of objects that torch, timm and transformers import.
gc.set_threshold(100_000)
atexit.register(gc.freeze)

# The first backward pass starts a thread for each device, after which no forked child can run one.
# An export makes up eight CUDA devices where there are none, so that pass must come earlier.
torch.ones((), requires_grad=True).backward()

backend.LOADERS["cpu"].builds_all = True
if KERNELS == "emulated":
    from tests.cuda import emulation

    emulation.install()
elif KERNELS == "cuda":
    # Without the first-use check, a wrong kernel fails its own tests and not all of them.
    backend.use_cuda_library("cuda", build.cuda_library().load())
    torch.set_default_device("cuda")
if KERNELS != "cpu":
    torch.backends.cudnn.allow_tf32 = False


def pytest_collection_modifyitems(config, items):
    """Tests of one set of kernels are left out of a run on the other."""
    foreign = "gpu_kernels" if KERNELS == "cpu" else "cpu_kernels"
    config.hook.pytest_deselected(items=[i for i in items if i.get_closest_marker(foreign)])
    items[:] = [item for item in items if not item.get_closest_marker(foreign)]


@pytest.fixture(scope="session", autouse=True)
def _own_cache(tmp_path_factory):
    """Data sets are prepared into the cache, so the tests get one that shares only the kernels."""
    kernels, own = backend.LOADERS[DEVICE].load().parent, tmp_path_factory.mktemp("cache")
    for path in {*kernels.glob("*.*")} - {*kernels.glob("*.lock")}:
        (own / path.name).symlink_to(path)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("LIT_SHIFT_CACHE", str(own))
        yield


@pytest.fixture(autouse=True)
def _native_and_seeded(monkeypatch):
    """A failed build must fail the tests, not have them compare the reference with itself."""
    monkeypatch.setenv("LIT_SHIFT_BACKEND", "native")
    monkeypatch.delenv("PL_GLOBAL_SEED", raising=False)
    torch.manual_seed(0)


@pytest.fixture(params=backend.INSTRUCTION_SETS if KERNELS == "cpu" else [KERNELS])
def _each_instruction_set(request):
    if KERNELS != "cpu":
        yield
        return
    if request.param not in backend.supported_instruction_sets():
        pytest.skip(f"this processor lacks {request.param}")
    with backend.using_instruction_set(request.param):
        yield


@pytest.fixture
def _bfloat16_inference():
    """Elsewhere `optimize_for_inference` computes in float32, which would pass for bfloat16."""
    if KERNELS == "cpu" and not backend.kernels().has_bfloat16():
        pytest.skip("this processor lacks AVX-512 BF16")
    if torch.bfloat16 != HALF:
        pytest.skip("bfloat16 needs compute capability 8.0")


@pytest.fixture
def cifar_folders(tmp_path):
    from tests.samples import write_folders

    return write_folders(tmp_path / "cifar")
