"""Lets the operators pass unwatched that torch computes in another way as soon as any dispatch mode is on.

None of them is a model's matrix product. `benchmarks/no_harm.py` finds them.
"""

from __future__ import annotations

from functools import partial
from typing import Any

import torch

from mfu_monitor.torch_compat import autograd, internals
from mfu_monitor.torch_compat.dispatch import PassiveMode, without_passive_modes
from mfu_monitor.torch_compat.patching import Patches, untraced

# The first three would compute vectors too, and the last would lose track of autocast. All only call other operators.
_FORWARD_DIFFERS = {
    f"aten::{name}" for name in ("linalg_svdvals", "linalg_eigvals", "linalg_eigvalsh", "pinverse")
}
# The gradients of these would round otherwise, or skip a check.
_BACKWARD_DIFFERS = {
    *(f"aten::{name}{in_place}" for name in ("cumprod", "masked_fill") for in_place in ("", "_")),
    *(f"aten::{name}" for name in ("prod", "linalg_eig", "_linalg_eigh", "_linalg_svd")),
}
# The gradients of these would be written into a copy of their zeros, or be added up in a third tensor.
_PICKS = ("index", "index_select", "gather", "take", "masked_select", "slice", "select")
_SORTS = ("max", "min", "topk", "sort", "kthvalue", "median", "nanmedian", "mode", "cummax", "cummin")
_BACKWARD_COPIES = {f"aten::{name}" for name in (*_PICKS, *_SORTS)}
_LARGE = 1 << 20  # elements


class _Kernels:
    """Autograd takes those operators apart before a mode sees them. These kernels come first."""

    def __init__(self) -> None:
        self._users: set[Exemptions] = set()
        self._library: Any = None

    def add(self, user: Exemptions) -> None:
        self._users.add(user)
        if self._library is None:
            self._library = torch._C._dispatch_library("IMPL", "aten", "", __file__, 0)
            for name in _FORWARD_DIFFERS:
                operator = getattr(torch.ops.aten, name.removeprefix("aten::")).default
                for key in (torch._C.DispatchKey.AutogradCPU, torch._C.DispatchKey.AutogradCUDA):
                    self._library.impl(
                        name, key, partial(without_passive_modes, partial(_take_apart, operator))
                    )

    def discard(self, user: Exemptions) -> None:
        self._users.discard(user)
        if self._library is not None and not self._users:
            self._library.reset()
            self._library = None


@untraced
def _take_apart(operator: Any, /, *args: Any, **kwargs: Any) -> Any:
    return operator._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)


_kernels = _Kernels()


class Exemptions:
    def __init__(self, mode: PassiveMode) -> None:
        self._mode = mode
        self._result: torch.Tensor | None = None
        self._nodes_left = autograd.MOST_NODES

    def attach(self, patches: Patches) -> None:
        patches.on_remove(partial(_kernels.discard, self))
        _kernels.add(self)

    def passes_whole(self, name: str) -> bool:
        """Call this before each operator. Returns whether the operator must run without being looked into."""
        result, self._result = self._result, None
        if result is not None and result.grad_fn is not None:  # which autograd has set since `see`
            self._nodes_left -= 1
            result.grad_fn.register_prehook(self._leave)
        return name in _FORWARD_DIFFERS

    def see(self, name: str, args: Any, out: Any) -> None:
        """Call this after each operator, so that a gradient which would differ runs unwatched."""
        if name not in _BACKWARD_DIFFERS or self._nodes_left <= 0:
            return
        # Of `masked_fill`, only the gradient of a learned value differs.
        if internals.tracks_gradient(args[2:] if "masked_fill" in name else args):
            result = internals.tensors_in(out)[0]
            self._result = result._base if name.endswith("_") and result._base is not None else result

    def save_memory(self, name: str, args: Any, out: Any) -> None:
        """Lets a gradient run unwatched that would take a copy. Half of the nodes are kept for `see`."""
        has_room = name in _BACKWARD_COPIES and self._nodes_left > autograd.MOST_NODES // 2
        if has_room and internals.tracks_gradient(args[0]) and args[0].numel() >= _LARGE:
            self._result = internals.tensors_in(out)[0]

    @torch.compiler.disable
    def _leave(self, _: Any) -> None:
        self._mode.leave()  # the engine restores its thread's modes after each node
