"""Reads a request's JSON body, within limits on its size, depth and number of values."""

import codecs
import re
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from pydantic import BaseModel
from pydantic_core import from_json
from starlette.requests import ClientDisconnect, Request
from starlette.types import Scope

from llama_wizard.server import threads
from llama_wizard.server.budget import account_of
from llama_wizard.server.failures import ApiError

LARGEST_BODY = 8 * 2**20
DEEPEST_NESTING = 64
MOST_CONTAINERS = 100_000  # objects and arrays
MOST_STRINGS = 250_000  # keys included
MOST_VALUES = 2**20
_SMALL_BODY = 2**15  # parsing a larger one on the event loop would hold up every stream
_PIECE_BYTES = 2**15
# Estimates for the memory budget: a body is held as text, as parsed values and as tokens.
_MEMORY_PER_BYTE = 8
_MEMORY_PER_VALUE = 64
_IS_LARGE = "llama_wizard.has_large_body"

_HIGH = rb"\\u[dD][89abAB][0-9a-fA-F]{2}"
_LOW = rb"\\u[dD][c-fC-F][0-9a-fA-F]{2}"
_SURROGATE = re.compile(rb"%b|%b" % (_HIGH, _LOW))
_SECOND_HALF = re.compile(_LOW)
_LONE_SURROGATE = re.compile(rb"%b(?!%b)|%b(?<!%b%b)" % (_HIGH, _LOW, _LOW, _HIGH, _LOW))

T = TypeVar("T")
BodyT = TypeVar("BodyT", bound=BaseModel)


def _between_pairs(raw: bytes) -> Iterator[bytes]:
    """Pieces that split no surrogate pair. One substitution over megabytes would hold up every other thread."""
    start = 0
    while (end := raw.find(b"\\", start + _PIECE_BYTES)) >= 0:
        if second_half := _SECOND_HALF.match(raw, end):
            end = second_half.end()
        yield raw[start:end]
        start = end
    yield raw[start:]


def without_lone_surrogates(raw: bytes) -> bytes:
    """JSON in which half of a surrogate pair, as JavaScript sends for an emoji that it has cut, is U+FFFD."""
    if not _SURROGATE.search(raw):
        return raw
    # With escaped backslashes spelled another way, each backslash that is left starts an escape.
    plain = raw.replace(rb"\\", rb"\u005c")
    mended = b"".join(_LONE_SURROGATE.sub(rb"\\ufffd", piece) for piece in _between_pairs(plain))
    return raw if mended == plain else mended


def _check_count(count: int, most: int, what: str) -> None:
    if count > most:
        raise ApiError(400, f"The request body has more than {most:,} {what}. Split the request.")


def _count_values(raw: bytes) -> int:
    """Counted before parsing, since a few bytes of JSON can become a hundred bytes of Python objects."""
    unescaped = raw.replace(rb"\\", b"").replace(rb"\"", b"")
    _check_count(unescaped.count(b'"') // 2, MOST_STRINGS, "strings")
    outside_strings = b"".join(unescaped.split(b'"')[::2])
    containers = outside_strings.count(b"{") + outside_strings.count(b"[")
    _check_count(containers, MOST_CONTAINERS, "objects and arrays")
    values = containers + outside_strings.count(b",")
    _check_count(values, MOST_VALUES, "values")
    return values


def _too_deep() -> ApiError:
    return ApiError(400, f"The request body is nested more than {DEEPEST_NESTING} levels deep.")


def _check_nesting(data: object) -> None:
    level = [data]
    for _ in range(DEEPEST_NESTING + 1):
        if not (containers := [value for value in level if isinstance(value, dict | list)]):
            return
        level = [item for value in containers for item in (value.values() if isinstance(value, dict) else value)]
    raise _too_deep()


def _parse(raw: bytes) -> object:
    try:
        data = from_json(without_lone_surrogates(raw), allow_inf_nan=False, cache_strings=False)
    except ValueError as error:
        if "recursion limit" in str(error):
            raise _too_deep() from None
        raise ApiError(400, f"The request body is not valid JSON: {error}.") from None
    _check_nesting(data)
    return data


def parse_json(text: str) -> object:
    """For JSON inside a string of a body, which has the same limits as the body."""
    raw = text.encode()
    _count_values(raw)
    return _parse(raw)


def _check_size(size: int) -> None:
    if size > LARGEST_BODY:
        raise ApiError(413, f"The request body is over {LARGEST_BODY // 2**20} MiB.")


async def read_bytes(request: Request) -> bytes:
    _check_size(int(request.headers.get("content-length", 0)))
    raw = bytearray()
    try:
        async for piece in request.stream():
            raw += piece
            _check_size(len(raw))
            account_of(request.scope).charge(len(piece) * _MEMORY_PER_BYTE)
    except ClientDisconnect:
        raise ApiError(400, "The request body ended early.") from None
    return bytes(raw).removeprefix(codecs.BOM_UTF8)


async def read_body(request: Request, body_type: type[BodyT]) -> BodyT:
    raw = await read_bytes(request)

    def parse() -> BodyT:
        return body_type.model_validate(_parse(raw))

    if len(raw) <= _SMALL_BODY:  # too small to pass any limit on counts
        return parse()
    request.scope[_IS_LARGE] = True
    values = await threads.run_on(threads.COSTLY, lambda: _count_values(raw))
    account_of(request.scope).charge(values * _MEMORY_PER_VALUE)
    return await threads.run_on(threads.COSTLY, parse)


def threads_for(scope: Scope) -> ThreadPoolExecutor:
    """Where to do work that grows with the size of the request's body."""
    return threads.COSTLY if _IS_LARGE in scope else threads.QUICK


async def translated(request: Request, translate: Callable[[], T]) -> T:
    """Turns a body that was read into the provider's terms, off the event loop if it is large."""
    return await threads.run_on(threads.COSTLY, translate) if _IS_LARGE in request.scope else translate()
