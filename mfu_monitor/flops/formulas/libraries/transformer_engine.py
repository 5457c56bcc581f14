"""All layers of NVIDIA's Transformer Engine, forward and backward, end in the few functions that are counted here."""

from __future__ import annotations

import dataclasses
import math
from functools import partial
from typing import Any

import torch

from mfu_monitor.flops.formulas.attention import attention
from mfu_monitor.flops.formulas.calls import NO_PRODUCTS, PLAIN_FUNCTIONS, Call, Cost, PlainFunction
from mfu_monitor.schema.precisions import precision_name

# Around those functions, these run only norms, activations, casts and copies.
_WRAPPERS = ("module.*", "tensor.*", "router.*", "attention.rope.*")
_WRAPPERS_OF_ATTENTION = ("attention.*.FusedAttnFunc", "*._PrepareQKVForFA", "*.AttnFuncWithCP*")
NO_PRODUCTS += [f"transformer_engine.pytorch.{name}" for name in (*_WRAPPERS, *_WRAPPERS_OF_ATTENTION)]


def _precision(operand: Any) -> str:
    """A quantised tensor's `dtype` is the one that it stands for, so its class must tell. "" for a plain tensor."""
    kind = type(operand).__name__
    if "NVFP4" in kind:
        return "fp4"
    if "Float8" in kind or "MXFP8" in kind:
        return "fp8"
    return "" if kind in ("Tensor", "Parameter") else precision_name(operand.dtype)


def _product(a: Any, b: Any, layout: str) -> int:
    """Each element of B meets each index of A that is not summed over.

    The layout is in cuBLAS's order: "TN" is B @ A^T, "NN" is B @ A, and "NT" is B^T @ A.
    """
    free = math.prod(a.size()[:-1]) if layout[0] == "T" else a.size()[-1]
    return 2 * math.prod(b.size()) * free


def _gemm(call: Call) -> Cost:
    a, b = call.named["A"], call.named["B"]
    return Cost(_product(a, b, call.get("layout", default="TN")), precision=_precision(b))


def _grouped_gemm(call: Call) -> Cost:
    layout = call.get("layout", default="TN")
    flops = sum(_product(a, b, layout) for a, b in zip(call.named["A"], call.named["B"], strict=True))
    return Cost(flops, precision=_precision(call.named["B"][0]))


def _unknown(call: Call) -> Cost:
    raise ValueError("the sizes of its groups are on the device")


def _fused_attention(call: Call, *, backward: bool) -> Cost:
    """The layout names its axes, as in "sbh3d" or "thd_thd_thd", where t is all the tokens."""
    q, v = call.named["q"], call.named["v"]
    named = {name: call.get(name) for name in ("q", "k", "v", "attn_bias", "window_size")}
    named["causal"] = "causal" in call.get("attn_mask_type", default="padding")
    if q.ndim == 3:
        named |= {name: call.named[name] for name in ("cu_seqlens_q", "cu_seqlens_kv")}
    else:  # only the sizes matter, so shapes without values stand in for the layout that `attention` knows
        queries, keys = call.named["max_seqlen_q"], call.named["max_seqlen_kv"]
        heads = q.numel() // (queries * q.shape[-1])
        for name, length, like in (("q", queries, q), ("k", keys, q), ("v", keys, v)):
            shape = (1, length, heads, like.shape[-1])
            named[name] = torch.empty(shape, device="meta", requires_grad=call.named[name].requires_grad)
    cost = attention(dataclasses.replace(call, named=named), heads_first=False, backward=backward)
    return cost._replace(precision=_precision(q))


PLAIN_FUNCTIONS += [
    PlainFunction("transformer_engine", name, formula)
    for name, formula in (
        ("general_gemm", _gemm),
        ("general_grouped_gemm", _grouped_gemm),
        ("general_grouped_gemm_for_grouped_tensor", _unknown),
        ("fused_attn_fwd", partial(_fused_attention, backward=False)),
        ("fused_attn_bwd", partial(_fused_attention, backward=True)),
    )
]
