"""Compares implementations of attention. Each is checked against the reference, then timed forward and backward."""

from __future__ import annotations

import math
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field

import torch
from torch import Tensor

from mfu_monitor.bench.attention_kernels import BACKENDS, TILE, explicit, kernel
from mfu_monitor.bench.cases import Case, Mismatch, Row, refusals
from mfu_monitor.bench.probes import PhaseTimer, add_timing, peak_bytes
from mfu_monitor.hardware.benchmark import benchmark
from mfu_monitor.hardware.matmul import DTYPES, exact_precision
from mfu_monitor.hardware.memory import require_room

# The error's norm may be this share of the output's: several times what rounding to the dtype causes.
TOLERANCES = {"bf16": 3e-2, "fp16": 4e-3, "fp32": 1e-4}
REFERENCE_SCORES = 2**24  # the most that the check computes, so that it fits wherever a case does
_SHAPE = ("batch_size", "heads", "seq_len", "d_head")


@dataclass(frozen=True, kw_only=True)
class AttentionSweep:
    device: torch.device
    attention: str = "full"
    forward_only: bool = False
    repeats: int | None = None
    _explicit_s: dict[tuple[object, ...], float] = field(default_factory=dict, init=False)

    def cases(self, implementations: Sequence[str], problems: Sequence[Row]) -> list[Case]:
        """A problem has a dtype, a causal flag and a shape. Explicit attention goes first, as the yardstick."""
        names = sorted(implementations, key=lambda name: name != "explicit")
        return [
            Case({"implementation": name} | problem, self._measure) for problem in problems for name in names
        ]

    def _measure(self, row: Row) -> None:
        device = self.device
        name, causal = row["implementation"], row["causal"]
        shape = batch_size, heads, seq_len, d_head = [row[key] for key in _SHAPE]
        require_room(device, _host_bytes(name, *shape))
        generator = torch.Generator(device).manual_seed(0)
        q, k, v = (
            torch.randn(shape, dtype=DTYPES[row["dtype"]], device=device, generator=generator) for _ in "qkv"
        )
        inputs = [tensor.requires_grad_(not self.forward_only) for tensor in (q, k, v)]
        pairs = seq_len * (seq_len + 1) // 2 if causal and self.attention == "masked" else seq_len**2
        flops = 4 * batch_size * heads * pairs * d_head  # two products, 2 FLOPs per multiply-add

        with exact_precision(device, "fp32"), kernel(name) as attend:

            def forward() -> Tensor:
                return attend(q, k, v, causal)

            with refusals() if name in BACKENDS else nullcontext():
                output = forward().detach()
            _check(row, output, q, k, v)
            del output

            timing = benchmark(forward, device=device, repeats=self.repeats, flops=flops)
            row |= {"attention": self.attention, "flops": flops}
            add_timing(row, timing)
            problem = (row["dtype"], causal, *shape)
            if name == "explicit":
                self._explicit_s[problem] = timing.mean
            if problem in self._explicit_s:
                row["relative"] = self._explicit_s[problem] / timing.mean
            row["forward_memory_bytes"] = peak_bytes(forward, device)
            if self.forward_only:
                return

            phases = PhaseTimer(device)
            gradient = torch.randn_like(q)

            def both() -> None:
                output = forward()  # anew each time: a compiled backward reuses the buffers that it was left
                with phases("backward"):
                    torch.autograd.grad(output, inputs, gradient)

            both()  # compiles the backward pass
            row |= phases.means(benchmark(both, device=device, repeats=self.repeats))
            row["peak_memory_bytes"] = peak_bytes(both, device)


@torch.no_grad()
def _check(row: Row, output: Tensor, q: Tensor, k: Tensor, v: Tensor) -> None:
    """Compares with explicit attention in fp32: all of it, or else evenly spaced queries of the last head."""
    seq_len = row["seq_len"]
    stride = 1
    if row["batch_size"] * row["heads"] * seq_len**2 > REFERENCE_SCORES:
        output, q, k, v = (tensor[-1, -1] for tensor in (output, q, k, v))
        stride = math.ceil(seq_len**2 / REFERENCE_SCORES)
    expected = explicit(q[..., ::stride, :].float(), k.float(), v.float(), row["causal"], stride)
    error = float((output[..., ::stride, :].float() - expected).norm() / expected.norm())
    if not math.isfinite(error):
        raise Mismatch("the output is not finite")
    row["error"] = error
    if error > (allowed := TOLERANCES[row["dtype"]]):
        raise Mismatch(f"differs from the fp32 reference by {error:.2g} of its norm; {allowed:g} is allowed")


def _host_bytes(name: str, batch_size: int, heads: int, seq_len: int, d_head: int) -> int:
    """Adds up inputs, outputs, their gradients, and the copies of the scores that are alive at once, all as fp32."""
    fused = name in BACKENDS and name != "sdpa-math"
    queries = min(TILE, seq_len) if name == "tiled" else seq_len
    scores = 0 if fused else batch_size * heads * queries * seq_len
    checked = min(batch_size * heads * seq_len**2, REFERENCE_SCORES)
    return 4 * (12 * batch_size * heads * seq_len * d_head + 5 * scores + 3 * checked)
