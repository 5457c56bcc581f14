"""What the live view says of a run, in words. frame.py lays it out."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

from mfu_monitor.report.cost import Cost, cost_phrases, drop_text, saving_text
from mfu_monitor.report.live.status import State, Status
from mfu_monitor.report.live.window import Figures
from mfu_monitor.schema.metrics import BY_NAME, Metric
from mfu_monitor.schema.records import CAUSES, LARGEST, STEADY, TRAINING, RunWarning
from mfu_monitor.text import clock_time, energy, number, percent

_QUIET_S, _QUIET_STEPS = 10.0, 2  # a silence is worth a remark once it is longer than both
_CLOCK_GAP_S = 30.0
_VISIBLE = 0.005  # a smaller share would be shown as 0%
_STRAGGLING = 0.1  # of a step
_SCALES = ((1e12, "T"), (1e9, "B"), (1e6, "M"))


class Phrase(NamedTuple):
    text: str
    is_alarming: bool = False


def pulse(status: Status, state: State) -> Phrase:
    """Says when the run was last heard of."""
    if status.window is None:
        return Phrase("")
    silence = clock_time(status.silent_s)
    if state is State.STALLED:
        return Phrase(f"no step for {silence}", True)
    if state is State.RUNNING and status.silent_s > max(
        _QUIET_S, _QUIET_STEPS * status.window.slowest_step_s
    ):
        return Phrase(f"no step for {silence}; a stall at {clock_time(status.stall_after_s)}", True)
    return Phrase(f"last step {silence} ago")


def setting(status: Status) -> str:
    if (header := status.header) is None:
        return ""
    device = f"{header.world_size} x {header.device}" if header.world_size > 1 else header.device
    stage = (status.summary or header).stage
    return ", ".join(filter(None, ["" if stage == TRAINING else stage, device, header.layout]))


def progress(status: Status, state: State) -> list[str]:
    if status.window is None:
        return []
    step = status.window.last_step
    parts = [f"Step {step.step:,}" + ("" if step.kind == STEADY else f" ({step.kind})")]
    if state is State.RUNNING and step.time_left_s >= 0:
        parts.append(f"{clock_time(step.time_left_s)} left")
    elif step.time_left_s >= 1:
        parts.append(f"{clock_time(step.time_left_s)} were left")
    if step.total_tokens > 0:
        parts.append(f"{_count(step.total_tokens)} tokens")
    elif step.total_samples > 0:
        parts.append(f"{_count(step.total_samples)} samples")
    if status.resumed_at:
        parts.append(f"resumed at step {status.resumed_at:,}")
    return parts


def _count(value: float) -> str:
    for scale, letter in _SCALES:
        if value >= scale:
            return f"{value / scale:.4g}{letter}"
    return number(value)


def headline_metrics(status: Status, values: Mapping[str, float]) -> list[Metric]:
    """MFU and MAMFU are shown even where they are not known, since a reader looks for them first."""
    names = ["mfu", "mamfu"]
    if "mfu" not in values and "mamfu" not in values and "tflops" in values:
        names.append("tflops")
    if speed := next((name for name in ("tokens_per_s", "samples_per_s") if values.get(name)), None):
        names.append(speed)
    generation = [name for name in ("generated_tokens_per_s", "mbu") if name in values]
    trains = status.header is None or (status.summary or status.header).stage == TRAINING
    if trains and generation and "training_mfu" in values:
        names.insert(2, "training_mfu")
    return [
        BY_NAME[name] for name in (*(names + generation if trains else generation + names), "step_time_s")
    ]


def figure(metric: Metric, figures: Figures, at_least: str) -> str:
    """The value with the marks that `doubts` explains."""
    if (value := figures.values.get(metric.name)) is None:
        return "-"
    text = metric.text(value)
    if not metric.counted:
        return text
    if figures.is_estimated:
        text = f"~{text}"
    if figures.is_incomplete:
        text = at_least + text
    return f"{text}?" if figures.is_contradicted else text


def doubts(shown: list[Figures], at_least: str) -> list[str]:
    found = []
    if not all(figures.is_steady for figures in shown):
        found.append("No steady step lately: the rates are of the fastest step, and may be too low.")
    if any(figures.is_incomplete for figures in shown):
        found.append(f"{at_least} is a lower bound: the FLOP count is incomplete.")
    if any(figures.is_estimated for figures in shown):
        found.append("~ rests on an estimate of the FLOP count.")
    if any(figures.is_contradicted for figures in shown):
        found.append("? is in doubt: the GPU's own counters contradict the FLOP count.")
    return found


def log_remarks(status: Status, state: State) -> list[str]:
    found = [status.problem] if status.problem else []
    if state is State.WAITING and not status.problem:
        found.append("The figures come once a step has ended.")
    if state is State.STALLED and abs(status.clock_gap_s) > _CLOCK_GAP_S:
        found.append("The file's time is not the log's: it is a copy, or the hosts' clocks differ.")
    if count := status.damaged_lines:
        found.append(f"{count:,} damaged {'line was' if count == 1 else 'lines were'} skipped.")
    return found


def warning(own: RunWarning, status: Status) -> str:
    """Its age is counted back from the last step, so that it needs no other host's clock."""
    if status.window and own.time > 0:
        age_s = status.silent_s + status.window.last_step.time - own.time
        if abs(age_s) < LARGEST:  # which NaN is not
            return f"{clock_time(max(age_s, 0.0))} ago: {own.message}"
    return own.message


def step_shares(values: Mapping[str, float]) -> dict[str, float]:
    """The parts of a step's time. The first is what remains of the others."""
    names = {
        "generation": "generation_fraction",
        "data wait": "data_wait_fraction",
        "between batches": "between_batches_fraction",
    }
    shares = {label: max(values[name], 0.0) for label, name in names.items() if name in values}
    if not shares:
        return {}
    shown = {label: share for label, share in shares.items() if share >= _VISIBLE or label == "data wait"}
    return {"rest" if "generation" in shares else "model": max(1 - sum(shares.values()), 0.0), **shown}


def wall_shares(values: Mapping[str, float]) -> dict[str, float]:
    """The parts of the wall time: the steps, and then the largest pauses first."""
    if "goodput" not in values:
        return {}
    pauses = sorted(((values.get(f"{cause}_fraction", 0.0), cause) for cause in CAUSES), reverse=True)
    return {
        "steps": max(values["goodput"], 0.0),
        **{cause: share for share, cause in pauses if share >= _VISIBLE},
    }


def details(values: Mapping[str, float], cost: Cost | None) -> dict[str, list[Phrase]]:
    """The lines below the charts, by their labels. A run has only those that it has figures for."""

    def phrases(**templates: str) -> list[Phrase]:
        known = (name for name in templates if name in values)
        return [Phrase(templates[name].format(BY_NAME[name].text(values[name]))) for name in known]

    lines = {
        "Latency": phrases(time_to_first_token_s="{} to the first token", time_per_token_s="{} a token"),
        "Memory": phrases(peak_memory_gib="{} at its peak", dram_active="{} of its bandwidth in use"),
        "Power": [
            *phrases(power_w="{}"),
            *_throttling(values),
            *phrases(sm_clock_mhz="{}"),
            *_energy(values),
        ],
        "Ranks": _straggler(values),
    }
    if cost:
        lines["Cost"] = list(map(Phrase, cost_phrases(cost)))
        lines["Slowdown"] = [Phrase(text, True)] if (text := drop_text(cost)) else []
        lines["Advice"] = [Phrase(f"{saving_text(cost, own)}: {own.title}") for own in cost.advice[:1]]
    return {label: line for label, line in lines.items() if line}


def _throttling(values: Mapping[str, float]) -> list[Phrase]:
    causes = {
        "throttle_power_cap": "power cap",
        "throttle_thermal": "thermal",
        "throttle_hardware": "hardware",
    }
    if active := [cause for name, cause in causes.items() if values.get(name)]:
        is_unusual = active != ["power cap"]  # which a busy GPU often meets
        return [Phrase(f"throttled: {', '.join(active)}", is_unusual)]
    return [Phrase("not throttled")] if causes.keys() & values.keys() else []


def _energy(values: Mapping[str, float]) -> list[Phrase]:
    if (kwh := values.get("energy_kwh")) is None:
        return []
    return [Phrase(f"{energy(kwh)} used")]


def _straggler(values: Mapping[str, float]) -> list[Phrase]:
    if "slowest_rank" not in values or "straggler_spread" not in values:
        return []
    spread = values["straggler_spread"]
    text = f"rank {values['slowest_rank']:.0f} is the slowest; ranks arrive {percent(spread)} of a step apart"
    return [Phrase(text, spread >= _STRAGGLING)]
