"""What the wizard shows around a question, and how that is laid out in the room there is."""

import io
from collections.abc import Sequence
from dataclasses import dataclass

from rich import box
from rich.console import Console, RenderableType
from rich.panel import Panel
from rich.table import Table
from rich.text import Text

from llama_wizard.wizard import output
from llama_wizard.wizard.setup.steps import label_of, setting_of

_WIDEST = 80
# What to leave out of a short screen, in order.
_SPARED = ("gaps", "machine", "answers", "help", "border", "panel")

Facts = Sequence[tuple[str, Text]]  # a panel's rows, each with its heading


@dataclass(frozen=True, kw_only=True)
class View:
    title: str
    answers: Sequence[tuple[str, str]] = ()  # every step's key, with its answer if it has one
    current: str = ""  # the step that is being asked
    panel: Facts = ()
    help: str = ""
    advice: str = ""  # the reason for the default


def facts_table(facts: Facts) -> Table:
    table = Table.grid(padding=(0, 2))
    table.add_column(no_wrap=True)
    table.add_column(overflow="fold")
    for heading, text in facts:
        table.add_row(heading, text)
    return table


def answers_table(answers: Sequence[tuple[str, str]], current: str = "", may_cut: bool = False) -> Table:
    table = Table.grid(padding=(0, 2))
    table.add_column(min_width=max(len(label_of(key)) for key, _ in answers) + 2)
    table.add_column(min_width=max(len(setting_of(key)) for key, _ in answers))
    table.add_column(overflow="ellipsis" if may_cut else "fold")
    for key, answer in answers:
        style = "bold cyan" if key == current else "" if answer else "dim"
        label = Text(f"{'>' if key == current else ' '} {label_of(key)}", style, no_wrap=True)
        shown = Text(output.printable(answer), "cyan", no_wrap=may_cut)
        table.add_row(label, Text(setting_of(key), "dim"), shown)
    return table


def _lines(part: RenderableType, width: int) -> list[str]:
    """With ANSI styles. NO_COLOR is rich's to respect."""
    text = io.StringIO()
    console = Console(
        file=text,
        width=width,
        height=1000,
        force_terminal=True,
        color_system="standard",
        markup=False,
        emoji=False,
        highlight=False,
    )
    console.print(part)
    return text.getvalue().splitlines()


def lay_out(view: View, machine: str, notes: Sequence[Text], columns: int, rows: int) -> list[str]:
    """At most `rows` lines. The title, the advice and the notes are the last to go."""
    width = min(columns - 1, _WIDEST)

    def part(renderable: RenderableType | None) -> list[str]:
        return _lines(renderable, width) if renderable else []

    title = part(Text.assemble(("llama-wizard", "bold"), "  ", (view.title, "bold cyan")))
    hardware = part(Text(machine, "dim"))
    answers = part(answers_table(view.answers, view.current, may_cut=True) if view.answers else None)
    facts = facts_table(view.panel) if view.panel else None
    boxed = part(
        facts
        and Panel(facts, box.ROUNDED if output.messages.encoding.startswith("utf") else box.ASCII, border_style="dim")
    )
    explanation = part(Text(output.printable(view.help), "dim"))
    last = [line for text in (Text(output.printable(view.advice)), *notes) for line in part(text)]
    for count in range(len(_SPARED) + 1):
        spared = _SPARED[:count]
        gap = [] if "gaps" in spared else [""]
        lines = title + ([] if "machine" in spared else hardware)
        if answers and "answers" not in spared:
            lines += gap + answers
        if "panel" not in spared:
            lines += part(facts) if "border" in spared else boxed
        lines += gap + ([] if "help" in spared else explanation) + last
        if len(lines) <= rows:
            break
    return lines[max(len(lines) - rows, 0) :]
