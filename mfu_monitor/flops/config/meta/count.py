"""Builds the model, runs a step of one sample, and sums it up."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from mfu_monitor.flops.config.meta import building, inputs, lora
from mfu_monitor.flops.config.meta.parts import Parts
from mfu_monitor.flops.config.meta.scans import Scans
from mfu_monitor.flops.config.meta.step import MOST_PRODUCTS, Step
from mfu_monitor.flops.config.result import META, ConfigFlops, Request, UncountableError, counted_as
from mfu_monitor.safety.interrupts import ours
from mfu_monitor.safety.warn_once import describe
from mfu_monitor.torch_compat.meta_mode import Literals, MetaMode, TooManyOperatorsError, allow_autocast
from mfu_monitor.torch_compat.patching import Patches

_MOST_TO_BUILD, _MOST_TO_RUN = 100_000, 500_000  # operators
_LARGEST = {"seq_len": 2**22, "decoder_seq_len": 2**22, "image_size": 2**13, "lora_rank": 2**16}
_CORE_SIZES = ("hidden_size", "num_hidden_layers", "num_attention_heads", "vocab_size")


def on_meta_device(values: Mapping[str, Any], request: Request) -> ConfigFlops:
    for name, most in _LARGEST.items():
        if (getattr(request, name) or 0) > most:
            raise UncountableError(f"{name} is over the limit of {most:,} for the meta device")
    with building.sealed():
        try:
            return _count(values, request)
        except TooManyOperatorsError:
            limits = f"{_MOST_TO_RUN:,} operators or {MOST_PRODUCTS:,} products in a step"
            raise UncountableError(
                f"the model is over the limit of {limits}, or {_MOST_TO_BUILD:,} to build it"
            ) from None
        except ours() as error:  # transformers fails with exceptions of many kinds
            if isinstance(error, ValueError) and _is_raised_by_us(error):
                raise
            at = _image_hint(values, request.image_size)
            at += " with these LoRA targets" if request.lora_rank else ""
            cause = describe(error.__cause__ or error)
            raise UncountableError(
                f"this config's model does not run on the meta device{at} ({cause})"
            ) from error


def _image_hint(values: Mapping[str, Any], asked: int | None) -> str:
    vision = values.get("vision_config")
    own = (vision if isinstance(vision, Mapping) else values).get("image_size")
    if not asked or asked == own:
        return ""
    return f" with an image of {asked} pixels" + (f", where the config has {own}" if own else "")


def _is_raised_by_us(error: BaseException) -> bool:
    last = error.__traceback__
    while last and last.tb_next:
        last = last.tb_next
    return last is not None and last.tb_frame.f_globals["__name__"].startswith("mfu_monitor.flops.config")


def _count(values: Mapping[str, Any], request: Request) -> ConfigFlops:
    kind, config = building.class_and_config(values, request.model_class)
    notes = [
        *counted_as(values.get("model_type"), config.model_type, kind.__name__),
        *_defaults(values, config),
    ]
    mode = MetaMode(_MOST_TO_BUILD)
    with torch.device("cpu"), Literals(mode), mode, Patches() as patches:
        allow_autocast(patches)
        model = building.build(kind, config, notes)
        mode.operators_left = _MOST_TO_RUN
        sample = inputs.make_sample(model, request)
        targets = (
            lora.add_adapters(model, request.lora_rank, request.lora_targets) if request.lora_rank else ()
        )
        weights = list(model.parameters())
        for weight in weights:
            mode.forget(weight)
        parts = Parts(model)
        step = Step(model, mode, masked=request.attention == "masked")
        scans = Scans(model, step, patches)
        step.run(inputs.on_meta(sample.inputs))
    if step.uncounted:
        raise UncountableError(f"its step runs {min(step.uncounted)}, which has no FLOP formula")

    by_part: dict[str, float] = defaultdict(float)
    for product in step.products:
        by_part[parts.name(product, has_text=sample.seq_len is not None)] += product.flops
    total, units = sum(by_part.values()), sample.seq_len or 1
    if not total:
        raise UncountableError("its step multiplies no matrices")
    unrouted, wasted = parts.unrouted(step)
    if wasted:
        routed = f"{(total - wasted) / units:,.0f} FLOPs per {sample.unit}"
        notes.append(
            f"transformers runs every expert on every token; with only the routed ones it is {routed}"
        )
    if scans.as_recurrence:
        fused = total - sum(p.flops for p in step.products if p.in_scan) + scans.as_recurrence
        notes.append(
            "scans are counted as transformers runs them without fused kernels; as the plain recurrence, which the "
            f"monitor counts under such kernels, it is {fused / units:,.0f} FLOPs per {sample.unit}"
        )
    idle = parts.idle(step)
    parameters = sum(weight.numel() for weight in weights)
    return ConfigFlops(
        model_type=config.model_type,
        model_class=kind.__name__,
        parameters=parameters,
        active_parameters=parameters - unrouted - sum(idle.values()),
        trainable_parameters=sum(weight.numel() for weight in weights if weight.requires_grad),
        flops_per_token=total / units if sample.seq_len else None,
        flops_per_sample=total,
        by_part={part: flops / units for part, flops in by_part.items() if flops},
        method=META,
        unit=sample.unit,
        seq_len=sample.seq_len,
        decoder_seq_len=sample.decoder_seq_len,
        image_size=sample.image_size,
        lora_rank=request.lora_rank,
        lora_targets=targets,
        left_out=tuple(_left_out(values, config, idle, sample)),
        notes=tuple(dict.fromkeys([*notes, *sample.notes, *step.notes])),
    )


def _defaults(values: Mapping[str, Any], config: Any) -> Iterator[str]:
    """Tells of the main sizes that came from transformers, and not from the config."""
    text = config.get_text_config()
    given = {*values, *(key for part in values.values() if isinstance(part, Mapping) for key in part)}
    spelled = ((name, text.attribute_map.get(name, name)) for name in _CORE_SIZES)
    fields = text.to_dict()
    absent = [
        f"{own}={fields[own]}" for name, own in spelled if fields.get(own) and given.isdisjoint({name, own})
    ]
    if absent:
        yield f"the config does not give these, so transformers chose them: {', '.join(absent)}"


def _left_out(
    values: Mapping[str, Any], config: Any, idle: dict[str, int], sample: inputs.Sample
) -> Iterator[str]:
    for path, size in idle.items():
        is_vision = sample.image_size is None and (
            "vis" in path or "multi_modal" in path or "mm_proj" in path
        )
        why = "the vision tower needs an image size" if is_vision else "it does not run on this sample"
        yield f"{path} ({size:,} parameters): {why}"
    for key in ("vision_config", "audio_config"):
        if (
            values.get(key)
            and key not in config.sub_configs
            and not config.model_type.endswith(key[:-7] + "_model")
        ):
            yield f"{key}: this class does not build it, so its parameters are not counted either"
