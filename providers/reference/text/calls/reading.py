"""Finds the tool calls in an answer's text."""

import json
import re
import secrets
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass

from llama_wizard.generation import Json, ToolCall
from llama_wizard.providers.reference.text.calls.formats import ToolFormat
from llama_wizard.providers.reference.text.calls.literals import JSON, skip_space
from llama_wizard.providers.reference.text.calls.patterns import atoms, loosely
from llama_wizard.providers.reference.text.unicode import well_formed

_SEPARATOR = re.compile(r"[\s;,]*")


@dataclass(frozen=True)
class Calling:
    """The calls that one answer may make."""

    format: ToolFormat
    schemas: Mapping[str, Json]  # of each tool's arguments, by its name
    parallel: bool = True


def _call(name: object, arguments: object) -> ToolCall:
    if isinstance(arguments, str):
        arguments = JSON.decode(arguments)
    if not isinstance(name, str) or not isinstance(arguments, dict):
        raise ValueError("not a call")
    written = json.dumps(arguments, ensure_ascii=False, allow_nan=False)
    return ToolCall(f"call_{secrets.token_hex(12)}", well_formed(name), well_formed(written))


def _skip(text: str, at: int, pattern: str) -> int:
    """Passes over those of the pattern's atoms that stand at `at`. Models leave some out."""
    for atom in atoms(pattern):
        if found := loosely(atom).match(text, at):
            at = found.end()
    return at


def _as_formatted(text: str, at: int, calling: Calling) -> tuple[ToolCall, int]:
    format = calling.format
    for head in format.heads:
        if found := loosely(head).match(text, at):
            schema = calling.schemas.get(found["name"], {})
            arguments, end = format.notation.read(text, found.end(), schema, format.tails[0])
            for tail in format.tails:
                if closed := loosely(tail).match(text, end):
                    return _call(found["name"], arguments), closed.end()
    raise ValueError("not a call")


def _as_json_object(text: str, at: int, calling: Calling) -> tuple[ToolCall, int]:
    """One object that holds the name and the arguments, in any order. Models of every format fall back on this."""
    value, end = JSON.raw_decode(text, skip_space(text, at))
    if isinstance(value, dict) and "name" not in value:
        # Small Llamas copy the shape in which their tools were listed, whole or in part.
        function = value.get("function")
        value = function if isinstance(function, dict) else value | {"name": value.get("tool_name", function)}
    if not isinstance(value, dict):
        raise ValueError("not a call")
    call = _call(value.get("name"), value.get("arguments", value.get("parameters")) or {})
    return call, _skip(text, end, calling.format.tails[0].removesuffix("}"))


def _call_at(text: str, at: int, calling: Calling) -> tuple[ToolCall, int] | None:
    for read in (_as_formatted, _as_json_object):
        with suppress(ValueError, RecursionError):
            return read(text, at, calling)
    return None


def _run_at(text: str, at: int, calling: Calling) -> tuple[list[ToolCall], int]:
    """The calls that follow one opener, and where they end."""
    format = calling.format
    calls = []
    end = at = _skip(text, at, "[")  # any format's calls may come as a list
    while found := _call_at(text, at, calling):
        call, end = found
        calls.append(call)
        separator = _SEPARATOR.match(text, end)
        at = separator.end() if separator else end
    closed = _skip(text, end, "]" + format.end)
    is_cut_off = closed == end and format.opener not in text[at:] and _starts_like_a_call(text[at:], format)
    return calls, len(text) if is_cut_off else closed


def _starts_like_a_call(text: str, format: ToolFormat) -> bool:
    first = format.heads[0][0]
    if first == "$":  # a head that starts with the name could be any word, unless a list is still open
        return format.lead == "["
    return text.startswith(first)


def read_calls(text: str, calling: Calling) -> tuple[list[ToolCall], str]:
    """The calls, and the text around them. A broken call stays text, unless it is cut off after whole ones."""
    opener = calling.format.opener
    calls: list[ToolCall] = []
    content = ""
    at = 0
    if calling.format.may_be_unmarked and text.lstrip().startswith("{"):
        found, end = _run_at(text, 0, calling)
        # With no mark, only a tool's name tells a call from an answer in JSON.
        if found and all(call.name in calling.schemas for call in found):
            calls, at = found, end
    while (mark := text.find(opener, at)) >= 0:
        after = mark + len(opener)
        found, end = _run_at(text, after, calling)
        if found:
            calls += found
            content += text[at:mark]
            at = end
        elif calls and opener not in text[after:]:
            text = text[:mark]
        else:
            content += text[at:after]
            at = after
    content += text[at:]
    return calls, content.rstrip() if calls else content
