"""Lets ordinary model code run on the meta device, where tensors have shapes and no values.

Such code still reads positions, masks and token ids. This mode notes how each tensor was made, and works out its
values only when they are asked for. It also remembers the shapes that each call gave: torch derives them slowly, and
a model's layers repeat.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from mfu_monitor.torch_compat import internals
from mfu_monitor.torch_compat.autograd import backward_pass
from mfu_monitor.torch_compat.dispatch import quietly
from mfu_monitor.torch_compat.meta_recipes import Recipe, View, map_nested, short_name
from mfu_monitor.torch_compat.patching import Patches

_FILLS = {"zeros": 0, "ones": 1, "full": None, "empty": 0, "empty_strided": 0}  # None: the last argument
_MASKING = {"masked_fill", "where"}
_FEW = 64  # elements; equal constants up to this size share a recipe
_aten = torch.ops.aten

Listener = Callable[[Any, tuple[Any, ...], dict[str, Any], Any], None]


class TooManyOperatorsError(BaseException):
    """Not an `Exception`, so that no fallback in the model's code swallows it."""


class MetaMode(TorchDispatchMode):
    """`listener` gets each operator on meta tensors that is no view, with its arguments and its result."""

    def __init__(self, operators_left: int) -> None:
        super().__init__()
        self.operators_left = operators_left
        self.listener: Listener = lambda *call: None
        self.on_guess: Callable[[], None] = lambda: None  # the code has read a value that depends on weights
        self._recipes: weakref.WeakKeyDictionary[Any, Recipe] = weakref.WeakKeyDictionary()
        # Equal recipes are one object, so that what is worked out for one layer serves the others.
        self._shared: dict[Any, Recipe] = {}
        self._results: dict[Any, Any] = {}

    def view(self, tensor: torch.Tensor) -> View:
        if not tensor.is_meta:
            tensor = quietly(self.holding, tensor)
        recipe = self._recipes.get(tensor.untyped_storage())
        if recipe and recipe.layout.dtype != tensor.dtype:  # its bits are read as another type
            recipe = None
        return View(recipe, tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset()), tensor.dtype)

    def holding(self, values: torch.Tensor) -> torch.Tensor:
        """A meta tensor that stands for these values."""
        tensor = torch.empty(values.shape, dtype=values.dtype, device="meta")
        flat = values.detach().flatten().clone()
        recipe = Recipe(_layout(tensor), values=flat)
        if len(flat) <= _FEW:
            recipe = self._shared.setdefault((recipe.layout, *flat.tolist()), recipe)
        self._recipes[tensor.untyped_storage()] = recipe
        return tensor

    def forget(self, tensor: torch.Tensor) -> None:
        self._recipes.pop(tensor.untyped_storage(), None)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        self.operators_left -= 1
        if self.operators_left < 0:
            raise TooManyOperatorsError
        if func.is_view or func is _aten._unsafe_view.default or torch.Tag.inplace_view in func.tags:
            return func(*args, **kwargs)
        tensors = internals.tensors_in((args, kwargs))
        device = kwargs.get("device")
        if not any(t.is_meta for t in tensors) and (device is None or device.type != "meta"):
            return func(*args, **kwargs)
        if _needs_values(func, args, device):
            return self._run_on_values(func, args, kwargs)
        out = self._run_on_shapes(func, args, kwargs)
        if backward_pass() == -1:
            self._note(func, args, kwargs, out)
        self.listener(func, args, kwargs, out)
        return out

    def _read(self, tensor: torch.Tensor) -> torch.Tensor:
        if not tensor.is_meta:
            return tensor
        view = self.view(tensor)
        if tensor.numel() and (view.recipe is None or view.recipe.is_guess):
            self.on_guess()
        return view.read()

    def _run_on_values(self, func: Any, args: Any, kwargs: Any) -> Any:
        keywords = {name: map_nested(value, torch.Tensor, self._read) for name, value in kwargs.items()}
        out = func(*map_nested(args, torch.Tensor, self._read), **keywords)
        stays = torch.Tag.dynamic_output_shape in func.tags and args[0].is_meta
        return map_nested(out, torch.Tensor, self.holding) if stays else out

    def _run_on_shapes(self, func: Any, args: Any, kwargs: Any) -> Any:
        if func is _aten.index.Tensor:
            args = (args[0], [each for index in args[1] for each in self._as_positions(index)])
        elif func is _aten.nonzero.default:
            return args[0].new_empty(
                (int(self._read(args[0]).count_nonzero()), args[0].ndim), dtype=torch.long
            )
        key = (func, _signature(args), _signature(tuple(kwargs.items())))
        if key in self._results:
            known = self._results[key]
            return args[0] if known is None else map_nested(known, View, _empty)
        out = func(*args, **kwargs)
        results = internals.tensors_in(out)
        if args and out is args[0]:
            self._results[key] = None
        elif results and not func._schema.is_mutable and all(t.is_meta for t in results):
            self._results[key] = map_nested(out, torch.Tensor, _layout)
        return out

    def _as_positions(self, index: torch.Tensor | None) -> list[torch.Tensor | None]:
        """A boolean index selects as many places as it has true values."""
        if index is None or index.dtype != torch.bool:
            return [index]
        return [
            torch.empty(int(self._read(index).count_nonzero()), dtype=torch.long, device="meta")
        ] * index.ndim

    def _note(self, func: Any, args: Any, kwargs: Any, out: Any) -> None:
        """Gives each result its recipe."""
        name = short_name(func)
        fill = name.removeprefix("new_").removesuffix("_like")
        operands: list[View] = []

        def take(tensor: torch.Tensor) -> View:
            operands.append(self.view(tensor))
            return operands[-1]

        given = map_nested((args, tuple(kwargs.items())), torch.Tensor, take)
        is_random = torch.Tag.nondeterministic_seeded in func.tags
        for output, tensor in enumerate(internals.tensors_in(out)):
            is_float = tensor.is_floating_point() or tensor.is_complex()
            if fill in _FILLS:
                value = args[-1] if _FILLS[fill] is None else _FILLS[fill]
                recipe = None if is_float and "empty" in fill else Recipe(_layout(tensor), fill=value)
            elif is_random or (is_float and not _shows_through(name, operands)):
                recipe = None
            else:
                recipe = Recipe(_layout(tensor), operator=func, args=given[0], kwargs=given[1], output=output)
                recipe.is_guess = any(v.recipe is None or v.recipe.is_guess for v in operands)
                recipe.is_choice = any(v.recipe and v.recipe.is_choice for v in operands)
                recipe.is_choice |= recipe.is_guess and not is_float
                stored = tensor.untyped_storage().nbytes() // tensor.element_size()
                if func._schema.is_mutable and stored != tensor.numel():
                    recipe.layout = View(None, (stored,), (1,), 0, tensor.dtype)
                    recipe.base = replace(recipe.layout, recipe=operands[0].recipe)
            if recipe is None or "out" in kwargs:
                self.forget(tensor)
            else:
                recipe.is_small = all(
                    v.is_small for v in (recipe.layout, *(operands if recipe.operator else ()))
                )
                key = (recipe.layout, recipe.fill, recipe.operator, recipe.args, recipe.kwargs, output)
                self._recipes[tensor.untyped_storage()] = self._shared.setdefault(key, recipe)


def _shows_through(name: str, operands: list[View]) -> bool:
    """Whether floating-point results tell anything. Of weights and activations, only a mask on them does."""
    if all(view.recipe and not view.recipe.is_guess for view in operands) or name in _MASKING:
        return True
    if name.endswith(("mm", "convolution", "norm", "softmax")) and name != "baddbmm":
        return False
    return any(view.recipe and view.dtype.is_floating_point for view in operands)


def _needs_values(func: Any, args: Any, device: torch.device | None) -> bool:
    if func is _aten._to_copy.default:
        return device is not None and device.type != "meta"
    if func is _aten.copy_.default:
        return not args[0].is_meta
    if func is _aten.index.Tensor or func is _aten.nonzero.default:
        return not args[0].is_meta  # otherwise a count is enough
    return torch.Tag.data_dependent_output in func.tags or torch.Tag.dynamic_output_shape in func.tags


def _layout(tensor: torch.Tensor) -> View:
    return View(None, tuple(tensor.shape), tensor.stride(), 0, tensor.dtype)


def _empty(layout: View) -> torch.Tensor:
    return torch.empty_strided(layout.size, layout.stride, dtype=layout.dtype, device="meta")


def _signature(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return value.shape, value.stride(), value.dtype
    if isinstance(value, list | tuple):
        return tuple([_signature(item) for item in value])
    return type(value), value  # 1 and 1.0 give different dtypes


def allow_autocast(patches: Patches) -> None:
    """torch has no autocast for the meta device, and model code often switches off that of its input's device."""

    def init(original: Any, self: Any, /, device_type: str, *args: Any, **kwargs: Any) -> None:
        original(self, "cpu" if device_type == "meta" else device_type, *args, **kwargs)

    def is_enabled(original: Any, /, *args: Any) -> bool:
        return args != ("meta",) and original(*args)

    patches.around(torch.autocast, "__init__", init)
    patches.around(torch, "is_autocast_enabled", is_enabled)


def _listed_on_cpu(index: Any) -> Any:
    is_listed = isinstance(index, list) and index and all(isinstance(item, int) for item in index)
    return torch.tensor(index, device="cpu") if is_listed else index


class Literals(TorchFunctionMode):
    """Keeps the values of `torch.tensor([...], device="meta")` and of `x[:, [...]]`, which pass no dispatch mode."""

    def __init__(self, mode: MetaMode) -> None:
        super().__init__()
        self._mode = mode

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in (torch.Tensor.__getitem__, torch.Tensor.__setitem__) and isinstance(args[1], tuple):
            return func(args[0], tuple(map(_listed_on_cpu, args[1])), *args[2:])
        if func is torch.Tensor.__format__ and args[0].is_meta and not args[0].ndim:
            return format(args[0].item(), args[1])
        at = 1 if func is torch.Tensor.new_tensor else 0
        is_literal = at or func is torch.tensor or func is torch.as_tensor
        if not is_literal or len(args) <= at or isinstance(args[at], torch.Tensor):
            return func(*args, **kwargs)
        data = map_nested(args[at], torch.Tensor, lambda tensor: tensor.cpu())
        out = func(*args[:at], data, *args[at + 1 :], **kwargs)
        if not out.is_meta or out.requires_grad:
            return out
        return quietly(self._mode.holding, torch.tensor(data, dtype=out.dtype, device="cpu"))
