"""Finds what it costs a convolutional model to keep its images with the channels first.

Tensor cores want the channels last, so cuDNN converts each convolution's tensors there and back. Batch norm's kernels
for channels first can also be far slower than memory. Group norm and instance norm go the other way: they need the
channels first, so with channels_last their tensors would be converted.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from mfu_monitor.explain.patterns.calls import Call
from mfu_monitor.explain.signatures import element_bytes

_CONVERSIONS = ("nchwToNhwc", "nhwcToNchw")
# How often these go over a tensor's worth of memory. They run at its full speed, and so tell what that is.
_PASSES = {"aten::add": 3, "aten::add_": 3, "aten::threshold_backward": 3, "aten::silu_backward": 3}
_PASSES |= {"aten::gelu_backward": 3, "aten::hardtanh_backward": 3, "aten::leaky_relu_backward": 3}
_NORM_FORWARD, _NORM_BACKWARD = 3, 5  # one pass over the inputs for the statistics, another for the result
_CONVERTING = 8  # a norm's input and its output are each read and written, at about half the speed


class Layout(NamedTuple):
    conversions_s: float = 0.0
    batch_norm_s: float = 0.0
    batch_norm_at_best_s: float = 0.0  # at the speed of memory
    new_conversions_s: float = 0.0  # that channels_last would add


def layout(calls: Sequence[Call]) -> Layout:
    images = [call for call in calls if _has_channels_first(call)]
    conversions_s = sum(call.seconds_in(name) for call in images for name in _CONVERSIONS)
    if not conversions_s:
        return Layout()
    plain = [call for call in images if call.name in _PASSES and call.shapes[:1] == call.shapes[1:2]]
    moved = sum(_PASSES[call.name] * _bytes(call) for call in plain)
    seconds_a_byte = sum(call.seconds for call in plain) / moved if moved else 0.0
    batch_norm_s = at_best_s = new_conversions_s = 0.0
    for call in calls:
        if "group_norm" in call.name or ("batch_norm" in call.name and _is_instance_norm(call)):
            new_conversions_s += _CONVERTING * _bytes(call) * seconds_a_byte or call.seconds
        elif "batch_norm" in call.name and seconds_a_byte and _has_channels_first(call):
            passes = _NORM_BACKWARD if "backward" in call.name else _NORM_FORWARD
            batch_norm_s += call.seconds
            at_best_s += passes * _bytes(call) * seconds_a_byte
    return Layout(conversions_s, batch_norm_s, at_best_s, new_conversions_s)


def _bytes(call: Call) -> float:
    if not call.operator or not call.shapes:
        return 0.0
    return call.weight * math.prod(call.shapes[0]) * element_bytes(call.operator)


def _is_instance_norm(call: Call) -> bool:
    """It runs as a batch norm of one sample, which has the channels of them all."""
    return bool(call.shapes) and call.shapes[0][0] == 1


def _has_channels_first(call: Call) -> bool:
    """Without shapes, only the conversions themselves tell."""
    if not call.operator or not call.shapes:
        return True
    strides = (call.operator.args.get("Input Strides") or [[]])[0]
    return len(call.shapes[0]) >= 4 and strides[1:2] != [1]
