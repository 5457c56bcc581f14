"""What the callbacks for Lightning and for the Hugging Face Trainer have in common."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from typing import Any

from mfu_monitor.core.evaluation import Evaluation
from mfu_monitor.core.ideal_time import KnownPeaks
from mfu_monitor.core.meter import Meter
from mfu_monitor.core.session import Session
from mfu_monitor.core.totals import Totals
from mfu_monitor.options import Options, arguments_of, check_choice
from mfu_monitor.safety.interrupts import ignored, ours
from mfu_monitor.safety.warn_once import WarnOnce, describe
from mfu_monitor.schema.records import PREDICTION, TEST, TRAINING, VALIDATION
from mfu_monitor.schema.summary import Summary
from mfu_monitor.torch_compat.distributed import get_rank
from mfu_monitor.torch_compat.patching import Patches

# The keys that fit a console, and their labels in a progress bar.
HEADLINE = {"perf/mfu": "mfu", "perf/mamfu": "mamfu", "perf/tokens_per_s": "tokens/s"}


STAGES = (TRAINING, VALIDATION, TEST, PREDICTION)


class Adapter:
    """A callback follows one training at a time, and evaluations that run inside it or on their own."""

    _prints_summaries = True  # unless the launcher has added it, and prints them itself

    @arguments_of(Options)
    def __init__(self, options: Options) -> None:
        self._options = options
        self._start_afresh()

    def _start_afresh(self) -> None:
        self._runs: dict[str, Session] = {}  # each stage's current or last, in the order in which they began
        self._evaluation: Evaluation | None = None  # whose round is running
        self._inner: dict[str, Evaluation] = {}  # by stage; empty unless a training is running
        self._known_peaks: KnownPeaks = {}
        self._reset()

    def _reset(self) -> None:
        """Forgets what belongs to one training."""
        self._session = Session()
        self._patches = Patches()
        self._latest: dict[str, float] = {}
        self._started: float | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {"_options": self._options}  # a copy starts a run of its own

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._start_afresh()

    def summary(self, stage: str | None = None) -> Summary:
        """The figures of the current or last "training", "validation", "test" or "prediction".

        Without a stage they are the training's, or the last run's if there was no training.
        """
        if stage is not None:
            check_choice("stage", stage, STAGES)
        self._collect()
        if stage is None:
            stage = TRAINING if TRAINING in self._runs else next(reversed(self._runs), TRAINING)
        return self._runs[stage].summary() if stage in self._runs else Summary(stage=stage)

    def phase(self, name: str) -> AbstractContextManager[None]:
        """Marks time as "generation" where that cannot be seen, as in an inference engine."""
        return (self._evaluation or self._session).phase(name)

    def _collect(self) -> None:
        """Takes in the runs that took place in other processes."""

    def _remember(self, stage: str, run: Session) -> None:
        self._runs.pop(stage, None)
        self._runs[stage] = run

    def _begin_training(self) -> None:
        """From now on, evaluations are inside the training."""
        self._close_evaluations()
        self._collect()
        self._session = Session()
        self._remember(TRAINING, self._session)
        self._known_peaks = {}
        self._inner = {stage: Evaluation(stage, in_training=True) for stage in (VALIDATION, TEST, PREDICTION)}

    def _close_training(self) -> None:
        try:
            self._close_evaluations()
        finally:
            self._session.close()

    def _close_evaluations(self) -> None:
        self._end_evaluation()
        inner, self._inner = self._inner, {}
        for evaluation in inner.values():
            evaluation.close()

    def _begin_evaluation(self, stage: str, build: Callable[[Evaluation], Meter]) -> Evaluation | None:
        """Starts a round, unless it is inside a training whose monitoring has failed."""
        self._end_evaluation()
        if self._inner and self._session.opened and not self._session.meter:
            return None
        self._collect()
        self._tell(Meter.before_gap)
        evaluation = self._evaluation = self._inner.get(stage) or Evaluation(stage, in_training=False)
        self._remember(stage, evaluation)
        evaluation.start_round(lambda _: build(evaluation))
        return evaluation

    def _end_evaluation(self) -> Evaluation | None:
        """Ends the round. Returns the evaluation if that was all of it, so that its summary is due."""
        evaluation, self._evaluation = self._evaluation, None
        if evaluation is None:
            return None
        if evaluation.in_training:
            evaluation.end_round()
            self._tell(Meter.skip_gap, VALIDATION)
            return None
        evaluation.close()
        return evaluation

    def _tell(self, method: Callable[..., object], *args: object) -> None:
        """Calls a method of `Meter` in whichever training is open by then."""
        self._session.call(method, *args)

    def _print(self, summary: Summary) -> None:
        if summary.steps and self._prints_summaries:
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
