"""`Monitor`: the meter for a training loop of your own."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import nn

from mfu_monitor.core.meter import Meter
from mfu_monitor.core.session import Session
from mfu_monitor.core.totals import Totals
from mfu_monitor.core.updates import Updates
from mfu_monitor.options import Options, Parallelism, PerBatch, RunLog, check_choice, check_positive
from mfu_monitor.safety.warn_once import WarnOnce
from mfu_monitor.schema.records import CHECKPOINT, OTHER, STARTUP, VALIDATION
from mfu_monitor.schema.run_log import FILE_NAME
from mfu_monitor.schema.summary import Summary
from mfu_monitor.sinks.wandb.sink import WandbSink
from mfu_monitor.timing.clock import now
from mfu_monitor.torch_compat.distributed import on_join, rank_and_world_size
from mfu_monitor.torch_compat.patching import Patches, weakly

MAX_ACCUMULATION = 1024


class Monitor:
    """Measures tokens/s, MFU and MAMFU in any training loop.

        with Monitor(model) as monitor:
            for batch in loader:
                with monitor.step(batch):
                    ...  # forward, backward, optimizer
        print(monitor.summary())

    Args:
        model: The model that is trained. Its parameters tell which device to follow.
        log: Called as `log(metrics, step)` for each logged step, possibly a little late.
        total_steps: The run's length in optimizer steps, for the time that is left.
        run_log: Path of the JSON Lines record. A plain loop has no log folder, so by default there is none.

    The other arguments are those of `MFUCallback`.
    """

    def __init__(
        self,
        model: nn.Module,
        *,
        flops_per_batch: PerBatch | None = None,
        tokens_per_batch: PerBatch | None = None,
        estimator: str = "auto",
        attention: str = "full",
        peak_tflops: float | None = None,
        mamf_tflops: float | None = None,
        log_every_n_steps: int = 1,
        run_log: RunLog = None,
        nvtx: bool = False,
        explain: bool = False,
        dashboard: bool | str = False,
        parallelism: Parallelism = None,
        log: Callable[[dict[str, float], int], object] | None = None,
        total_steps: int | None = None,
    ) -> None:
        if not isinstance(model, nn.Module):
            raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")
        if log is not None and not callable(log):
            raise TypeError(f"log must be a function of (metrics, step), not {log!r}")
        if total_steps is not None:
            check_positive("total_steps", total_steps, whole=True)
        self._options = Options(
            flops_per_batch=flops_per_batch,
            tokens_per_batch=tokens_per_batch,
            estimator=estimator,
            attention=attention,
            peak_tflops=peak_tflops,
            mamf_tflops=mamf_tflops,
            log_every_n_steps=log_every_n_steps,
            run_log=run_log,
            nvtx=nvtx,
            explain=explain,
            dashboard=dashboard,
            parallelism=parallelism,
        )
        self._model, self._log, self._total_steps = model, log, total_steps
        self._totals, self._started = Totals(), now()
        self._session = Session()
        self._updates: Updates | None = None
        self._rank = 0
        self._undo = ExitStack()
        self._latest: dict[str, float] = {}
        self._guessed = False  # whether the batches that wait for a step's end were taken for accumulation
        self._failed = False  # whether the last of them raised an error
        self._in_step = self._stepped = self._closed = self._opened_by_pause = False

    def _build(self, warn_once: WarnOnce) -> Meter:
        tensor = next(itertools.chain(self._model.parameters(), self._model.buffers()), None)
        run_log = self._options.run_log
        self._updates = Updates(self._model)
        self._undo.callback(self._updates.close)
        self._rank, ranks = rank_and_world_size()  # kept, as the state may outlive the process group
        if ranks > 1:
            on_join(self._undo.enter_context(Patches()), weakly(self._join))
        return Meter(
            self._model,
            torch.device("cpu") if tensor is None else tensor.device,
            self._options,
            warn_once,
            sinks={"wandb": WandbSink(self._options, warn_once), "the log function": self._publish},
            run_log=self._options.run_log_path(Path(FILE_NAME) if run_log is True else None),
            totals=self._totals,
            total_steps=self._total_steps,
            started=self._started,
        )

    def _publish(self, metrics: dict[str, float], step: int) -> None:
        self._latest = metrics
        if self._log:
            self._log(metrics.copy(), step)

    def _settle(self, meter: Meter) -> None:
        """Ends a step whose optimizer ran after its last block, or in one that then raised an error."""
        if self._in_step or not self._updates:
            return
        # After an error there may be no gradients although the step goes on.
        if self._updates.seen() if self._failed else self._guessed and self._updates.happened():
            self._guessed = self._failed = False
            meter.end_step()

    def _join(self, everyone: bool) -> None:
        with self._session as meter:
            if meter and not self._in_step:
                self._settle(meter)
                never_updates = self._guessed and not (self._updates and self._updates.ever)
                if never_updates or not everyone:  # leftover micro-batches go with the others' next step
                    meter.end_step(batch_by_batch=never_updates)
                meter.join(everyone=everyone)

    def _open(self) -> None:
        if self._closed:
            raise RuntimeError("this Monitor is closed: make a new one for a new run")
        if not self._session.opened:
            self._session.open(self._build)

    def __enter__(self) -> Monitor:
        self._open()
        if self._opened_by_pause:  # on this rank only, perhaps, while the others open here
            self._opened_by_pause = False
            with self._session as meter:
                if meter:
                    meter.opens_here()
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is not None:
            self._session.close()  # micro-batches that never reached their update are no step
        self.close()

    @contextmanager
    def step(self, batch: Any = None, *, accumulating: bool | None = None) -> Iterator[None]:
        """Wraps the work on one batch.

        With gradient accumulation, wrap each micro-batch. Those that end without an optimizer step are
        joined to the one that has it; `accumulating` says so outright.
        """
        if self._in_step:
            raise RuntimeError("monitor.step() blocks cannot be nested")
        self.__enter__()
        try:
            with self._session as meter:
                if meter and self._updates:
                    self._settle(meter)
                    self._in_step, self._failed = True, False
                    self._updates.start_batch()
                    meter.start_batch(batch)
            self._in_step = self._stepped = True
            yield
            with self._session as meter:
                if meter and self._updates:
                    self._end_batch(meter, self._updates, accumulating)
        except BaseException:  # also a signal handler's, from our own lines
            with self._session as meter:
                if meter:
                    meter.fail_batch(accumulating)
                    self._failed = True
            raise
        finally:
            self._in_step = False

    def _end_batch(self, meter: Meter, updates: Updates, accumulating: bool | None) -> None:
        meter.end_batch()
        self._guessed = not updates.happened(after_batch=True) and accumulating is None
        if not (accumulating or self._guessed):
            meter.end_step()
        elif self._guessed and meter.batches_in_step > MAX_ACCUMULATION and not updates.ever:
            meter.end_step(batch_by_batch=True)

    @contextmanager
    def paused(self, cause: str = OTHER) -> Iterator[None]:
        """Keeps time out of the steps, and books it as "validation", "checkpoint" or "other"."""
        check_choice("cause", cause, (VALIDATION, CHECKPOINT, OTHER))
        self._opened_by_pause |= not self._session.opened
        self._open()
        with self._session as meter:
            if meter:
                self._settle(meter)
                meter.pause(cause)
        try:
            yield
        finally:
            with self._session as meter:
                if meter:
                    meter.resume()

    @property
    def metrics(self) -> dict[str, float]:
        """The latest logged `perf/` values. They can be up to half a second behind the loop."""
        return self._latest

    def summary(self) -> Summary:
        """The steady-state figures so far. Before the end, this waits for the device."""
        return self._session.summary()

    def state_dict(self) -> dict[str, float | None]:
        """The totals and the step count, for a checkpoint. Only rank 0 has them. This waits for the device."""
        totals = self._totals
        with self._session as meter:
            if meter:
                self._settle(meter)
                totals = meter.totals()
        return totals.state(self._rank or rank_and_world_size()[0])

    def load_state_dict(self, state: Mapping[str, float | None]) -> None:
        """Go on from a checkpoint's totals and step count. Call it before the first step."""
        if self._stepped:
            raise RuntimeError("load_state_dict must be called before the first step")
        self._totals.load(state, rank_and_world_size()[0])
        with self._session as meter:
            if meter:
                meter.skip_gap(STARTUP)  # reading a checkpoint is no wait for data

    def close(self) -> None:
        """Log what is still on its way, and end the run log. Leaving the `with` block does this."""
        self._closed = True
        with self._session as meter:
            if meter and self._updates:
                self._updates.seen()
                # A loop that never updates its weights is not accumulating: each batch was a step.
                meter.end_step(batch_by_batch=self._guessed and not self._updates.ever)
        self._session.close()
        self._undo.close()
