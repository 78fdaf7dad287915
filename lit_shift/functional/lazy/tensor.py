"""A tensor that is computed when something first reads it, and is then like any other.

It lies below autograd, which treats it as a plain tensor, with a true shape and true strides. Views
share a `Cell`, as plain ones share memory, and compute nothing. A subclass may `record` further
operations. Every other one runs on the computed value.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from lit_shift._torch_private import (
    ATEN_UNSAFE_VIEW,
    arguments_of,
    forbid_data_pointer,
    make_wrapper_subclass,
    tree_map,
    tree_map_only,
    without_dispatch,
    without_subclasses,
)

aten = torch.ops.aten
NO_MEMORY = (
    "lazy logits have no memory that another tensor's .data or an extension outside torch's "
    "dispatcher could take. Give it `logits + 0`"
)
# These take only the shape, the type and the device.
_FACTORIES = {aten.empty_like, aten.zeros_like, aten.ones_like, aten.full_like}
_FACTORIES |= {aten.new_empty, aten.new_zeros, aten.new_ones, aten.new_full}


class Recipe:
    """A value that is computed at most once, and never changes. `note` is for the subclass."""

    def __init__(self, compute: Callable[[], Tensor], note: Any) -> None:
        self._value: Any = compute
        self.note = note

    def value(self) -> Tensor:
        if not isinstance(value := self._value, Tensor):
            value = self._value = value()
        return value


class Cell:
    """The memory of a tensor and its views. Whatever may write to it gets a `copy` of the value.

    So the recipes that were made from this one are not affected.
    """

    def __init__(self, recipe: Recipe | None, size: int, copy: Tensor | None = None) -> None:
        self.recipe, self.size, self.copy = recipe, size, copy  # no recipe, once it is written

    def intact_recipe(self) -> Recipe | None:
        """Writes through NumPy or a pointer show only in the values."""
        if self.recipe and self.copy is not None and not self.copy.equal(self.recipe.value()):
            self.recipe = None
        return self.recipe


def _geometry(tensor: Tensor) -> tuple:
    return tensor.shape, tensor.stride(), tensor.storage_offset()


def on_meta(given: Any) -> Any:
    """A tensor's type and geometry alone. Other arguments stay as they are."""
    if not isinstance(given, Deferred):
        return given.to("meta") if isinstance(given, Tensor) else given
    memory = torch.empty(given.cell.size, dtype=given.dtype, device="meta")
    return memory.as_strided(*_geometry(given))


def _on_plain(name: str, shares_memory: bool) -> Callable:
    """A method that torch does not dispatch, and that needs real memory."""

    def method(self: "Deferred", *args: Any, **kwargs: Any) -> Any:
        plain = self.memory(name, shares_memory).detach().requires_grad_(self.requires_grad)
        result = getattr(plain, name)(*args, **kwargs)
        return self if result is plain else result

    return torch.compiler.disable(method)


class Deferred(Tensor):
    cell: Cell

    @staticmethod
    def __new__(cls, like: Tensor, device: torch.device, cell: Cell) -> "Deferred":
        """`like` gives the type and the geometry, and may lie on the device `meta`."""
        shape, strides, offset = _geometry(like)
        self = make_wrapper_subclass(cls, shape, strides, offset, dtype=like.dtype, device=device)
        forbid_data_pointer(self, NO_MEMORY)
        self.cell = cell
        return self

    @classmethod
    def of(cls, like: Tensor, device: torch.device, compute: Callable, note: Any) -> Any:
        """`like` fills its memory. `compute` gives a new tensor, whose strides may differ."""

        def laid_out() -> Tensor:
            value = compute()
            fits = _geometry(value) == _geometry(like)
            return value if fits else torch.empty_like(like, device=device).copy_(value)

        return cls(like, device, Cell(Recipe(laid_out, note), like.numel()))

    @property
    def note(self) -> Any:
        """None once the tensor has been written to."""
        recipe = self.cell.intact_recipe()
        return recipe and recipe.note

    def later(self) -> Callable[[], Tensor]:
        """Gives the values that it has now, whatever is written to it meanwhile. Needs a note."""
        recipe, geometry = self.cell.recipe, _geometry(self)
        assert recipe
        return lambda: recipe.value().as_strided(*geometry)

    def memory(self, reader: str, writable: bool = False) -> Tensor:
        """The plain tensor. `reader` names the operation that wants it."""
        cell = self.cell
        if cell.copy is None:
            assert cell.recipe
            if not writable:
                return cell.recipe.value().as_strided(*_geometry(self))
            with torch.inference_mode(False):
                cell.copy = cell.recipe.value().clone()
        return cell.copy.as_strided(*_geometry(self))

    @classmethod
    def record(cls, func: Any, args: tuple, kwargs: dict[str, Any]) -> Tensor | None:
        """The result of an operation that needs no values, or None."""
        raise NotImplementedError

    @classmethod
    @torch.compiler.disable
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        with without_subclasses():
            if func.is_view or func is ATEN_UNSAFE_VIEW.default:
                # In inference mode, those that may copy, such as `reshape`, come undecomposed.
                made = func.decompose(*args, **kwargs)
                return args[0]._view(func, args[1:], kwargs) if made is NotImplemented else made
            made = cls.record(func, args, kwargs)
            if made is None and func.overloadpacket in _FACTORIES and "out" not in kwargs:
                device = kwargs.get("device") or args[0].device
                made = func(on_meta(args[0]), *args[1:], **{**kwargs, "device": device})
            return _run(func, args, kwargs) if made is None else made

    def _view(self, func: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
        views = func(on_meta(self), *args, **kwargs)
        if isinstance(views, Tensor) and (views.dtype != self.dtype or views.is_neg()):
            return func(self.memory(str(func), writable=True), *args, **kwargs)
        with torch.inference_mode(self.is_inference()):
            return tree_map(lambda view: type(self)(view, self.device, self.cell), views)

    @property
    def data(self) -> Tensor:
        return Tensor.data.__get__(self)  # type: ignore[attr-defined]

    @data.setter
    def data(self, new: Tensor) -> None:
        new = new.memory("data", writable=True) if isinstance(new, Deferred) else new.detach()
        cell = Cell(None, new.untyped_storage().nbytes() // new.itemsize, new)
        Tensor.data.__set__(self, type(self)(new, new.device, cell))  # type: ignore[attr-defined]
        self.cell = cell

    def __deepcopy__(self, memo: dict) -> Tensor:
        if not self.is_leaf:
            return super().__deepcopy__(memo)  # which refuses
        return self.memory("deepcopy").clone().requires_grad_(self.requires_grad)


for _name in ("tolist", "__repr__", "__format__"):
    setattr(Deferred, _name, _on_plain(_name, shares_memory=False))
for _name in ("numpy", "data_ptr", "untyped_storage", "apply_", "__dlpack__", "__reduce_ex__"):
    setattr(Deferred, _name, _on_plain(_name, shares_memory=True))


def _run(func: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
    """Runs an operation on plain tensors. Those from outside ATen may write without saying so."""
    written: dict[int, Deferred] = {}

    def plain(given: Any, argument: Any) -> Any:
        writes = bool(argument.alias_info and argument.alias_info.is_write)

        def memory(tensor: Deferred) -> Tensor:
            values = tensor.memory(str(func.overloadpacket), writes or func.namespace != "aten")
            if writes:
                tensor.cell.recipe, written[id(values)] = None, tensor
            return values

        return tree_map_only(Deferred, memory, given)

    def wrapped(result: Tensor) -> Tensor:
        tensor = written.get(id(result), result)
        if _geometry(tensor) != _geometry(result):  # as after `squeeze_`
            with without_dispatch():
                Tensor.as_strided_(tensor, *_geometry(result))
        return tensor

    schema = {argument.name: argument for argument in arguments_of(func)}
    args = tuple(map(plain, args, schema.values()))
    kwargs = {name: plain(given, schema[name]) for name, given in kwargs.items()}
    result = func(*args, **kwargs)
    return tree_map_only(Tensor, wrapped, result) if written else result
