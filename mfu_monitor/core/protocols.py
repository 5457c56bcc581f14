"""The ways in which features attach to the meter. monitor.py lists the ones that a run gets.

An observer hears of batches and steps, and may add readings to them. A sink is given the results. To write either,
derive from the class and override what you need: the meter never calls an observer's other methods.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from math import nan
from typing import Any

from msgspec import Struct

from mfu_monitor.flops.count import Count
from mfu_monitor.flops.listening.generation import Generation
from mfu_monitor.schema.batch_sizes import BatchSizes
from mfu_monitor.schema.explanation import Explanation
from mfu_monitor.schema.records import STEADY, Drop, Header, Position, Row, RunWarning, StepRecord, Work
from mfu_monitor.schema.summary import Summary

Note = Header | BatchSizes | Explanation | RunWarning | Drop | Summary


class Batch(Struct, gc=False):
    """All that is recorded of a micro-batch while it runs. Nothing in it has waited for the device."""

    tokens: float
    samples: Any  # like `real_tokens` a number, or a host tensor that can be read once the span has ended
    real_tokens: Any = nan
    kind: str = STEADY
    is_listened: bool = False  # which slows the host
    span: Any = None  # its `timing.timeline.Span`, once it has ended
    count: Count | None = None
    work: Work = Work()  # the count's FLOPs and ideal times
    # What `core/late_work.py` adds to those two once the device has finished.
    late_count: Callable[[], Count] | None = None
    generations: Sequence[Generation] = ()  # in the batch, or since the one before
    generated_before_s: float = 0.0
    # The rest is for jobs of several ranks.
    token_scale: float = 1.0  # from this rank's tokens to its replica's
    position: Position = Position()
    failed: bool = False
    accumulating: bool | None = None  # what the loop said of a batch that failed


class Step(Struct, gc=False):
    """A step that the host has launched. The device may still be working on it."""

    number: int
    batches: list[Batch]
    is_warm_up: bool
    launched_at: float  # by `timing.clock.now`, or -inf for one that was only known to be a step much later


class Observer:
    """Each rank has its own. One that raises ends the monitoring with a warning, and training goes on."""

    # These run inside every step, so they must be quick and never wait for the device.

    def start_batch(self, batch: Batch) -> None:
        """The batch has arrived, and its work is about to begin."""

    def end_batch(self, batch: Batch) -> None:
        """Its work is launched and counted. An observer that slowed the batch changes its `kind`."""

    def abandon_batch(self, batch: Batch) -> None:
        """This is called in place of `end_batch`, if the batch raised an error or was skipped."""

    def end_step(self, step: Step) -> bool | None:
        """Return True after slow work of your own, to keep its time out of the next step."""

    def start_generation(self) -> None:
        """It begins in a batch or between two. A hand-written loop is only recognised after its first token."""

    def end_generation(self) -> None:
        """Generation is over, or has raised an error."""

    def interrupt(self) -> None:
        """Something other than training comes, or came, between two batches: validation, say."""

    # These run about twice a second, for the steps that the device has finished since.

    def finish_step(self, step: Step, record: StepRecord) -> None:
        """This rank's step, with its times. What you put in `record.gauges` is logged with it."""

    def see_rows(self, rows: Sequence[Row]) -> None:
        """Rank 0 is given the whole job's steps, as the sinks get them."""

    def summarise(self, summary: Summary) -> Summary:
        """Returns the summary with this observer's fields filled in. It may be called after `close`."""
        return summary

    def close(self) -> None:
        """The run is over, and this rank's steps have all been finished."""


class Sink:
    """Only rank 0's are called. One that raises costs a warning, and is called again the next time."""

    name: str  # for that warning, such as "the run log"

    def write(self, rows: Sequence[Row]) -> None:
        """A row for each step that has finished since the last call. All sinks share them: change none."""

    def note(self, note: Note) -> None:
        """The `Header` comes first and the `Summary` last. A `RunWarning` can come from any thread."""

    def interim(self, summary: Summary) -> None:
        """The figures so far, since the script is about to end its wandb run. The training may go on."""

    def flush(self) -> None:
        """No more rows will come. The `Summary` follows."""

    def close(self) -> None:
        """Nothing more will come."""


class Hooks:
    """For each method that runs once a batch or a step, those of the observers that override it."""

    def __init__(self, observers: Iterable[Observer]) -> None:
        self.observers = tuple(observers)
        self.start_batch = self._overriding("start_batch")
        self.end_batch = self._overriding("end_batch")
        self.end_step = self._overriding("end_step")
        self.finish_step = self._overriding("finish_step")

    def _overriding(self, name: str) -> tuple[Callable[..., Any], ...]:
        default = getattr(Observer, name)
        return tuple(
            getattr(each, name) for each in self.observers if getattr(type(each), name) is not default
        )
