"""A named tuple that is unpacked into an op's call must list that op's operands, in their order."""

import pytest
import torch

from lit_shift.compiler.cpu_program import CpuProgram
from lit_shift.compiler.cuda_program import CudaProgram
from lit_shift.functional.blocks import Operands, Results
from lit_shift.functional.bounded_topk import Found, RowCodes, Turn
from lit_shift.functional.row_grad import Factors
from lit_shift.functional.sparse_adamw import AdamWOptions, AdamWState
from lit_shift.functional.sparse_sgd import SgdOptions, SgdState
from lit_shift.functional.wta_hash import HashTables

UNPACKED = {
    "lit_shift::blocks": [Operands],
    "lit_shift::blocks_grad": [Results, Operands],
    "lit_shift_kernels::cpu_network": [CpuProgram],
    "lit_shift_kernels::cuda_network": [CudaProgram],
    "lit_shift_kernels::cuda_network_capture": [CudaProgram],
    "lit_shift_kernels::cuda_network_workspace_size": [CudaProgram],
    "lit_shift_kernels::bounded_topk": [Turn, RowCodes, Found],
    "lit_shift_kernels::sparse_adamw": [Factors, AdamWOptions, AdamWState],
    "lit_shift_kernels::sparse_sgd": [Factors, SgdOptions, SgdState],
    "lit_shift_kernels::wta_tables": [HashTables],
    "lit_shift_kernels::wta_votes": [HashTables],
}


@pytest.mark.parametrize("name", UNPACKED)
def test_unpacked_fields_are_consecutive_operands(name):
    namespace, op = name.split("::")
    schema = getattr(getattr(torch.ops, namespace), op).default._schema
    operands = tuple(argument.name for argument in schema.arguments)
    for fields in (kind._fields for kind in UNPACKED[name]):
        first = operands.index(fields[0])
        assert operands[first : first + len(fields)] == fields
