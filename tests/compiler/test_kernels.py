"""The whole-network kernel against the layers, over odd widths, moves and sizes."""

import pytest
import timm
import torch
from hypothesis import given
from hypothesis import strategies as st

from lit_shift import native, optimize_for_inference
from lit_shift.compiler.program import COPY
from tests.compiler.strategies import networks
from tests.samples import TINY
from tests.support import assert_near, examples, scramble_norms, sides, thread_counts, using_threads

pytestmark = pytest.mark.cpu_kernels


def check(dtype, tolerance, model, batch, height, width, threads):
    model, x = scramble_norms(model).eval(), torch.randn(batch, model.in_chans, height, width)
    fast = optimize_for_inference(model, dtype=dtype)
    with using_threads(threads):
        result = fast(x)
    assert_near(result, model.double()(x.double()).detach(), tolerance)
    with using_threads(1):
        assert torch.equal(fast(x[-1:]), result[-1:])


cases = st.tuples(networks(), st.integers(1, 4), sides, sides, thread_counts)


@pytest.mark.usefixtures("_each_instruction_set")
@examples(120)
@given(cases)
def test_float32_matches_the_layers(case):
    check(torch.float32, 5e-6, *case)


@pytest.mark.usefixtures("_bfloat16_inference")
@examples(120)
@given(cases)
def test_bfloat16_matches_the_layers(case):
    check(torch.bfloat16, 0.025, *case)


@pytest.mark.parametrize(("height", "width"), [(3, 700), (700, 2), (130, 131), (7, 7), (13, 14)])
def test_rows_wider_than_a_tile_and_more_runs_than_sources(height, width):
    options = {"directions": ("up", "left") * 18, "groups": 1, "stem_width": 18}
    options |= {"stages": [[18, 1, 1, 2], [36, 1, 2, 2]], "num_classes": 0, "global_pool": ""}
    model = scramble_norms(timm.create_model("addressnet_32_shuffle", **options)).eval()
    x = torch.randn(1, 3, height, width)
    with using_threads(5):
        assert_near(optimize_for_inference(model)(x), model.double()(x.double()).detach())


def test_no_shift_and_no_concatenation_is_a_step_of_its_own():
    steps = optimize_for_inference(timm.create_model("enhanced_addressnet_20_concat")).program.steps
    assert len(steps) == 1 + 9 and COPY not in steps[:, 0]
    # Only the two strided blocks write to another region than they read.
    assert (steps[:, 1] != steps[:, 2]).sum() == 2


@pytest.mark.parametrize("dtype", [torch.float32, torch.int8])
def test_a_damaged_program_raises_or_stays_inside_its_workspace(dtype):
    model, refused = timm.create_model("addressnet_20", **TINY), 0
    calibration = torch.randn(1, 3, 5, 6) if dtype == torch.int8 else None
    fast = optimize_for_inference(model, dtype=dtype, calibration=calibration)
    steps, groups, runs, packed_weights, *result = fast.program
    result = torch.tensor(result)

    def run(workspace):
        x, out = torch.ones(1, 3, 5, 6), torch.empty(1, 100)
        program = steps, groups, runs, packed_weights, *result.tolist()
        return native.kernels().cpu_network(x, *program, *fast.head.classifier, workspace, out, [])

    for row in [result, *(table[end] for table in (steps, groups, runs) for end in (0, -1))]:
        for column, right in enumerate(row.tolist()):
            for wrong in (-2, right + 1, 1 << 40):
                row[column] = wrong
                try:
                    guarded = torch.full((run(torch.empty(0)) + 2048,), 7.0)
                except (RuntimeError, ValueError):
                    refused += 1
                    continue
                assert run(guarded[1024:-1024]) == 0
                assert (guarded[:1024] == 7).all() and (guarded[-1024:] == 7).all()
            row[column] = right
    assert refused > 100
