"""`mfu-monitor watch` follows a run log, on the terminal and for Prometheus."""

import io
import signal
import sys
import time
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from mfu_monitor.cli.arguments import Price, expand_home
from mfu_monitor.options import require_extra
from mfu_monitor.text import printable

if TYPE_CHECKING:
    from mfu_monitor.report.live.follower import Follower

_LOCAL = "127.0.0.1"


def watch(
    run_log: Annotated[
        Path, typer.Argument(metavar="RUN_LOG", help="A run log, or a folder for the newest log below it.")
    ],
    once: Annotated[bool, typer.Option("--once", help="Print one frame, as into a pipe.")] = False,
    prometheus: Annotated[
        int | None,
        typer.Option(min=0, max=65535, metavar="PORT", help="Serve the figures to Prometheus on this port."),
    ] = None,
    listen: Annotated[
        str, typer.Option(metavar="ADDRESS", help="The address to serve on; 0.0.0.0 for other hosts too.")
    ] = _LOCAL,
    stall_after: Annotated[
        int | None,
        typer.Option(
            min=1,
            max=10**9,
            metavar="SECONDS",
            help="The silence that is a stall. By default it follows the run's pace.",
        ),
    ] = None,
    price: Price = None,
) -> None:
    """Follow a run from another terminal: its MFU and speed, where the time goes, and whether it has stalled."""
    from mfu_monitor.report.cost import check_price
    from mfu_monitor.report.live.follower import Follower
    from mfu_monitor.report.live.screen import Screen

    check_price(price)
    if prometheus is None and listen != _LOCAL:
        raise ValueError("--listen is the address for --prometheus PORT, which is not given")
    if prometheus is not None:
        if once:
            raise ValueError(
                "--once ends at once, so it cannot go with --prometheus, which serves until stopped"
            )
        require_extra("--prometheus", "prometheus_client", "prometheus")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # a name may have characters that the terminal lacks
    path = expand_home(run_log)
    follower = Follower(path, stall_after, price)
    screen = Screen(is_terminal=sys.stdout is not None and sys.stdout.isatty())
    if once or (prometheus is None and not screen.can_redraw):
        if not path.exists():
            raise FileNotFoundError(f"there is no file or folder {path}")
        screen.print(follower.read())
        return
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the terminal is put back
    with ExitStack() as stack, suppress(KeyboardInterrupt):  # Ctrl-C is the way out, and no failure
        with suppress(FileNotFoundError):  # the run may not have begun
            follower.read()
        if prometheus is not None:
            from mfu_monitor.report.live.prometheus import serving

            _log(f"serving {stack.enter_context(serving(lambda: follower.status, listen, prometheus))}")
        if screen.can_redraw:
            stack.callback(lambda: screen.print(follower.status))  # the last frame stays in view
            screen.follow(follower.refresh)
        else:
            _log_changes(follower)


def _log_changes(follower: "Follower") -> None:
    """For a service, which has no screen: one line whenever the run's state changes."""
    from mfu_monitor.report.live.screen import REFRESH_S

    logged = ""
    while True:
        status = follower.refresh()
        line = f"{status.name}: {status.state.value}. {status.problem}".strip()
        if line != logged:
            _log(line)
            logged = line
        time.sleep(REFRESH_S)


def _log(line: str) -> None:
    with suppress(OSError):  # the server outlives whoever reads this
        print(f"mfu-monitor: {printable(line)}", file=sys.stderr, flush=True)
