"""The loop of `tune`: take the change that may gain most, try it on top of those kept so far, and go on.

Changes to the model come before compiling, which each of them would make necessary again. After a change is kept the
step is profiled anew, since another part may now be the largest.
"""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass, replace
from typing import NamedTuple

from mfu_monitor.flops.count import Count
from mfu_monitor.hardware.devices import identify, selected
from mfu_monitor.schema.recipe import GROUPS, Setting
from mfu_monitor.schema.tuning import (
    DIFFERS,
    KEPT,
    NEEDS_CONSENT,
    NO_GAIN,
    NOT_ALLOWED,
    NOT_TRIED,
    RECOMPILES,
    ChangeTrial,
    Figures,
    Request,
    Tuning,
    with_trial,
)
from mfu_monitor.text import clock_time, percent
from mfu_monitor.torch_compat.distributed import get_world_size
from mfu_monitor.torch_compat.dynamo import fresh_compiler_afterwards
from mfu_monitor.tuning import distributed
from mfu_monitor.tuning.tune import agreement, trial
from mfu_monitor.tuning.tune.changes.change import CHANGES, Change
from mfu_monitor.tuning.tune.changes.compiling import CompileLoss, Compiling
from mfu_monitor.tuning.tune.gain import MIN_GAIN
from mfu_monitor.tuning.tune.rig import RejectedError, Rig, Side
from mfu_monitor.tuning.tune.surveying import measure_shares, take_survey
from mfu_monitor.tuning.tune.target import Target

_SECOND_CHANCE = 1.25  # once the step is so much faster, a small gain may have become a clear one


@dataclass(frozen=True, kw_only=True)
class Host:
    """What differs between a step that is a function and one that is a script's."""

    # Gets the result so far, and the trial that begins now, as it is to be reported if it ends the process.
    report: Callable[[Tuning, ChangeTrial | None], None]
    # Puts the weights back, since one batch is soon learnt by heart.
    rewind: Callable[[], None] = lambda: None


class _Offer(NamedTuple):
    change: Change
    setting: Setting


def _notes_on(target: Target) -> Iterator[str]:
    if len(target.models) > 1:
        sizes = {name: sum(w.numel() for w in model.parameters()) for name, model in target.models.items()}
        yield " ".join(
            f"{name} is your {type(model).__name__} with {sizes[name]:,} parameters."
            for name, model in target.models.items()
        )
    if target.feeds and (examples := target.feeds.examples):
        yield (
            f"Batches vary in shape. Times are of a typical one, and memory is of the largest among {examples.among}. "
            "A still larger one needs more, and the first use of each shape may take longer."
        )


class Tuner:
    def __init__(self, rig: Rig, target: Target, request: Request, host: Host) -> None:
        self._rig = rig
        self._target = target
        self._request = request
        self._host = host
        self._changes = [kind(target) for name, kind in CHANGES.items() if GROUPS[name] not in request.skip]
        self._tried_at: dict[str, float] = {}  # the step's time, by change
        self._started = time.monotonic()

    def run(self, earlier: Tuning | None = None) -> Tuning:
        """`earlier` is how far another process got."""
        rig, target = self._rig, self._target
        self._started -= earlier.seconds if earlier else 0.0
        has_own = target.has_compiled_parts()
        with selected(target.device), fresh_compiler_afterwards(lifts_limit=has_own), ExitStack() as stack:
            stack.callback(rig.use, ())
            self._begin(earlier)
            while offer := self._next():
                self._add(self._try(*offer))
            rig.alone = nullcontext  # the gain that is stated includes what ranks exchange
            self._confirm()
        return self._report(None)

    def _begin(self, earlier: Tuning | None) -> None:
        rig, target = self._rig, self._target
        self._count = self._counted(())
        side = rig.warm_up(())
        if rig.find_examples():
            side, self._count = rig.warm_up(()), self._counted(())
        self._unchanged = self._current = self._timed(side)
        self._survey, calls = take_survey(rig, target, self._unchanged, self._count)
        self._replay = agreement.Replay([call for call in calls if call.module is not None], target)
        self._replay_with_loss = agreement.Replay(calls, target)
        before = Figures(**self._figures(self._unchanged, self._count))
        self._result = earlier or Tuning(
            model=target.identity(),
            device=str(identify(target.device)),
            devices=get_world_size(),
            tokens_per_device=self._survey.tokens or None,
            before=before,
            notes=tuple(_notes_on(target)),
        )
        if self._result.kept:
            self._move_to(self._timed(rig.warm_up([each.setting for each in self._result.kept])))
            self._count = self._counted(self._current.settings)

    def _counted(self, settings: tuple[Setting, ...]) -> Count | None:
        return self._rig.on_all_ranks(settings, lambda: self._rig.runner.count(self._rig.step).flops)[0]

    def _timed(self, side: Side) -> Side:
        return side._replace(step_s=self._rig.time(side))

    def _move_to(self, side: Side) -> None:
        self._survey.shares = measure_shares(self._rig, self._target, side)
        self._current = side

    def _figures(self, side: Side, count: Count | None) -> dict[str, float | None]:
        mfu = self._rig.runner.figures(count, side.step_s).get("perf/mfu")
        return {"step_time_s": side.step_s, "mfu": mfu, "peak_memory_gib": side.memory.peak_gib}

    def _left_s(self) -> float:
        return self._request.budget_s - max(distributed.from_all_ranks(time.monotonic() - self._started))

    def _report(self, beginning: ChangeTrial | None) -> Tuning:
        self._result = replace(self._result, seconds=time.monotonic() - self._started)
        self._host.report(self._result, beginning)
        return self._result

    def _is_open(self, change: Change) -> bool:
        """Whether it is still to be tried."""
        ended = {each.setting.change: each.status for each in self._result.trials}
        if any(ended.get(name) in (RECOMPILES, DIFFERS) for name in change.replaces):
            return False
        if isinstance(change, Compiling) and change.reach(self._survey.shares) < change.least_reach:
            return False
        if change.name not in ended:
            return True
        is_faster_now = self._tried_at.get(change.name, 0.0) > _SECOND_CHANCE * self._current.step_s
        is_cheap = not change.alters_model or (
            not isinstance(change, Compiling) and "compile" not in self._result.changes
        )
        return ended[change.name] == NO_GAIN and is_faster_now and is_cheap

    def _next(self) -> _Offer | None:
        def rank(change: Change) -> tuple[int, float]:
            if isinstance(change, Compiling):
                return 1 + self._changes.index(change), 0.0
            return 0, -change.reach(self._survey.shares)

        def offers() -> dict[str, Setting]:
            changes = sorted(filter(self._is_open, self._changes), key=rank)
            return {change.name: setting for change in changes if (setting := change.offer(self._survey))}

        first, *others = self._rig.on_all_ranks(self._current.settings, offers)
        name = next((name for name in first if all(name in each for each in others)), None)
        return _Offer(CHANGES[name](self._target), first[name]) if name else None

    def _obstacle(self, change: Change, setting: Setting) -> str | None:
        if reasons := list(filter(None, distributed.from_all_ranks(change.obstacle(self._survey)))):
            return reasons[0]
        needed_s = self._rig.comparing_s(self._current.step_s)
        needed_s += change.cost_s(setting) if isinstance(change, Compiling) else 0.0
        if needed_s > self._left_s():
            return f"it needs about {clock_time(max(needed_s, 1))}, which the budget no longer had."
        return None

    def _try(self, change: Change, setting: Setting) -> ChangeTrial:
        blank = ChangeTrial(name=GROUPS[change.name], title=change.title, status=NOT_TRIED, setting=setting)
        self._tried_at[change.name] = self._current.step_s
        if obstacle := self._obstacle(change, setting):
            return replace(blank, detail=obstacle)
        self._report(blank)
        try:
            with self._rig.trial_of(setting):
                return self._measure(change, blank)
        except RejectedError as error:
            return replace(blank, status=error.status, detail=error.detail)

    def _measure(self, change: Change, blank: ChangeTrial) -> ChangeTrial:
        rig, base, setting, title = self._rig, self._current, blank.setting, blank.title
        if setting.out_of:
            setting = trial.most_that_fits(rig, self._replay, base, setting)
            title += f" ({setting.amount} of {setting.out_of} off)"
        settings = (*(each for each in base.settings if each.change not in change.replaces), setting)
        remark = ""
        if change.alters_model:
            rig.use(())
            self._host.rewind()
            replay = self._replay_with_loss if isinstance(change, CompileLoss) else self._replay
            is_compiled = self._survey.is_compiled or any(GROUPS[s.change] == "compile" for s in settings)
            with nullcontext() if is_compiled else agreement.without_dropout():  # or it would compile again
                remark = trial.check_agreement(rig, replay, base, settings, self._precision(settings))
        side = rig.warm_up(settings)
        trial.check_memory(base, side)
        rounds = rig.compare(base, side, lambda: self._left_s() > 0)
        side = side._replace(step_s=statistics.median(rounds.with_change))
        if not base.settings:  # rounds tell more than the first turn did
            self._current = self._unchanged = base._replace(step_s=statistics.median(rounds.without))
            self._result = replace(
                self._result, before=Figures(**self._figures(self._unchanged, self._count))
            )
        needs_consent = change.name in NEEDS_CONSENT
        count = self._counted(settings) if needs_consent else self._count  # which has another peak
        status = KEPT if rounds.is_clear_gain else NO_GAIN
        if status == NO_GAIN and rounds.speedup >= MIN_GAIN:
            remark = "its gain was within the noise of this machine."
        elif status == KEPT and needs_consent and change.name not in self._request.allow:
            status = NOT_ALLOWED
        compile_s = rig.compile_s
        if status == KEPT:
            self._move_to(side)
            self._count = count
        return replace(
            blank,
            **self._figures(side, count),  # type: ignore[arg-type]
            title=title,
            status=status,
            setting=setting,
            detail=remark,
            line=change.line(setting),
            speedup=rounds.speedup,
            saved_s=side.step_s * (rounds.speedup - 1),
            compile_s=compile_s,
        )

    def _precision(self, settings: tuple[Setting, ...]) -> agreement.Precision:
        used = {*self._survey.precisions, *(each.change for each in settings if each.change in NEEDS_CONSENT)}
        return agreement.FULL if used <= {"fp32", "fp64"} else agreement.REDUCED

    def _add(self, new: ChangeTrial) -> None:
        result = with_trial(self._result, new)
        kept = [
            each for each in result.trials if each.status == KEPT and each.setting in self._current.settings
        ]
        speedup = result.speedup * (new.speedup or 1.0) if new.status == KEPT else result.speedup
        self._result = replace(result, kept=kept, speedup=speedup)
        self._report(None)
        self._rig.use(self._current.settings)
        self._rig.feeds.drop_unused()

    def _confirm(self) -> None:
        """Times all the changes together against none, since a product of gains also multiplies their errors."""
        result, settings = self._result, self._current.settings
        if any(CHANGES[each.change].alters_model for each in settings):
            loss, gradients = map(percent, self._precision(settings).tolerance)
            note = (
                f"On one batch, each change kept the loss within {loss} and the gradients within {gradients}"
            )
            has_remarks = any(each.detail for each in result.kept)
            result = replace(
                result, notes=(*result.notes, f"{note}{', unless noted' if has_remarks else ''}.")
            )
        fewest = 2 if get_world_size() == 1 else 1  # trials may have left out what ranks exchange
        is_needed = sum(each.status == KEPT for each in result.trials) >= fewest
        if is_needed and self._left_s() > self._rig.comparing_s(self._unchanged.step_s):
            rounds = self._rig.compare(self._unchanged, self._current, lambda: self._left_s() > 0)
            result = replace(result, speedup=rounds.speedup)
            if rounds.speedup < MIN_GAIN:
                note = "Timed again all together, the changes gained too little, so none is kept."
                trials = [
                    replace(each, status=NO_GAIN) if each.status == KEPT else each for each in result.trials
                ]
                result = replace(
                    result, trials=trials, kept=[], speedup=1.0, notes=(*self._result.notes, note)
                )
        self._result = result
