"""Finds a model's config: in memory, on disk, among the presets or on the Hugging Face Hub, in that order."""

from __future__ import annotations

import difflib
import json
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

_FILE = "config.json"
_PRESETS = Path(__file__).with_name("presets")
_MAX_BYTES = 2**20  # far above any config, so a larger file is a mistake, such as the weights
_HUB_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*(?<!\.json)", re.ASCII | re.IGNORECASE)
_HUB_TIMEOUT_S = 5


def read_config(config: Any) -> Mapping[str, Any]:
    if isinstance(config, str):
        return _read(_find(config))
    if isinstance(config, os.PathLike):
        return _read(Path(os.path.expanduser(config)))
    values = config.to_dict() if hasattr(config, "to_dict") else config
    if not isinstance(values, Mapping):
        kind = type(config).__name__
        raise TypeError(f"config must be a path, a name, a mapping or have to_dict(), and {kind} is none")
    window = getattr(config, "sliding_window", None)
    two_sided = values.get("model_type") == "gemma3_text" and values.get("use_bidirectional_attention")
    if two_sided and window and window == values.get("sliding_window"):
        # A loaded config holds its window halved, and older transformers write it out so.
        return {**values, "sliding_window": 2 * (window - 1)}
    return values


def _find(text: str) -> Path:
    name = text.strip()
    known = {path.parent.name: path for path in sorted(_PRESETS.glob(f"*/{_FILE}"))}
    listed = f"the presets are {', '.join(known)}"
    if not name:
        raise ValueError(f"the config's name is empty; {listed}")
    path = Path(os.path.expanduser(text))
    preset = name.lower().replace("_", "-")
    # A folder of outputs that happens to be called gpt2 does not hide the preset.
    if preset in known and not (os.path.isfile(path) or os.path.isfile(path / _FILE)):
        return known[preset]
    if os.path.exists(path) or not _HUB_NAME.fullmatch(name):
        return path
    if "/" not in name and (close := difflib.get_close_matches(preset, known, n=1, cutoff=0.8)):
        raise ValueError(f"{name!r} is not a file, a folder or a preset: did you mean {close[0]}?")
    try:
        return _download(name)
    except LookupError as error:
        raise ValueError(f"{name!r} is not a file, a folder or a preset, and {error}; {listed}") from error


def _download(name: str) -> Path:
    try:
        import huggingface_hub as hub
    except ImportError:
        raise LookupError("a hub name needs `pip install 'mfu-monitor[transformers]'`") from None
    try:
        # Ask once first: the download itself keeps retrying when there is no network.
        hub.get_hf_file_metadata(hub.hf_hub_url(name, _FILE), timeout=_HUB_TIMEOUT_S)
        return Path(hub.hf_hub_download(name, _FILE))
    except Exception as error:  # the HTTP library, and so its exceptions, vary with the client's version
        try:
            return Path(hub.hf_hub_download(name, _FILE, local_files_only=True))
        except (OSError, ValueError):
            status = getattr(getattr(error, "response", None), "status_code", None)
            if status in (401, 403, 404):
                raise LookupError("the hub has no such model, or it needs `hf auth login`") from error
            raise LookupError(f"asking the hub failed ({type(error).__name__})") from error


def _read(path: Path) -> Mapping[str, Any]:
    if os.path.isdir(path):
        path /= _FILE
    try:
        with path.open("rb") as file:
            data = file.read(_MAX_BYTES + 1)
    except OSError as error:
        raise ValueError(f"cannot read {path}: {error.strerror}") from None
    if len(data) > _MAX_BYTES:
        raise ValueError(f"{path} is over the 1 MiB limit for a config: give the model's {_FILE}")
    # This is how `json.loads` decodes bytes, except that a stray byte is no error: every field that we read is ASCII.
    text = data.decode(json.detect_encoding(data), errors="replace")
    try:
        values = json.loads(text)
    except (ValueError, RecursionError) as error:
        if "\N{REPLACEMENT CHARACTER}" in text:
            raise ValueError(f"{path} is not JSON text: give the model's {_FILE}") from None
        raise ValueError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(values, dict):
        raise ValueError(f"{path} must hold one JSON object, as a model's {_FILE} does")
    return values
