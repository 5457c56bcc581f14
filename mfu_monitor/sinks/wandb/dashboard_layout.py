"""What the wandb dashboard shows. It needs neither wandb nor a network."""

from __future__ import annotations

from typing import NamedTuple

from mfu_monitor.sinks.wandb.figures import AT_LEAST
from mfu_monitor.sinks.wandb.figures import COUNTED
from mfu_monitor.sinks.wandb.figures import STEP_KEY

PREFIXES = ("", "train/")  # the Hugging Face Trainer's


class Panel(NamedTuple):
    """A "line" reads the history. A "number", a "bar" and a "scatter" read the run's summary."""

    kind: str
    title: str
    keys: tuple[str, ...]
    x: str | None = None


def _keys(*names: str) -> tuple[str, ...]:
    """Each figure that is made from the FLOP count comes with its lower bound, which only some runs have."""
    keys = []
    for key in (f"perf/{name}" for name in names):
        keys += [key, key + AT_LEAST] if key in COUNTED else [key]
    return tuple(keys)


def _line(title: str, *names: str) -> Panel:
    return Panel("line", title, tuple(prefix + key for key in _keys(*names) for prefix in PREFIXES), STEP_KEY)


def _number(title: str, name: str) -> Panel:
    return Panel("number", title, (f"perf/{name}",))


SECTIONS = {
    "Headline": (
        _number("MFU", "mfu"),
        _number("MAMFU", "mamfu"),
        _number("Tokens/s", "tokens_per_s"),
        _number("TFLOP/s per device", "tflops"),
        Panel("bar", "Runs whose MFU is only a lower bound", (f"perf/mfu{AT_LEAST}",)),
    ),
    "Utilisation": (
        _line("MFU", "mfu"),
        _line("MAMFU", "mamfu"),
        # The GPU's counters have no panel of their own, which would be empty on most devices.
        _line(
            "HFU, and any readings of the GPU's counters", "hfu", "ofu", "dram_active", "flops_contradicted"
        ),
    ),
    "Throughput": (
        _line("Tokens/s", "tokens_per_s"),
        _line("Samples/s", "samples_per_s"),
        _line("TFLOP/s per device", "tflops"),
    ),
    "Step time": (
        _line("Step time (s)", "step_time_s"),
        _line("Share spent waiting for data", "data_wait_fraction"),
        _line("Goodput", "goodput"),
    ),
    "Device": (
        _line("Peak memory (GiB)", "peak_memory_gib"),
        _line("Power (W)", "power_w"),
        _line("SM clock (MHz)", "sm_clock_mhz"),
        _line("Throttling", "throttle_power_cap", "throttle_thermal", "throttle_hardware"),
    ),
    "Stragglers": (_line("Spread between ranks", "straggler_spread"), _line("Slowest rank", "slowest_rank")),
    "Runs compared": (
        Panel("bar", "MFU and MAMFU", _keys("mfu", "mamfu")),
        Panel("bar", "Tokens/s", ("perf/tokens_per_s",)),
        Panel("scatter", "MFU against peak memory (GiB)", ("perf/mfu",), "perf/peak_memory_gib"),
    ),
}
