"""Draws the README's pictures into docs/, by driving the real program in a terminal.

Run it with the development environment's Python: .venv/bin/python scripts/pictures.py
"""

import io
import os
import sys
import tempfile
from itertools import groupby
from pathlib import Path

from rich.console import Console
from rich.style import Style
from rich.terminal_theme import MONOKAI
from rich.text import Text

ROOT = Path(__file__).resolve().parent.parent
sys.path.insert(0, str(ROOT / "tests"))

from support.models import SMOL  # noqa: E402
from support.terminal import ENTER, Terminal  # noqa: E402

COLUMNS = 78
_COLOURS = {"default": None, "brown": "yellow", "brightbrown": "bright_yellow"}


def colour(name):
    """pyte's names and hexadecimal codes, as rich spells them."""
    if name in _COLOURS:
        return _COLOURS[name]
    return f"#{name}" if set(name) <= set("0123456789abcdef") else name.replace("bright", "bright_")


def save(terminal, picture, command):
    console = Console(record=True, width=COLUMNS, file=io.StringIO())
    for row in range(terminal.text.count("\n") + 1):
        line = Text()
        cells = (terminal.screen.buffer[row][column] for column in range(COLUMNS))
        for (name, bold), run in groupby(cells, lambda cell: (cell.fg, cell.bold)):
            line.append("".join(cell.data for cell in run), Style(color=colour(name), bold=bold))
        line.rstrip()
        console.print(line)
    svg = console.export_svg(title=command, theme=MONOKAI, unique_id=picture)
    # Some viewers would otherwise drop the spaces that line up the columns.
    (ROOT / "docs" / f"{picture}.svg").write_text(svg.replace("<svg ", '<svg xml:space="preserve" ', 1), "utf-8")
    print(f"Wrote docs/{picture}.svg")


def draw_wizard():
    with Terminal(columns=COLUMNS, term="xterm-256color") as terminal:
        terminal.see("Search over documents")
        save(terminal, "wizard", "llama")
        terminal.answer("purpose")
        terminal.answer("model", "smollm2:1.7b")
        terminal.see(r"\? Quantization[\s\S]*Error is mean KL[\s\S]*Esc")
        save(terminal, "wizard-quantization", "llama")


def draw_plan():
    settings = ("--hardware", "rtx4090", "--max-seq-len", "32k", "--max-batch-size", "4")
    with Terminal("plan", "llama3.1:8b", *settings, columns=COLUMNS) as terminal:
        terminal.finish()
        save(terminal, "plan", f"llama plan llama3.1:8b {' '.join(settings)}")


def draw_chat():
    with Terminal("run", SMOL, "--temperature", 0, "--max-tokens", 200, columns=COLUMNS) as terminal:
        terminal.say("Write a Python function that tests for a palindrome." + ENTER)
        terminal.see(r"\| context[^\n]*\n>>>")
        save(terminal, "chat", "llama run smollm2:135m")


def main():
    from llama_wizard.providers.reference.config import ReferenceConfig
    from llama_wizard.providers.registry import start_provider

    with tempfile.TemporaryDirectory() as home:
        os.environ["LLAMA_WIZARD_HOME"] = home
        os.environ.pop("NO_COLOR", None)
        start_provider(ReferenceConfig(model=SMOL)).close()  # so that the chat opens as it does after a set-up
        draw_wizard()
        draw_plan()
        draw_chat()


if __name__ == "__main__":
    main()
