"""Where the wizard asks: on one screen that is redrawn in place, or in a transcript that scrolls."""

import functools
import sys
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress

from rich.live import Live
from rich.text import Text

from llama_wizard import hardware
from llama_wizard.units import counted, format_bytes
from llama_wizard.wizard import output
from llama_wizard.wizard.prompting.options import BACK, NO_FRAME, NO_SUGGESTIONS, Frame, Option, Suggestions
from llama_wizard.wizard.prompting.prompters import Prompter
from llama_wizard.wizard.setup.steps import PURPOSE, label_of, setting_of
from llama_wizard.wizard.setup.view import View, facts_table, lay_out

Views = Callable[[str], View]  # from the answer that is pointed at, or none, to what the screen shows with it


def _hardware() -> list[tuple[str, str]]:
    return [
        ("CPU", f"{hardware.processor_name()}, {counted(hardware.usable_threads(), 'usable core')}"),
        ("Memory", f"{format_bytes(hardware.available_memory())} free"),
        *([("GPU", str(gpu)) for gpu in hardware.gpus()] or [("GPU", "none found")]),
    ]


def _machine_in_a_line() -> str:
    """Without the free memory, which the panel has."""
    cards = Counter(gpu.name for gpu in hardware.gpus())
    named = [name if count == 1 else f"{count} x {name}" for name, count in cards.items()] or ["no GPU"]
    return ", ".join((hardware.processor_name(), counted(hardware.usable_threads(), "core"), *named))


class Screen:
    """A transcript, for a pipe or a terminal that can't move its cursor."""

    def __init__(self, prompter: Prompter) -> None:
        self.prompter = prompter
        # Piped answers rely on a fixed order of questions, so only a person is asked the optional ones.
        self.has_person = prompter.interactive or sys.stdin.isatty()
        self._has_begun = False

    def show(self, views: Views) -> None:
        """Introduces the questions that follow."""
        if not self._has_begun:
            self._has_begun = True
            output.say("llama-wizard", "bold")
            output.print_table([(f"  {part}", text) for part, text in _hardware()], console=output.messages)
            output.say(f"Enter takes the default, and {BACK} goes back a question.", "dim")
        view = views("")
        output.say()
        if view.title:
            output.say(view.title, "bold")
        if view.panel:
            output.messages.print(facts_table(view.panel))
        for line in filter(None, (view.help, view.advice)):
            output.say(line, "dim")

    def show_still(self, view: View) -> None:
        self.show(lambda answer: view)

    def note(self, text: str, style: str = "") -> None:
        output.say(text, style)

    def warn(self, text: str) -> None:
        output.warn(text)

    @contextmanager
    def _framed(self, label: str = "", key: str = "") -> Iterator[Frame]:
        yield Frame(label, key) if self.has_person else NO_FRAME

    def ask(self, key: str, default: str, suggestions: Suggestions = NO_SUGGESTIONS) -> str:
        with self._framed(label_of(key), setting_of(key)) as frame:
            return suggestions.value_of(self.prompter.text(key, default, suggestions, frame))

    def choose(self, question: str, options: Sequence[Option], escape: str | None = None) -> str:
        with self._framed() as frame:
            return self.prompter.choose(question, options, escape if self.has_person else None, frame)

    def confirm(self, question: str, default: bool) -> bool:
        with self._framed() as frame:
            return self.prompter.confirm(question, default, frame)

    def secret(self, question: str) -> str:
        with self._framed() as frame:
            return self.prompter.secret(question, frame)

    def close(self) -> None:
        """Hands the terminal back, for whatever is printed next."""


def _hide_typing(until: ExitStack) -> None:
    """A key that is pressed between two questions would be echoed, and push the screen down a line."""
    if sys.platform != "win32":
        import termios

        with suppress(termios.error, OSError):
            before = termios.tcgetattr(sys.stdin)
            silent = [*before[:3], before[3] & ~termios.ECHO, *before[4:]]
            termios.tcsetattr(sys.stdin, termios.TCSANOW, silent)
            until.enter_context(suppress(termios.error))  # the terminal may be gone by then
            until.callback(termios.tcsetattr, sys.stdin, termios.TCSANOW, before)


class LiveScreen(Screen):
    """Each question is drawn with its view and then erased. A note comes and goes with the next question."""

    def __init__(self, prompter: Prompter) -> None:
        super().__init__(prompter)
        self._machine = _machine_in_a_line()
        self._views: Views = lambda answer: View(title="")
        self._notes: list[Text] = []
        self._drawn: list[str] = []
        self._while_open, self._between_questions = ExitStack(), ExitStack()

    def show(self, views: Views) -> None:
        self._views = views

    def note(self, text: str, style: str = "") -> None:
        self._notes.append(Text(output.printable(text), style))

    def warn(self, text: str) -> None:
        self._notes.append(Text.assemble(("Warning: ", "bold yellow"), output.printable(text)))

    def _hold(self) -> None:
        """Keeps the last picture up while an answer is checked, which may take a call to the Hub."""
        picture = Text.from_ansi("\n".join([*self._drawn, "Checking..."]), no_wrap=True)
        live = Live(picture, console=output.messages, auto_refresh=False, transient=True, redirect_stdout=False)
        self._between_questions.enter_context(live)

    @contextmanager
    def _framed(self, label: str = "", key: str = "") -> Iterator[Frame]:
        if not self._has_begun:
            self._has_begun = True
            _hide_typing(self._while_open)

        @functools.cache
        def lines(answer: str, columns: int, rows: int) -> list[str]:
            return lay_out(self._views(answer), self._machine, self._notes, columns, rows)

        def draw(answer: str, columns: int, rows: int) -> list[str]:
            self._drawn = lines(answer, columns, rows)
            return self._drawn

        self._between_questions.close()
        yield Frame(label, key, draw, can_go_back=label != label_of(PURPOSE))
        self._notes = []
        if self._drawn:
            self._hold()

    def close(self) -> None:
        self._between_questions.close()
        self._while_open.close()
        for note in self._notes:  # no question came to show them
            output.say(note.plain, str(note.style))
        self._notes = []


def screen_for(prompter: Prompter) -> Screen:
    return LiveScreen(prompter) if prompter.interactive else Screen(prompter)
