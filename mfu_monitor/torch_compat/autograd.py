"""The autograd engine's private side: the numbers of its nodes, and what it is running now.

Nodes are numbered in the order of their making, so a range of numbers tells which call made a node without holding
on to the graph.
"""

from __future__ import annotations

import threading
from collections.abc import Callable
from itertools import dropwhile
from typing import Any, NamedTuple

import torch
from torch.autograd.function import BackwardCFunction
from torch.fx.experimental.proxy_tensor import get_proxy_mode

from mfu_monitor.torch_compat.patching import Patches, untraced

# Once Python has held a node, torch frees it by recursion, so a long chain of such nodes overflows the C stack. This
# many fit into 1 MiB.
MOST_NODES = 2000
_creates_graph: list[bool] = []  # of each backward pass that is running under `on_backward`

next_node_number: Callable[[], int] = torch.autograd._get_sequence_nr  # type: ignore[attr-defined]
# The number of the backward pass that this thread works on, or -1.
backward_pass: Callable[[], int] = torch._C._current_graph_task_id


def node_number(node: Any) -> int:
    return node._sequence_nr()


def output_shapes(node: Any) -> list[tuple[int, ...]]:
    """The shapes of what the node's forward operation returned."""
    return [() if meta.is_nested_tensor else tuple(meta.shape) for meta in node._input_metadata]


def running_node() -> Any:
    """The node whose backward is running, or None. Ask sparingly: see `MOST_NODES`."""
    return torch._C._current_autograd_node()


def function_of(node: Any) -> Any:
    """The `autograd.Function` that made this node."""
    return node._forward_cls


def given_to_apply(node: Any, args: tuple[Any, ...]) -> tuple[Any, ...]:
    """The arguments of a function's `forward`, without the class and the context that may come first."""
    function = function_of(node)
    return tuple(dropwhile(lambda arg: arg is node or arg is function, args))


def works_for(thread: int) -> bool:
    """Whether this is that thread, or one on which the autograd engine runs a backward pass."""
    return threading.get_ident() == thread or backward_pass() != -1


def is_creating_graph() -> bool:
    """Whether the innermost backward pass under `on_backward` prepares a second derivative."""
    return any(_creates_graph[-1:])


def is_compiler_at_work() -> bool:
    """Whether torch.compile is tracing, during which it runs backward passes and compiled calls of its own."""
    return torch._guards.CompileContext.try_get() is not None or get_proxy_mode() is not None


class Backward(NamedTuple):
    roots: tuple[Any, ...]
    inputs: tuple[Any, ...]  # tensors or gradient edges; if there are any, only their gradients are computed
    creates_graph: bool
    accumulates: bool  # into `.grad`


def on_backward(patches: Patches, notify: Callable[[Backward], None]) -> None:
    """`notify` hears of each backward pass of this thread's step before it runs."""
    thread = threading.get_ident()

    @untraced
    def run_backward(original: Any, roots: tuple[Any, ...], /, *args: Any, **kwargs: Any) -> Any:
        tell(roots, args, kwargs)
        try:
            _creates_graph.append(len(args) > 2 and args[2])
            return original(roots, *args, **kwargs)
        finally:
            del _creates_graph[-1:]

    @torch.compiler.disable
    def tell(roots: tuple[Any, ...], args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if works_for(thread) and not is_compiler_at_work():
            creates_graph, inputs = args[2:4] if len(args) > 3 else (False, ())
            notify(Backward(roots, inputs or (), creates_graph, kwargs.get("accumulate_grad", False)))

    patches.around(torch.autograd, "_engine_run_backward", run_backward)


def before_forward_of_functions(patches: Patches, notify: Callable[[Any], None]) -> None:
    """`notify` gets the node of each call of an `autograd.Function`, before torch looks up its `forward`.

    `apply` itself cannot be patched: it is C++, and libraries keep aliases of it.
    """
    patches.listen(BackwardCFunction, "__init__", notify)


def around_backward_of_functions(patches: Patches, call: Callable[..., Any]) -> None:
    """`call` gets the original, the node and the gradients of each `autograd.Function`'s backward."""
    for name in ("apply", "apply_boxed"):
        if name in vars(BackwardCFunction):
            patches.around(BackwardCFunction, name, call)
