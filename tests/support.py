"""Comparisons and strategies that several test files share."""

import os
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import pytest
import torch
from hypothesis import settings
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode

from lit_shift.functional.wta_hash import lookup_hasher, votes_hasher
from lit_shift.wta.seeded import coordinates

ROOT = Path(__file__).parents[1]
# cpu; cuda, which becomes torch's default device; or emulated, for ops/cuda/ on CPU tensors.
KERNELS = os.environ.get("LIT_SHIFT_TEST_DEVICE", "cpu")
DEVICE = "cuda" if KERNELS == "cuda" else "cpu"
# The 16-bit type of the device's tensor cores.
HALF = (
    torch.float16
    if KERNELS == "cuda" and torch.cuda.get_device_capability() < (8, 0)
    else torch.bfloat16
)
needs_sm_80 = pytest.mark.skipif(
    torch.bfloat16 != HALF, reason="bfloat16 and TF32 tensor cores need compute capability 8.0"
)

# Begins a child's program. By default, it spends a sixth of its time in the garbage collector.
SELDOM_COLLECTS = "import atexit, gc; gc.set_threshold(500_000); atexit.register(gc.freeze)\n"
EXAMPLES = 60  # of a property-based test in `make test`

# Sides around the vector widths, and a few whose planes exceed one summation span.
sides = st.sampled_from([1, 1, 2, 3, 4, 5, 7, 8, 9, 15, 16, 17, 33, 40])
move_lists = st.lists(
    st.tuples(st.integers(-1, 1), st.integers(-1, 1)), min_size=1, max_size=4
).map(lambda pairs: [step for pair in pairs for step in pair])
thread_counts = st.sampled_from([1, 2, 3] if KERNELS == "cpu" else [1])


def examples(count):
    """Hypothesis's settings for so many in `make test`, and a share of them in `make quick`."""
    return settings(max_examples=max(1, count * settings().max_examples // EXAMPLES))


def windows(*arguments):
    return coordinates(*arguments).to(DEVICE)


@st.composite
def hashers(draw, width):
    hashes, sections = draw(st.integers(1, 24)), draw(st.integers(1, 3))
    window = draw(st.integers(2, min(width, 16)))
    places = windows(hashes, width, hashes * sections, window)
    return draw(st.sampled_from([lookup_hasher(places), votes_hasher(places, sections)]))


@st.composite
def rough_matrix(draw, rows, columns):
    """Plain values, or ties, zeros, outliers and values that are not finite."""
    x = torch.randn(
        rows, columns, generator=torch.Generator(DEVICE).manual_seed(draw(st.integers(0, 99)))
    )
    kinds = [x, x, x.round(), x.relu(), x * 0, x**7 * 1e3]
    kinds += [x.masked_fill(x > 2, odd) for odd in (torch.nan, torch.inf, -torch.inf)]
    return kinds[draw(st.integers(0, len(kinds) - 1))]


def clustered(classes=300, width=64, rows=200):
    """A layer, and features that each lie near the weight row of their label."""
    layer, labels = torch.nn.Linear(width, classes), torch.randint(classes, (rows,))
    return layer, (layer.weight[labels] * 10 + torch.randn(rows, width) * 0.3).detach(), labels


def using_backend(name):
    return mock.patch.dict(os.environ, LIT_SHIFT_BACKEND=name)


@contextmanager
def using_threads(count):
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


class OpLog(TorchDispatchMode):
    """Records the names of the ops that run."""

    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.names.append(func.name())
        return func(*args, **(kwargs or {}))

    @property
    def ours(self):
        return [n.removeprefix("lit_shift::") for n in self.names if n.startswith("lit_shift::")]


@contextmanager
def profiled_ops():
    """Gives a list, which then has the names of the ops that ran.

    Unlike `OpLog`, it sees inside custom ops and tensor subclasses.
    """
    names = []
    with torch.autograd.profiler.profile() as recording:
        yield names
    names += [event.name() for event in recording.kineto_results.events()]


@contextmanager
def recording_kernels(path):
    """Writes the names of the raw ops that ran."""
    with profiled_ops() as ran:
        yield
    names = {name.partition("::") for name in ran}
    Path(path).write_text(" ".join(op for space, _, op in names if space == "lit_shift_kernels"))


def assert_near(actual, expected, tolerance=2e-5, floor=1.0):
    """Within `tolerance` of the expected tensor's largest value, or of `floor` if that is more."""
    scale = max(expected.abs().max().item(), floor) if expected.numel() else floor
    torch.testing.assert_close(actual.double(), expected.double(), rtol=0, atol=tolerance * scale)


def output_and_grads(function, inputs, dtype):
    leaves = [tensor.detach().to(dtype).requires_grad_() for tensor in inputs]
    out = function(*leaves)
    grad = torch.arange(out.numel()).cos().view(out.shape).to(dtype)
    return [out.detach(), *torch.autograd.grad(out, leaves, grad)]


def assert_matches_reference(op, reference, inputs, tolerance=2e-5):
    """Compares the float32 op's output and gradients with the float64 reference's."""
    actual = output_and_grads(op, inputs, torch.float32)
    expected = output_and_grads(reference, inputs, torch.float64)
    for a, b in zip(actual, expected, strict=True):
        assert_near(a, b, tolerance)


def scramble_norms(model):
    """Fresh batch-norms are the identity in eval mode, which would hide mistakes."""
    with torch.no_grad():
        for norm in model.modules():
            if isinstance(norm, torch.nn.BatchNorm2d):
                norm.weight.uniform_(0.5, 1.0)
                norm.running_var.uniform_(1.0, 2.0)
                norm.bias.normal_(0, 0.2)
                norm.running_mean.normal_(0, 0.2)
    return model


def python(*args, env=None, cwd=None, timeout=300):
    if args[0] == "-c":
        args = ("-c", SELDOM_COLLECTS + args[1], *args[2:])
    return subprocess.run(
        [sys.executable, *map(str, args)],
        env={**os.environ, **{key: str(value) for key, value in (env or {}).items()}},
        cwd=cwd,
        capture_output=True,
        text=True,
        timeout=timeout,
    )
