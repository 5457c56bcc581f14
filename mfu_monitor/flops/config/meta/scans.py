"""Counts the scans that transformers writes as Python loops, without running each round.

Every round but the first and last costs the same, so n rounds cost f(2) + (n - 2) x (f(3) - f(2)). The scan is run for
two rounds and for three, and their products count 3 - n and n - 2 times.
"""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn

from mfu_monitor.flops.config.meta.step import Step
from mfu_monitor.torch_compat.patching import Patches


class _Scan(NamedTuple):
    time: int  # the dimension of the positions
    sequences: tuple[str, ...]  # the arguments that have it; the result is shaped like the first
    round: str | int | None  # the positions in a round, or the argument that has them; None without a loop
    # The multiply-adds of the plain recurrence for each value of the result: see formulas/libraries.
    recurrence: Callable[[dict[str, Any]], int]


_DELTA_RULE = _Scan(1, ("value", "query", "key", "g", "beta"), "chunk_size", lambda a: 3 * a["key"].shape[-1])
_SCANS = {
    "torch_chunk_gated_delta_rule": _DELTA_RULE,
    "chunk_kimi_delta_attention": _DELTA_RULE,
    "mamba2_chunk_scan": _Scan(1, ("hidden_states",), None, lambda a: 2 * a["B"].shape[-1]),
    "mamba_selective_scan": _Scan(
        -1, ("hidden_states", "dt", "B", "C", "z"), 1, lambda a: 2 * a["A"].shape[-1]
    ),
    "rwkv_linear_attention_cpu": _Scan(1, ("value", "key"), 1, lambda a: 0),
    "_rnn_scan": _Scan(1, ("hidden_states", "recurrent_gate", "reset"), 1, lambda a: 0),
}


class Scans:
    def __init__(self, model: nn.Module, step: Step, patches: Patches) -> None:
        self.as_recurrence = 0  # their FLOPs under fused kernels
        self._step = step
        classes = {type(module) for module in model.modules()}
        for owner in (*classes, *{sys.modules[kind.__module__] for kind in classes}):
            for name in _SCANS.keys() & vars(owner).keys():
                patches.around(owner, name, partial(self._run, _SCANS[name]))

    def _run(self, scan: _Scan, original: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not any(torch.is_tensor(value) and value.is_meta for value in (*args, *kwargs.values())):
            return original(*args, **kwargs)  # another thread's real model
        # With `kernels` installed, transformers wraps the function in a module.
        call = inspect.signature(getattr(original, "forward", original)).bind(*args, **kwargs)
        call.apply_defaults()
        named = call.arguments
        whole = {name: named[name] for name in scan.sequences if named[name] is not None}
        like = whole[scan.sequences[0]]
        passes = 3 if any(sequence.requires_grad for sequence in whole.values()) else 1
        self.as_recurrence += 2 * passes * like.numel() * scan.recurrence(named)
        size = named[scan.round] if isinstance(scan.round, str) else scan.round
        rounds = -(-like.shape[scan.time] // size) if size else 0
        self._step.count_next(1, in_scan=True)
        try:
            if not size or rounds <= 3:
                return original(*call.args, **call.kwargs)
            joined: Any = 0
            for short, times in ((2, 3 - rounds), (3, rounds - 2)):
                named.update({name: each.narrow(scan.time, 0, short * size) for name, each in whole.items()})
                self._step.count_next(times, in_scan=True)
                out = original(*call.args, **call.kwargs)
                joined = joined + (out[0] if isinstance(out, tuple) else out).sum(scan.time, keepdim=True)
        finally:
            self._step.count_next(1, in_scan=False)
        result = joined.expand(like.shape).contiguous()
        return (result, *out[1:]) if isinstance(out, tuple) else result
