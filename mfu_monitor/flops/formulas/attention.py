"""FLOPs of fused attention: two matmuls forward, and in backward only the gradients that are needed.

The kernels' own recomputation of the scores in backward is not counted, as in the PaLM paper.
"""

from __future__ import annotations

import dataclasses
import math
from functools import partial
from itertools import pairwise
from typing import Any

import torch

from mfu_monitor.flops.count import Executed
from mfu_monitor.flops.formulas import masks
from mfu_monitor.flops.formulas.calls import (
    AUTOGRAD_FORMULAS,
    PLAIN_FUNCTIONS,
    Call,
    Cost,
    FunctionFormulas,
    PlainFunction,
    formula,
    trains,
)
from mfu_monitor.safety.interrupts import ours


def _per_pair(call: Call, backward: bool, bias_wanted: bool) -> tuple[int, int]:
    """The FLOPs of one query-key pair in one head: those that are needed, and those that the kernel runs.

    Forward, a score costs 2 x the size of a query, and mixing in the value 2 x its size. Each gradient of a product's
    operand costs that product again. The kernels compute all four, and the scores once more.
    """
    q, k, v = call.get("query", "q"), call.get("key", "k"), call.get("value", "v")
    q_v = call.get("q_v", "qv")  # latent attention adds its product with the value to the score
    score, mix = sum(2 * t.shape[-1] for t in (q, q_v) if t is not None), 2 * v.shape[-1]
    if not backward:
        return score + mix, score + mix
    to_q, to_k, to_v = trains(q, q_v), trains(k, None if q_v is None else v), trains(v)
    if not (to_q or to_k or to_v or bias_wanted):  # detached by a compiler or a wrapper, so assume the usual
        to_q = to_k = to_v = True
    return score * (to_q + to_k) + mix * (to_v + (to_q or to_k or bias_wanted)), 3 * score + 2 * mix


def _cost(pairs: int, per_pair: tuple[int, int], kept: float | None) -> Cost:
    needed, run = per_pair
    return Cost(pairs * needed, kept, executed=Executed(0.0 if kept is None else 1.0, run / needed))


def _band(call: Call, heads_first: bool) -> tuple[int | None, int | None, bool]:
    """The window's reach to the left and right, and whether the last query lines up with the last key."""
    left, right = call.get("window_size_left", "window_left"), call.get("window_size_right", "window_right")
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


def _read(call: Call, *names: str) -> list[int] | None:
    values = call.get(*names)
    if values is None or not values.numel():
        return None
    if not call.can_read(values):
        raise ValueError("its sequence lengths cannot be read here")
    return values.tolist()


def _spans(call: Call, *names: str) -> list[int] | None:
    """Lengths, from the positions at which the sequences start."""
    return [end - start for start, end in pairwise(_read(call, *names) or ())] or None


def _lengths(call: Call, q: torch.Tensor, v: torch.Tensor) -> list[tuple[int, int]]:
    """Each sequence's numbers of queries and keys, for [batch, length, heads, size] or [all lengths, heads, size]."""
    packed = _spans(call, "cum_seq_q", "cu_seqlens_q", "cu_seq_q")
    # FlashAttention 3's backward really calls them `sequed`.
    queries = _read(call, "seqused_q", "sequed_q") or packed or [q.shape[-3]] * math.prod(q.shape[:-3])
    keys = _read(call, "seqused_k", "sequed_k", "seqlen_k", "cache_seqlens")
    keys = keys or _spans(call, "cum_seq_k", "cu_seqlens_k", "cu_seq_k", "cu_seqlens_kv")
    if keys is None:
        pages = call.get("page_table", "block_table", "block_tables")
        capacity = v.shape[-3] * (1 if pages is None else pages.shape[1])
        keys = packed if packed and v.ndim == 3 else [capacity] * len(queries)
    new = call.get("k_new")  # appended to the cache before it is read
    added = _spans(call, "cu_seqlens_k_new") or [0 if new is None else new.shape[-3]] * len(queries)
    unused = _read(call, "leftpad_k") or [0] * len(queries)
    return [(n, m + more - less) for n, m, more, less in zip(queries, keys, added, unused, strict=True)]


def attention(call: Call, *, heads_first: bool, backward: bool) -> Cost:
    q, v = call.get("query", "q", "qv"), call.get("value", "v")
    # Key-value heads do not matter, as each query head does its own work.
    if heads_first and (q.ndim != 3 or call.get("cum_seq_q") is None):
        lengths, copies = [(q.shape[-2], v.shape[-2])], math.prod(q.shape[:-2])
    else:
        lengths, copies = _lengths(call, q, v), q.shape[-2]
    bias = call.get("attn_mask", "attn_bias", "bias")
    pairs = sum(queries * keys for queries, keys in lengths)
    kept = _kept(call, lengths, bias, heads_first) if pairs else 1.0
    return _cost(copies * pairs, _per_pair(call, backward, trains(bias)), kept)


def _kept(call: Call, lengths: list[tuple[int, int]], bias: Any, heads_first: bool) -> float | None:
    """The share of the pairs that the mask keeps. None if it cannot be read."""
    if call.get("mask_mod", "block_sparse_tensors") is not None:  # FlashAttention 4's, in its own language
        return None
    left, right, end_aligned = _band(call, heads_first)
    if bias is None:
        if chunk := call.get("attention_chunk"):
            kept = [masks.chunked_pairs(*pair, left, right, chunk) for pair in lengths]
        elif (chosen := call.get("gather_kv_indices")) is not None:
            kept = [queries * min(keys, chosen.shape[-1]) for queries, keys in lengths]
        else:
            kept = [masks.band_pairs(*pair, left, right, end_aligned=end_aligned) for pair in lengths]
        return sum(kept) / sum(map(math.prod, lengths))
    if not (call.read_masks and call.can_read(bias)):
        return None
    queries, keys = lengths[0]
    return masks.share_allowed(bias, (queries, keys, (keys - queries) * end_aligned) if right == 0 else None)


def _register(heads_first: bool, forward: list[str], backward: list[str]) -> None:
    formula(*forward)(partial(attention, heads_first=heads_first, backward=False))
    formula(*backward)(partial(attention, heads_first=heads_first, backward=True))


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
_XFORMERS = [f"{library}_flash{version}::flash" for library in ("xformers", "mslk") for version in ("", "3")]
_register(False, [f"{name}_fwd" for name in _XFORMERS], [f"{name}_bwd" for name in _XFORMERS])
AUTOGRAD_FORMULAS["*flash_attn*.cute.interface.FlashAttn*Func"] = FunctionFormulas(  # FlashAttention 4
    partial(attention, heads_first=False, backward=False),
    partial(attention, heads_first=False, backward=True),
)
_WITH_CACHE = (
    "q k v k_new v_new cache_seqlens rotary_cos rotary_sin cache_batch_idx leftpad_k block_table alibi_slopes out "
    "softmax_scale causal window_size_left window_size_right"
)
PLAIN_FUNCTIONS.append(  # FlashAttention 2's `flash_attn_with_kvcache`
    PlainFunction(
        "flash_attn_2_cuda",
        "fwd_kvcache",
        partial(attention, heads_first=False, backward=False),
        tuple(_WITH_CACHE.split()),
    )
)


def _flex(call: Call, *, backward: bool) -> Cost:
    q, k, v = call.args[:3]
    block_mask, _, _, *captured = call.args[9 if backward else 4 :]
    bias_wanted = any(getattr(t, "requires_grad", False) for t in (captured[0] if captured else ()))
    per_pair = _per_pair(dataclasses.replace(call, named={"q": q, "k": k, "v": v}), backward, bias_wanted)
    blocks, rule, buffers = block_mask[2], block_mask[-1], captured[1] if len(captured) > 1 else ()
    kept = None
    if call.read_masks and call.may_read:
        shape = (*blocks.shape[:2], q.shape[-2], k.shape[-2])
        try:
            kept = masks.share_allowed_by(lambda *at: rule(*at, *buffers), shape, q.device)
        except ours():  # the rule is the user's code, and may rest on values that a replay does not have
            kept = None
    return _cost(math.prod(q.shape[:-1]) * k.shape[-2], per_pair, kept)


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
