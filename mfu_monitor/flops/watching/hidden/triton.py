"""Hears each launch of a Triton kernel, and tells from its compiled code whether it multiplies matrices."""

from __future__ import annotations

import re
import sys
import threading
from typing import Any

import torch

from mfu_monitor.flops.count import GapKind
from mfu_monitor.flops.watching.watcher import Watcher
from mfu_monitor.torch_compat import autograd
from mfu_monitor.torch_compat.patching import Patches

_PRODUCT = re.compile(r"^.*(?:\btt\.dot|warp_group_dot|tc_gen5_mma).*$", re.MULTILINE)
_OPERAND = re.compile(r"<(?:\d+x)+(bf16|f16|f32|f8)")
_PRECISIONS = {"bf16": "bf16", "f16": "fp16", "f32": "fp32", "f8": "fp8"}


def follow_launches(watcher: Watcher, patches: Patches) -> None:
    """Triton's own launch hook is left alone: Inductor makes other launchers while that is set."""
    compiled = getattr(sys.modules.get("triton.compiler.compiler"), "CompiledKernel", None)
    known: dict[Any, list[str]] = {}

    def note(kernel: Any, args: Any) -> None:
        if kernel not in known:
            known[kernel] = product_precisions(kernel.asm.get("ttir") or kernel.asm.get("ttgir", ""))
        _note(watcher, kernel.name, known[kernel], args)

    if hasattr(compiled, "launch_metadata"):
        patches.listen(
            compiled, "launch_metadata", lambda kernel, *args: watcher.tally.safely(note, kernel, args)
        )


def product_precisions(code: str) -> list[str]:
    """The precision of each matrix product in a kernel's intermediate code."""
    precisions = []
    for line in _PRODUCT.findall(code):
        operand = _OPERAND.search(line)
        precision = _PRECISIONS[operand[1]] if operand else "int8"
        precisions.append("tf32" if precision == "fp32" and "tf32" in line else precision)
    return precisions


def _note(watcher: Watcher, name: str, precisions: list[str], args: Any) -> None:
    tally = watcher.tally
    scope = tally.scope
    if scope:
        scope.triton_precisions += filter(None, precisions)
    if not watcher.is_on():  # inside something that has a formula, or on another thread
        return
    # A tensor descriptor stands for its `base`.
    tally.saw_written([arg if isinstance(arg, torch.Tensor) else getattr(arg, "base", arg) for arg in args])
    if precisions:
        where = f", in {scope.name}" if scope and scope.provenance else ""
        tally.miss(GapKind.NO_FORMULA, f"Triton kernel {name}{where}")


def skip_launches(watcher: Watcher, patches: Patches) -> None:
    """Keeps kernels from running in a replay, whose tensors have no memory. Their source tells what they do."""
    interface = getattr(sys.modules.get("triton.runtime.jit"), "KernelInterface", None)
    thread = threading.get_ident()

    def launcher(original: Any, kernel: Any, grid: Any) -> Any:
        if not autograd.works_for(thread):
            return original(kernel, grid)
        while not hasattr(kernel, "src"):  # past autotuners and heuristics
            kernel = kernel.fn
        precisions = [""] if _calls_dot(kernel, set()) else []
        return lambda *args, **kwargs: _note(watcher, kernel.__name__, precisions, (*args, *kwargs.values()))

    if interface is not None:
        patches.around(interface, "__getitem__", launcher)


def _calls_dot(kernel: Any, seen: set[int]) -> bool:
    seen.add(id(kernel))
    names = kernel.fn.__code__.co_names
    callees = (kernel.fn.__globals__.get(name) for name in names)
    return bool({"dot", "dot_scaled"} & set(names)) or any(
        _calls_dot(callee, seen)
        for callee in callees
        if type(callee) is type(kernel) and id(callee) not in seen
    )
