"""FLOPs of fused LSTM, GRU and plain RNN layers, equal to those of the same layer written as a loop."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch

from mfu_monitor.flops.formulas.calls import Call, formula


def _positions(x: torch.Tensor) -> int:
    return math.prod(x.shape[:-1])


def _layer_backward(
    positions: int, rows: int, matrices: Sequence[torch.Tensor], input_wanted: bool, state_wanted: bool
) -> int:
    """`matrices` are the input weights, the recurrent weights and perhaps a projection."""
    from_input, from_state, *projection = matrices
    flops = sum(positions * matrix.numel() for matrix in matrices if matrix.requires_grad)
    flops += positions * from_input.numel() * input_wanted
    # A row's first position passes no gradient back, unless the initial state wants one.
    flops += (positions - rows * (not state_wanted)) * from_state.numel()
    return 2 * (flops + sum(positions * matrix.numel() for matrix in projection))


@formula("mkldnn_rnn_layer")
def _onednn_layer(call: Call) -> int:
    x, from_input, from_state = call.args[:3]
    return 2 * _positions(x) * (from_input.numel() + from_state.numel())


@formula("mkldnn_rnn_layer_backward")
def _onednn_layer_backward(call: Call) -> int:
    x, state = call.args[0], call.args[5]
    return _layer_backward(
        _positions(x), state.shape[-2], call.args[1:3], x.requires_grad, state.requires_grad
    )


def _matrices(weights: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """Of one layer and direction. By position, since autocast gives the biases two dimensions too."""
    return [*weights[:2], *([weights[-1]] if len(weights) % 2 else [])]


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
    state, directions = call.named["hx"], 2 if call.named["bidirectional"] else 1
    input_wanted, state_wanted = call.named["output_mask"][:2]
    flops = 0
    for start in range(0, len(weights), stride * directions):
        layer = weights[start : start + stride * directions]
        trained = any(w.requires_grad for w in layer)
        has_backward = trained or input_wanted or state_wanted
        for own in (layer[:stride], layer[stride:])[:directions] if has_backward else ():
            matrices = _matrices(own)
            flops += _layer_backward(_positions(x), state.shape[1], matrices, input_wanted, state_wanted)
        input_wanted = input_wanted or state_wanted or trained
    return flops
