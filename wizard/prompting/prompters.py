"""Two ways to ask: by keyboard on a terminal, and one answer a line anywhere else."""

import sys
import textwrap
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING, Protocol

from llama_wizard.errors import BadInputError
from llama_wizard.wizard import output
from llama_wizard.wizard.prompting.options import BACK, NO_FRAME, NO_SUGGESTIONS, Frame, Option, Suggestions

if TYPE_CHECKING:
    from prompt_toolkit.formatted_text import StyleAndTextTuples
    from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent
    from questionary import Question

_POINTER_WIDTH = 3
_DASH_WIDTH = 2  # of the mark that questionary puts before an unavailable choice
_CONFIRM_WIDTH = 12  # the mark before a question, and (Y/n) with the answer after it


class Prompter(Protocol):
    @property
    def interactive(self) -> bool: ...

    def text(
        self, question: str, default: str, suggestions: Suggestions = NO_SUGGESTIONS, frame: Frame = NO_FRAME
    ) -> str:
        """What was typed, or BACK. An empty answer is left for the caller to read as the default."""

    def secret(self, question: str, frame: Frame = NO_FRAME) -> str: ...

    def choose(
        self, question: str, options: Sequence[Option], escape: str | None = None, frame: Frame = NO_FRAME
    ) -> str:
        """The first available option is the default, and Esc gives `escape`.

        One whose value is a digit is taken as soon as that key is pressed.
        """

    def confirm(self, question: str, default: bool, frame: Frame = NO_FRAME) -> bool: ...


class InputEndedError(BadInputError):
    """Standard input ended while a question was waiting."""


@contextmanager
def _asking(question: str) -> Iterator[None]:
    try:
        yield
    except EOFError:
        raise InputEndedError(f"The input ended (Ctrl-D) at the question {question!r}.") from None


def _list(suggestions: Suggestions) -> None:
    from llama_wizard.wizard.prompting.listing import Listing

    if not suggestions.headers:
        rows = [(f"  {option.shown[0]}", option.shown[1]) for option in suggestions.options]
        output.print_table(rows, console=output.messages)
        return
    listing, width = Listing(suggestions), output.messages.width - 3
    lines = [listing.header()]
    for option in suggestions.options:
        if not option.is_extra:
            text, cut = listing.line(option, width)
            if cut:  # with no pointer to show the rest, the note goes below
                text = listing.line(replace(option, note="", unavailable=None), width)[0]
                cut = textwrap.wrap("; ".join(cut), width, initial_indent="    ", subsequent_indent="    ")
            lines += [text, *cut]
    for line in lines:
        output.say(f"  {line}")
    if extras := [option.value for option in suggestions.options if option.is_extra and not option.unavailable]:
        output.say(f"More: {', '.join(extras)}.")
    if suggestions.footnote:
        output.say(suggestions.footnote)


class LinePrompter:
    """Reads one answer a line, for a pipe or a terminal that can't move its cursor."""

    interactive = False

    def text(
        self, question: str, default: str, suggestions: Suggestions = NO_SUGGESTIONS, frame: Frame = NO_FRAME
    ) -> str:
        if sys.stdin.isatty() and any(option.shown[1] for option in suggestions.options):  # a person is reading
            _list(suggestions)
        title = " ".join(filter(None, (frame.label or question, frame.key and f"({frame.key})")))
        output.messages.print(output.printable(f"{title} [{default}]: "), end="", soft_wrap=True)
        raw = sys.stdin.buffer.readline()
        if not sys.stdin.isatty() or not raw:
            output.say()
        if not raw:
            raise InputEndedError(
                f"The input ended at the question {question!r}.",
                "Give one answer a line, with an empty line for a default. `--yes` skips any confirmation.",
            )
        return raw.decode("utf-8-sig", "replace").strip()

    def secret(self, question: str, frame: Frame = NO_FRAME) -> str:
        import getpass

        with _asking(question):
            return getpass.getpass(f"{question}: ", sys.stderr).strip()

    def choose(
        self, question: str, options: Sequence[Option], escape: str | None = None, frame: Frame = NO_FRAME
    ) -> str:
        from llama_wizard.providers.coercion import keyword, pick

        values = [option.value for option in options if not option.unavailable]
        if sys.stdin.isatty():  # a person types the value, so a label only explains it
            rows = [
                (f"  {each.value}", each.shown[1] if each.key else " ".join((each.label, each.shown[1])))
                for each in options
            ]
            output.print_table([(value, note.strip()) for value, note in rows], console=output.messages)
        else:
            output.say(f"Choices: {', '.join(values)}.", "dim")
        by_keyword = {keyword(value): value for value in values}
        while True:
            answer = self.text(question, values[0]) or values[0]
            if answer == BACK and escape:
                return escape
            if answer in values:
                return answer
            try:
                return by_keyword[pick(answer, list(by_keyword), dict.fromkeys(("y", "yes"), keyword(values[0])))]
            except ValueError as error:
                output.say(str(error), "red")

    def confirm(self, question: str, default: bool, frame: Frame = NO_FRAME) -> bool:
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

    def text(
        self, question: str, default: str, suggestions: Suggestions = NO_SUGGESTIONS, frame: Frame = NO_FRAME
    ) -> str:
        from llama_wizard.wizard.prompting.picker import Picker

        with _asking(question):
            return Picker(question, default, suggestions, frame, self._screen).ask().strip()

    def _ask(self, question: str, prompt: "Question", frame: Frame, rows: int) -> object:
        """`rows` is how many the prompt wants for itself, below the frame."""
        from prompt_toolkit.layout import HSplit, Layout
        from prompt_toolkit.styles import merge_styles

        from llama_wizard.wizard.prompting.picker import ESCAPE_SECONDS, STYLE, lines_above

        def lines() -> list[str]:
            size = self._screen.get_size()
            return frame.draw("", size.columns, size.rows - rows)

        application = prompt.application
        application.ttimeoutlen = ESCAPE_SECONDS
        application.style = merge_styles([*filter(None, [application.style]), STYLE])
        if frame is not NO_FRAME:
            own = application.layout
            application.layout = Layout(HSplit([lines_above(lines), own.container]), own.current_window)
            application.erase_when_done = True
        with _asking(question):
            return prompt.unsafe_ask()

    def secret(self, question: str, frame: Frame = NO_FRAME) -> str:
        import questionary

        return str(self._ask(question, questionary.password(question, output=self._screen), frame, 2)).strip()

    def choose(
        self, question: str, options: Sequence[Option], escape: str | None = None, frame: Frame = NO_FRAME
    ) -> str:
        import questionary
        from prompt_toolkit.key_binding import KeyBindings, merge_key_bindings

        titles = _menu_lines(options)
        choices = [
            questionary.Choice(title, option.value, disabled=bool(option.unavailable))  # type: ignore[arg-type]
            for title, option in zip(titles, options, strict=True)
        ]
        prompt = questionary.select(question, choices, output=self._screen, erase_when_done=True)
        application, keys = prompt.application, KeyBindings()
        for value in filter(str.isdigit, (option.value for option in options)):
            _take_on_key(keys, value, value)
        if escape:
            _take_on_key(keys, "escape", escape)
        keys.add("c-d")(lambda event: event.app.exit(exception=EOFError))
        application.key_bindings = merge_key_bindings([application.key_bindings or KeyBindings(), keys])
        return str(self._ask(question, prompt, frame, 1 + sum(1 + title[-1][1].count("\n") for title in titles)))

    def confirm(self, question: str, default: bool, frame: Frame = NO_FRAME) -> bool:
        import questionary

        wrapped = textwrap.fill(question, output.messages.width - _CONFIRM_WIDTH, break_on_hyphens=False)
        prompt = questionary.confirm(wrapped, default, auto_enter=False, output=self._screen)
        return bool(self._ask(question, prompt, frame, 2 + wrapped.count("\n")))


def _menu_lines(options: Sequence[Option]) -> "list[StyleAndTextTuples]":
    """Label, key and note in columns. The note is wrapped, since questionary would cut a long line short."""
    label_width = max(len(option.shown[0]) + _DASH_WIDTH * bool(option.unavailable) for option in options) + 2
    key_width = max(len(option.key) + 2 if option.key else 0 for option in options)
    indent = _POINTER_WIDTH + label_width + key_width
    lines: list[StyleAndTextTuples] = []
    for option in options:
        label, note = map(output.printable, option.shown)
        wrapped = textwrap.wrap(note, max(output.messages.width - indent - 1, 10), break_on_hyphens=False)
        style = "class:faint" if option.unavailable else ""
        label = label.ljust(label_width - _DASH_WIDTH if option.unavailable else label_width)
        key = option.key.ljust(key_width)
        lines.append([(style, label), ("class:faint", key), (style, f"\n{'':{indent}}".join(wrapped))])
    return lines


def _take_on_key(keys: "KeyBindings", key: str, value: str) -> None:
    @keys.add(key, eager=True)
    def take(event: "KeyPressEvent") -> None:
        event.app.exit(result=value)


def make_prompter() -> Prompter:
    return KeyboardPrompter() if output.is_interactive() else LinePrompter()
