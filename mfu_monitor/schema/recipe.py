"""A recipe: the changes that `tune` kept, as JSON. docs/formats.md describes it.

It holds names and numbers only. What a name does is decided by this package, so a recipe can never run code.
"""

from __future__ import annotations

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import msgspec
from msgspec import Meta

from mfu_monitor.safety.atomic import write_atomically

FORMAT = "mfu-monitor-recipe"
VERSION = 1
MAX_BYTES = 2**20

# Each change, and its name in `skip`, `allow` and the result.
GROUPS = {
    "attention": "attention",
    "attention_without_cudnn": "attention",
    "experts": "experts",
    "checkpointing": "checkpointing",
    "channels_last": "channels_last",
    "cudnn_benchmark": "cudnn_benchmark",
    "fused_optimizer": "fused_optimizer",
    "compile_blocks": "compile",
    "compile_loss": "compile",
    "compile_model": "compile",
    "loader_workers": "loader",
    "loader_pinning": "loader",
    "tf32": "tf32",
    "bf16": "bf16",
}
Number = Annotated[int, Meta(ge=0, le=100_000)]


@dataclass(frozen=True, kw_only=True)
class Setting:
    """One change, with all that it takes to make it again."""

    change: str
    amount: Number = 0  # of workers, or of layers that are no longer checkpointed
    out_of: Number = 0
    places: tuple[str, ...] = ()  # the paths of modules, or the names of classes


@dataclass(frozen=True, kw_only=True)
class Model:
    name: str
    parameters: int
    fingerprint: str  # of the names and shapes of its weights

    def __str__(self) -> str:
        return f"{self.name} with {self.parameters:,} parameters"


@dataclass(frozen=True, kw_only=True)
class Recipe:
    model: Model
    device: str
    speedup: float
    changes: tuple[Setting, ...]

    def save(self, path: str | Path) -> None:
        content = {"format": FORMAT, "version": VERSION, **msgspec.to_builtins(self)}
        write_atomically(Path(path), msgspec.json.format(msgspec.json.encode(content)) + b"\n")


def _content(path: Path) -> dict[str, Any]:
    with path.open("rb") as file:
        data = file.read(MAX_BYTES + 1)
    if len(data) > MAX_BYTES:
        raise ValueError(f"{path} is not a recipe: it is larger than {MAX_BYTES // 2**20} MiB")
    try:
        content = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is not a recipe: it is not JSON ({error})") from None
    if not isinstance(content, dict) or content.get("format") != FORMAT:
        raise ValueError(f"{path} is not a recipe. `mfu-monitor tune` writes one.")
    return content


def is_recipe(path: Path) -> bool:
    try:
        return bool(_content(path))
    except ValueError:
        return False


def read_recipe(path: Path) -> Recipe:
    content = _content(path)
    if (version := content.get("version")) != VERSION:
        raise ValueError(
            f"{path} is a recipe of version {version!r}, and this mfu-monitor reads version {VERSION}. "
            "Upgrade it, or run `mfu-monitor tune` again."
        )
    try:
        recipe = msgspec.convert(content, Recipe)
    except msgspec.ValidationError as error:
        raise ValueError(f"the recipe {path} is damaged: {error}") from None
    for setting in recipe.changes:
        if setting.change not in GROUPS:
            raise ValueError(f"the recipe {path} has a change that this version lacks: {setting.change!r}")
    return recipe
