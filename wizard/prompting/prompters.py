"""Two ways to ask: by keyboard on a terminal, and one answer a line anywhere else."""

import sys
import textwrap
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Protocol

from llama_wizard.errors import BadInputError
from llama_wizard.wizard import output
from llama_wizard.wizard.prompting.options import NO_SUGGESTIONS, Option, Suggestions

if TYPE_CHECKING:
    from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent

_POINTER_WIDTH = 3
_CONFIRM_WIDTH = 12  # the mark before a question, and (Y/n) with the answer after it


class Prompter(Protocol):
    @property
    def interactive(self) -> bool: ...

    def text(self, question: str, default: str, suggestions: Suggestions = NO_SUGGESTIONS) -> str:
        """What was typed, or BACK. An empty answer is left for the caller to read as the default."""

    def secret(self, question: str) -> str: ...

    def choose(self, question: str, options: Sequence[Option]) -> str:
        """The first option is the default. One whose value is a digit is taken as soon as that key is pressed."""

    def confirm(self, question: str, default: bool) -> bool: ...


class InputEndedError(BadInputError):
    """Standard input ended while a question was waiting."""


@contextmanager
def _asking(question: str) -> Iterator[None]:
    try:
        yield
    except EOFError:
        raise InputEndedError(f"The input ended (Ctrl-D) at the question {question!r}.") from None


def _list(options: Sequence[Option]) -> None:
    output.print_table([(f"  {option.shown[0]}", option.shown[1]) for option in options], console=output.messages)


class LinePrompter:
    """Reads one answer a line, for a pipe or a terminal that can't move its cursor."""

    interactive = False

    def text(self, question: str, default: str, suggestions: Suggestions = NO_SUGGESTIONS) -> str:
        if sys.stdin.isatty() and any(option.shown[1] for option in suggestions.options):  # a person is reading
            _list(suggestions.options)
        output.messages.print(output.printable(f"{question} [{default}]: "), end="", soft_wrap=True)
        raw = sys.stdin.buffer.readline()
        if not sys.stdin.isatty() or not raw:
            output.say()
        if not raw:
            raise InputEndedError(
                f"The input ended at the question {question!r}.",
                "Give one answer a line, with an empty line for a default. `--yes` skips any confirmation.",
            )
        return raw.decode("utf-8-sig", "replace").strip()

    def secret(self, question: str) -> str:
        import getpass

        with _asking(question):
            return getpass.getpass(f"{question}: ", sys.stderr).strip()

    def choose(self, question: str, options: Sequence[Option]) -> str:
        from llama_wizard.providers.coercion import pick

        values = [option.value for option in options]
        output.say(f"Choices: {', '.join(values)}.", "dim")
        while True:
            try:
                answer = self.text(question, values[0])
                return pick(answer or values[0], values, {"y": values[0], "yes": values[0]})
            except ValueError as error:
                output.say(str(error), "red")

    def confirm(self, question: str, default: bool) -> bool:
        words = {"": default, "y": True, "yes": True, "true": True, "n": False, "no": False, "false": False}
        while (answer := self.text(question, "Y/n" if default else "y/N").lower()) not in words:
            output.say("Answer yes or no.", "red")
        return words[answer]


class KeyboardPrompter:
    """Asks with menus and line editing."""

    interactive = True

    def __init__(self) -> None:
        from prompt_toolkit.output import create_output

        self._screen = create_output(sys.stderr)

    def text(self, question: str, default: str, suggestions: Suggestions = NO_SUGGESTIONS) -> str:
        from llama_wizard.wizard.prompting.picker import Picker

        with _asking(question):
            return Picker(question, default, suggestions, self._screen).ask().strip()

    def secret(self, question: str) -> str:
        import questionary

        with _asking(question):
            return str(questionary.password(question, output=self._screen).unsafe_ask()).strip()

    def choose(self, question: str, options: Sequence[Option]) -> str:
        import questionary
        from prompt_toolkit.key_binding import KeyBindings, merge_key_bindings

        width = max(len(option.value) for option in options)
        room = max(output.messages.width - _POINTER_WIDTH - width - 2, 10)
        choices = []
        for option in options:  # questionary would cut a long line short
            lines = textwrap.wrap(output.printable(option.note), room, break_on_hyphens=False)
            note = f"\n{'':{_POINTER_WIDTH + width + 2}}".join(lines)
            choices.append(questionary.Choice(f"{option.value:{width}}  {note}".rstrip(), option.value))
        prompt = questionary.select(question, choices, output=self._screen, erase_when_done=True)
        application, digits = prompt.application, KeyBindings()
        for value in filter(str.isdigit, (option.value for option in options)):
            _take_on_key(digits, value)
        application.key_bindings = merge_key_bindings([application.key_bindings or KeyBindings(), digits])
        with _asking(question):
            return str(prompt.unsafe_ask())

    def confirm(self, question: str, default: bool) -> bool:
        import questionary

        with _asking(question):
            wrapped = textwrap.fill(question, output.messages.width - _CONFIRM_WIDTH, break_on_hyphens=False)
            return bool(questionary.confirm(wrapped, default, auto_enter=False, output=self._screen).unsafe_ask())


def _take_on_key(keys: "KeyBindings", value: str) -> None:
    @keys.add(value, eager=True)
    def take(event: "KeyPressEvent") -> None:
        event.app.exit(result=value)


def make_prompter() -> Prompter:
    return KeyboardPrompter() if output.is_interactive() else LinePrompter()
