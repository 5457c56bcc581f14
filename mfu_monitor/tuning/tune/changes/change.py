"""What a change is: derive from `Change`, and it is registered under its `name`."""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import ExitStack
from typing import Any, ClassVar

from mfu_monitor.schema.recipe import Setting
from mfu_monitor.tuning.tune.survey import Shares, Survey
from mfu_monitor.tuning.tune.target import Target

CHANGES: dict[str, type[Change]] = {}


class Change:
    name: ClassVar[str]
    title: ClassVar[str]
    alters_model: ClassVar[bool] = True  # so it comes before compiling, and its results are checked
    replaces: ClassVar[tuple[str, ...]] = ()

    def __init_subclass__(cls) -> None:
        if "name" in vars(cls):
            CHANGES[cls.name] = cls

    def __init__(self, target: Target) -> None:
        self.target = target

    def offer(self, survey: Survey) -> Setting | None:
        """The setting to try, or None where the change does not apply. One with `out_of` may be tried with less."""
        raise NotImplementedError

    def reach(self, shares: Shares) -> float:
        """The share of the step that it may shorten. The largest is tried first."""
        raise NotImplementedError

    def obstacle(self, survey: Survey) -> str | None:
        """Why it cannot be tried here, though it applies."""
        return None

    def apply(self, setting: Setting, undo: ExitStack) -> None:
        """Makes the change, and leaves in `undo` how to take it back."""
        raise NotImplementedError

    def line(self, setting: Setting) -> str:
        """What a user would write."""
        raise NotImplementedError

    def setting(self, *, amount: int = 0, out_of: int = 0, places: Iterable[str] = ()) -> Setting:
        return Setting(change=self.name, amount=amount, out_of=out_of, places=tuple(places))


def apply_all(settings: Iterable[Setting], target: Target) -> ExitStack:
    """Makes all of the changes, or none. Closing the result takes them back."""
    with ExitStack() as undo:
        for setting in settings:
            CHANGES[setting.change](target).apply(setting, undo)
        return undo.pop_all()


def assign(undo: ExitStack, owner: Any, name: str, value: Any) -> None:
    undo.callback(setattr, owner, name, getattr(owner, name))
    setattr(owner, name, value)


def as_code(path: str) -> str:
    """A module's path as an expression, such as `model.layers[0]`."""
    return "".join(f"[{part}]" if part.isdigit() else f".{part}" for part in path.split("."))[1:]


def outermost(paths: Iterable[str]) -> list[str]:
    paths = list(paths)
    return [path for path in paths if not any(path.startswith(f"{other}.") for other in paths)]
