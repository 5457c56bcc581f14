"""One monitored run. Whatever fails inside it costs one warning, and training goes on."""

from __future__ import annotations

from collections.abc import Callable
from types import TracebackType

from mfu_monitor.core.meter import Meter
from mfu_monitor.safety.interrupts import ignored, is_users
from mfu_monitor.safety.warn_once import WarnOnce, describe
from mfu_monitor.schema.summary import Summary
from mfu_monitor.torch_compat.distributed import get_rank


class Session:
    """Use the meter as `with session as meter: if meter: ...`. It is None before `open` and after the end.

    The hooks of every step save those two calls, and write `except ours() as error: session.fail(error)`.
    """

    def __init__(self) -> None:
        self.warn_once = WarnOnce(quiet=get_rank() != 0)
        self.meter: Meter | None = None
        self.opened = False
        self._final: Summary | None = None

    def open(self, build: Callable[[WarnOnce], Meter]) -> None:
        self.opened = True
        with self:
            self.meter = build(self.warn_once)

    def __enter__(self) -> Meter | None:
        return self.meter

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> bool:
        if not isinstance(error, Exception) or is_users(error):
            return False
        self.fail(error)
        return True

    def call(self, method: Callable[..., object], *args: object) -> None:
        """Calls a method of `Meter`, if there is one."""
        with self as meter:
            if meter:
                method(meter, *args)

    def fail(self, error: Exception) -> None:
        self.warn_once("failure", f"monitoring has stopped, and training goes on ({describe(error)})")
        with ignored():
            self._close(failed=True)

    def _close(self, *, failed: bool = False) -> None:
        meter, self.meter = self.meter, None
        if meter:
            self._final = meter.close(failed=failed)

    def close(self) -> None:
        with self:
            self._close()

    def summary(self) -> Summary:
        with self as meter:
            if meter:
                return meter.summary()
        return self._final or Summary(warnings=self.warn_once.messages)
