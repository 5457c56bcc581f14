"""How far a search in a script has come. All ranks write the same, and the launcher reads it."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import msgspec

from mfu_monitor.launch.plan import Plan
from mfu_monitor.safety.atomic import write_atomically
from mfu_monitor.schema.batch_sizes import Trial
from mfu_monitor.schema.tuning import ChangeTrial, Tuning

TUNE, BATCH_SIZE = "tune", "batch-size"
LATEST = "journal"
EARLIER = "earlier"  # what the script starts from. Only the launcher writes it


@dataclass(kw_only=True)
class Journal:
    is_done: bool = False
    # A plain loop's epoch goes on for as long as the search does, unless that has broken the script once.
    is_past_epoch: bool = False
    ends_epochs: bool = False
    # Of `tune`.
    tuning: Tuning | None = None
    change_on_trial: ChangeTrial | None = None
    # Of the batch-size search.
    sizes: list[Trial] = field(default_factory=list)  # in the order of their trials
    size_on_trial: int | None = None
    text: str = ""
    figures: dict[str, Any] = field(default_factory=dict)

    def save(self, plan: Plan, name: str = LATEST) -> None:
        write_atomically(Path(plan.folder, name), msgspec.json.encode(self))

    @classmethod
    def load(cls, plan: Plan, name: str = LATEST) -> Journal:
        path = Path(plan.folder, name)
        return msgspec.json.decode(path.read_bytes(), type=cls) if path.exists() else cls()
