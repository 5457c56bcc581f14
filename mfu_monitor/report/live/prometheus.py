"""Serves a run's status to Prometheus. The series follow the table of metrics, in Prometheus's names and base units.

Gauges are served only while the run is running: a flat line at the last MFU would say that a dead job still trains.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from math import isnan

from prometheus_client import CollectorRegistry, start_http_server
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, InfoMetricFamily
from prometheus_client.core import Metric as Family
from prometheus_client.registry import Collector

from mfu_monitor.report.live.status import State, Status
from mfu_monitor.report.live.window import AVERAGED, GAUGES, Figures, summary_figures
from mfu_monitor.schema.metrics import FRACTION, JOULES_PER_KWH, Metric
from mfu_monitor.text import printable

_PREFIX = "mfu_monitor_"
_LABEL_LENGTH = 200

# For a metric's unit: how its name ends, how that of its series ends, and the factor between their values.
_UNITS = {
    FRACTION: ("_fraction", "_ratio", 1.0),
    "1/s": ("_per_s", "_per_second", 1.0),
    "s": ("_s", "_seconds", 1.0),
    "TFLOP/s": ("tflops", "flops_per_second", 1e12),
    "GB/s": ("_gb_per_s", "_bytes_per_second", 1e9),
    "GiB": ("_gib", "_bytes", 2.0**30),
    "W": ("_w", "_watts", 1.0),
    "MHz": ("_mhz", "_hertz", 1e6),
    "flag": ("", "", 1.0),
    "rank": ("", "", 1.0),
}
_SERVED = [metric for metric in (*AVERAGED, *GAUGES) if metric.unit in _UNITS]  # the totals are counters
_COUNTED = {"tokens": "Tokens", "samples": "Samples", "flops": "Model FLOPs"}


@contextmanager
def serving(status: Callable[[], Status], address: str, port: int) -> Iterator[str]:
    """Serves on a thread until the block ends, and gives the URL. Port 0 stands for any free one."""
    registry = CollectorRegistry()
    registry.register(RunCollector(status))
    try:
        server, _ = start_http_server(port, address, registry)
    except (OSError, UnicodeError) as error:
        cause = getattr(error, "strerror", None) or error
        raise OSError(f"--prometheus cannot listen on port {port} of {address} ({cause})") from None
    try:
        yield f"http://{f'[{address}]' if ':' in address else address}:{server.server_port}/metrics"
    finally:
        server.shutdown()
        server.server_close()


class RunCollector(Collector):
    def __init__(self, status: Callable[[], Status]) -> None:
        self._status = status

    def collect(self) -> Iterator[Family]:
        status = self._status()
        state, run = status.state, _label(status.name)
        states = GaugeMetricFamily(
            f"{_PREFIX}state", "1 for the run's state, else 0", labels=["run", "state"]
        )
        for own in State:
            states.add_metric([run, own.value], own is state)
        yield states
        yield from _progress(status, run)
        if state is State.RUNNING and status.window:
            yield from _figures(status.window.now, "", run)
        elif status.summary:
            yield from _figures(summary_figures(status.summary), "final_", run)


def _label(text: str) -> str:
    return printable(text[:_LABEL_LENGTH])


def _gauge(name: str, description: str, value: float, run: str) -> Family:
    family = GaugeMetricFamily(_PREFIX + name, description, labels=["run"])
    family.add_metric([run], value)
    return family


def _counter(name: str, description: str, value: float, labels: dict[str, str]) -> Family:
    family = CounterMetricFamily(_PREFIX + name, description, labels=list(labels))
    family.add_metric(list(labels.values()), value)
    return family


def _progress(status: Status, run: str) -> Iterator[Family]:
    """What stays true after a stall or the end."""
    if (header := status.header) is None:
        return
    about = {"run": run, "device": header.device, "stage": header.stage, "attention": header.attention}
    about = {key: _label(text) for key, text in about.items()} | {"world_size": str(header.world_size)}
    yield InfoMetricFamily(f"{_PREFIX}run", "What the run's figures are of", about)
    # A log that takes another's place makes new series, or else its lower count would pass for a reset and a burst.
    labels = {"run": run, "started": _label(status.started)}
    for name, count in status.counts.items():
        description = f"{_COUNTED[name]} of the whole job. Steps that a resume does again count again"
        yield _counter(name, description, count, labels)
    yield _counter("warnings", "Warnings since the run began or resumed", status.warning_count, labels)
    if status.window is None:
        return
    step = status.window.last_step
    if not isnan(step.energy_kwh):
        joules = step.energy_kwh * JOULES_PER_KWH
        yield _counter("energy_joules", "Of the job's GPUs since the run began or resumed", joules, labels)
    yield _gauge("step", "The number of the last step", step.step, run)
    if not isnan(step.time):
        description = "When the last step was logged, by the clock of the host that trains"
        yield _gauge("last_step_timestamp_seconds", description, step.time, run)
    if cost := status.cost:
        yield _gauge("cost_so_far", "Of the run, at the price that was given", cost.so_far, run)
        if cost.to_the_end:
            yield _gauge("cost_to_the_end", "What the rest of the run will cost", cost.to_the_end, run)
    yield _gauge("stall_after_seconds", "The silence that counts as a stall", status.stall_after_s, run)


def _figures(figures: Figures, prefix: str, run: str) -> Iterator[Family]:
    for metric in _SERVED:
        if metric.name in figures.values:
            ending, base_ending, factor = _UNITS[metric.unit]
            name = prefix + metric.name.removesuffix(ending) + base_ending
            yield _gauge(name, _description(metric), figures.values[metric.name] * factor, run)
    flags = {
        "steady": (figures.is_steady, "0 if no step was steady, so that the rates may be too low"),
        "flops_incomplete": (figures.is_incomplete, "1 if MFU and the other FLOP figures are lower bounds"),
        "flops_estimated": (figures.is_estimated, "1 if they rest on an estimated FLOP count"),
        "flops_contradicted": (figures.is_contradicted, "1 if the GPU's counters contradict the FLOP count"),
    }
    for name, (is_set, description) in flags.items():
        yield _gauge(prefix + name, description, is_set, run)


def _description(metric: Metric) -> str:
    if metric.name == "slowest_rank":
        return "The rank that the others waited for longest"
    # A label that is a unit, such as TFLOP/s, would belie the series' own.
    return metric.description if metric.label == metric.unit else f"{metric.label}: {metric.description}"
