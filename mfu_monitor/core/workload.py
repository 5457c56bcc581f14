"""Describes what a run computes, so that it is only compared with runs that compute the same, or the like.

Only shapes and classes are read, so nothing waits for the device.
"""

from __future__ import annotations

import hashlib
import math
import re
from collections import Counter

import torch
from torch import nn

from mfu_monitor.batches import BatchInfo
from mfu_monitor.flops.count import Count
from mfu_monitor.schema.records import CONVOLUTIONAL, DECODER, ENCODER, EXPERTS, RECURRENT, Workload
from mfu_monitor.torch_compat.dynamo import unwrap_compiled

_MOST_LEAVES = 8
_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)
_EXPERTS = re.compile("expert|moe", re.IGNORECASE)


def workload_of(
    model: nn.Module, device: torch.device, batch: BatchInfo, batches: int, count: Count | None
) -> Workload:
    """Call it after the first step, which had so many batches. Only then do lazy modules have their shapes."""
    weights = [weight for weight in model.parameters() if not nn.parameter.is_lazy(weight)]
    # Without names or order, so that wrapping, compiling or tidying the code leaves the fingerprint as it is.
    layout = sorted((_shape(weight), weight.requires_grad) for weight in weights)
    by_dtype: Counter[str] = Counter()
    for weight in weights:
        by_dtype[str(weight.dtype).removeprefix("torch.")] += math.prod(_shape(weight))
    leaves = [leaf for leaf in batch.leaves if leaf.shape][:_MOST_LEAVES]
    return Workload(
        model=_name(model),
        family=_family(model, count),
        parameters=by_dtype.total(),
        trained_parameters=sum(math.prod(shape) for shape, is_trained in layout if is_trained),
        fingerprint=hashlib.sha256(repr(layout).encode()).hexdigest()[:16],
        weights_dtype=max(by_dtype, key=by_dtype.__getitem__, default=""),
        device_type=device.type,
        batch=", ".join(f"{leaf.name} {'x'.join(map(str, leaf.shape))}".strip() for leaf in leaves),
        batches_per_step=batches,
    )


def _name(model: nn.Module) -> str:
    model = unwrap_compiled(model)
    return (
        _name(model.module)
        if isinstance(model, nn.parallel.DistributedDataParallel)
        else type(model).__name__
    )


def _shape(weight: nn.Parameter) -> tuple[int, ...]:
    return tuple(getattr(weight, "ds_shape", weight.shape))  # ZeRO-3 leaves each weight empty


def _family(model: nn.Module, count: Count | None) -> str:
    modules = list(model.modules())
    if any(isinstance(module, _CONVOLUTIONS) for module in modules):
        return CONVOLUTIONAL
    if any(isinstance(module, nn.RNNBase | nn.RNNCellBase) for module in modules):
        return RECURRENT
    names = (name for name, _ in model.named_parameters())
    if any(map(_EXPERTS.search, names)):
        return EXPERTS
    if any(map(_attends_both_ways, modules)):
        return ENCODER
    return DECODER if count and count.total("masked") < count.total("full") else ""


def _attends_both_ways(module: nn.Module) -> bool:
    """Hugging Face's models say so. Their padding masks would otherwise pass for causal ones."""
    if isinstance(module, nn.TransformerDecoderLayer):  # which attends to an encoder's output
        return True
    own = vars(module)
    return own.get("is_causal") is False or getattr(own.get("config"), "is_encoder_decoder", None) is True
