"""Runs the user's command as if they had typed it: the same streams, terminal and signals, and the same end."""

from __future__ import annotations

import contextlib
import ctypes
import os
import signal
import subprocess
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NoReturn

from mfu_monitor.launch.plan import VARIABLE, Plan

_SITE = Path(__file__).with_name("site")
_SIGNALS = ("SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2", "SIGALRM", "SIGXCPU")
_WITNESS_PATIENCE_S = 0.1  # a scheduler signals a job's processes one after the other
_PR_SET_PDEATHSIG = 1


def run_command(command: Sequence[str], plan: Plan) -> int:
    """Returns its exit status, or minus the signal that ended it."""
    path = os.pathsep.join(filter(None, [str(_SITE), os.environ.get("PYTHONPATH")]))
    environment = os.environ | {"PYTHONPATH": path, VARIABLE: plan.folder}
    children: list[subprocess.Popen[bytes]] = []
    with _signals_passed_on(children):
        is_linux = sys.platform == "linux"
        children.append(
            subprocess.Popen(
                command, env=environment, close_fds=False, preexec_fn=_die_with_parent if is_linux else None
            )
        )
        return children[0].wait()


def _die_with_parent() -> None:
    """`kill -9` cannot be passed on, and must not leave a training behind on the GPU."""
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


class _Witness:
    """Tells a signal for the whole process group, such as Ctrl-C, from one for the launcher alone.

    The child has had the first kind already, and a second Ctrl-C would cut short the checkpoint that it saves. A
    signal does not say whom else it reached. So an idle process waits in the group, and dies of it.
    """

    def __init__(self) -> None:
        self._process = self._start()

    @staticmethod
    def _start() -> subprocess.Popen[bytes]:
        # Python leaves every signal as it is but SIGINT, and ends on that one too.
        idle = [sys.executable, "-I", "-S", "-c", "import os; os.read(0, 1)"]
        return subprocess.Popen(
            idle, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
        )

    def had_it_too(self) -> bool:
        try:
            self._process.wait(_WITNESS_PATIENCE_S)
        except subprocess.TimeoutExpired:
            return False
        self.close()
        self._process = self._start()
        return True

    def close(self) -> None:
        self._process.kill()
        self._process.communicate()


@contextlib.contextmanager
def _signals_passed_on(children: list[subprocess.Popen[bytes]]) -> Iterator[None]:
    witness = _Witness()

    def pass_on(number: int, _: Any) -> None:
        if not children:
            end_with(-number)
        if not witness.had_it_too():
            children[0].send_signal(number)

    numbers = [getattr(signal, name) for name in _SIGNALS if hasattr(signal, name)]
    # One that is ignored, as under nohup, stays so for the child.
    before = {n: signal.signal(n, pass_on) for n in numbers if signal.getsignal(n) is not signal.SIG_IGN}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
        witness.close()


def end_with(status: int) -> NoReturn:
    """Ends this process as the child ended. A shell's loop stops only for one that has died of Ctrl-C."""
    if status < 0:
        import resource  # which only exists where signals end processes

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # ours would replace the child's
        with contextlib.suppress(OSError):  # SIGKILL has no handler to reset
            signal.signal(-status, signal.SIG_DFL)
        os.kill(os.getpid(), -status)
    sys.exit(status if status >= 0 else 128 - status)
