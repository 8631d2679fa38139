"""Everything that we print. Results go to stdout and the rest to stderr, always as plain text."""

import json
import re
import sys
from collections.abc import Iterable, Sequence
from types import TracebackType
from typing import TYPE_CHECKING, Self

from rich.console import Console
from rich.text import Text

from llama_wizard.errors import UserError

if TYPE_CHECKING:
    from rich.progress import Progress, TaskID

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")

messages = Console(stderr=True, markup=False, emoji=False, highlight=False)
results = Console(markup=False, emoji=False, highlight=False)


def printable(text: str) -> str:
    """Shows control characters, so that no text can move the cursor or retitle the window."""
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], text)


def say(text: str = "", style: str = "", label: str = "", label_style: str = "bold") -> None:
    messages.print(Text.assemble((label, label_style), (printable(text), style)), soft_wrap=True)


def warn(text: str) -> None:
    say(text, label="Warning: ", label_style="bold yellow")


def show_error(error: UserError) -> None:
    say(error.problem, label="Error: ", label_style="bold red")
    if error.fix:
        say(error.fix)


def print_json(value: object) -> None:
    print(json.dumps(value, indent=2))


def print_table(rows: Iterable[Sequence[str]], headers: Sequence[str] = (), console: Console = results) -> None:
    from rich.table import Table

    cells = [[printable(cell) for cell in row] for row in ([headers] if headers else []) + list(rows)]
    if not console.is_terminal:  # a pipe has no width to fit, and wants each row on one line
        widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
        for row in cells:
            console.print("  ".join(map(str.ljust, row, widths)).rstrip(), soft_wrap=True)
        return
    table = Table(box=None, pad_edge=False, show_header=False)
    for _ in cells[0]:
        table.add_column(overflow="fold")
    for index, row in enumerate(cells):
        table.add_row(*map(Text, row), style="bold" if headers and not index else "")
    console.print(table)


def is_interactive() -> bool:
    return sys.stdin.isatty() and sys.stderr.isatty() and not messages.is_dumb_terminal


class TerminalReporter:
    """Progress bars on a terminal, and a line for each task elsewhere."""

    def __init__(self) -> None:
        self._bars: Progress | None = None
        self._tasks: dict[str, TaskID | None] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        if self._bars:
            self._bars.stop()

    def warn(self, message: str) -> None:
        warn(message)

    def progress(self, task: str, done: int, total: int | None) -> None:
        if task not in self._tasks:
            self._tasks[task] = self._start(task)
        if self._bars and (bar := self._tasks[task]) is not None:
            self._bars.update(bar, completed=done, total=total)

    def _start(self, task: str) -> "TaskID | None":
        if not messages.is_interactive:
            say(f"{task}...")
            return None
        from rich.progress import BarColumn, DownloadColumn, Progress, TextColumn, TimeRemainingColumn

        if not self._bars:
            columns = (
                TextColumn("{task.description}", markup=False),
                BarColumn(),
                DownloadColumn(binary_units=True),
            )
            self._bars = Progress(*columns, TimeRemainingColumn(), console=messages, redirect_stdout=False)
            self._bars.start()
        return self._bars.add_task(printable(task), total=None)
