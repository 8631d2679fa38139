"""Reads values as models write them: in JSON, as Python literals, or with Gemma's string quotes and bare keys."""

import ast
import json
import re
from typing import Any

from llama_wizard.generation import Json

GEMMA_QUOTE = '<|"|>'
JSON = json.JSONDecoder(strict=False)  # models put real line breaks in strings

_SPACE = re.compile(r"\s*")
_BARE_KEY = re.compile(r"[^:=,{}\[\]()]+")
_WORD = re.compile(r"[\w.+-]+")
_CONSTANTS = {"true": True, "True": True, "false": False, "False": False, "null": None, "None": None}
_PYTHON_STRING = re.compile(r"""("{3}|'{3}|"|')((?:\\.|[^\\])*?)\1""", re.DOTALL)
_PYTHON_ESCAPE = re.compile(r"""\\(?:[\\'"abfnrtv0]|xH{2}|uH{4}|U00(?:0H|10)H{4})""".replace("H", "[0-9a-fA-F]"))


def skip_space(text: str, at: int) -> int:
    space = _SPACE.match(text, at)
    return space.end() if space else at


def _read_string(text: str, at: int) -> tuple[str, int]:
    if text.startswith(GEMMA_QUOTE, at):
        start = at + len(GEMMA_QUOTE)
        end = text.index(GEMMA_QUOTE, start)
        return text[start:end], end + len(GEMMA_QUOTE)
    if not (string := _PYTHON_STRING.match(text, at)):
        raise ValueError("an unfinished string")
    try:
        return JSON.decode(string[0]), string.end()
    except ValueError:
        return _PYTHON_ESCAPE.sub(lambda escape: ast.literal_eval(f"'{escape[0]}'"), string[2]), string.end()


def _starts_string(text: str, at: int) -> bool:
    return text.startswith((GEMMA_QUOTE, '"', "'"), at)


def _after_item(text: str, at: int, closer: str) -> int:
    """Where the next item or the closing bracket stands."""
    at = skip_space(text, at)
    if text.startswith(",", at):
        return skip_space(text, at + 1)
    if not text.startswith(closer, at):
        raise ValueError(f"no comma or {closer}")
    return at


def read_members(text: str, at: int, equals: str, closer: str) -> tuple[Json, int]:
    """Keys and their values, from just after an opening bracket. Also returns where the closing one ends."""
    members = {}
    at = skip_space(text, at)
    while not text.startswith(closer, at):
        if _starts_string(text, at):
            key, at = _read_string(text, at)
        elif bare := _BARE_KEY.match(text, at):
            key, at = bare[0].rstrip(), bare.end()
        else:
            raise ValueError("no key")
        at = skip_space(text, at)
        if not text.startswith(equals, at):
            raise ValueError(f"no {equals} after a key")
        members[key], at = read_literal(text, at + len(equals))
        at = _after_item(text, at, closer)
    return members, at + len(closer)


def _read_list(text: str, at: int, closer: str) -> tuple[list[Any], int]:
    items = []
    at = skip_space(text, at)
    while not text.startswith(closer, at):
        item, at = read_literal(text, at)
        items.append(item)
        at = _after_item(text, at, closer)
    return items, at + len(closer)


def read_literal(text: str, at: int) -> tuple[Any, int]:
    """The value that starts at `at`, and where it ends. Raises ValueError if there is none."""
    at = skip_space(text, at)
    if _starts_string(text, at):
        return _read_string(text, at)
    if text.startswith("{", at):
        return read_members(text, at + 1, ":", "}")
    if text.startswith(("[", "("), at):
        return _read_list(text, at + 1, "]" if text[at] == "[" else ")")
    if not (word := _WORD.match(text, at)):
        raise ValueError("no value")
    if word[0] in _CONSTANTS:
        return _CONSTANTS[word[0]], word.end()
    number = JSON.decode(word[0])
    if not abs(number) < float("inf"):
        raise ValueError("not a finite number")
    return number, word.end()
