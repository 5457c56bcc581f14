"""Linear attention and state-space scans: flash-linear-attention, mamba_ssm and their short convolutions.

The convention is the cost of the recurrence itself, whichever algorithm computes it. Each head keeps a state of
K x V values. For each token, writing k v^T into it and reading it with q are one product each, of 2 x K x V FLOPs. A
delta rule also reads the state with k, which makes three. Decays and gates are elementwise, and so not counted.
Backward is twice the forward.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial

from mfu_monitor.flops.count import Executed
from mfu_monitor.flops.formulas.calls import AUTOGRAD_FORMULAS, Call, Cost, FunctionFormulas, count_trained

# A chunked kernel does several times the recurrence's work on the tensor cores, and a recurrent one none there.
_ANY_ALGORITHM = Executed(least=0.0, most=8.0)

Flops = Callable[[Call], float]


def _register(
    pattern: str, forward: Flops, backward: Flops | None = None, executed: Executed = _ANY_ALGORITHM
) -> None:
    AUTOGRAD_FORMULAS[pattern] = FunctionFormulas(
        lambda call: Cost(forward(call), executed=executed),
        lambda call: Cost(backward(call) if backward else 2 * forward(call), executed=executed),
    )


def _recurrence(products: int) -> Flops:
    """v is [batch, length, heads, V], and k ends in K."""
    return lambda call: 2 * products * call.named["v"].numel() * call.named["k"].shape[-1]


for _family in ("simple_gla", "gla", "rwkv6", "common"):  # `common` serves linear attention and retention
    for _kind in ("Chunk", "FusedChunk", "FusedRecurrent"):
        _register(f"*fla.ops.{_family}.*.{_kind}*Function", _recurrence(2))
for _kind in ("Chunk", "FusedRecurrent"):
    for _family in ("delta_rule", "gated_delta_rule", "kda"):
        _register(f"*fla.ops.{_family}.*.{_kind}*Function", _recurrence(3))
    # The generalised rule reads with one vector and writes with another, which makes four.
    _register(f"*fla.ops.generalized_delta_rule.*.{_kind}*Function", _recurrence(4))


def _scan(positions: int, width: int, state: int) -> int:
    """Mamba writes x with B and reads with C: the same two products, over all `width` channels."""
    return 4 * positions * width * state


def _selective_scan(call: Call) -> int:
    u, decay = call.named["u"], call.named["A"]  # [batch, width, length] and [width, state]
    return _scan(u.numel() // len(decay), *decay.shape)


def _chunk_scan(call: Call) -> int:
    x = call.named["x"]  # [batch, length, heads, head size]
    return _scan(math.prod(x.shape[:2]), math.prod(x.shape[2:]), call.named["B"].shape[-1])


def _mamba3(call: Call) -> int:
    """Q is [batch, length, heads, state], or has a rank after the length: so many writes and reads a token."""
    q, v = call.named["Q"], call.named["V"]
    rank = q.shape[2] if q.ndim == 5 else 1
    return rank * _scan(math.prod(v.shape[:2]), math.prod(v.shape[2:]), q.shape[-1])


_register("*mamba_ssm*.SelectiveScanFn", _selective_scan)
_register("*mamba_ssm*.MambaChunkScanCombinedFn", _chunk_scan)
_register("*mamba_ssm*._Mamba3Function", _mamba3)


def _register_layer(pattern: str, parts: Callable[[Call], tuple[int, int]], *weight_names: str) -> None:
    """Registers a scan with its convolution and projections. `parts` gives the positions and the scan's FLOPs.

    Each weight meets each position once forward, once for the input's gradient, and once more if it is trained.
    """

    def flops(call: Call, *, backward: bool) -> int:
        positions, scan = parts(call)
        weights = [weight for name in weight_names if (weight := call.get(name)) is not None]
        if backward:
            scan *= 2
            weights += [weight for weight in weights if weight.requires_grad]
        return scan + 2 * positions * sum(weight.numel() for weight in weights)

    _register(pattern, partial(flops, backward=False), partial(flops, backward=True))


def _mamba1_layer(call: Call) -> tuple[int, int]:
    batch, _, length = call.named["xz"].shape
    return batch * length, _scan(batch * length, *call.named["A"].shape)


def _mamba2_layer(call: Call) -> tuple[int, int]:
    """Its convolution runs over x, B and C, which gives the size of the state."""
    positions = math.prod(call.named["zxbcdt"].shape[:2])
    skip = call.named["D"]
    width = skip.numel() if skip.ndim == 2 else len(skip) * call.named["headdim"]
    state = (len(call.named["conv1d_weight"]) - width) // (2 * call.get("ngroups", default=1))
    return positions, _scan(positions, width, state)


_MAMBA1_WEIGHTS = ("conv1d_weight", "x_proj_weight", "delta_proj_weight", "out_proj_weight")
_MAMBA2_WEIGHTS = ("conv1d_weight", "outproj_weight")
_register_layer("*mamba_ssm*.MambaInnerFn", _mamba1_layer, *_MAMBA1_WEIGHTS)
_register_layer("*mamba_ssm*.MambaSplitConv1dScanCombinedFn", _mamba2_layer, *_MAMBA2_WEIGHTS)


def _convolution(call: Call) -> int:
    """It is depthwise, with a weight of [channels, taps], so each input value meets each tap."""
    return 2 * call.named["x"].numel() * call.named["weight"].shape[-1]


def _convolution_backward(call: Call) -> int:
    return _convolution(call) * count_trained(call.named["x"], call.named["weight"])


for _pattern in ("*causal_conv1d*.CausalConv1dFn", "*fla.modules.*CausalConv1dF*n"):
    _register(_pattern, _convolution, _convolution_backward, Executed(least=0.0))
