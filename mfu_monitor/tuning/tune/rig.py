"""Switches a live training between sets of changes, and times its step.

Whatever a rank measures is shared before anything is decided, so all ranks take the same path.
"""

from __future__ import annotations

import math
import statistics
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any, NamedTuple, TypeVar

from mfu_monitor.hardware.devices import release_cached_memory
from mfu_monitor.hardware.memory import is_out_of_memory
from mfu_monitor.safety.interrupts import ours
from mfu_monitor.safety.warn_once import describe
from mfu_monitor.schema.recipe import Setting
from mfu_monitor.schema.tuning import FAILED, OUT_OF_MEMORY, RECOMPILES
from mfu_monitor.torch_compat.dynamo import around_compiling
from mfu_monitor.torch_compat.internals import graphs_compiled
from mfu_monitor.torch_compat.patching import Patches
from mfu_monitor.tuning import distributed
from mfu_monitor.tuning.runner import MOST_COMPILING_STEPS, Memory, Runner, Step
from mfu_monitor.tuning.tune.changes.change import apply_all
from mfu_monitor.tuning.tune.gain import FEWEST_ROUNDS, Rounds
from mfu_monitor.tuning.tune.target import Target

T = TypeVar("T")
Settings = tuple[Setting, ...]

_TURN_S = 0.25  # for which one side of a round is timed
_LONG_STEP_S = 1.0  # beside which the start from an empty queue does not show
_MOST_TIMES_COMPILING = 5  # in one trial. Changing shapes need two or three
_CALM_STEPS = 3  # in a row that compile nothing, where shapes change


class RejectedError(Exception):
    """A change cannot stay. It is raised on all ranks."""

    def __init__(self, status: str, detail: str) -> None:
        super().__init__(status, detail)
        self.status, self.detail = status, detail


class _Failure(NamedTuple):
    status: str | None  # None for an error of the user's, which is no fault of the change
    detail: str


class Side(NamedTuple):
    """A set of changes that has been warmed up."""

    settings: Settings
    step_s: float
    memory: Memory


class Rig:
    """`alone` is entered around all that a rank does between two exchanges. A turn has at most `most_steps`."""

    def __init__(self, step: Step, target: Target, *, most_steps: int) -> None:
        self.runner = Runner(target.roots, target.device)
        self.alone: Callable[[], AbstractContextManager[object]] = nullcontext
        self.compile_s = 0.0  # in this trial
        self.batches_vary = False  # in shape, on any rank
        self._users_step = step
        assert target.feeds
        self._target, self.feeds = target, target.feeds
        self._most_steps = most_steps
        self._settings: Settings = ()
        self._undo = ExitStack()
        self._on_trial: Setting | None = None
        self._compilations: Counter[Any] = Counter()  # in this trial, by function
        self._compiling_steps = 0

    def step(self) -> None:
        self._users_step()
        self.feeds.end_step()

    def use(self, settings: Sequence[Setting]) -> None:
        if (settings := tuple(settings)) != self._settings:
            self._settings = ()
            self._undo.close()
            self._undo = apply_all(settings, self._target)
            self._settings = settings

    @contextmanager
    def trial_of(self, setting: Setting) -> Iterator[None]:
        """An error while this change is made is its fault. Any other is the user's, and is raised as it is."""

        def count(original: Any, code: Any, /, *args: Any, **kwargs: Any) -> Any:
            self._compilations[code] += 1
            return original(code, *args, **kwargs)

        self._on_trial, self.compile_s, self._compiling_steps = setting, 0.0, 0
        self._compilations.clear()
        try:
            with Patches() as patches:
                around_compiling(patches, count)
                yield
        finally:
            self._on_trial = None

    def on_all_ranks(self, settings: Sequence[Setting], action: Callable[[], T]) -> list[T]:
        """Runs `action` under these changes, and returns each rank's result."""
        on_trial = self._on_trial is not None and any(s.change == self._on_trial.change for s in settings)
        result: Any = None
        failure = None
        graphs, start = graphs_compiled(), time.perf_counter()
        try:
            self.use(settings)
            with self.alone():
                result = action()
        except RejectedError as error:
            failure = _Failure(error.status, error.detail)
        except ours() as error:
            if not on_trial:
                # The others wait for this rank's word.
                distributed.from_all_ranks((None, _Failure(None, describe(error))))
                raise
            failure = _Failure(OUT_OF_MEMORY if is_out_of_memory(error) else FAILED, describe(error))
        if on_trial and graphs != graphs_compiled():
            self.compile_s += time.perf_counter() - start
            self._compiling_steps += 1
        if on_trial:
            failure = failure or self._too_many_compilations()
        results, failures = zip(*distributed.from_all_ranks((result, failure)), strict=True)
        for rank, told in enumerate(failures):
            if told and told.status is None:
                raise RuntimeError(f"tuning failed on rank {rank} ({told.detail})")
        if first := next(filter(None, failures), None):
            self._clean_up()
            raise RejectedError(first.status, first.detail)
        return list(results)

    def _too_many_compilations(self) -> _Failure | None:
        times = max(self._compilations.values(), default=0)
        if times > MOST_COMPILING_STEPS or self._compiling_steps > _MOST_TIMES_COMPILING:
            detail = f"one function was compiled {times} times. TORCH_LOGS=recompiles shows why."
            return _Failure(RECOMPILES, detail)
        return None

    def _clean_up(self) -> None:
        for weight in self._target.weights():
            if weight.grad is not None:  # of half a backward pass. A script may still read it
                weight.grad.zero_()
        self.runner.release_memory()

    def find_examples(self) -> bool:
        """Whether batches vary in shape on any rank. From then on a step gets a typical one."""
        self.batches_vary = any(self.on_all_ranks((), self.feeds.find_examples))
        return self.batches_vary

    def warm_up(self, settings: Sequence[Setting]) -> Side:
        """Runs steps until they compile nothing, and reads the memory of the next."""

        def compiles() -> bool:
            release_cached_memory(self._target.device)
            return self.runner.time(self.step, 1) is None

        def measured() -> tuple[float, Memory]:
            with self.runner.memory() as memory:
                seconds = self.runner.wall_time(self.step)
            return seconds, memory

        def settle(calm_steps: int) -> None:
            calm = 0
            for _ in range(MOST_COMPILING_STEPS):
                calm = 0 if any(self.on_all_ranks(settings, compiles)) else calm + 1
                if calm == calm_steps:
                    break

        try:
            if self.batches_vary:
                self.feeds.giving = "fetched"  # so that what is compiled is as general as in the run
                settle(_CALM_STEPS)
                self.feeds.giving = "largest"
            settle(1)  # which also uses up a batch that the trainer has read ahead
            seconds, memories = zip(*self.on_all_ranks(settings, measured), strict=True)
        finally:
            self.feeds.giving = "typical"
        if self.batches_vary:
            settle(1)
        return Side(tuple(settings), max(seconds), max(memories, key=lambda memory: memory.fraction or 0))

    def _steps_in_turn(self, step_s: float) -> int:
        return min(math.ceil(_TURN_S / step_s), self._most_steps)

    def comparing_s(self, step_s: float) -> float:
        """About how long a comparison takes at the least."""
        untimed = 1 if step_s < _LONG_STEP_S else 0  # the step that fills the queue
        return 2 * FEWEST_ROUNDS * (self._steps_in_turn(step_s) + untimed) * step_s

    def time(self, side: Side) -> float:
        """Times one turn, and returns the slowest rank's mean step."""

        def turn() -> tuple[float, bool]:
            graphs = graphs_compiled()
            floor_s = self.feeds.floor_s()
            if side.step_s < _LONG_STEP_S:
                self.step()
            seconds = self.runner.time(self.step, self._steps_in_turn(side.step_s))
            return max(statistics.fmean(seconds or [0.0]), floor_s), graphs != graphs_compiled()

        for _ in range(MOST_COMPILING_STEPS):
            seconds, compiled = zip(*self.on_all_ranks(side.settings, turn), strict=True)
            if not any(compiled):
                return max(seconds)
        raise ValueError(
            "the step keeps recompiling as it is, so it cannot be timed. TORCH_LOGS=recompiles shows why."
        )

    def compare(self, without: Side, with_change: Side, has_time: Callable[[], bool]) -> Rounds:
        rounds = Rounds()
        while not rounds.is_settled and (len(rounds.without) < FEWEST_ROUNDS or has_time()):
            if len(rounds.without) % 2:  # each goes first in turn
                rounds.add(self.time(without), self.time(with_change))
            else:
                with_change_s = self.time(with_change)
                rounds.add(self.time(without), with_change_s)
        return rounds
