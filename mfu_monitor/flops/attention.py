"""FLOPs of fused attention: two matmuls forward, and in backward only the gradients that are needed.

The kernels' own recomputation of the scores in backward is not counted, as in the PaLM paper.
"""

from __future__ import annotations

import math
from functools import partial
from itertools import pairwise

import torch

from mfu_monitor.flops import masks
from mfu_monitor.flops.calls import Call, Cost, formula


def _per_pair(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, backward: bool, bias_wanted: bool) -> int:
    score, mix = 2 * q.shape[-1], 2 * v.shape[-1]
    if not backward:
        return score + mix
    wanted = [t.requires_grad for t in (q, k, v)]
    if not any(wanted) and not bias_wanted:  # detached by a compiler or a wrapper, so assume the usual
        wanted = [True] * 3
    return score * (wanted[0] + wanted[1]) + mix * (wanted[2] + (wanted[0] or wanted[1] or bias_wanted))


def _band(call: Call, heads_first: bool) -> tuple[int | None, int | None, bool]:
    """The window's reach to the left and right, and whether the last query lines up with the last key."""
    left, right = call.get("window_size_left"), call.get("window_size_right")
    window = call.get("window_size")
    if isinstance(window, int):
        left = window - 1 if window > 0 else None
    elif window:
        left, right = window
    left, right = (None if reach is None or reach < 0 else reach for reach in (left, right))
    mask_type = call.get("custom_mask_type", default=0)
    if call.get("is_causal", "causal") or mask_type:
        right = 0
    return left, right, mask_type == 2 or not (heads_first or mask_type)


def _lengths(call: Call) -> list[tuple[int, int]] | None:
    """The query and key lengths of variable-length sequences."""
    starts_q = call.get("cum_seq_q", "cu_seqlens_q", "cu_seq_q")
    starts_k = call.get("cum_seq_k", "cu_seqlens_k", "cu_seq_k", default=starts_q)
    if starts_q is None or starts_q.numel() < 2:
        return None
    if not call.can_read(starts_q):
        raise ValueError("its sequence lengths cannot be read here")
    queries, keys = ([end - start for start, end in pairwise(s.tolist())] for s in (starts_q, starts_k))
    return list(zip(queries, keys, strict=True))


def _attention(call: Call, *, heads_first: bool, backward: bool) -> Cost:
    q, k, v = call.get("query", "q"), call.get("key", "k"), call.get("value", "v")
    lengths = _lengths(call) if q.ndim == 3 or not heads_first else None
    if lengths is not None:
        copies = q.shape[-2]  # heads; key-value heads do not matter, as each query head does its own work
    else:
        axis = -2 if heads_first else -3
        lengths, copies = [(q.shape[axis], k.shape[axis])], math.prod(q.shape[:-1]) // max(q.shape[axis], 1)
    bias = call.get("attn_mask", "attn_bias", "bias")
    pairs = sum(queries * keys for queries, keys in lengths)
    flops = copies * pairs * _per_pair(q, k, v, backward, bias is not None and bias.requires_grad)

    left, right, end_aligned = _band(call, heads_first)
    if bias is None or not pairs:
        kept = sum(masks.band_pairs(*pair, left, right, end_aligned=end_aligned) for pair in lengths)
        return Cost(flops, kept / pairs if pairs else 1.0)
    if not (call.read_masks and call.can_read(bias)):
        return Cost(flops, None)
    rules = [masks.allowed(bias)]
    if right == 0:
        queries, keys = lengths[0]
        square = torch.ones(queries, keys, dtype=torch.bool, device=bias.device)
        rules.append(square.tril((keys - queries) * end_aligned))
    return Cost(flops, masks.share_allowed(rules))


def _register(heads_first: bool, forward: list[str], backward: list[str]) -> None:
    formula(*forward)(partial(_attention, heads_first=heads_first, backward=False))
    formula(*backward)(partial(_attention, heads_first=heads_first, backward=True))


_SDPA = [
    f"_scaled_dot_product_{kernel}"
    for kernel in (
        "flash_attention",
        "flash_attention_for_cpu",
        "efficient_attention",
        "cudnn_attention",
        "fused_attention_overrideable",
    )
]
_register(  # [batch, heads, length, size]
    True,
    [*_SDPA, "_scaled_dot_product_attention_math_for_mps", "_cudnn_attention_forward"],
    [*(f"{name}_backward" for name in _SDPA), "_cudnn_attention_backward"],
)
_LENGTH_FIRST = [
    "_flash_attention",
    "_efficient_attention",
    "flash_attn::_flash_attn",
    "flash_attn::_flash_attn_varlen",
    "flash_attn_3::_flash_attn",
]
_register(  # [batch, length, heads, size], or [all lengths, heads, size]
    False,
    [*(f"{name}_forward" for name in _LENGTH_FIRST), "torch_attn::_varlen_attn", "flash_attn_3::fwd"],
    [
        *(f"{name}_backward" for name in _LENGTH_FIRST),
        "torch_attn::_varlen_attn_backward",
        "flash_attn_3::bwd",
    ],
)


def _flex(call: Call, *, backward: bool) -> Cost:
    q, k, v = call.args[:3]
    block_mask, _, _, *captured = call.args[9 if backward else 4 :]
    bias_wanted = any(getattr(t, "requires_grad", False) for t in (captured[0] if captured else ()))
    flops = math.prod(q.shape[:-1]) * k.shape[-2] * _per_pair(q, k, v, backward, bias_wanted)
    blocks, rule, buffers = block_mask[2], block_mask[-1], captured[1] if len(captured) > 1 else ()
    if not (call.read_masks and call.may_read):
        return Cost(flops, None)
    shape = (*blocks.shape[:2], q.shape[-2], k.shape[-2])
    try:
        return Cost(flops, masks.share_allowed_by(lambda *at: rule(*at, *buffers), shape, q.device))
    except Exception:  # the rule is the user's code, and may rest on values that a replay does not have
        return Cost(flops, None)


formula("higher_order::flex_attention")(partial(_flex, backward=False))
formula("higher_order::flex_attention_backward")(partial(_flex, backward=True))


def _sequence_lengths(x: torch.Tensor) -> list[int]:
    return [len(row) for row in x.unbind()] if x.is_nested else [x.shape[1]] * x.shape[0]


def _fused_layer(call: Call, queries: list[int], keys: list[int], weights: int) -> Cost:
    """The fast paths of `nn.MultiheadAttention` and `nn.TransformerEncoderLayer` outside training."""
    width = call.named["embed_dim"]
    pairs = sum(map(math.prod, zip(queries, keys, strict=True)))
    projections = 2 * sum(queries) * weights + 4 * (sum(queries) + sum(keys)) * width * width
    return Cost(projections + 4 * pairs * width, 1.0 if call.get("mask") is None else None)


@formula("_native_multi_head_attention")
def _multi_head_attention(call: Call) -> Cost:
    return _fused_layer(call, _sequence_lengths(call.args[0]), _sequence_lengths(call.args[1]), 0)


@formula("_transformer_encoder_layer_fwd")
def _encoder_layer(call: Call) -> Cost:
    lengths = _sequence_lengths(call.args[0])
    return _fused_layer(call, lengths, lengths, sum(call.named[f"ffn_weight_{i}"].numel() for i in (1, 2)))
