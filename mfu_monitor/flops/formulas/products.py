"""The FLOPs of matrix products and convolutions, at 2 for each multiply-add.

[M, K] @ [K, N] has M x N results of K multiply-adds each: 2 M K N, or 2 x the elements of A x the columns of B. In
backward, dA = dC B^T and dB = A^T dC have the same three sizes, so each gradient that is needed costs the same again.
Biases and scales are elementwise, and are not counted.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Sequence

import torch

from mfu_monitor.flops.formulas.calls import Call, count_trained, formula
from mfu_monitor.torch_compat.internals import nested_shapes, stored_values


def _product(a: torch.Tensor, b: torch.Tensor) -> int:
    """Each element of `a` meets each column of `b`. A sparse operand counts its stored values only."""
    if a.is_nested or b.is_nested:
        return sum(2 * math.prod(left) * right[-1] for left, right in _samples(a, b))
    columns = b.shape[-1] if b.ndim > 1 else 1
    if a.layout != torch.strided:
        return 2 * stored_values(a) * columns
    if b.layout != torch.strided:
        return 2 * a.shape[-2] * stored_values(b)
    packed = 2 if "x2" in str(a.dtype) else 1  # two fp4 values to an element
    return 2 * a.numel() * packed * columns


def _samples(a: torch.Tensor, b: torch.Tensor) -> Iterable[tuple[Sequence[int], Sequence[int]]]:
    """The shapes of each pair of samples, where an operand is a nested tensor."""
    lefts, rights = (nested_shapes(t) if t.is_nested else [t.shape[1:]] * len(t) for t in (a, b))
    return zip(lefts, itertools.cycle(rights))


def _wanted(output_mask: Sequence[bool]) -> int:
    """How many of the two operands' gradients a backward operator is asked for. A third would be the bias's."""
    return list(output_mask[:2]).count(True)


@formula("mm", "bmm", "mv", "dot", "vdot", "_int_mm", "_scaled_mm", "_scaled_mm_v2", "hspmm")
@formula("_sparse_mm_reduce_impl", "matmul")  # only a nested `matmul` arrives whole
@formula("torchao::blockwise_scaled_mm", "torchao::triton_fp8_gemm_1x128_128x128")
@formula("torchao::triton_fp8_gemm_1x128_128x1")
def _plain(call: Call) -> int:
    return _product(*call.args[:2])


@formula("addmm", "addmm_", "baddbmm", "baddbmm_", "addbmm", "addbmm_", "addmv", "addmv_")
@formula("_addmm_activation", "_sparse_addmm", "sspaddmm")
def _with_addend(call: Call) -> int:
    return _product(*call.args[1:3])


@formula("matmul_backward")
def _nested_matmul_backward(call: Call) -> int:
    return _product(*call.args[1:3]) * _wanted(call.named["mask"])


@formula("inductor::_mm_plus_mm")
def _two_products(call: Call) -> int:
    return _product(*call.args[:2]) + _product(*call.args[2:4])


@formula("_foreach_mm")
def _list_of_products(call: Call) -> int:
    return sum(map(_product, *call.args[:2]))


@formula("sparse_sampled_addmm")
def _sampled(call: Call) -> int:
    """Only the results that the sparse pattern stores are computed, at K multiply-adds each."""
    return 2 * stored_values(call.args[0]) * call.args[1].shape[-1]


@formula("linear", "mkldnn_linear", "mkldnn::_linear_pointwise", "mkl::_mkl_linear")
@formula("_weight_int8pack_mm", "_weight_int4pack_mm", "_weight_int4pack_mm_for_cpu")
def _linear(call: Call) -> int:
    return 2 * call.args[0].numel() * call.out.size(-1)


@formula("linear_backward", "mkldnn_linear_backward")
def _linear_backward(call: Call) -> int:
    x, grad = call.args[:2]
    return 2 * x.numel() * grad.size(-1) * _wanted(call.named["output_mask"])


@formula("_grouped_mm", "_scaled_grouped_mm", "_scaled_grouped_mm_v2", "transformers::grouped_mm_fallback")
def _grouped(call: Call) -> float:
    a, b = call.args[:2]
    offsets = call.get("offs")
    if a.ndim == 3 and b.ndim == 2:  # the groups split the columns of b
        flops = 2 * a.shape[1] * b.numel()
        split = b.shape[1]
    else:  # they split the rows of a, or the shared dimension if both are matrices
        flops = _product(a, b)
        split = a.shape[0 if b.ndim == 3 else 1]
    if offsets is not None and split and call.can_read(offsets):
        return flops * int(offsets[-1]) / split  # rows past the last group are not computed
    return flops


@formula("transformers::grouped_mm_fallback_backward")
def _grouped_backward(call: Call) -> int:
    x, weight = call.named["input"], call.named["weight"]
    return _product(x, weight) * (count_trained(x, weight) or 2)  # a compiler detaches both


@formula("_trilinear")
def _trilinear(call: Call) -> int:
    """`nn.Bilinear` and its gradients: one multiply-add for each point of the three operands' joint shape."""
    shapes = []
    for tensor, new_dims in zip(call.args[:3], call.args[3:6], strict=True):
        shape = list(tensor.shape)
        for dim in sorted(new_dims):
            shape.insert(dim, 1)
        shapes.append(shape)
    return 2 * math.prod(torch.broadcast_shapes(*shapes))


@formula("_euclidean_dist")
def _distances(call: Call) -> int:
    return 2 * call.out.numel() * call.args[0].shape[-1]


@formula("_cdist_forward", "_cdist_backward")
def _few_distances(call: Call) -> int:
    """`cdist` of up to 25 points, which skips the matmul that more would use."""
    pairs = call.get("grad", default=call.out)
    return 2 * pairs.numel() * call.named["x1"].shape[-1] if call.named["p"] == 2 else 0


def _convolution(x: torch.Tensor, weight: torch.Tensor, y: torch.Tensor, transposed: bool) -> int:
    """Each weight does one multiply-add for each output position, or for each input position when transposed.

    The weight's own shape already allows for groups.
    """
    swept = x if transposed else y
    return 2 * weight.numel() * swept.shape[0] * math.prod(swept.shape[2:])


@formula("convolution", "_convolution", "convolution_overrideable", "cudnn_convolution", "mkldnn_convolution")
@formula("miopen_convolution", "_mps_convolution", "mkldnn::_convolution_pointwise")
def _convolution_forward(call: Call) -> int:
    return _convolution(call.args[0], call.args[1], call.out, call.get("transposed", default=False))


@formula("convolution_backward", "convolution_backward_overrideable")
def _convolution_backward(call: Call) -> int:
    grad, x, weight = call.args[:3]
    return _convolution(x, weight, grad, call.named["transposed"]) * _wanted(call.named["output_mask"])


@formula("conv_tbc")
def _time_first_convolution(call: Call) -> int:
    return 2 * call.args[1].numel() * math.prod(call.out.shape[:2])
