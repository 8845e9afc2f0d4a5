"""Draws on a terminal, with rich: the live view of a tuning, and a result."""

import time
from contextlib import suppress
from itertools import takewhile
from textwrap import TextWrapper

from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.padding import Padding
from rich.spinner import Spinner
from rich.text import Text

from autotune.cli.status import Status

_ROW_INDENT = " " * 13  # where the values of a recommendation's rows begin


def _print(console: Console, text: str, style: str = "") -> None:
    """Wrap prose between words. A line that is indented or quotes a command stays whole, to be copied."""
    for line in text.split("\n"):
        is_whole = line.startswith(" ") or "`" in line or max(map(len, line.split()), default=0) > console.width
        console.print(Text(line, style), soft_wrap=is_whole)


def print_result(text: str) -> None:
    """Print a result, with its first line in bold. The indented rows right under that are wrapped between words."""
    console = Console()
    headline, *lines = text.split("\n")
    _print(console, headline, "bold")
    rows = list(takewhile(lambda line: line.startswith(" "), lines))
    wrapper = TextWrapper(console.width, subsequent_indent=_ROW_INDENT, break_long_words=False, break_on_hyphens=False)
    for line in (*map(wrapper.fill, rows), *lines[len(rows) :]):
        _print(console, line)


def print_line(text: str, *, is_warning: bool, console: Console | None = None) -> None:
    """Print a line of progress on standard error."""
    _print(console or Console(stderr=True), text, "yellow" if is_warning else "")


class LiveView:
    """Two lines at the foot of standard error, which vanish at the end: the phase with its time left, and the best."""

    def __init__(self, status: Status) -> None:
        self._status, self._console = status, Console(stderr=True)
        self._spinner = Spinner("dots" if self._console.encoding.startswith("utf") else "line", style="cyan")
        self._live = Live(
            console=self._console,
            get_renderable=self._render,
            refresh_per_second=4,
            transient=True,
            redirect_stdout=False,
            redirect_stderr=False,
        )
        self._live.start()
        self._console.show_cursor()  # or Ctrl-Z and SIGKILL would leave it hidden

    def _render(self) -> RenderableType:
        status = self._status
        self._spinner.update(text=Text.assemble((status.phase, "bold"), (f"  {status.left(time.monotonic())}", "dim")))
        return Group(self._spinner, *([Padding(Text(status.best), (0, 0, 0, 2))] if status.best else []))

    def print(self, text: str, *, is_warning: bool) -> None:
        """Print a line above the view."""
        print_line(text, is_warning=is_warning, console=self._console)

    def close(self) -> None:
        """Remove the view."""
        with suppress(OSError):
            self._live.stop()
