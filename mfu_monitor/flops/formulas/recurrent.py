"""The FLOPs of fused LSTM, GRU and plain RNN layers, equal to those of the same layer written as a loop.

At each position a layer computes W_ih x + W_hh h, with all gates stacked in those matrices, and perhaps a projection.
So forward is 2 x positions x weights. In backward a matrix costs that again for its own gradient, and again for the
gradient of the vector that it multiplied, each only where it is needed.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch

from mfu_monitor.flops.formulas.calls import Call, formula, trains


def _positions(x: torch.Tensor) -> int:
    return math.prod(x.shape[:-1])


def _layer_backward(
    positions: int, rows: int, matrices: Sequence[torch.Tensor], input_wanted: bool, state_wanted: bool
) -> int:
    """`matrices` are the input weights, the recurrent weights and perhaps a projection."""
    from_input, from_state, *projection = matrices
    multiply_adds = sum(positions * matrix.numel() for matrix in matrices if matrix.requires_grad)
    multiply_adds += sum(positions * matrix.numel() for matrix in projection)
    if input_wanted:
        multiply_adds += positions * from_input.numel()
    # A row's first position passes no gradient back, unless the initial state wants one.
    passing_back = positions if state_wanted else positions - rows
    return 2 * (multiply_adds + passing_back * from_state.numel())


@formula("mkldnn_rnn_layer")
def _onednn_layer(call: Call) -> int:
    x, from_input, from_state = call.args[:3]
    return 2 * _positions(x) * (from_input.numel() + from_state.numel())


@formula("mkldnn_rnn_layer_backward")
def _onednn_layer_backward(call: Call) -> int:
    x, *matrices, _input_bias, _state_bias, state = call.args[:6]
    return _layer_backward(_positions(x), state.shape[-2], matrices, x.requires_grad, state.requires_grad)


def _matrices(weights: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """torch lists W_ih, W_hh, perhaps two biases, and perhaps a projection. Under autocast all have two dimensions."""
    has_projection = len(weights) % 2 == 1
    return [*weights[:2], weights[-1]] if has_projection else list(weights[:2])


@formula("_lstm_mps")
def _metal_stack(call: Call) -> int:
    return 2 * _positions(call.args[0]) * sum(w.numel() for w in call.named["params"] if w.ndim == 2)


@formula("_cudnn_rnn", "miopen_rnn")
def _stack(call: Call) -> int:
    x, weights, stride = call.args[:3]
    layers = (_matrices(weights[start : start + stride]) for start in range(0, len(weights), stride))
    return 2 * _positions(x) * sum(matrix.numel() for layer in layers for matrix in layer)


@formula("_cudnn_rnn_backward", "miopen_rnn_backward")
def _stack_backward(call: Call) -> int:
    x, weights, stride = call.args[:3]
    rows = call.named["hx"].shape[1]
    per_layer = 2 * stride if call.named["bidirectional"] else stride
    input_wanted, state_wanted = call.named["output_mask"][:2]
    flops = 0
    for start in range(0, len(weights), per_layer):
        if not (input_wanted or state_wanted or trains(*weights[start : start + per_layer])):
            continue
        for direction in range(start, start + per_layer, stride):
            matrices = _matrices(weights[direction : direction + stride])
            flops += _layer_backward(_positions(x), rows, matrices, input_wanted, state_wanted)
        input_wanted = True  # this layer's gradients pass through all that lie above it
    return flops
