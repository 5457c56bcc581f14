"""What the wandb dashboard shows: headline numbers, the curves that the table of metrics names, and runs compared."""

from __future__ import annotations

from typing import NamedTuple

from mfu_monitor.schema.metrics import BY_NAME, GENERATION, METRICS, Metric
from mfu_monitor.sinks.wandb.figures import AT_LEAST, STEP_KEY

PREFIXES = ("", "train/")  # the Hugging Face Trainer's


class Panel(NamedTuple):
    """A "line" reads the history. A "number", a "bar" and a "scatter" read the run's summary."""

    kind: str
    title: str
    keys: tuple[str, ...]
    x: str | None = None


def _title(metric: Metric) -> str:
    return metric.panel or (f"{metric.label} ({metric.unit})" if metric.suffix else metric.label)


def _keys(*metrics: Metric) -> tuple[str, ...]:
    """Each figure that is made from the FLOP count comes with its lower bound, which only some runs have."""
    keys = []
    for metric in metrics:
        keys += [metric.key, metric.key + AT_LEAST] if metric.counted else [metric.key]
    return tuple(keys)


def _curves() -> dict[str, list[Panel]]:
    keys: dict[tuple[str, str], list[str]] = {}
    for metric in METRICS.values():
        if metric.section:
            own = [prefix + key for key in _keys(metric) for prefix in PREFIXES]
            keys.setdefault((metric.section, _title(metric)), []).extend(own)
    sections: dict[str, list[Panel]] = {}
    for (section, title), own in keys.items():
        sections.setdefault(section, []).append(Panel("line", title, tuple(own), STEP_KEY))
    return sections


_MFU, _MAMFU, _TOKENS, _TFLOPS = (BY_NAME[name] for name in ("mfu", "mamfu", "tokens_per_s", "tflops"))

ALL_SECTIONS = {
    "Headline": [
        *(Panel("number", _title(metric), (metric.key,)) for metric in (_MFU, _MAMFU, _TOKENS, _TFLOPS)),
        Panel("bar", "Runs whose MFU is only a lower bound", (_MFU.key + AT_LEAST,)),
    ],
    **_curves(),
    "Runs compared": [
        Panel("bar", "MFU and MAMFU", _keys(_MFU, _MAMFU)),
        Panel("bar", _title(_TOKENS), _keys(_TOKENS)),
        Panel("scatter", "MFU against peak memory (GiB)", (_MFU.key,), BY_NAME["peak_memory_gib"].key),
    ],
}
# A project in which nothing generates gets these, and so no empty panels.
SECTIONS = {title: panels for title, panels in ALL_SECTIONS.items() if title != GENERATION}
