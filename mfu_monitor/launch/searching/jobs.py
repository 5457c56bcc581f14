"""`tune` and the batch-size search, on the steps of a script. Each keeps the journal up to date."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import nn
from torch.optim import Optimizer

from mfu_monitor.launch.plan import Plan
from mfu_monitor.launch.searching.journal import EARLIER, TUNE, Journal
from mfu_monitor.schema.tuning import ChangeTrial, Request, Tuning
from mfu_monitor.torch_compat.distributed import get_rank
from mfu_monitor.tuning.feeds import Feeds
from mfu_monitor.tuning.tune.rig import Rig
from mfu_monitor.tuning.tune.showing import showing_progress
from mfu_monitor.tuning.tune.target import Target
from mfu_monitor.tuning.tune.tuner import Host, Tuner

_MOST_STEPS = 8  # in one turn, since a script may have few to give


class Script(NamedTuple):
    run_step: Callable[[], None]
    roots: list[nn.Module]
    optimizers: list[Optimizer]
    trainer: Any


def run(plan: Plan, script: Script) -> None:
    assert plan.search
    kind, arguments = plan.search
    journal = Journal.load(plan, EARLIER)

    def ends_epoch() -> bool:
        if not (journal.ends_epochs or journal.is_past_epoch):
            journal.is_past_epoch = True
            journal.save(plan)
        return journal.ends_epochs

    with Feeds().serving() as feeds:
        if script.trainer is None:
            feeds.ends_epoch = ends_epoch
        target = Target(script.roots, script.optimizers, feeds)
        target.refuse_unsafe()
        if kind == TUNE:
            _tune(plan, script, target, journal, Request(**arguments))
        else:
            from mfu_monitor.launch.searching.batch_size import search_batch_size

            search_batch_size(plan, script.run_step, script.trainer, target, journal, arguments)
        journal.is_done = True
        journal.save(plan)


def _tune(plan: Plan, script: Script, target: Target, journal: Journal, request: Request) -> None:
    def report(tuning: Tuning, beginning: ChangeTrial | None) -> None:
        journal.tuning, journal.change_on_trial = tuning, beginning
        journal.save(plan)
        show(tuning, beginning)

    # The script may draw a bar of its own.
    with showing_progress(request, enabled=get_rank() == 0, as_lines=True) as show:
        rig = Rig(script.run_step, target, most_steps=_MOST_STEPS)
        Tuner(rig, target, request, Host(report=report)).run(journal.tuning)
