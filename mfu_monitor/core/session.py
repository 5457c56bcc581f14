"""One monitored run. Whatever fails inside it costs one warning, and training goes on."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from types import TracebackType

from mfu_monitor.core.meter import Meter
from mfu_monitor.options import check_choice
from mfu_monitor.safety.interrupts import ignored, is_users
from mfu_monitor.safety.warn_once import WarnOnce, describe
from mfu_monitor.schema.summary import Summary
from mfu_monitor.torch_compat.distributed import get_rank

GENERATION = "generation"


class Session:
    """Use the meter as `with session as meter: if meter: ...`. It is None before `open` and after the end.

    The hooks of every step save those two calls, and write `except ours() as error: session.fail(error)`.
    """

    def __init__(self, *, quiet: bool = False, final: Summary | None = None) -> None:
        """`final` is the summary of a run that took place in another process."""
        self.warn_once = WarnOnce(quiet=quiet or get_rank() != 0)
        self.meter: Meter | None = None
        self.opened = False
        self._final = final
        self._is_generating = False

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

    def phase(self, name: str) -> AbstractContextManager[None]:
        check_choice("the phase", name, (GENERATION,))
        return self._generating()

    @contextmanager
    def _generating(self) -> Iterator[None]:
        """The meter hears only of the outermost block, and of none that began before it did."""
        if self._is_generating or self.meter is None:
            yield
            return
        try:
            self._is_generating = True
            self.call(Meter.start_generation)
            yield
        finally:
            self._is_generating = False
            self.call(Meter.end_generation)

    def paused(self, cause: str) -> AbstractContextManager[None]:
        return self._paused(cause) if self.meter else nullcontext()

    @contextmanager
    def _paused(self, cause: str) -> Iterator[None]:
        self.call(Meter.pause, cause)
        try:
            yield
        finally:
            self.call(Meter.resume)

    def fail(self, error: Exception) -> None:
        self.warn_of_failure(error)
        with ignored():
            self._close(failed=True)

    def warn_of_failure(self, error: Exception) -> None:
        self.warn_once("failure", f"monitoring has stopped, and training goes on ({describe(error)})")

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
