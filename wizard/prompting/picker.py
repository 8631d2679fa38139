"""A question that takes any text, above a list of suggestions that the text searches."""

import re

from prompt_toolkit.application import Application
from prompt_toolkit.buffer import Buffer
from prompt_toolkit.completion import PathCompleter
from prompt_toolkit.document import Document
from prompt_toolkit.filters import is_done
from prompt_toolkit.formatted_text import StyleAndTextTuples
from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent
from prompt_toolkit.layout import BufferControl, ConditionalContainer, FormattedTextControl, HSplit, Layout, Window
from prompt_toolkit.layout.processors import BeforeInput
from prompt_toolkit.output import Output
from prompt_toolkit.styles import Style, merge_styles
from questionary.constants import DEFAULT_STYLE

from llama_wizard.wizard.output import printable
from llama_wizard.wizard.prompting.options import BACK, Option, Suggestions

_ROWS = 8
_WIDEST_LABEL = 28
_ESCAPE_SECONDS = 0.1  # to tell Esc from the start of an arrow key
_STYLE = Style([("pointed", "ansicyan bold"), ("faint", "ansibrightblack")])


def _spelling(text: str) -> str:
    return re.sub(r"[-_]", "", text.lower())


class Picker:
    """One question on a terminal. Enter takes the suggestion that is pointed at, or else the text as it is."""

    def __init__(self, question: str, default: str, suggestions: Suggestions, screen: Output) -> None:
        self._question, self._default, self._suggestions = question, default, suggestions
        self._matches: list[Option] = []
        self._pointed: Option | None = None
        self._line = Buffer(multiline=False, completer=PathCompleter(only_directories=True, expanduser=True))
        self._line.on_text_changed += lambda _: self._search()
        self._search()
        line = BufferControl(self._line, [BeforeInput(self._title)])
        below = HSplit(
            [
                Window(FormattedTextControl(self._rows), dont_extend_height=True),
                Window(FormattedTextControl(self._footer), wrap_lines=True, dont_extend_height=True),
            ]
            if suggestions.options
            else []
        )
        typed = Window(line, wrap_lines=True, dont_extend_height=True, style="class:answer")
        self._application: Application[str] = Application(
            Layout(HSplit([typed, ConditionalContainer(below, ~is_done)])),
            key_bindings=self._keys(),
            style=merge_styles([DEFAULT_STYLE, _STYLE]),
            output=screen,
        )
        self._application.ttimeoutlen = _ESCAPE_SECONDS

    def ask(self) -> str:
        return self._application.run()

    def _search(self) -> None:
        text = self._line.text.strip()
        self._matches = [
            option
            for option in self._suggestions.options
            if all(word in _spelling(f"{option.value} {option.shown[1]}") for word in _spelling(text).split())
        ]
        usable = [option for option in self._matches if not option.unavailable]
        if text and usable and not self._suggestions.is_answer(text):
            self._pointed = usable[0]
        else:
            self._pointed = next((option for option in usable if option.value == (text or self._default)), None)

    def _move(self, step: int) -> None:
        if usable := [option for option in self._matches if not option.unavailable]:
            at = usable.index(self._pointed) + step if self._pointed else min(step, 0)
            self._pointed = usable[at % len(usable)]

    def _title(self) -> StyleAndTextTuples:
        default = "" if is_done() else printable(f"[{self._default}] ")
        return [
            ("class:qmark nobold", "? "),
            ("class:question fg:default", f"{self._question} "),
            ("class:faint nobold", default),
        ]

    def _rows(self) -> StyleAndTextTuples:
        at = self._matches.index(self._pointed) if self._pointed else 0
        first = max(min(at - _ROWS // 2, len(self._matches) - _ROWS), 0)
        width = min(max(len(option.shown[0]) for option in self._suggestions.options), _WIDEST_LABEL)
        rows: StyleAndTextTuples = []
        for option in self._matches[first : first + _ROWS]:
            label, note = map(printable, option.shown)
            label = label if len(label) <= width else f"...{label[3 - width :]}"
            is_pointed = option is self._pointed
            style = "class:pointed" if is_pointed else "class:faint" if option.unavailable else ""
            rows += [(style, f"{'»' if is_pointed else ' '} {label:{width}}  {note}"), ("", "\n")]
        return rows[:-1]

    def _footer(self) -> StyleAndTextTuples:
        detail = printable(f"{self._pointed.detail}\n") if self._pointed and self._pointed.detail else ""
        more = f"{len(self._matches) - _ROWS} more. " if len(self._matches) > _ROWS else ""
        hint = f"{more}Type to search, or use the arrows." if self._matches else "Enter takes what you typed."
        return [("class:faint", detail + hint)]

    def _keys(self) -> KeyBindings:
        keys = KeyBindings()
        keys.add("down")(lambda _: self._move(1))
        keys.add("up")(lambda _: self._move(-1))
        keys.add("c-c")(lambda event: event.app.exit(exception=KeyboardInterrupt))
        keys.add("<sigint>")(lambda event: event.app.exit(exception=KeyboardInterrupt))

        def fill(text: str) -> None:
            self._line.document = Document(text)

        @keys.add("enter")
        def accept(event: KeyPressEvent) -> None:
            answer = self._pointed.value if self._pointed else self._line.text
            fill(answer.strip() or self._default)
            event.app.exit(result=answer)

        @keys.add("tab")
        def complete(event: KeyPressEvent) -> None:
            if self._pointed:
                fill(self._pointed.value)
            elif self._line.complete_state:
                self._line.complete_next()
            elif self._line.text.startswith(("/", "~", ".")):
                self._line.start_completion(select_first=True)

        @keys.add("escape", eager=True)
        def go_back(event: KeyPressEvent) -> None:
            fill("(back)")
            event.app.exit(result=BACK)

        @keys.add("c-d")
        def end(event: KeyPressEvent) -> None:
            if self._line.text:
                self._line.delete()
            else:
                event.app.exit(exception=EOFError)

        return keys
