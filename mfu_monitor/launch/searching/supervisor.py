"""Starts a script for a search, and starts it again if a trial has ended it."""

from __future__ import annotations

import os
import re
import signal
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from mfu_monitor.launch.command import end_with, run_command
from mfu_monitor.launch.outcome import how_it_ended, why_no_step
from mfu_monitor.launch.plan import Fact, Plan
from mfu_monitor.launch.searching.journal import EARLIER, Journal
from mfu_monitor.launch.stopping import wait_for_the_rest
from mfu_monitor.safety import out_of_memory
from mfu_monitor.schema import batch_sizes, tuning
from mfu_monitor.text import printable

_MOST_STARTS = 6
_OUT_OF_MEMORY = re.compile(
    f"out ?of ?memory|MemoryError|allocate memory|Killed|{out_of_memory.MESSAGES.pattern}", re.IGNORECASE
)
_INTERRUPTS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


def search_script(command: Sequence[str], kind: str, arguments: dict[str, Any]) -> tuple[Journal, str | None]:
    """Returns the journal. Unless that is done, the script has ended first, and the text says how."""
    journal = Journal()
    for starts in range(1, _MOST_STARTS + 1):
        with tempfile.TemporaryDirectory(prefix="mfu-monitor-", ignore_cleanup_errors=True) as folder:
            plan = Plan(folder, "", {}, launcher=os.getpid(), search=(kind, arguments))
            plan.save()
            journal.save(plan, EARLIER)
            journal.save(plan)
            status = wait_for_the_rest(plan, run_command(command, plan))
            journal, facts = Journal.load(plan), plan.facts()
        if journal.is_done:
            return journal, None
        error = facts.get(Fact.ERROR, [f"it {_ending(status)}"])[0]
        if -status in _INTERRUPTS or status - 128 in _INTERRUPTS or error.startswith("KeyboardInterrupt"):
            if journal.tuning and journal.tuning.trials:
                print(
                    f"\n{journal.tuning}\n\nIt was interrupted, so no recipe was saved.",
                    file=sys.stderr,
                    flush=True,
                )
            end_with(-signal.SIGINT if error.startswith("KeyboardInterrupt") else status)
        if Fact.REFUSED in facts:
            raise ValueError(facts[Fact.REFUSED][0])
        if status and journal.is_past_epoch and not _OUT_OF_MEMORY.search(error) and starts < _MOST_STARTS:
            journal = replace(
                journal, is_past_epoch=False, ends_epochs=True, change_on_trial=None, size_on_trial=None
            )
            _say(
                f"the script failed in an epoch that was made longer ({error}). Starting it again, with its own epochs."
            )
            continue
        if not (journal.tuning or journal.sizes or journal.size_on_trial):
            if Fact.STEP in facts:
                raise ValueError(
                    f"the script {_ending(status)} before its step was measured. It needs about 20."
                )
            raise ValueError(why_no_step(facts, status))
        if not status or Fact.STOPPED in facts or not _blame_trial(journal, error) or starts == _MOST_STARTS:
            break
        _say(f"a trial ended the script ({error}). Starting it again.")
    return journal, _ending(status)


def _say(text: str) -> None:
    print(printable(f"mfu-monitor: {text}"), file=sys.stderr)


def _ending(status: int) -> str:
    return how_it_ended(status) if status else "ran out of steps"


def _blame_trial(journal: Journal, error: str) -> bool:
    """Notes how the trial that was running has ended. Returns whether there was one."""
    is_memory = bool(_OUT_OF_MEMORY.search(error))
    if journal.tuning and (trial := journal.change_on_trial):
        status = tuning.OUT_OF_MEMORY if is_memory else tuning.FAILED
        journal.tuning = tuning.with_trial(journal.tuning, replace(trial, status=status, detail=error))
    elif size := journal.size_on_trial:
        if not is_memory:
            raise ValueError(
                f"the script failed at a batch size of {size} ({error}). It must take the size from each batch, "
                "and --min-size and --max-size limit the sizes."
            )
        journal.sizes.append(batch_sizes.Trial(batch_size=size, status=batch_sizes.OUT_OF_MEMORY))
    else:
        return False
    journal.change_on_trial = journal.size_on_trial = None
    return True
