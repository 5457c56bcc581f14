"""Shows frames on standard output: one, or a screen that is kept up to date."""

from __future__ import annotations

import time
from collections.abc import Callable

from rich.console import Console
from rich.live import Live
from rich.text import Text

from mfu_monitor.report.live.charts import ASCII, BLOCKS
from mfu_monitor.report.live.frame import frame
from mfu_monitor.report.live.status import Status

REFRESH_S = 0.5
_SIZE_IN_A_PIPE = 80, 25  # a frame of 80 x 24


class Screen:
    def __init__(self, *, is_terminal: bool) -> None:
        width, height = (None, None) if is_terminal else _SIZE_IN_A_PIPE
        self._console = Console(force_terminal=is_terminal, width=width, height=height)
        self.can_redraw = is_terminal and not self._console.is_dumb_terminal

    def print(self, status: Status) -> None:
        """Leaves a line for the prompt, which would otherwise push the run's state out of view."""
        self._console.print(self._frame(status, spare_lines=1), soft_wrap=True)

    def follow(self, refresh: Callable[[], Status]) -> None:
        """Takes over the terminal until Ctrl-C. An unchanged frame is not sent again."""
        shown = None
        with Live(console=self._console, screen=True, auto_refresh=False) as live:
            while True:
                text = self._frame(refresh())
                size = self._console.size
                if (text, size) != shown:
                    live.update(text, refresh=True)
                    shown = text, size
                time.sleep(REFRESH_S)

    def _frame(self, status: Status, spare_lines: int = 0) -> Text:
        width, height = self._console.size
        glyphs = ASCII if self._console.options.ascii_only else BLOCKS
        return Text("\n", no_wrap=True).join(frame(status, width, max(height - spare_lines, 1), glyphs))
