"""Shows the library's log lines and progress on stderr while a command works."""

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager

from rich import progress as bars
from rich.console import Console
from rich.text import Text

from greenroom.formats.text import escape_controls
from greenroom.formats.units import format_bytes
from greenroom.system.progress import Progress, listen, progress_of

# Without a terminal there is no bar to redraw, so progress is a line now and then.
_SECONDS_BETWEEN_LINES = 10


@contextmanager
def showing_progress() -> Iterator[None]:
    console = Console(stderr=True)
    live = bars.Progress(
        bars.SpinnerColumn(),
        bars.TextColumn("{task.description}", markup=False),
        bars.BarColumn(),
        bars.TextColumn("{task.fields[count]}"),
        bars.TimeElapsedColumn(),
        console=console,
        transient=True,
        redirect_stdout=False,
    )
    display = _Display(live)
    listen(display)
    try:
        yield
    finally:
        logging.getLogger("greenroom").removeHandler(display)
        if console.is_terminal:
            live.stop()


class _Display(logging.Handler):
    def __init__(self, live: bars.Progress) -> None:
        super().__init__()
        self._live = live
        self._bars: dict[str, bars.TaskID] = {}
        self._last_line = time.monotonic()

    def emit(self, record: logging.LogRecord) -> None:
        if progress := progress_of(record):
            self._show(progress)
        elif record.levelno >= logging.WARNING:
            self._print(Text(f"warning: {escape_controls(record.getMessage())}", style="yellow"))
        elif record.levelno >= logging.INFO:
            self._print(Text(escape_controls(record.getMessage())))

    def _show(self, progress: Progress) -> None:
        amount = format_bytes if progress.unit == "bytes" else str
        count = f"{amount(progress.done)} of {amount(progress.total)}"
        if not self._live.console.is_terminal:
            if time.monotonic() - self._last_line > _SECONDS_BETWEEN_LINES:
                self._print(Text(f"  {progress.label}: {count}"))
            return
        if progress.label not in self._bars:
            # It is redrawn ten times a second, so it is on only while it has a bar.
            self._live.start()
            self._bars[progress.label] = self._live.add_task(progress.label, count=count)
        bar = self._bars[progress.label]
        self._live.update(bar, completed=progress.done, total=progress.total, count=count)
        if progress.done >= progress.total:
            self._live.remove_task(self._bars.pop(progress.label))
        if not self._bars:
            self._live.stop()

    def _print(self, line: Text) -> None:
        self._last_line = time.monotonic()
        self._live.console.print(line, soft_wrap=True)
