"""Every private name of torch that the package uses. None has a public equal in torch 2.11.

tests/test_private_names.py checks each against the installed torch, and finds any other use.
Modules also override `_save_to_state_dict` and `_load_from_state_dict`, as those methods'
docstrings invite: the public hooks belong to an instance, so a pickled one would lack them.
"""

from collections.abc import Iterable
from contextlib import suppress
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules import batchnorm
from torch.nn.modules import module as torch_module
from torch.nn.parallel import DistributedDataParallel
from torch.utils import _pytree

aten = torch.ops.aten

# Nested arguments.
tree_map = _pytree.tree_map
tree_map_only = _pytree.tree_map_only

# One launch for a list of tensors, and a check for which the host does not wait.
foreach_add_ = torch._foreach_add_
foreach_copy_ = torch._foreach_copy_
foreach_lerp = torch._foreach_lerp
foreach_lerp_ = torch._foreach_lerp_
foreach_mul = torch._foreach_mul
foreach_mul_ = torch._foreach_mul_
foreach_sub_ = torch._foreach_sub_
assert_async = torch._assert_async

# Tensor subclasses, and operators that reach their `__torch_dispatch__`.
make_wrapper_subclass = Tensor._make_wrapper_subclass
without_subclasses = torch._C.DisableTorchFunctionSubclass
without_dispatch = torch._C._DisableTorchDispatch
ATEN_FOREACH_MUL_ = aten._foreach_mul_
ATEN_FOREACH_NORM = aten._foreach_norm
ATEN_LOG_SOFTMAX = aten._log_softmax
ATEN_LOG_SOFTMAX_BACKWARD = aten._log_softmax_backward_data
ATEN_TO_COPY = aten._to_copy
ATEN_UNSAFE_VIEW = aten._unsafe_view
ATEN_UNSCALE_ = aten._amp_foreach_non_finite_check_and_unscale_

# Autograd's state.
backward_retains_graph = torch._C._autograd._get_current_graph_task_keep_graph
is_forward_grad_enabled = torch._C._is_fwd_grad_enabled

BatchNorm = batchnorm._BatchNorm
EXTENSION_FILE = torch._C.__file__
COMPILED_PREFIX = "_orig_mod."  # in the state_dict of what `torch.compile` returns


def version_of(tensor: Tensor | None) -> int:
    """torch's count of in-place writes, or 0 where it keeps none."""
    return 0 if tensor is None or tensor.is_inference() else tensor._version


def view_base(tensor: Tensor) -> Tensor | None:
    return tensor._base


def is_shared(tensor: Tensor) -> bool:
    """Whether a view or autograd's graph refers to it."""
    return tensor._use_count() > 1  # type: ignore[attr-defined]


def forbid_data_pointer(tensor: Tensor, message: str) -> None:
    """Has a read of a wrapper subclass's null pointer raise, where it would crash the process."""
    with without_subclasses():
        storage = Tensor.untyped_storage(tensor)
    torch._C._set_storage_data_ptr_access_error_msg(storage._cdata, message)


def arguments_of(operator: Any) -> list[Any]:
    return operator._schema.arguments


def is_exporting() -> bool:
    """In torch 2.11, `torch.compiler.is_exporting()` is true under torch.compile too."""
    return torch.compiler._is_exporting_flag


def has_dispatch_mode() -> bool:
    """Whether a `TorchDispatchMode`, such as that of fake tensors, sees each operator."""
    return torch._C._len_torch_dispatch_stack() > 0


def is_transforming() -> bool:
    """Whether `torch.func` or forward-mode differentiation is at work."""
    forward_mode = torch.autograd.forward_ad._current_level >= 0
    return torch._C._are_functorch_transforms_active() or forward_mode


def is_batched(grad: Tensor) -> bool:
    """Whether `vmap` or `is_grads_batched` made it, though the forward pass was an ordinary one."""
    tests = torch._C._functorch
    return not torch.compiler.is_compiling() and (
        tests.is_batchedtensor(grad) or tests.is_legacy_batchedtensor(grad)
    )


@torch.compiler.assume_constant_result
def is_compiling_one_graph() -> bool:
    """Whether Dynamo, which must be tracing, was given `fullgraph=True`."""
    from torch._dynamo.symbolic_convert import InstructionTranslator

    return InstructionTranslator.current_tx().one_graph


def uncompiled_module(module: Any) -> Any:
    return getattr(module, "_orig_mod", module)


def is_compiled(module: nn.Module) -> bool:
    """By `torch.compile(module)` or by `module.compile()`."""
    return uncompiled_module(module) is not module or module._compiled_call_impl is not None


def has_hooks(module: nn.Module) -> bool:
    return bool(
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
    )


def has_gradient_hooks(tensor: Tensor) -> bool:
    return bool(tensor._backward_hooks or tensor._post_accumulate_grad_hooks)


def has_global_hooks() -> bool:
    return bool(
        torch_module._global_forward_hooks
        or torch_module._global_forward_pre_hooks
        or torch_module._global_backward_hooks
        or torch_module._global_backward_pre_hooks
    )


def unshare_parameters(module: nn.Module) -> None:
    """Lets a shallow copy take other parameters than its original."""
    module._parameters = dict(module._parameters)


def metadata_of(state_dict: Any) -> dict[str, dict[str, Any]]:
    """By module's name, what `load_state_dict` hands that module beside the tensors."""
    return getattr(state_dict, "_metadata", {})


def is_replica(module: nn.Module) -> bool:
    """Whether `nn.DataParallel` made it."""
    return hasattr(module, "_is_replica")


def replica_of(module: nn.Module) -> nn.Module:
    """What `nn.DataParallel` makes of it, whichever way of replicating the instance was given."""
    replica = type(module)._replicate_for_data_parallel(module)
    vars(replica).pop("_replicate_for_data_parallel", None)
    return replica


def under_fsdp(module: nn.Module) -> bool:
    return getattr(module, "_is_fsdp_managed_module", False)


def hide_from_ddp(model: nn.Module, names: Iterable[str]) -> None:
    """Has DDP ignore these parameters, if it later wraps `model` itself."""
    before = getattr(model, "_ddp_params_and_buffers_to_ignore", [])
    vars(model)["_ddp_params_and_buffers_to_ignore"] = [*before, *names]


def ddp_replicating(parameter: Tensor) -> DistributedDataParallel | None:
    """The DDP whose forward pass is running, if it keeps this parameter alike in its processes."""
    ddp = DistributedDataParallel._active_ddp_module
    return ddp if ddp and any(p is parameter for p in ddp._module_parameters) else None


def timeout_of(group: Any) -> timedelta:
    """How long a process group's collectives wait for a process."""
    return group._get_backend(group._device_types[0]).options._timeout


def overflow_flags(scaler: Any, optimizer: torch.optim.Optimizer) -> Iterable[Tensor]:
    """A `GradScaler`'s, one for each device, after `unscale_`. It skips the step if any is set."""
    return scaler._found_inf_per_device(optimizer).values()


def stop_allocating_to(pool: Any, device: torch.device) -> None:
    """After a CUDA graph's capture has failed. It is an error if torch has done so itself."""
    with suppress(RuntimeError):
        torch._C._cuda_endAllocateToPool(device.index, pool)
