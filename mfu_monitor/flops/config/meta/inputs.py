"""Makes one sample for a model, from the names of its `forward`'s parameters and the sizes in its config."""

from __future__ import annotations

import inspect
import itertools
import math
import sys
from dataclasses import dataclass, field
from typing import Any

import torch

from mfu_monitor.flops.config.meta.building import configs_within
from mfu_monitor.flops.config.result import Request, UncountableError
from mfu_monitor.torch_compat.internals import tensors_in

_USUAL_IMAGE = 224  # for a config without a size, as a ResNet's
_GIVE_SIZE = "--image-size (image_size in Python)"
_IMAGE_MARKS = {"mm_token_type_ids", "token_type_ids"}  # which tell an image's tokens from the text's


@dataclass
class Sample:
    inputs: dict[str, Any] = field(default_factory=dict)
    unit: str = "token"
    seq_len: int | None = None
    decoder_seq_len: int | None = None
    image_size: int | None = None
    notes: list[str] = field(default_factory=list)


def setting(config: Any, *names: str, default: Any = None) -> Any:
    """The first of these fields that the config or a part of it has. Of a height and width, the first."""
    for part, name in itertools.product(configs_within(config), names):
        value = part.to_dict().get(part.attribute_map.get(name, name))
        if value is not None:
            return value[0] if isinstance(value, list | tuple) else value
    return default


def _is_required(parameter: inspect.Parameter) -> bool:
    return parameter.default is parameter.empty


def _floats(*size: int) -> torch.Tensor:
    return torch.ones(size, device="meta")  # an image of zeros would be taken for padding


def _tokens(config: Any, length: int) -> torch.Tensor:
    """One ordinary token over and over, and then the end of the text, at which some heads pool."""
    special = [v for part in configs_within(config) for key, v in vars(part).items() if "token_i" in key]
    ordinary = next(token for token in itertools.count(3) if token not in special)
    tokens = torch.full((1, length), ordinary)
    end = setting(config, "eos_token_id")
    if end is not None and end != setting(config, "pad_token_id"):
        tokens[0, -1] = end
    return tokens


def make_sample(model: Any, request: Request) -> Sample:
    """Its token ids are on the CPU, and what has no values that matter is on the meta device."""
    config, name = model.config, type(model).__name__
    takes = inspect.signature(model.forward).parameters
    main = model.main_input_name if isinstance(model.main_input_name, str) else model.main_input_name[0]
    has_decoder = "decoder_input_ids" in takes and (config.is_encoder_decoder or "input_ids" not in takes)
    reads_text = "input_ids" in takes and (
        main == "input_ids" or not has_decoder or _is_required(takes["input_ids"])
    )
    # A model that compares images with texts, as CLIP does, cannot run without both.
    is_dual = "pixel_values" in takes and hasattr(model, "get_text_features")
    sample = Sample()
    if request.image_size and (
        "pixel_values" not in takes or getattr(config, "vision_config", config) is None
    ):
        raise ValueError(f"{name} takes no image: leave out {_GIVE_SIZE}")
    if request.decoder_seq_len and not has_decoder:
        raise ValueError(
            f"{name} is no encoder-decoder: leave out --decoder-seq-len (decoder_seq_len in Python)"
        )

    if reads_text:
        usual = setting(config.get_text_config(), "max_position_embeddings") if is_dual else None
        sample.seq_len = request.seq_len or usual or request.tokens()
        tokens = _tokens(config, sample.seq_len)
        sample.inputs["input_ids"] = tokens[None] if name.endswith("MultipleChoice") else tokens
        if "pixel_values" in takes:
            sample.inputs |= {marks: torch.zeros_like(tokens) for marks in _IMAGE_MARKS & set(takes)}
    if has_decoder:
        sample.decoder_seq_len = request.decoder_seq_len or request.tokens()
        sample.inputs["decoder_input_ids"] = _tokens(config, sample.decoder_seq_len)
        sample.seq_len = sample.seq_len or sample.decoder_seq_len
        whose = "encoder's" if reads_text else "decoder's"
        sample.notes.append(f"figures per token are a whole sample's work over the {whose} tokens")
    needs_image = "pixel_values" in takes and (
        is_dual or main == "pixel_values" or _is_required(takes["pixel_values"])
    )
    if request.image_size or needs_image:
        _add_image(model, sample, request.image_size)
    elif not reads_text:
        _add_sound(model, sample, main, request)
    if sample.seq_len is None:
        sample.unit = "image" if sample.image_size and not setting(config, "num_frames") else "sample"
        if request.seq_len and sample.image_size:
            sample.notes.append("the sequence length is not used, as this model reads no tokens")
    return sample


def _add_sound(model: Any, sample: Sample, main: str, request: Request) -> None:
    config = model.config
    bins, positions = setting(config, "num_mel_bins"), setting(config, "max_source_positions")
    if main == "input_features" and config.model_type == "whisper":
        sample.inputs[main] = _floats(1, bins, 2 * positions)  # its convolutions halve the frames
        sample.notes.append(f"a sample has {2 * positions:,} frames of sound")
    elif main == "input_values" and bins and setting(config, "max_length"):
        sample.inputs[main] = _floats(1, setting(config, "max_length"), bins)
    elif main == "input_values" and setting(config, "conv_stride") and not sample.decoder_seq_len:
        sample.inputs[main] = _floats(1, request.tokens())
        sample.notes.append(f"a sample is a waveform of {request.tokens():,} values")
    else:
        raise UncountableError(
            f"the config does not tell what a sample for {type(model).__name__} looks like"
        )


def _add_image(model: Any, sample: Sample, asked: int | None) -> None:
    config = model.config
    vision = getattr(config, "vision_config", None) or config
    usual = setting(vision, "image_size")
    side = sample.image_size = asked or (usual if isinstance(usual, int) and usual > 0 else _USUAL_IMAGE)
    if not asked and side != usual:
        sample.notes.append(f"the config has no image size, so {side} pixels are assumed")
    images = _pixels(model, vision, side)
    takes = inspect.signature(model.forward).parameters
    if "interpolate_pos_encoding" in takes and usual and side != usual:
        images["interpolate_pos_encoding"] = True
    placeholder = setting(config, "image_token_id", "image_token_index")
    if (
        "input_ids" in sample.inputs
        and placeholder is not None
        and hasattr(model.base_model, "get_image_features")
    ):
        tokens = sample.inputs["input_ids"]
        count = _image_tokens(model, images)
        if count > tokens.shape[-1]:
            raise ValueError(
                f"an image of {side} pixels takes {count:,} tokens, which the sequence must include"
            )
        tokens[:, :count] = placeholder
        for name in _IMAGE_MARKS & set(takes):
            sample.inputs[name] = (tokens == placeholder).long()
        sample.notes.append(f"{count:,} of the sequence's tokens are the image's")
    elif sample.seq_len:
        sample.notes.append("figures per token include the work on the sample's image")
    sample.inputs |= images


def _pixels(model: Any, vision: Any, side: int) -> dict[str, Any]:
    """An image in the form that the model's own processor gives it."""
    takes = inspect.signature(model.forward).parameters
    channels = setting(vision, "num_channels", "in_channels", "in_chans", default=3)
    if {"image_grid_thw", "image_position_ids", "spatial_shapes"} & set(takes):  # a list of patches
        patch = setting(vision, "patch_size")
        step = patch * setting(vision, "spatial_merge_size", "pooling_kernel_size", default=1)
        if side % step:
            raise ValueError(f"{_GIVE_SIZE} must be a multiple of {step} for this model")
        across = side // patch
        pixels = _floats(
            1, across**2, channels * patch**2 * setting(vision, "temporal_patch_size", default=1)
        )
        if "image_grid_thw" in takes:
            return {"pixel_values": pixels[0], "image_grid_thw": torch.tensor([[1, across, across]])}
        if "image_position_ids" in takes:
            places = torch.cartesian_prod(torch.arange(across), torch.arange(across)).flip(-1)
            return {"pixel_values": pixels, "image_position_ids": places[None]}
        inputs = {"spatial_shapes": torch.tensor([[across, across]])}
        return inputs | {
            "pixel_values": pixels,
            "pixel_attention_mask": torch.ones(1, across**2, dtype=torch.long),
        }

    size = [1, channels, side, side]
    if "aspect_ratio_ids" in takes:  # every image is padded to the most tiles
        tiled = {"aspect_ratio_mask": torch.ones(1, 1, vision.max_num_tiles, dtype=torch.long)}
        tiled["aspect_ratio_ids"] = torch.ones(1, 1, dtype=torch.long)
        return tiled | {"pixel_values": _floats(1, 1, vision.max_num_tiles, *size[1:])}
    tiles = getattr(sys.modules[type(model).__module__], "image_size_to_num_patches", None)
    if tiles:  # the image is cut into tiles of the tower's own size
        tile = vision.image_size
        size = [1, tiles([side, side], model.config.image_grid_pinpoints, tile), channels, tile, tile]
    elif "pixel_attention_mask" in takes or ("input_ids" not in takes and setting(vision, "num_frames")):
        size.insert(1, setting(vision, "num_frames", default=1))
    has_fixed_size = not tiles and vision.model_type.startswith(("clip", "siglip"))
    sizes = (
        {"image_sizes": torch.tensor([[side, side]])} if "image_sizes" in takes and not has_fixed_size else {}
    )
    return {"pixel_values": _floats(*size), **sizes}


def on_meta(inputs: dict[str, Any]) -> dict[str, Any]:
    return {name: value.to("meta") if torch.is_tensor(value) else value for name, value in inputs.items()}


def _image_tokens(model: Any, images: dict[str, Any]) -> int:
    """Asks the model how many positions the image fills."""
    owner = model if hasattr(model, "get_image_features") else model.base_model
    with torch.no_grad():
        out = owner.get_image_features(**on_meta(images))
        features = getattr(out, "pooler_output", out)
        if hasattr(model, "multi_modal_projector") and model.config.model_type == "llama4":
            features = out.last_hidden_state  # its projector runs afterwards
    return sum(math.prod(each.shape[:-1]) for each in tensors_in(features))
