"""The raw kernels, as torch.ops.lit_shift_kernels. They allocate nothing and have no autograd.

The bindings in ops/ check each argument's shape and type.
"""

import torch

CPU_SCHEMAS = (
    "best_level() -> int",
    "current_level() -> int",
    "select_level(int level) -> ()",
    "has_bfloat16() -> bool",
    """screened_topk(Tensor x, Tensor weight, Tensor? bias, Tensor bytes, Tensor steps,
        Tensor active, Tensor(a!) values, Tensor(b!) classes) -> ()""",
    """network(Tensor x, Tensor[] program, bool bfloat16, Tensor? weight, Tensor? bias,
        Tensor(a!) buffer, Tensor(b!) out) -> int""",
)
CUDA_SCHEMAS = (
    "folded_workspace_size(Tensor x, Tensor maps, Tensor steps, Tensor constants) -> int",
    """folded_capture(Tensor x, Tensor maps, Tensor steps, Tensor constants, bool tf32,
        Tensor workspace) -> int""",
    "folded_release(Tensor workspace, int graph) -> ()",
    """folded_network(Tensor x, Tensor maps, Tensor steps, Tensor constants, bool tf32,
        Tensor(a!) workspace, int graph, Tensor? weight, Tensor? bias, Tensor(b!) out) -> ()""",
)
# Both devices have these.
SCHEMAS = (
    "shift(Tensor x, Tensor offsets, Tensor(a!) out) -> ()",
    "shift_grad(Tensor grad, Tensor offsets, Tensor(a!) dx) -> ()",
    """shift_conv(Tensor x, Tensor weight, Tensor? bias, Tensor offsets, int groups, int stride,
        Tensor(a!) out, bool tf32=False) -> ()""",
    """shift_conv_input_grad(Tensor grad, Tensor weight, Tensor offsets, int groups, int stride,
        Tensor(a!) dx, bool tf32=False) -> ()""",
    """shift_conv_weight_grad(Tensor grad, Tensor x, Tensor offsets, int groups, int stride,
        Tensor(a!) dw, bool tf32=False) -> ()""",
    """blocks(Tensor x, Tensor(a!)[] tensors, Tensor? keep, int groups, int[] strides,
        bool measure1, bool measure2, float eps1, float eps2, bool tf32=False) -> ()""",
    """blocks_grad(Tensor x, Tensor[] tensors, Tensor? keep, int groups, int[] strides,
        bool measure1, bool measure2, float eps1, float eps2, Tensor grad, Tensor(a!)[] flows,
        Tensor(b!)[] parameter_grads, bool tf32=False) -> ()""",
    """stem(Tensor x, Tensor(a!)[] layer, int stride, bool measure, float eps, Tensor(b!) out,
        bool tf32=False) -> ()""",
    """stem_grad(Tensor x, Tensor[] layer, int stride, bool measure, float eps, Tensor out,
        Tensor grad, Tensor(a!)[] grads, bool tf32=False) -> ()""",
    """wta_hash(Tensor rows, Tensor? centre, Tensor coordinates, Tensor? dirty, int join, int radix,
        bool abstain, Tensor(a!) codes, Tensor(b!)? spreads) -> ()""",
    "wta_tables(Tensor codes, Tensor(a!) starts, Tensor(b!) members) -> ()",
    """wta_lookup(Tensor x, Tensor coordinates, Tensor codes, Tensor terms, int classes,
        Tensor? forced, int[] order, Tensor(a!) active, int sampled=0, int lucky=0,
        Tensor? seed=None, Tensor(b!)? probabilities=None) -> ()""",
    """wta_votes(Tensor keys, Tensor starts, Tensor members, Tensor? forced, int[] order,
        Tensor(a!) active) -> ()""",
    "sparse_linear(Tensor x, Tensor weight, Tensor? bias, Tensor active, Tensor(a!) out) -> ()",
    "sparse_input_grad(Tensor grad, Tensor weight, Tensor active, Tensor(a!) dx) -> ()",
    """sparse_weight_grad(Tensor grad, Tensor x, Tensor active, Tensor? by_class,
        Tensor(a!) dw) -> ()""",
    """sparse_weight_norms(Tensor grad, Tensor x, Tensor active, Tensor? by_class,
        Tensor(a!) norms) -> ()""",
    """sparse_sgd(Tensor grad, Tensor x, Tensor active, Tensor? by_class, float rate,
        float momentum, float decay, bool nesterov, Tensor(a!) weight, Tensor(b!)? velocity,
        Tensor(c!) dirty) -> ()""",
    """sparse_adamw(Tensor grad, Tensor x, Tensor active, Tensor? by_class, float rate, float beta1,
        float beta2, float eps, float decay, Tensor(a!) weight, Tensor(b!) exp_avg,
        Tensor(c!) exp_avg_sq, Tensor step, Tensor(d!) last_steps, Tensor(e!) dirty) -> ()""",
)

_library = torch.library.Library("lit_shift_kernels", "DEF")
for _schema in CPU_SCHEMAS + CUDA_SCHEMAS + SCHEMAS:
    _library.define(_schema)
