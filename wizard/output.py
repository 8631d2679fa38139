"""Everything that we print. Results go to stdout and the rest to stderr, always as plain text."""

import functools
import json
import os
import re
import shlex
import sys
from collections.abc import Iterable, Sequence
from contextlib import suppress
from types import TracebackType
from typing import TYPE_CHECKING, Self

from llama_wizard.errors import UserError

if TYPE_CHECKING:
    from rich.console import Console
    from rich.progress import Progress, TaskID

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")
_WORD = re.compile(r" *(?:`[^`]*`|[^ ])+")  # a command in backticks is never broken


@functools.cache
def _console(stderr: bool) -> "Console":
    from rich.console import Console

    console = Console(stderr=stderr, markup=False, emoji=False, highlight=False)
    if console.is_dumb_terminal:  # rich takes one to be 80 columns wide, whatever its real size
        with suppress(OSError):
            columns, lines = os.get_terminal_size(console.file.fileno())
            console.size = (columns or 80, lines or 25)
    return console


# The consoles for stderr and stdout. They are made on first use, so that a piped answer never imports rich.
messages: "Console"
results: "Console"


def __getattr__(name: str) -> "Console":
    if name not in ("messages", "results"):
        raise AttributeError(name)
    return _console(stderr=name == "messages")


def _messages_are_plain() -> bool:
    return not sys.stderr.isatty() and os.environ.keys().isdisjoint(("FORCE_COLOR", "TTY_COMPATIBLE"))


def printable(text: str) -> str:
    """Shows control characters, so that no text can move the cursor or retitle the window."""
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], text)


def _wrapped(text: str, width: int) -> str:
    """Breaks only between words, so that a path or an address can be copied whole."""
    from rich.cells import cell_len

    lines = []
    for paragraph in text.split("\n"):
        lines.append("")
        for word in _WORD.findall(paragraph):
            if lines[-1] and cell_len(lines[-1] + word) > width:
                lines.append(word.lstrip())
            else:
                lines[-1] += word
    return "\n".join(lines)


def say(
    text: str = "", style: str = "", label: str = "", label_style: str = "bold", to: "Console | None" = None
) -> None:
    line = label + printable(text)
    if to is None and _messages_are_plain():
        print(line, file=sys.stderr, flush=True)
        return
    from rich.cells import cell_len
    from rich.text import Text

    to = to or _console(stderr=True)
    if to.is_terminal and cell_len(line) > to.width:
        line = _wrapped(line, to.width)
    to.print(Text.assemble((line[: len(label)], label_style), (line[len(label) :], style)), soft_wrap=True)


def say_command(words: Iterable[str]) -> None:
    """On one line, however long, so that it can be copied."""
    _console(stderr=True).print(printable(shlex.join(words)), style="bold", soft_wrap=True)


def meter(share: float, width: int) -> str:
    filled = min(max(round(share * width), share > 0), width)
    console = _console(stderr=True)
    if console.is_terminal and not console.is_dumb_terminal and console.encoding.startswith("utf"):
        return "█" * filled + "░" * (width - filled)
    return f"[{'#' * filled}{'.' * (width - filled)}]"


def warn(text: str) -> None:
    say(text, label="Warning: ", label_style="bold yellow")


def show_error(error: UserError) -> None:
    say(error.problem, label="Error: ", label_style="bold red")
    if error.fix:
        say(error.fix)


def print_json(value: object) -> None:
    print(json.dumps(value, indent=2))


def fits(rows: Sequence[Sequence[str]], console: "Console | None" = None) -> bool:
    """Whether each row of a table can have one line. A pipe has no width to fit."""
    from rich.cells import cell_len

    console = console or _console(stderr=False)
    widths = [max(map(cell_len, column)) for column in zip(*rows, strict=True)]
    return not console.is_terminal or sum(widths) + 2 * len(widths) - 2 <= console.width


def print_table(rows: Iterable[Sequence[str]], headers: Sequence[str] = (), console: "Console | None" = None) -> None:
    from rich.cells import cell_len, set_cell_size
    from rich.padding import Padding
    from rich.table import Table
    from rich.text import Text

    console = console or _console(stderr=False)
    cells = [[printable(cell) for cell in row] for row in ([headers] if headers else []) + list(rows)]
    widths = [max(map(cell_len, column)) for column in zip(*cells, strict=True)]
    if fits(cells, console):
        for index, row in enumerate(cells):
            line = "  ".join(map(set_cell_size, row, widths)).rstrip()
            console.print(Text(line, "bold" if headers and not index else ""), soft_wrap=True)
    elif headers:  # too many columns, so each row becomes a paragraph
        for first, *others in cells[1:]:
            console.print(Text(first, "bold"), soft_wrap=True)
            if facts := [f"{name.lower()} {cell}" for name, cell in zip(headers[1:], others, strict=True) if cell]:
                console.print(Padding(Text(", ".join(facts), overflow="fold"), (0, 0, 0, 2), expand=False))
    else:
        table = Table(box=None, pad_edge=False, show_header=False)
        for width in widths:
            table.add_column(overflow="fold", no_wrap=width <= console.width // 3)
        for row in cells:
            table.add_row(*map(Text, row))
        console.print(table)


def is_interactive() -> bool:
    return sys.stdin.isatty() and sys.stderr.isatty() and not _console(stderr=True).is_dumb_terminal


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
        if not _console(stderr=True).is_interactive:
            say(f"{task}...")
            return None
        from rich.progress import BarColumn, DownloadColumn, Progress, TextColumn, TimeRemainingColumn

        if not self._bars:
            columns = (
                TextColumn("{task.description}", markup=False),
                BarColumn(),
                DownloadColumn(binary_units=True),
            )
            self._bars = Progress(*columns, TimeRemainingColumn(), console=_console(stderr=True), redirect_stdout=False)
            self._bars.start()
        return self._bars.add_task(printable(task), total=None)
