"""The FLOPs of fused attention, softmax(Q K^T) V: heads x query-key pairs x the cost of one pair.

For one pair, the score q . k costs 2 x the size of a query, and adding the weighted value 2 x the size of a value:

    forward     S = Q K^T, O = P V         score + mix
    backward    dV = P^T dO, dP = dO V^T   mix, for each that is needed
                dQ = dS K, dK = dS^T Q     score, for each that is needed

With everything trained and heads of size d, that is 4d + 8d = 12d a pair, as in the PaLM paper (appendix B). Like the
paper, we leave out the softmax, and the scores that a kernel computes again in backward. All pairs are counted, and
`Cost.kept` is the share of them that the mask keeps.
"""

from __future__ import annotations

import dataclasses
import math
from functools import partial
from itertools import pairwise
from typing import Any

import torch

from mfu_monitor.flops.count import Executed
from mfu_monitor.flops.formulas import bands, calls, masks
from mfu_monitor.flops.formulas.calls import Call, Cost, formula, trains
from mfu_monitor.safety.interrupts import ours

_END_ALIGNED_CAUSAL = 2  # as xformers' `custom_mask_type`, where 0 is no mask and 1 is start-aligned


def _cost(call: Call, pairs: int, kept: float | None, *, backward: bool, bias_trains: bool) -> Cost:
    q, k, v = call.get("query", "q"), call.get("key", "k"), call.get("value", "v")
    q_v = call.get("q_v", "qv")  # latent attention adds its product with the value to the score
    score = sum(2 * t.shape[-1] for t in (q, q_v) if t is not None)
    mix = 2 * v.shape[-1]
    needed = executed = score + mix
    if backward:
        to_q, to_k, to_v = trains(q, q_v), trains(k, None if q_v is None else v), trains(v)
        if not (to_q or to_k or to_v or bias_trains):  # a compiler detached them, so assume the usual
            to_q = to_k = to_v = True
        to_scores = to_q or to_k or bias_trains
        gradients = ((to_v, mix), (to_scores, mix), (to_q, score), (to_k, score))
        needed = sum(flops for wanted, flops in gradients if wanted)
        executed = 3 * score + 2 * mix  # a kernel computes all four gradients, and the scores again
    return Cost(pairs * needed, kept, executed=Executed(0.0 if kept is None else 1.0, executed / needed))


def _band(call: Call, heads_first: bool) -> tuple[int | None, int | None, bool]:
    """The window's reach to the left and right, and whether the last query lines up with the last key."""
    left, right = call.get("window_size_left", "window_left"), call.get("window_size_right", "window_right")
    window = call.get("window_size")
    if isinstance(window, int):
        left = window - 1 if window > 0 else None
    elif window:
        left, right = window
    left, right = (None if reach is None or reach < 0 else reach for reach in (left, right))
    if mask_type := call.get("custom_mask_type"):
        return left, 0, mask_type == _END_ALIGNED_CAUSAL
    # torch's own attention lines up the first query and key, and FlashAttention the last.
    return left, 0 if call.get("is_causal", "causal") else right, not heads_first


def _read(call: Call, *names: str) -> list[int] | None:
    values = call.get(*names)
    if values is None or not values.numel():
        return None
    if not call.can_read(values):
        raise ValueError("its sequence lengths cannot be read here")
    return values.tolist()


def _spans(call: Call, *names: str) -> list[int] | None:
    """Turns the positions at which packed sequences start into their lengths."""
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
    """The layout is [batch, heads, length, size] with `heads_first`, and otherwise that of `_lengths`."""
    q, v = call.get("query", "q", "qv"), call.get("value", "v")
    # Key-value heads do not matter, as each query head does its own work.
    if heads_first and (q.ndim != 3 or call.get("cum_seq_q") is None):
        lengths = [(q.shape[-2], v.shape[-2])]
        copies = math.prod(q.shape[:-2])
    else:
        lengths = _lengths(call, q, v)
        copies = q.shape[-2]
    bias = call.get("attn_mask", "attn_bias", "bias")
    pairs = sum(queries * keys for queries, keys in lengths)
    kept = _kept(call, lengths, bias, heads_first) if pairs else 1.0
    return _cost(call, copies * pairs, kept, backward=backward, bias_trains=trains(bias))


def _kept(call: Call, lengths: list[tuple[int, int]], bias: Any, heads_first: bool) -> float | None:
    """The share of the pairs that the mask keeps. None if it cannot be read."""
    if call.get("mask_mod", "block_sparse_tensors") is not None:  # FlashAttention 4's, in its own language
        return None
    left, right, end_aligned = _band(call, heads_first)
    if bias is None:
        if chunk := call.get("attention_chunk"):
            kept = [bands.chunked_pairs(*pair, left, right, chunk) for pair in lengths]
        elif (chosen := call.get("gather_kv_indices")) is not None:
            kept = [queries * min(keys, chosen.shape[-1]) for queries, keys in lengths]
        else:
            kept = [bands.band_pairs(*pair, left, right, end_aligned=end_aligned) for pair in lengths]
        return sum(kept) / sum(map(math.prod, lengths))
    if not (call.read_masks and call.can_read(bias)):
        return None
    queries, keys = lengths[0]
    diagonal = keys - queries if end_aligned else 0
    return masks.share_allowed(bias, (queries, keys, diagonal) if right == 0 else None)


_forward = partial(attention, heads_first=False, backward=False)
_backward = partial(attention, heads_first=False, backward=True)


def _register(forward: str, backward: str, *, heads_first: bool = False) -> None:
    formula(forward)(partial(_forward, heads_first=heads_first))
    formula(backward)(partial(_backward, heads_first=heads_first))


for _name in (
    "_scaled_dot_product_flash_attention",
    "_scaled_dot_product_flash_attention_for_cpu",
    "_scaled_dot_product_efficient_attention",
    "_scaled_dot_product_cudnn_attention",
    "_scaled_dot_product_fused_attention_overrideable",
):
    _register(_name, f"{_name}_backward", heads_first=True)
_register("_cudnn_attention_forward", "_cudnn_attention_backward", heads_first=True)
formula("_scaled_dot_product_attention_math_for_mps")(partial(_forward, heads_first=True))
for _name in (
    "_flash_attention",
    "_efficient_attention",
    "flash_attn::_flash_attn",
    "flash_attn::_flash_attn_varlen",
    "flash_attn_3::_flash_attn",
):
    _register(f"{_name}_forward", f"{_name}_backward")
for _name in ("xformers_flash", "xformers_flash3", "mslk_flash", "mslk_flash3"):
    _register(f"{_name}::flash_fwd", f"{_name}::flash_bwd")
_register("torch_attn::_varlen_attn", "torch_attn::_varlen_attn_backward")
_register("flash_attn_3::fwd", "flash_attn_3::bwd")

_FLASH_ATTENTION_4 = "*flash_attn*.cute.interface.FlashAttn*Func"
calls.AUTOGRAD_FORMULAS[_FLASH_ATTENTION_4] = calls.FunctionFormulas(_forward, _backward)
_WITH_CACHE = (  # the parameters of the C++ function behind FlashAttention 2's `flash_attn_with_kvcache`
    "q k v k_new v_new cache_seqlens rotary_cos rotary_sin cache_batch_idx leftpad_k block_table alibi_slopes out "
    "softmax_scale causal window_size_left window_size_right"
)
calls.PLAIN_FUNCTIONS.append(
    calls.PlainFunction("flash_attn_2_cuda", "fwd_kvcache", _forward, tuple(_WITH_CACHE.split()))
)


def _flex(call: Call, *, backward: bool) -> Cost:
    """A higher-order operator has no schema to name its arguments, so they are unpacked in torch's order."""
    q, k, v = call.args[:3]
    block_mask, _scale, _options, *captured = call.args[9 if backward else 4 :]
    score_buffers, mask_buffers, *_ = *captured, (), ()  # a caller may leave these out
    kept = None
    if call.read_masks and call.may_read:
        _queries, _keys, blocks, *_, rule = block_mask
        shape = (*blocks.shape[:2], q.shape[-2], k.shape[-2])
        try:
            kept = masks.share_allowed_by(lambda *at: rule(*at, *mask_buffers), shape, q.device)
        except ours():  # the rule is the user's code, and may rest on values that a replay does not have
            kept = None
    call = dataclasses.replace(call, named={"q": q, "k": k, "v": v})
    bias_trains = any(getattr(t, "requires_grad", False) for t in score_buffers)
    pairs = math.prod(q.shape[:-1]) * k.shape[-2]
    return _cost(call, pairs, kept, backward=backward, bias_trains=bias_trains)


formula("higher_order::flex_attention")(partial(_flex, backward=False))
formula("higher_order::flex_attention_backward")(partial(_flex, backward=True))


def _sequence_lengths(x: torch.Tensor) -> list[int]:
    return [len(row) for row in x.unbind()] if x.is_nested else [x.shape[1]] * x.shape[0]


def _fused_layer(call: Call, queries: list[int], keys: list[int], weights: int) -> Cost:
    """The fast paths of `nn.MultiheadAttention` and `nn.TransformerEncoderLayer` outside training.

    A query meets two square matrices (Q and the output) and the MLP's `weights`, and a key meets two (K and V). Over
    all heads, a pair costs 4 x width.
    """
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
