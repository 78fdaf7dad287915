"""torch's private names lie in one file, and each still does what that file assumes."""

import ast
import copy
import inspect
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.autograd import forward_ad
from torch.distributed.fsdp import fully_shard
from torch.nn.modules import module as torch_module
from torch.nn.parallel import DistributedDataParallel

from lit_shift import _torch_private as private
from tests.support import ROOT

HOUR = timedelta(hours=1)
OVERRIDDEN = {
    "_save_to_state_dict": ["self", "destination", "prefix", "keep_vars"],
    "_load_from_state_dict": ["self", "state_dict", "prefix", "local_metadata"],
}
OF_NAMED_TUPLES = {"_asdict", "_fields", "_make", "_replace", "_field_defaults"}


def _used(node: ast.AST) -> list[str]:
    match node:
        case ast.Attribute(attr=name):
            return [name]
        case ast.Import(names=names):
            return [part for alias in names for part in alias.name.split(".")]
        case ast.ImportFrom(module=str(module), names=names):
            return [*module.split("."), *(alias.name for alias in names)]
        case ast.Call(
            func=ast.Name(id="getattr" | "hasattr" | "setattr"),
            args=[_, ast.Constant(value=str(name)), *_],
        ):
            return [name]
    return []


def _defined(node: ast.AST) -> str | None:
    match node:
        case ast.FunctionDef(name=name) | ast.ClassDef(name=name):
            return name
        case ast.Name(id=name, ctx=ast.Store()):
            return name
        case ast.Attribute(value=ast.Name(id="self"), attr=name, ctx=ast.Store()):
            return name
    return None


def foreign_private_names(files: list[Path]) -> list[str]:
    """Those that these files use, and either do not define or share with `nn.Module`."""
    nodes = [(file, n) for file in files for n in ast.walk(ast.parse(file.read_text("utf-8")))]
    inherited = vars(nn.Module()).keys()
    own = {_defined(node) for _, node in nodes} - inherited | {"_torch_private"}
    own |= {file.stem for file in files} | OF_NAMED_TUPLES | OVERRIDDEN.keys()
    return [
        f"{file}:{node.lineno}: {name}"
        for file, node in nodes
        for name in _used(node)
        if name.startswith("_") and not name.endswith("__") and name not in own
    ]


def test_no_other_file_uses_a_private_name():
    files = [file for file in ROOT.glob("lit_shift/**/*.py") if not file.match("*private.py")]
    found = foreign_private_names(files)
    assert not found, "find a public way, or move these to a private.py:\n" + "\n".join(found)


@pytest.mark.parametrize(
    "source",
    [
        "import torch._dynamo",
        "from torch.utils._pytree import tree_map",
        "from torch.nn.modules.batchnorm import _NormBase",
        "torch._foreach_add_(a, 1)",
        "getattr(module, '_is_replica', False)",
        "self._parameters = {}",
    ],
)
def test_each_kind_of_use_is_found(source, tmp_path):
    (file := tmp_path / "module.py").write_text(f"{source}\nself._own = self._own + 1")
    assert len(foreign_private_names([file])) == 1


@pytest.mark.parametrize("name", OVERRIDDEN)
def test_a_module_has_the_methods_that_ours_override(name):
    arguments = list(inspect.signature(getattr(nn.Module, name)).parameters)
    assert arguments[: len(OVERRIDDEN[name])] == OVERRIDDEN[name]


def test_versions_and_views():
    base = torch.zeros(2, 2)
    assert not private.is_shared(base) and private.view_base(base) is None
    view, before = base[0], private.version_of(base)
    view.add_(1)
    assert private.is_shared(base) and private.view_base(view) is base
    assert private.version_of(base) == before + 1


def test_wrapper_subclasses():
    seen = []

    class Wrapper(torch.Tensor):
        @classmethod
        def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
            seen.append((func.overloadpacket, [a.name for a in private.arguments_of(func)]))
            return torch.zeros(2)

    wrapper = private.make_wrapper_subclass(Wrapper, (2,))
    assert type(wrapper.double()) is torch.Tensor  # torch has disabled its `__torch_function__`
    wrapper.log_softmax(0)
    assert [op for op, _ in seen] == [private.ATEN_TO_COPY, private.ATEN_LOG_SOFTMAX]
    assert seen[1][1][:2] == ["self", "dim"]
    private.forbid_data_pointer(wrapper, "no memory")
    with pytest.raises(RuntimeError, match="no memory"):
        wrapper.untyped_storage().data_ptr()


def test_autograds_state():
    seen = []

    class Spy(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            seen.append(private.is_forward_grad_enabled())
            return x.clone()

        @staticmethod
        def backward(ctx, grad):
            seen.append(private.backward_retains_graph())
            return grad

    out = Spy.apply(torch.zeros((), requires_grad=True))
    out.backward(retain_graph=True)
    out.backward()
    assert seen == [False, True, False] and private.is_forward_grad_enabled()


def test_transforms():
    assert not private.is_transforming()
    assert torch.vmap(lambda x: x + private.is_transforming())(torch.zeros(1)) == 1
    with forward_ad.dual_level():
        assert private.is_transforming()


def test_compiling_and_exporting():
    class Exports(nn.Module):
        def forward(self, x):
            return x + int(private.is_exporting())

    x = torch.zeros(1)
    compiled = torch.compile(model := Exports(), backend="eager")
    assert compiled(x) == 0 and torch.export.export(model, (x,)).module()(x) == 1
    assert private.uncompiled_module(compiled) is model
    keys = torch.compile(nn.Linear(1, 1), backend="eager").state_dict()
    assert f"{private.COMPILED_PREFIX}bias" in keys
    for whole in (False, True):
        torch.compiler.reset()
        function = torch.compile(
            lambda x: x + int(private.is_compiling_one_graph()), backend="eager", fullgraph=whole
        )
        assert function(x) == whole


@pytest.mark.parametrize("kind", ["forward", "forward_pre", "full_backward", "full_backward_pre"])
def test_hooks(kind, monkeypatch):
    monkeypatch.setattr(torch_module, "_global_is_full_backward_hook", None)  # torch leaves it set
    layer = nn.Identity()
    with getattr(layer, f"register_{kind}_hook")(print):
        assert private.has_hooks(layer) and not private.has_global_hooks()
    with getattr(torch_module, f"register_module_{kind}_hook")(print):
        assert private.has_global_hooks() and not private.has_hooks(layer)


@pytest.mark.parametrize("register", ["register_hook", "register_post_accumulate_grad_hook"])
def test_gradient_hooks(register):
    weight = nn.Parameter(torch.zeros(1))
    with getattr(weight, register)(print):
        assert private.has_gradient_hooks(weight)
    assert not private.has_gradient_hooks(weight)


def test_both_ways_to_compile_a_module():
    layer = nn.Identity()
    assert private.is_compiled(torch.compile(layer, backend="eager"))
    assert not private.is_compiled(layer)
    layer.compile(backend="eager")
    assert private.is_compiled(layer)


def test_the_allocator_can_be_told_that_a_capture_has_ended():
    """Only a GPU can call it, so this reads torch's own declaration."""
    declared = Path(torch.__file__).with_name("_C").joinpath("__init__.pyi").read_text("utf-8")
    assert "def _cuda_endAllocateToPool(device: _int, mempool_id: " in declared


def test_copies_of_modules():
    layer = nn.Linear(1, 1)
    private.unshare_parameters(other := copy.copy(layer))
    other.bias = None
    assert layer.bias is not None
    assert private.is_replica(private.replica_of(layer)) and not private.is_replica(layer)
    assert private.metadata_of(nn.Sequential(layer).state_dict()).keys() == {"", "0"}


def test_ddp_and_fsdp():
    model, seen = nn.Sequential(nn.Linear(1, 1)), []
    model.register_forward_pre_hook(
        lambda *_: seen.extend(private.ddp_replicating(p) for p in model.parameters())
    )
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1, timeout=HOUR)
    try:
        assert private.timeout_of(dist.group.WORLD) == HOUR
        private.hide_from_ddp(model, ["0.bias"])
        (ddp := DistributedDataParallel(model))(torch.zeros(1))
        assert seen == [ddp, None] and not private.under_fsdp(model[0])
        fully_shard(model, mesh=dist.init_device_mesh("cpu", (1,)))
        assert private.under_fsdp(model[0])
    finally:
        dist.destroy_process_group()


def test_a_gradient_scaler_skips_by_its_flags():
    weight, scaler = nn.Parameter(torch.zeros(())), torch.amp.GradScaler("cpu")
    optimizer = torch.optim.SGD([weight], lr=1)
    scaler.scale(weight).backward()
    scaler.unscale_(optimizer)
    for flag in private.overflow_flags(scaler, optimizer):
        flag.fill_(1)
    scaler.step(optimizer)
    assert weight == 0
