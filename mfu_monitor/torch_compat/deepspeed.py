"""All that the monitor reads of a DeepSpeed engine.

ZeRO keeps gradients where `.grad` does not show them, so only the engine knows where a step ends.
"""

from __future__ import annotations

import sys
from typing import Any

from torch import nn

from mfu_monitor.safety.instances import instances_of


def _engine_class() -> type | None:
    return getattr(sys.modules.get("deepspeed"), "DeepSpeedEngine", None)


def engines_of(model: nn.Module) -> list[Any]:
    """The engines that train the model or a part of it. Nothing leads from a module to its engine."""
    engine = _engine_class()
    if engine is None:
        return []
    parts = set(model.modules())
    engines = [part for part in parts if isinstance(part, engine)]
    if not engines:
        engines = [other for other in instances_of(engine) if not parts.isdisjoint(other.modules())]
    return [each for each in engines if hasattr(each, "global_steps")]


def updates_made(engines: list[Any]) -> int:
    """An update that was skipped for an overflow counts too."""
    return sum(engine.global_steps for engine in engines)


def as_engine(wrapper: Any) -> Any:
    """Returns the wrapper if it is an engine, and otherwise None."""
    return wrapper if isinstance(wrapper, _engine_class() or ()) else None


def is_accumulating(engine: Any) -> bool:
    """Whether gradients wait for more micro-batches. Ask after `engine.step()`."""
    return engine.micro_steps % engine.gradient_accumulation_steps() != 0


def data_parallel_size(model: nn.Module) -> int:
    """Returns 0 if no engine trains the model, or if its ranks also share sequences."""
    sizes = (e.dp_world_size for e in engines_of(model) if getattr(e, "sequence_parallel_size", 1) == 1)
    return next(sizes, 0) or 0
