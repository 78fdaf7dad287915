"""The raw kernels, as torch.ops.lit_shift_kernels. They write into the tensors marked `!`, allocate
no result, and have no autograd. The bindings in ops/ check each operand's shape and type.

A `Tensor[]` holds one operand of every block of a chain, as torch's `_foreach` ops do for
parameters. An `int[]` that an op returns is a C++ struct, opaque to Python; see ops/encoding.h.
"""

import torch

_CHAIN = """Tensor x, Tensor[] weight1, Tensor[] gamma1, Tensor[] beta1, Tensor[] weight2,
    Tensor[] gamma2, Tensor[] beta2, Tensor[] offsets, Tensor? branch_scale, int[] strides,
    int[] relus, int groups, bool use_batch_stats1, bool use_batch_stats2, float eps1, float eps2"""
_STEM = """Tensor x, Tensor weight, Tensor gamma, Tensor beta, int stride, bool use_batch_stats,
    float eps"""
_TIES = "int tie_multiplier, int tie_offset, int tie_step"
_FACTORS = "Tensor grad, Tensor x, Tensor active, Tensor? by_class"
_CUDA_PROGRAM = "Tensor maps, Tensor steps, Tensor constants"

# Both devices have these.
SCHEMAS = (
    # ops/shift_bindings.h
    "shift(Tensor x, Tensor offsets, Tensor(a!) out) -> ()",
    "shift_grad(Tensor grad, Tensor offsets, Tensor(a!) dx) -> ()",
    """shift_conv(Tensor x, Tensor weight, Tensor? bias, Tensor offsets, int groups, int stride,
        Tensor(a!) out, bool tf32=False) -> ()""",
    """shift_conv_input_grad(Tensor grad, Tensor weight, Tensor offsets, int groups, int stride,
        Tensor(a!) dx, bool tf32=False) -> ()""",
    """shift_conv_weight_grad(Tensor grad, Tensor x, Tensor offsets, int groups, int stride,
        Tensor(a!) dw, bool tf32=False) -> ()""",
    f"""blocks({_CHAIN}, Tensor(a!)[] stats1, Tensor(b!)[] saved, Tensor(c!)[] stats2,
        Tensor(d!)[] z, Tensor(e!)[] out, bool tf32=False, bool bfloat16=False,
        bool padded=False) -> ()""",
    f"""blocks_grad(Tensor grad, {_CHAIN}, Tensor[] stats1, Tensor[] saved, Tensor[] stats2,
        Tensor[] z, Tensor[] out, Tensor(a!)[] dy, Tensor(b!)[] dx, Tensor(c!)[] dweight1,
        Tensor(d!)[] dgamma1, Tensor(e!)[] dbeta1, Tensor(f!)[] dweight2, Tensor(g!)[] dgamma2,
        Tensor(h!)[] dbeta2, bool tf32=False, bool bfloat16=False, bool padded=False) -> ()""",
    f"stem({_STEM}, Tensor(a!) stats, Tensor(b!) saved, Tensor(c!) out, bool tf32=False) -> ()",
    f"""stem_grad(Tensor grad, {_STEM}, Tensor stats, Tensor saved, Tensor out, Tensor(a!) dweight,
        Tensor(b!) dgamma, Tensor(c!) dbeta, bool tf32=False) -> ()""",
    # ops/wta_bindings.h
    """wta_hash(Tensor rows, Tensor? centre, Tensor coordinates, Tensor? dirty,
        int sections_per_code, int radix, bool abstain, Tensor(a!) codes, Tensor(b!)? rms) -> ()""",
    "wta_tables(Tensor codes, Tensor(a!) starts, Tensor(b!) members) -> ()",
    f"""wta_lookup(Tensor x, Tensor coordinates, Tensor codes, Tensor gain, Tensor prior,
        Tensor? forced, {_TIES}, Tensor(a!) active, int num_sampled=0, int noise_cap=0,
        Tensor? seed=None, Tensor(b!)? probabilities=None) -> ()""",
    f"""wta_votes(Tensor keys, Tensor starts, Tensor members, Tensor? forced, {_TIES},
        Tensor(a!) active) -> ()""",
    "sparse_linear(Tensor x, Tensor weight, Tensor? bias, Tensor active, Tensor(a!) out) -> ()",
    "sparse_input_grad(Tensor grad, Tensor weight, Tensor active, Tensor(a!) dx) -> ()",
    f"sparse_weight_grad({_FACTORS}, Tensor(a!) dw) -> ()",
    f"sparse_weight_norms({_FACTORS}, Tensor(a!) norms) -> ()",
    f"""sparse_sgd({_FACTORS}, float lr, float momentum, float weight_decay, bool nesterov,
        Tensor(a!) weight, Tensor(b!)? momentum_buffer, Tensor step, Tensor(c!) last_steps,
        Tensor(d!) dirty) -> ()""",
    f"""sparse_adamw({_FACTORS}, float lr, float beta1, float beta2, float eps, float weight_decay,
        Tensor(a!) weight, Tensor(b!) exp_avg, Tensor(c!) exp_avg_sq, Tensor step,
        Tensor(d!) last_steps, Tensor(e!) dirty) -> ()""",
    # ops/search_bindings.h
    """bounded_topk(Tensor x, Tensor within, Tensor across, Tensor weight, Tensor? bias,
        bool unit_rows, Tensor codes, Tensor scales, Tensor anchors, Tensor centre,
        Tensor turned_mean, Tensor? permitted, Tensor? excluded, float deviations, int limit,
        Tensor(a!) values, Tensor(b!) classes, Tensor(c!) computed) -> ()""",
)
CPU_SCHEMAS = (
    # ops/cpu/runtime.cpp. An `isa` is an index into INSTRUCTION_SETS.
    "best_isa() -> int",
    "current_isa() -> int",
    "select_isa(int isa) -> ()",
    "has_bfloat16() -> bool",
    # ops/cpu/image/bindings.h
    """resize_image(Tensor pixels, int orientation, str filter, float[] box, int[] size,
        int[] corner, Tensor(a!) out) -> ()""",
    # ops/cpu/network/bindings.h
    "encode_cpu_conv(int row=0, int depth=0, int channels=0, int offset=0) -> int[]",
    "encode_cpu_run(int[] conv, int dy, int dx, int[] incoming1, int[] incoming2) -> int[]",
    "encode_cpu_group(int[] conv, int first_run=0, int runs=0) -> int[]",
    """encode_cpu_step(int kind, int source, int target, int stride, int first_group, int groups,
        int shortcut=-1, int shortcut_row=0, int pooled_rows=0, int zero_points=-1,
        int relu=1) -> int[]""",
    """cpu_network(Tensor x, Tensor steps, Tensor groups, Tensor runs, Tensor packed_weights,
        int result_region, int result_row, int result_channels, int result_zero_points,
        int channels_per_word, Tensor? weight, Tensor? bias, Tensor(a!) workspace,
        Tensor(b!) out, Tensor(c!)[] levels, int[] level_steps=[], int[] level_regions=[],
        int[] level_rows=[]) -> int""",
)
CUDA_SCHEMAS = (
    # ops/cuda/shift/plan.h
    "plan_shift(int[] offsets, int pixels) -> int[]",
    # ops/cuda/network/bindings.h
    """encode_cuda_map(int region, int first, int channels, int pitch, int level,
        int max_move) -> int[]""",
    """encode_cuda_step(int kind, int source, int target, int offset, int groups=0,
        int depth_steps=0, int units=0, int shortcut=-1, int shortcut_column=0,
        int concat_columns=0, int relu=1) -> int[]""",
    "encode_cuda_read(int column, int dy, int dx) -> int[]",
    f"cuda_network_workspace_size(Tensor x, {_CUDA_PROGRAM}) -> int",
    f"cuda_network_capture(Tensor x, {_CUDA_PROGRAM}, bool tf32, Tensor workspace) -> int",
    "cuda_network_release(Tensor workspace, int graph) -> ()",
    f"""cuda_network(Tensor x, {_CUDA_PROGRAM}, bool tf32, Tensor(a!) workspace, int graph,
        Tensor? weight, Tensor? bias, Tensor(b!) out) -> ()""",
)

_library = torch.library.Library("lit_shift_kernels", "DEF")
for _schema in SCHEMAS + CPU_SCHEMAS + CUDA_SCHEMAS:
    _library.define(_schema)
