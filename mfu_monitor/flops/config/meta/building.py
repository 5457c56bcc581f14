"""Builds a config's model from the installed transformers' classes, and from nothing that the config points to."""

from __future__ import annotations

import logging
import random
import re
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
import transformers
from huggingface_hub import constants as hub_settings
from transformers.integrations import hub_kernels
from transformers.models.auto import modeling_auto
from transformers.models.auto.configuration_auto import CONFIG_MAPPING_NAMES

from mfu_monitor.flops.config.fields import named_class
from mfu_monitor.flops.config.result import UncountableError
from mfu_monitor.torch_compat.patching import Patches

# Fields that name code, kernels or files to load, or that change how a step runs and not what it computes.
_DROPPED = re.compile(
    r"__.*|auto_map|_auto_class|custom_pipelines|trust_remote_code|.*(attn|experts)_implementation.*|kernel_config"
    r"|use_kernels|quantization_config|_?name_or_path|(torch_)?dtype|gradient_checkpointing|return_dict|torchscript"
    r"|output_(attentions|hidden_states)"
)
_LIMITS = {  # transformers loops over these while it reads a config
    re.compile(r"(.*_)?(layers|n_layer|depths?|blocks|stages|attention_types)"): 1_000,
    re.compile(
        r"(.*_)?(num|n)_(.*_)?(labels|classes|experts|heads?|codebooks|groups)|first_k_dense_replace"
    ): 2**18,
}
_WHOLE = re.compile(r"(num|n|d)_.*|(.*_)?(sizes?|dim|layers|depths?|heads|rank|window|embeddings|token_id)")
_DEEPEST = 16
# A config that names no class gets the first of these heads that its model has.
_TASKS = ["IMAGE_TEXT_TO_TEXT", "SEQ_TO_SEQ_CAUSAL_LM", "SPEECH_SEQ_2_SEQ", "MASKED_LM", "CAUSAL_LM"]
_TABLES = [f"MODEL_FOR_{task}_MAPPING_NAMES" for task in _TASKS]
_TABLES += ["MODEL_MAPPING_NAMES"]


@contextmanager
def sealed() -> Iterator[None]:
    """Nothing inside reaches the hub, loads a kernel from it, logs, or moves a random generator."""
    with (
        Patches() as patches,
        warnings.catch_warnings(),
        torch.random.fork_rng(devices=[]),
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.autocast("cpu", enabled=False),
    ):
        patches.on_remove(partial(random.setstate, random.getstate()))
        patches.on_remove(partial(np.random.set_state, np.random.get_state()))
        patches.on_remove(partial(logging.disable, logging.root.manager.disable))
        patches.on_remove(partial(setattr, hub_settings, "HF_HUB_OFFLINE", hub_settings.HF_HUB_OFFLINE))
        hub_settings.HF_HUB_OFFLINE = True
        patches.around(hub_kernels, "get_kernel", _refuse_kernel)
        if hasattr(hub_kernels, "is_torchdynamo_exporting"):
            # Only for an export does transformers pass over installed kernels, such as fla's, which need a GPU.
            patches.around(hub_kernels, "is_torchdynamo_exporting", lambda *args: True)
        # A warning that is given only once must still be there for the user's own run.
        patches.around(logging.Logger, "warning_once", lambda *args, **kwargs: None)
        logging.disable(logging.CRITICAL)
        warnings.simplefilter("ignore")
        yield


def _refuse_kernel(*args: Any, **kwargs: Any) -> None:
    raise RuntimeError("no kernel is loaded to count a config")


def _cleaned(value: Any, key: str = "", depth: int = 0) -> Any:
    """A copy without the fields that point to code, at any depth, and with its counts checked."""
    if depth > _DEEPEST:
        raise UncountableError(f"the config is nested over the limit of {_DEEPEST} levels")
    if isinstance(value, Mapping) and value.keys() == {"__float__"}:  # as transformers saves an infinity
        return float(str(value["__float__"]))
    if isinstance(value, Mapping):
        if isinstance(value.get("backbone"), str) and not value.get("backbone_config"):
            name = value["backbone"]
            raise UncountableError(
                f"the backbone {name!r} is only named, and is not loaded: give a backbone_config"
            )
        kept = (name for name in value if not _DROPPED.fullmatch(str(name)))
        return {name: _cleaned(value[name], str(name), depth + 1) for name in kept}
    if isinstance(value, list | tuple):
        return type(value)(_cleaned(item, key, depth + 1) for item in value)
    if isinstance(value, float) and value.is_integer() and _WHOLE.fullmatch(key):
        value = int(value)
    if key == "num_hidden_layers" and isinstance(value, int) and value < (1 if depth == 1 else 0):
        raise ValueError(f"the config's {key} must be 1 or more")
    for pattern, most in _LIMITS.items():
        if isinstance(value, int | float) and value > most and pattern.fullmatch(key):
            raise UncountableError(f"the config's {key} is over the limit of {most:,} for the meta device")
    return value


def configs_within(config: Any) -> Iterator[Any]:
    yield config
    for value in vars(config).values():
        if isinstance(value, transformers.PreTrainedConfig):
            yield from configs_within(value)


def _class_names(model_type: str) -> list[str]:
    """Those that transformers lists for the model_type, with the default first."""
    tables = [*_TABLES, *(name for name in vars(modeling_auto) if name.endswith("_MAPPING_NAMES"))]
    found = (getattr(modeling_auto, table, {}).get(model_type, ()) for table in tables)
    names = [name for each in found for name in ([each] if isinstance(each, str) else each)]
    return list(dict.fromkeys(name for name in names if not name.endswith("Config")))


def _find_class(model_type: str, named: str | None) -> Any:
    choices = _class_names(model_type)
    library = f"transformers {transformers.__version__}"
    if not named and not choices:
        raise UncountableError(f"{library} has no model for model_type {model_type!r}")
    wanted = (named or choices[0]).strip().lower()
    for name in dir(transformers):
        found: Any = getattr(transformers, name) if name.lower() == wanted else None
        if transformers.PreTrainedModel in getattr(found, "__mro__", ()) and found.config_class:
            return found
    others = f" (--model-class takes {', '.join(choices)})" if choices else ""
    raise UncountableError(
        f"{library} has no model class {named or choices[0]!r}{others}, and a config's own code is never run"
    )


def class_and_config(values: Mapping[str, Any], model_class: str | None) -> tuple[Any, Any]:
    fields = _cleaned(values)
    given = str(fields.pop("model_type", "")).strip().lower()
    model_type = next((known for known in CONFIG_MAPPING_NAMES if known.lower() == given), given)
    kind = _find_class(model_type, model_class or named_class(values))
    choices = _class_names(model_type)
    own = transformers.CONFIG_MAPPING[model_type] if choices else None
    if own and (own.sub_configs or kind.__name__ in choices):
        # The class may be a part of the model, as a wrapper's language model is.
        whole = own(**fields)
        fitting = (part for part in configs_within(whole) if isinstance(part, kind.config_class))
        config = next(fitting, whole if kind.__name__ in choices else None)
    elif own and model_class and not issubclass(own, kind.config_class):
        config = None
    else:
        config = kind.config_class(**fields)
    if config is None:
        fits = ", ".join(choices)
        raise UncountableError(
            f"the model class {kind.__name__!r} does not fit this config, which fits {fits}"
        )
    if any(
        name.startswith("Timm") for part in configs_within(config) for name in _class_names(part.model_type)
    ):
        raise UncountableError(
            "a part of this model is only named, for timm to load, and that is never done"
            " (--model-class can pick a language model out of it)"
        )
    return kind, config


def build(kind: Any, config: Any, notes: list[str]) -> Any:
    """The model on the meta device, ready to train."""
    for part in configs_within(config):
        for key, value in list(vars(part).items()):
            if key.endswith("layerdrop") and value:
                setattr(part, key, 0.0)
                notes.append(f"every layer is counted, though {key}={value} skips some at random")
            elif key == "expert_capacity":
                part.expert_capacity = 2**30
                notes.append(
                    "every token is counted, though a real step drops those past an expert's capacity"
                )
            elif key == "use_cache":
                part.use_cache = False
            elif key == "mask_time_prob":
                part.apply_spec_augment = False
    with torch.device("meta"):
        model = kind(config).to("meta")  # `torch.Tensor(size)` ignores the default device
    model.tie_weights()  # which an early transformers 5 leaves out on the meta device
    for part in (*configs_within(config), *(vars(module).get("config") for module in model.modules())):
        if isinstance(part, transformers.PreTrainedConfig):
            part._experts_implementation = "batched_mm"  # its shapes do not depend on the routing
    model.train()
    for module in model.modules():
        if "BatchNorm" in type(module).__name__:
            module.eval()  # one sample has no statistics
    return model
