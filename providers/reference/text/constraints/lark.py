"""Builds a grammar in llguidance's dialect of Lark, one rule at a time."""

import json
import re
from collections.abc import Iterable, Mapping

from llama_wizard.generation import Json
from llama_wizard.providers.reference.text.limits import MOST_GRAMMAR_CHARACTERS

_JSON_STYLE = {
    # Given free white space, a model that would rather write something else fills its whole answer with it.
    "whitespace_flexible": False,
    "item_separator": ", ?",
    "key_separator": ": ?",
    # Otherwise a model that starts to escape an accented letter must finish it as a control character.
    "json_allow_general_unicode_escapes": True,
}
ANY_TEXT = "/(?s:.*)/"
SOME_SPACE = r"/[ \n]{1,5}/?"


class TooLargeError(Exception):
    """The grammar has grown past its limit."""


def either(options: Iterable[str]) -> str:
    return f"({' | '.join(options)})"


class Lark:
    """Methods return an expression to put in a rule's body."""

    def __init__(self, special: Mapping[str, int]) -> None:
        self._special = special  # marks that are special tokens, which a grammar must name by id
        longest_first = sorted(special, key=len, reverse=True)
        self._splitter = re.compile(f"({'|'.join(map(re.escape, longest_first))})") if special else None
        self._definitions: list[str] = []
        self._names: dict[tuple[str, str, str], str] = {}
        self._count = 0
        self._length = 0

    def empty_copy(self) -> "Lark":
        """For writing a grammar to nest in this one."""
        return Lark(self._special)

    def new_name(self, kind: str = "rule") -> str:
        """For a rule that refers to itself, and so needs its name before its body."""
        self._count += 1
        return f"{kind}_{self._count}"

    def define(self, name: str, body: str) -> None:
        self._length += len(body)
        if self._length > MOST_GRAMMAR_CHARACTERS:
            raise TooLargeError
        self._definitions.append(f"{name}: {body}")

    def rule(self, body: str, kind: str = "rule", attribute: str = "") -> str:
        """An upper-case `kind` makes a terminal, which is matched as one regular expression."""
        key = (body, kind, attribute)
        if key not in self._names:
            self._names[key] = self.new_name(kind)
            self.define(self._names[key] + attribute, body)
        return self._names[key]

    def _parts(self, text: str) -> list[str]:
        return [part for part in (self._splitter.split(text) if self._splitter else [text]) if part]

    def literal(self, text: str) -> str:
        parts = self._parts(text)
        return " ".join(f"<[{self._special[part]}]>" if part in self._special else json.dumps(part) for part in parts)

    def spaced(self, text: str) -> str:
        """The text with a little white space, or none, wherever it has some."""
        return f" {SOME_SPACE} ".join(map(self.literal, re.split(r"\s+", text)))

    def json(self, schema: Json) -> str:
        return self.rule("%json " + json.dumps(schema | {"x-guidance": _JSON_STYLE}))

    def nested(self, grammar: str) -> str:
        return self.rule(f"%lark {{\n{grammar}\n}}")

    def text_without(self, mark: str, text: str = ANY_TEXT) -> str:
        spelled = "".join(rf"\x{{{ord(letter):x}}}" for letter in mark)
        return self.rule(f"{text} & ~/(?s:.*){spelled}(?s:.*)/", "TEXT")

    def text_through(self, closer: str, text: str = ANY_TEXT) -> str:
        """Text that does not hold the closer, and then the closer."""
        body = self.text_without(closer.strip(), text)
        first, *rest = self._parts(closer)
        if first in self._special:
            return f"{self.rule(body)} {self.literal(closer)}"
        # The lexer never goes back, so the text and what follows it must be one terminal.
        joined = f"{body} {json.dumps(first)}"
        start = self.rule(joined, attribute="[lazy]") if closer.strip() in first else self.rule(joined, "TEXT")
        return f"{start} {self.literal(''.join(rest))}"

    def source(self, start: str) -> str:
        return "\n".join([f"start: {start}", *self._definitions])
