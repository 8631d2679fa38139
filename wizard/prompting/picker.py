"""A question that takes any text, above a list of suggestions that the text searches."""

import textwrap
from collections.abc import Callable

from prompt_toolkit.application import Application, get_app
from prompt_toolkit.buffer import Buffer
from prompt_toolkit.completion import PathCompleter
from prompt_toolkit.document import Document
from prompt_toolkit.filters import Condition, is_done
from prompt_toolkit.formatted_text import ANSI, StyleAndTextTuples
from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent
from prompt_toolkit.layout import BufferControl, ConditionalContainer, FormattedTextControl, HSplit, Layout, Window
from prompt_toolkit.layout.processors import BeforeInput
from prompt_toolkit.output import Output
from prompt_toolkit.styles import Style

from llama_wizard.wizard.output import printable
from llama_wizard.wizard.prompting.listing import Listing
from llama_wizard.wizard.prompting.options import BACK, NO_FRAME, Frame, Option, Suggestions
from llama_wizard.wizard.prompting.search import exact_matches, near_matches

ESCAPE_SECONDS = 0.1  # to tell Esc from the start of an arrow key
STYLE = Style.from_dict(
    {
        "qmark": "ansicyan bold",
        "question": "bold",
        "answer": "ansicyan bold",
        "pointer": "ansicyan bold",
        "instruction": "dim",
        "faint": "dim",
    }
)
_FEWEST_ROWS, _MOST_ROWS = 5, 10
_DETAIL_ROWS = 2
_MORE = Option("", label="more...")


def lines_above(lines: Callable[[], list[str]]) -> ConditionalContainer:
    """A window for a frame's lines, which are already cut to the screen."""
    window = Window(FormattedTextControl(lambda: ANSI("\n".join(lines()))), dont_extend_height=True)
    return ConditionalContainer(window, Condition(lambda: bool(lines())))


class Picker:
    """One question on a terminal. Enter takes the suggestion that is pointed at, or else the text as it is."""

    def __init__(self, question: str, default: str, suggestions: Suggestions, frame: Frame, screen: Output) -> None:
        self._question, self._default, self._suggestions, self._frame = question, default, suggestions, frame
        self._listing = Listing(suggestions)
        self._matches: list[Option] = []
        self._pointed: Option | None = None
        self._is_guess = False
        self._shows_extras = any(option.is_extra and option.value == default for option in suggestions.options)
        self._line = Buffer(multiline=False, completer=PathCompleter(only_directories=True, expanduser=True))
        self._line.on_text_changed += lambda _: self._search()
        self._search()
        line = BufferControl(self._line, [BeforeInput(self._title)])
        typed = Window(line, wrap_lines=True, dont_extend_height=True, style="class:answer")
        below = Window(FormattedTextControl(self._below), dont_extend_height=True)
        self._application: Application[str] = Application(
            Layout(HSplit([lines_above(self._above), typed, ConditionalContainer(below, ~is_done)])),
            key_bindings=self._keys(),
            style=STYLE,
            output=screen,
            erase_when_done=frame is not NO_FRAME,
        )
        self._application.ttimeoutlen = ESCAPE_SECONDS

    def ask(self) -> str:
        return self._application.run()

    def _usable(self) -> list[Option]:
        return [option for option in self._matches if not option.unavailable]

    def _search(self) -> None:
        text, options = self._line.text.strip(), self._suggestions.options
        is_search = bool(text) and not self._suggestions.is_answer(text)
        self._matches = exact_matches(text, options)
        self._is_guess = is_search and not self._matches
        if self._is_guess:
            self._matches = near_matches(text, options)
        if not text and not self._shows_extras and any(option.is_extra for option in options):
            self._matches = [*(option for option in options if not option.is_extra), _MORE]
        wanted = self._suggestions.value_of(text) or self._default
        named = next((option for option in self._usable() if option.value == wanted), None)
        self._pointed = named or (next(iter(self._usable()), None) if is_search else None)

    def _move(self, step: int) -> None:
        if usable := self._usable():
            at = usable.index(self._pointed) + step if self._pointed else min(step, 0)
            self._pointed = usable[at % len(usable)]

    def _title(self) -> StyleAndTextTuples:
        default = next((each.shown[0] for each in self._suggestions.options if each.value == self._default), None)
        return [
            ("class:qmark", "? "),
            ("class:question fg:default", f"{self._frame.label or self._question} "),
            ("class:faint fg:default nobold", f"({self._frame.key}) " if self._frame.key else ""),
            ("fg:default nobold", "" if is_done() else printable(f"[{default or self._default}] ")),
        ]

    def _footnote(self) -> list[str]:
        return textwrap.wrap(self._suggestions.footnote, get_app().output.get_size().columns - 1)

    def _rows_besides_the_list(self) -> int:
        """The same whatever is pointed at, so that nothing jumps."""
        details = _DETAIL_ROWS if self._suggestions.options else 0
        return 1 + bool(self._suggestions.headers) + details + len(self._footnote()) + 1

    def _above(self) -> list[str]:
        size = get_app().output.get_size()
        own = self._rows_besides_the_list() + min(len(self._suggestions.options), _FEWEST_ROWS)
        answer = (self._pointed.value if self._pointed else self._line.text.strip()) or self._default
        return self._frame.draw(answer, size.columns, size.rows - own)

    def _hint(self, hidden: int) -> str:
        back = " Esc goes back." if self._frame.can_go_back else ""
        if not self._matches:
            return f"Enter takes {'what you typed' if self._line.text else 'the default'}.{back}"
        if self._is_guess:
            return f"These are the nearest to what you typed.{back}"
        return f"{hidden} more. Type to search.{back}" if hidden > 0 else f"Use the arrows, or type.{back}"

    def _below(self) -> StyleAndTextTuples:
        size = get_app().output.get_size()
        room = max(min(size.rows - len(self._above()) - self._rows_besides_the_list(), _MOST_ROWS), 1)
        at = self._matches.index(self._pointed) if self._pointed else 0
        first = max(min(at - room // 2, len(self._matches) - room), 0)
        lines = [("class:faint", f"  {self._listing.header()}")] if self._matches and self._suggestions.headers else []
        details = []
        for option in self._matches[first : first + room]:
            text, cut = self._listing.line(option, size.columns - 3)
            if option is self._pointed:
                lines.append(("class:pointer", f"» {text}"))
                details = [*cut, printable(option.detail)]
            else:
                lines.append(("class:faint" if option.unavailable else "", f"  {text}"))
        detail = textwrap.wrap("; ".join(filter(None, details)), size.columns - 1, break_on_hyphens=False)
        faint = [*detail[:_DETAIL_ROWS], *self._footnote(), self._hint(len(self._matches) - room)]
        lines += [("class:faint", text) for text in faint]
        pieces: StyleAndTextTuples = [piece for line in lines for piece in (line, ("", "\n"))]
        return pieces[:-1]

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
            if self._pointed is _MORE:
                self._shows_extras = True
                self._search()
                self._pointed = next((option for option in self._usable() if option.is_extra), self._pointed)
                return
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
            event.app.exit(result=BACK)

        @keys.add("c-d")
        def end(event: KeyPressEvent) -> None:
            if self._line.text:
                self._line.delete()
            else:
                event.app.exit(exception=EOFError)

        return keys
