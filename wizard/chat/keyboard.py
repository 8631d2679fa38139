"""The chat's line editor: history, completion, several lines, and pastes that are not sent by themselves."""

import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress

from prompt_toolkit import PromptSession
from prompt_toolkit.completion import CompleteEvent, Completer, Completion
from prompt_toolkit.document import Document
from prompt_toolkit.filters import Condition
from prompt_toolkit.history import FileHistory
from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent
from prompt_toolkit.output import create_output
from prompt_toolkit.search import accept_search

from llama_wizard.files import home
from llama_wizard.wizard import output
from llama_wizard.wizard.chat.commands import completions

_LONGEST_REMEMBERED = 10_000


class _History(FileHistory):
    """Earlier messages, in a file that only its owner can read. If it can't be used, the chat goes on."""

    def __init__(self, is_kept: Callable[[], bool]) -> None:
        self._path, self._is_kept, self._fault = home() / "chat-history", is_kept, ""
        super().__init__(self._path)

    def load_history_strings(self) -> Iterable[str]:
        try:
            return list(super().load_history_strings())
        except OSError as error:
            self._fault = str(error)
            return []

    def store_string(self, string: str) -> None:
        if self._is_kept() and len(string) <= _LONGEST_REMEMBERED:
            try:
                self._path.parent.mkdir(parents=True, exist_ok=True)
                self._path.touch(mode=0o600)
                super().store_string(string.encode(errors="replace").decode())
            except OSError as error:
                self._fault = str(error)

    def report_fault(self) -> None:
        """Call it between prompts: printing during one would garble the line being edited."""
        if self._fault:
            output.warn(f"Your messages won't be remembered after this chat: {self._fault}")
            self._fault, self._is_kept = "", lambda: False


class _Commands(Completer):
    def get_completions(self, document: Document, complete_event: CompleteEvent) -> Iterator[Completion]:
        typed = document.text_before_cursor
        for value, note in completions(typed).items():
            yield Completion(value, -len(typed.rpartition(" ")[2]), display_meta=note)


class Keyboard:
    """Reads messages on a capable terminal."""

    def __init__(self, is_unfinished: Callable[[str], bool], keeps_history: Callable[[], bool]) -> None:
        keys = KeyBindings()

        @keys.add("enter")
        def send(event: KeyPressEvent) -> None:
            if event.app.layout.is_searching:
                accept_search()
            elif is_unfinished(event.current_buffer.text):
                event.current_buffer.insert_text("\n")
            else:
                event.current_buffer.validate_and_handle()

        @keys.add("escape", "enter")
        def add_line(event: KeyPressEvent) -> None:
            event.current_buffer.insert_text("\n")

        @keys.add("tab", filter=Condition(lambda: len(completions(self._session.default_buffer.text)) == 1))
        def complete(event: KeyPressEvent) -> None:
            """Completes a single match directly. The menu fills in the background, and a quick Enter would beat it."""
            line = event.current_buffer
            line.cursor_position = len(line.text)
            line.apply_completion(next(_Commands().get_completions(line.document, CompleteEvent())))

        self._screen = create_output(sys.stderr)
        self._history = _History(keeps_history)
        self._session: PromptSession[str] = PromptSession(
            ">>> ",
            multiline=True,
            prompt_continuation="... ",
            history=self._history,
            completer=_Commands(),
            complete_while_typing=False,
            reserve_space_for_menu=6,
            key_bindings=keys,
            output=self._screen,
        )

    def read(self) -> str:
        typed = self._session.prompt()
        self._history.report_fault()
        return typed

    @contextmanager
    def waiting(self) -> Iterator[None]:
        """What is typed or pasted during an answer stays off the screen, and reaches the next prompt whole."""
        if sys.platform == "win32":
            yield
            return
        import termios

        terminal = sys.stdin.fileno()
        before = termios.tcgetattr(terminal)
        try:
            termios.tcsetattr(terminal, termios.TCSANOW, [*before[:3], before[3] & ~termios.ECHO, *before[4:]])
            self._screen.enable_bracketed_paste()
            self._screen.flush()
            yield
        finally:
            with suppress(OSError, termios.error):  # the terminal may have been closed
                self._screen.disable_bracketed_paste()
                self._screen.flush()
                termios.tcsetattr(terminal, termios.TCSANOW, before)
