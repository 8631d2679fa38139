"""The notations in which a call's arguments are written.

`read` takes the text, where the arguments start, the tool's schema and what follows the arguments. It returns them and
where they end, or raises ValueError.
"""

import json
import re
from dataclasses import dataclass
from typing import Any

from llama_wizard.generation import Json
from llama_wizard.providers.reference.text.calls.literals import (
    GEMMA_QUOTE,
    JSON,
    read_literal,
    read_members,
    skip_space,
)
from llama_wizard.providers.reference.text.calls.patterns import fill, loosely
from llama_wizard.providers.reference.text.schemas import (
    allowed_types,
    alternatives,
    assertions,
    is_plain_text,
    plain_choices,
    type_of,
)


def to_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


@dataclass(frozen=True)
class JsonObject:
    """{"city": "Paris", "days": 3}"""

    fixed_text = ""

    def write(self, arguments: Json) -> str:
        return to_json(arguments)

    def read(self, text: str, at: int, schema: Json, tail: str) -> tuple[Any, int]:
        return JSON.raw_decode(text, skip_space(text, at))


@dataclass(frozen=True)
class PythonKeywords:
    """(city="Paris", days=3)"""

    fixed_text = ""

    def write(self, arguments: Json) -> str:
        written = (
            f"{key}={value if value is None or isinstance(value, bool) else to_json(value)}"
            for key, value in arguments.items()
        )
        return f"({', '.join(written)})"

    def read(self, text: str, at: int, schema: Json, tail: str) -> tuple[Any, int]:
        if not text.startswith("(", at):
            raise ValueError("no arguments")
        return read_members(text, at + 1, "=", ")")


@dataclass(frozen=True)
class GemmaObject:
    """{city:<|"|>Paris<|"|>,days:3}"""

    fixed_text = GEMMA_QUOTE

    def write(self, value: object) -> str:
        if isinstance(value, str):
            return GEMMA_QUOTE + value + GEMMA_QUOTE
        if isinstance(value, dict):
            return "{" + ",".join(f"{key}:{self.write(value[key])}" for key in sorted(value, key=str.lower)) + "}"
        if isinstance(value, list):
            return "[" + ",".join(map(self.write, value)) + "]"
        return to_json(value)

    def read(self, text: str, at: int, schema: Json, tail: str) -> tuple[Any, int]:
        return read_literal(text, at)


def _may_be_quoted(schema: Json, root: Json) -> bool:
    """Whether the grammar has a model write this string in JSON's quotes, to hold it to a pattern or a format."""
    if not assertions(schema) or is_plain_text(schema) or plain_choices(schema):
        return False
    types = allowed_types(schema, root)
    return not types or "string" in types


def _typed(text: str, key: str, root: Json) -> Any:
    """Between tags, the string "3" and the number 3 look alike. The tool's schema tells which is meant."""
    schema: Any = {}
    for parent in alternatives(root, root):
        if isinstance(properties := parent.get("properties"), dict) and key in properties:
            schema = properties[key]
            break
        schema = parent.get("additionalProperties") or schema
    options = alternatives(schema, root)
    if any(text in (plain_choices(option) or ()) for option in options):
        return text
    try:
        value, end = read_literal(text, 0)
    except (ValueError, RecursionError):
        return text
    if text[end:].strip():
        return text
    if isinstance(value, str):
        return value if any(_may_be_quoted(option, root) for option in options) else text
    types = allowed_types(schema, root)
    return text if "string" in types and type_of(value) not in types else value


@dataclass(frozen=True)
class Tags:
    """Each value between tags, as in <parameter=city>Paris</parameter>. A string is written bare, all else as JSON."""

    before: str  # with $key
    after: str
    before_json: str = ""  # in place of `before`, in a format that marks the values that are not strings

    @property
    def fixed_text(self) -> str:
        return f"{self.before} {self.after} {self.before_json}"

    @property
    def closer(self) -> str:
        return self.after.strip()

    def opening(self, key: str, is_string: bool) -> str:
        return fill(self.before if is_string else self.before_json or self.before, key=key)

    def write(self, arguments: Json) -> str:
        return "".join(
            self.opening(key, isinstance(value, str))
            + (value if isinstance(value, str) else to_json(value))
            + self.after
            for key, value in arguments.items()
        )

    def _opening_at(self, text: str, at: int) -> re.Match[str] | None:
        return loosely(self.before).match(text, at) or loosely(self.before_json or self.before).match(text, at)

    def _value_end(self, text: str, at: int, tail: str) -> int:
        """A value may hold the closing tag itself. The real one is followed by another argument or the call's end."""
        end = text.index(self.closer, at)
        while not (self._opening_at(text, after := end + len(self.closer)) or loosely(tail).match(text, after)):
            end = text.index(self.closer, after)
        return end

    def read(self, text: str, at: int, schema: Json, tail: str) -> tuple[Any, int]:
        arguments = {}
        while opening := self._opening_at(text, at):
            key = opening["key"].strip()
            end = self._value_end(text, opening.end(), tail)
            value = text[opening.end() : end]
            if self.before.endswith("\n"):
                value = value.removeprefix("\n").removesuffix("\n")
            if not self.before_json:
                arguments[key] = _typed(value, key, schema)
            elif opening.re is loosely(self.before):
                arguments[key] = value
            else:
                arguments[key] = read_literal(value, 0)[0]
            at = end + len(self.closer)
        return arguments, at


Notation = JsonObject | PythonKeywords | GemmaObject | Tags
