"""Two Triton kernels, each in an autograd function. Importing this needs Triton."""

import torch
import triton
import triton.language as tl


@triton.jit
def _tile(source, SIDE: tl.constexpr):
    return source + tl.program_id(0) * SIDE * SIDE + tl.arange(0, SIDE)[:, None] * SIDE + tl.arange(0, SIDE)


@triton.jit
def _square(source, target, SIDE: tl.constexpr):
    x = tl.load(_tile(source, SIDE))
    tl.store(_tile(target, SIDE), tl.dot(x, x))


@triton.jit
def _normalise(source, target, SIDE: tl.constexpr):
    x = tl.load(_tile(source, SIDE))
    tl.store(_tile(target, SIDE), x * tl.rsqrt(tl.sum(x * x, 1))[:, None])


def square(x):
    """Of each 32 x 32 matrix."""
    out = torch.empty_like(x)
    _square[(len(x),)](x, out, 32)
    return out


class Square(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return square(x)

    @staticmethod
    def backward(context, gradient):
        return gradient


class Normalise(Square):
    @staticmethod
    def forward(context, x):
        out = torch.empty_like(x)
        _normalise[(len(x),)](x, out, 32)
        return out
