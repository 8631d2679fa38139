"""Two ways to ask: by keyboard on a terminal, and one answer a line anywhere else."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol

from llama_wizard.errors import BadInputError
from llama_wizard.wizard import output

if TYPE_CHECKING:
    import questionary


@dataclass(frozen=True)
class Option:
    value: str
    note: str = ""
    unavailable: str | None = None  # the reason


class Prompter(Protocol):
    @property
    def interactive(self) -> bool: ...

    def text(self, question: str, default: str, suggestions: Sequence[Option] = ()) -> str:
        """What was typed. An empty answer is left for the caller to read as the default."""

    def choose(self, question: str, options: Sequence[Option]) -> str:
        """The first option is the default."""

    def confirm(self, question: str, default: bool) -> bool: ...


class InputEndedError(BadInputError):
    pass


class LinePrompter:
    interactive = False

    def text(self, question: str, default: str, suggestions: Sequence[Option] = ()) -> str:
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

    def choose(self, question: str, options: Sequence[Option]) -> str:
        from llama_wizard.providers.coercion import pick

        values = [option.value for option in options]
        while True:
            try:
                answer = self.text(f"{question} ({', '.join(values)})", values[0])
                return pick(answer or values[0], values, {"y": values[0], "yes": values[0]})
            except ValueError as error:
                output.say(str(error), "red")

    def confirm(self, question: str, default: bool) -> bool:
        words = {"": default, "y": True, "yes": True, "true": True, "n": False, "no": False, "false": False}
        while (answer := self.text(question, "Y/n" if default else "y/N").lower()) not in words:
            output.say("Answer yes or no.", "red")
        return words[answer]


def _answer_to(prompt: "questionary.Question", question: str) -> object:
    try:
        return prompt.unsafe_ask()
    except EOFError:
        raise InputEndedError(f"The input ended (Ctrl-D) at the question {question!r}.") from None


class KeyboardPrompter:
    interactive = True

    def __init__(self) -> None:
        from prompt_toolkit.output import create_output

        self._screen = create_output(sys.stderr)

    def text(self, question: str, default: str, suggestions: Sequence[Option] = ()) -> str:
        import questionary
        from prompt_toolkit.completion import WordCompleter

        notes = {option.value: option.note for option in suggestions if not option.unavailable}
        prompt = questionary.text(
            question,
            instruction=output.printable(f"[{default}]"),
            completer=WordCompleter(list(notes), meta_dict=notes, ignore_case=True, sentence=True, match_middle=True),
            complete_while_typing=False,
            reserve_space_for_menu=min(len(notes), 8),
            output=self._screen,
        )
        return str(_answer_to(prompt, question)).strip()

    def choose(self, question: str, options: Sequence[Option]) -> str:
        import questionary

        width = max(len(option.value) for option in options)
        choices = [
            questionary.Choice(
                output.printable(f"{option.value:{width}}  {option.note}".rstrip()),
                option.value,
                option.unavailable,
            )
            for option in options
        ]
        return str(_answer_to(questionary.select(question, choices, output=self._screen), question))

    def confirm(self, question: str, default: bool) -> bool:
        import questionary

        return bool(_answer_to(questionary.confirm(question, default, auto_enter=False, output=self._screen), question))


def make_prompter() -> Prompter:
    return KeyboardPrompter() if output.is_interactive() else LinePrompter()
