"""What the CLI writes to stderr: log lines, and one progress bar."""

import contextlib
import logging
import os
import sys
import time
from collections.abc import Callable, Iterator

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn

DEBUG_VARIABLE = "LMKILN_DEBUG"  # set to 1, it shows the DEBUG log, which has every failure's traceback
_PLAIN_INTERVAL = 30  # seconds between progress lines in a log file


class _StderrHandler(logging.Handler):
    """Looks `sys.stderr` up each time, so that lines go above a live progress bar."""

    def emit(self, record: logging.LogRecord) -> None:
        print(("warning: " if record.levelno >= logging.WARNING else "") + self.format(record), file=sys.stderr)


def debugging() -> bool:
    return os.environ.get(DEBUG_VARIABLE, "0") not in ("", "0")


def show_logs() -> None:
    logger = logging.getLogger("lmkiln")
    logger.handlers = [_StderrHandler()]
    logger.setLevel(logging.DEBUG if debugging() else logging.INFO)


@contextlib.contextmanager
def progress_bar() -> Iterator[Callable[[str, float], None]]:
    """Yields report(label, share done). The bar appears at the first report, after any download's own."""
    console = Console(stderr=True)
    columns = TextColumn("{task.description:<20}"), BarColumn(), TaskProgressColumn(), TextColumn("{task.fields[left]}")
    bar = Progress(*columns, console=console, transient=True, disable=not console.is_terminal)
    task = bar.add_task("", total=1, left="")
    started: float | None = None
    last_line = ("", 0.0)

    def report(label: str, share: float) -> None:
        nonlocal started, last_line
        now = time.monotonic()
        if started is None:
            started = now
            bar.start()
        minutes, seconds = divmod(round((now - started) * (1 - share) / max(share, 1e-9)), 60)
        left = f"about {minutes}:{seconds:02} left" if share > 0.02 else ""
        bar.update(task, description=label, completed=share, left=left)
        if not console.is_terminal and (label != last_line[0] or now - last_line[1] > _PLAIN_INTERVAL):
            print(f"{share:4.0%} {label}{left and ', ' + left}", file=sys.stderr)
            last_line = (label, now)

    try:
        yield report
    finally:
        if console.is_terminal:
            bar.stop()
