"""What the callbacks for Lightning and for the Hugging Face Trainer have in common."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from mfu_monitor.core.session import Session
from mfu_monitor.core.totals import Totals
from mfu_monitor.options import Options, arguments_of
from mfu_monitor.safety.interrupts import ignored, ours
from mfu_monitor.safety.warn_once import WarnOnce, describe
from mfu_monitor.schema.summary import Summary
from mfu_monitor.torch_compat.distributed import get_rank
from mfu_monitor.torch_compat.patching import Patches

# The keys that fit a console, and their labels in a progress bar.
HEADLINE = {"perf/mfu": "mfu", "perf/mamfu": "mamfu", "perf/tokens_per_s": "tokens/s"}


class Adapter:
    @arguments_of(Options)
    def __init__(self, options: Options) -> None:
        self._options = options
        self._reset()

    def _reset(self) -> None:
        self._session = Session()
        self._patches = Patches()
        self._latest: dict[str, float] = {}
        self._started: float | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {"_options": self._options}  # a copy starts a run of its own

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._reset()

    def summary(self) -> Summary:
        """The steady-state figures of the current or last training run."""
        return self._session.summary()

    def _tell(self, method: Callable[..., object], *args: object) -> None:
        """Calls a method of `Meter` in whichever run is open by then."""
        self._session.call(method, *args)

    def _print_summary(self) -> None:
        summary = self.summary()
        if summary.steps:
            # A closed pipe, or a console that lacks a character.
            with ignored(OSError, ValueError):
                print(summary, flush=True)


def caveat(metrics: Mapping[str, float]) -> str:
    """What a console must say beside the headline figures, if anything."""
    if "perf/flops_incomplete" in metrics:
        return "a lower bound"
    return "contradicted by the GPU" if "perf/flops_contradicted" in metrics else ""


def resumed_totals(read: Callable[[], Any], warn_once: WarnOnce) -> Totals:
    """`read` gives a checkpoint's state, or None."""
    totals = Totals()
    try:
        if (state := read()) is not None:
            totals.load(state, get_rank())
        return totals
    except ours(KeyError, OSError, TypeError, ValueError) as error:
        warn_once("totals", f"the checkpoint's totals cannot be used, so they start at 0 ({describe(error)})")
        return Totals()
