"""What the launcher asks of the processes below it, and what they tell it. Both are files in a temporary folder."""

from __future__ import annotations

import ast
import contextlib
import os
import time
from enum import Enum
from typing import Any, NamedTuple

VARIABLE = "MFU_MONITOR_RUN"  # which names that folder


class Fact(str, Enum):
    """How far a process has come. If there is no run log in the end, the furthest tells why."""

    NO_PACKAGE = "no package"  # written by sitecustomize.py
    PYTHON = "python"
    TORCH = "torch"
    OPTIMIZER = "optimizer"
    MODEL = "model"
    BACKWARD = "backward"
    TRAINER = "trainer"
    OWN_MONITOR = "own monitor"
    FAILED = "failed"
    STEP = "step"
    RUN = "run"  # with the path of the log that it goes to
    APPLIED = "applied"  # with the recipe's changes
    REFUSED = "refused"  # with the reason why a recipe or a search does not suit the script
    ERROR = "error"  # that ended a script under a search
    STOPPED = "stopped"
    ENDING = "ending"  # with the number of a process that will end because of that


class Plan(NamedTuple):
    folder: str
    run_log: str
    options: dict[str, Any]  # the other fields of `Options`
    steps: int | None = None  # after which the script is ended
    launcher: int | None = None  # its process
    recipe: str | None = None  # as JSON
    search: tuple[str, dict[str, Any]] | None = None  # its kind and arguments. Then nothing is monitored

    def save(self) -> None:
        with open(os.path.join(self.folder, "plan"), "x", encoding="ascii") as file:
            file.write(ascii(tuple(self)))

    @classmethod
    def load(cls, folder: str) -> Plan:
        with open(os.path.join(folder, "plan"), encoding="ascii") as file:
            return cls(*ast.literal_eval(file.read()))

    def tell(self, fact: Fact, detail: str = "") -> None:
        # A process may outlive the launcher, and with it the folder.
        with contextlib.suppress(OSError), open(self._notes, "a", encoding="ascii") as notes:
            notes.write(f"{fact.value} {detail!a}\n")

    def facts(self) -> dict[Fact, list[str]]:
        """Returns the details of each fact that was told, in their order."""
        with open(self._notes, "a+", encoding="ascii") as notes:
            notes.seek(0)
            lines = notes.read().split("\n")[:-1]
        told = {f: [line[len(f.value) :] for line in lines if line.startswith(f"{f.value} ")] for f in Fact}
        return {fact: list(map(ast.literal_eval, details)) for fact, details in told.items() if details}

    @property
    def _notes(self) -> str:
        return os.path.join(self.folder, "notes")


def new_run_log() -> str:
    """Jobs that start in the same second differ by their process."""
    folder = f"{time.strftime('%Y-%m-%d_%H-%M-%S')}_{os.getpid()}"
    return os.path.abspath(os.path.join("mfu_runs", folder, "mfu_run.jsonl"))
