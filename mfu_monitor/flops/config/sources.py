"""Finding a config: in memory, on disk, among the presets or on the Hugging Face Hub."""

from __future__ import annotations

import difflib
import json
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

_FILE = "config.json"
_MAX_BYTES = 2**20
_HUB_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*(?<!\.json)", re.ASCII | re.IGNORECASE)
_HUB_TIMEOUT_S = 5


def presets() -> dict[str, Path]:
    here = Path(__file__).parent
    # A wheel has a copy of the checkout's models/ folder; an editable install reads the original.
    folder = here / "presets" if (here / "presets").is_dir() else here.parents[2] / "models"
    return {path.parent.name: path for path in sorted(folder.glob(f"*/{_FILE}"))}


def read_config(config: Any) -> Mapping[str, Any]:
    if isinstance(config, str):
        return _read(_find(config))
    if isinstance(config, os.PathLike):
        return _read(_expand(config))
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


def _expand(path: str | os.PathLike[str]) -> Path:
    return Path(os.path.expanduser(path))


def _find(text: str) -> Path:
    name, known = text.strip(), presets()
    listed = f"the presets are {', '.join(known)}"
    if not name:
        raise ValueError(f"the config's name is empty; {listed}")
    path, preset = _expand(text), name.lower().replace("_", "-")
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
    try:
        values = json.loads(data)  # from bytes, it recognises a BOM, UTF-16 and UTF-32
    except UnicodeDecodeError:
        # A legacy code page, most likely in a label's name. Every field that we read is ASCII.
        values = _parse_legacy(path, data)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(values, dict):
        raise ValueError(f"{path} must hold one JSON object, as a model's {_FILE} does")
    return values


def _parse_legacy(path: Path, data: bytes) -> Any:
    try:
        return json.loads(data.decode("latin-1"))
    except (ValueError, RecursionError):
        raise ValueError(f"{path} is not JSON text: give the model's {_FILE}") from None
