"""Hears of calls to compiled code, and switches compiling off, without changing any graph."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
import torch._dynamo
from torch._C._dynamo.eval_frame import set_eval_frame

from mfu_monitor.torch_compat.autograd import is_compiler_at_work
from mfu_monitor.torch_compat.internals import graphs_compiled
from mfu_monitor.torch_compat.patching import Patches, caller, untraced


@contextmanager
def fresh_compiler_afterwards(*, lifts_limit: bool = True) -> Iterator[None]:
    """Graphs compiled inside do not count towards the recompile limit later."""
    before = graphs_compiled()
    config = torch._dynamo.config
    limit = "recompile_limit" if hasattr(config, "recompile_limit") else "cache_size_limit"
    try:
        with config.patch({limit: 256, f"accumulated_{limit}": 4096} if lifts_limit else {}):
            yield
    finally:
        if graphs_compiled() != before:
            torch.compiler.reset()  # which also forgets that the batch size varied


@contextmanager
def uncompiled() -> Iterator[None]:
    """Compiled code runs as its Python. Only `torch.cond` and its like are still traced: that is how they find the
    weights which their branches use."""

    @untraced
    def callback_from_stance(original: Any, callback: Any) -> Any:
        module = getattr(caller().f_locals.get("fn"), "__module__", None) or ""
        return callback if module.startswith("torch._higher_order_ops.") else original(callback)

    with torch.compiler.set_stance("force_eager"), Patches() as patches:
        patches.around(torch._dynamo.eval_frame, "_callback_from_stance", callback_from_stance)
        yield


def template_kernels_loaded() -> bool:
    """Whether Inductor launches matmul or attention kernels itself, its own or the user's. No mode sees those."""
    codecache = sys.modules.get("torch._inductor.codecache")
    generated = codecache.PyCodeCache.modules if codecache else ()
    return any(
        "_tem_" in name or "flex_attention" in name or "tl.dot" in _triton_source(value)
        for module in generated
        for name, value in vars(module).items()
    )


def _triton_source(value: Any) -> str:
    is_kernel = type(value).__name__ == "CachingAutotuner"
    return getattr(value.fn, "src", "") if is_kernel else ""


class CompiledCall(NamedTuple):
    function: Callable[..., Any]  # as it was before torch.compile
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    hides_kernels: bool  # behind CUDA graphs or autotuned templates
    on_exit: Callable[[Callable[[], None]], None]


def on_compiled_call(patches: Patches, notify: Callable[[CompiledCall], None]) -> None:
    """`notify` hears of each call to anything that torch.compile returned, on any thread.

    That wrapper asks for the compiler's stance before it runs anything, so listening there changes no graph.
    """

    @untraced
    def callback_from_stance(original: Any, callback: Any) -> Any:
        chosen = original(callback)
        if chosen is not None:
            _from_wrapper(tell)
        return chosen

    def tell(scope: Any) -> None:
        if "cleanups" in scope:
            config = getattr(scope.get("self"), "compiler_config", None) or {}
            hides = any(config.get(k) for k in ("triton.cudagraphs", "max_autotune", "max_autotune_gemm"))
            notify(CompiledCall(scope["fn"], scope["args"], scope["kwargs"], hides, scope["cleanups"].append))

    patches.around(torch._dynamo.eval_frame, "_callback_from_stance", callback_from_stance)


def before_compiled_call(patches: Patches, notify: Callable[[Any, Any, Any], None]) -> None:
    """`notify` gets the function and its arguments so early that it may enter a mode, or listen for this call.

    In every version, the wrapper reads this attribute of its context before it asks for the stance.
    """
    owner, name = torch._dynamo.eval_frame._TorchDynamoContext, "enter_exit_hooks"

    @untraced
    def read(context: Any) -> Any:
        _from_wrapper(tell)
        return vars(context)[name]

    def tell(scope: Any) -> None:
        notify(scope["fn"], scope["args"], scope["kwargs"])

    @untraced
    def write(context: Any, value: Any) -> None:
        vars(context)[name] = value

    patches.add(owner, name, property(read, write))


@untraced
def _from_wrapper(tell: Callable[[Any], None]) -> None:
    """`tell` gets the variables of the frame that called a patch, if it is the wrapper of a compiled function."""
    prior = set_eval_frame(None)  # an old torch asks with Dynamo on
    try:
        scope = caller().f_locals
        if "fn" in scope and "args" in scope and "kwargs" in scope and not is_compiler_at_work():
            tell(scope)
    finally:
        set_eval_frame(prior)


def around_compiling(patches: Patches, call: Callable[..., Any]) -> None:
    """`call` gets the original and the arguments of each compilation of a frame."""
    patches.around(torch._dynamo.convert_frame, "_compile", call)


def on_module_call(patches: Patches, notify: Callable[[torch.nn.Module], None]) -> None:
    """`notify` gets each module that is called, on any thread. Remove this before any compiled call runs.

    A call reads this attribute to learn whether the module is compiled, so listening there adds no hook and no frame.
    But Dynamo would guard on the listener.
    """
    patches.on_read(torch.nn.Module, "_compiled_call_impl", notify)


def on_cuda_graph(patches: Patches, method: str, notify: Callable[[Any], None]) -> None:
    """`notify` gets each CUDA graph, the compiler's or the user's, before this method of it runs."""
    patches.listen(torch.cuda.CUDAGraph, method, lambda graph, *_: notify(graph))


def is_compiled(module: torch.nn.Module) -> bool:
    return hasattr(module, "_orig_mod") or getattr(module, "_compiled_call_impl", None) is not None


def route_calls(module: torch.nn.Module, call: Callable[..., Any] | None) -> Callable[..., Any] | None:
    """Sends the module's calls where `Module.compile` would, or with None the usual way. Returns where they went.

    Copies and pickles of the module leave this out.
    """
    before = vars(module).pop("_compiled_call_impl", None)
    if call is not None:
        vars(module)["_compiled_call_impl"] = call
    return before


def uncompiled_name(name: str) -> str:
    """A submodule's path, without the levels that torch.compile adds."""
    return name.replace("_orig_mod.", "").removesuffix("_orig_mod").rstrip(".")


def unwrap_compiled(value: Any) -> Any:
    return value._orig_mod if isinstance(value, torch._dynamo.OptimizedModule) else value


def called_module(function: Any) -> torch.nn.Module | None:
    """The module whose call a `CompiledCall.function` is, if it is one."""
    inner = getattr(function, "__wrapped__", function)
    if getattr(inner, "__name__", "") in ("_call_impl", "_wrapped_call_impl", "forward"):
        inner = getattr(inner, "__self__", None)
    return inner if isinstance(inner, torch.nn.Module) else None
