"""Writes JSON, in ASCII, which can hold any string that a client or a model can produce."""

import asyncio
import json
from collections.abc import Iterator
from itertools import chain

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from llama_wizard.generation import Json

_BLOCK_CHARACTERS = 2**16
_ITEMS_AT_ONCE = 1024

# An iterator stands for a list whose items are made only as they are written.
encode = json.JSONEncoder(separators=(",", ":"), check_circular=False, default=list).encode


def event(payload: Json) -> str:
    """A server-sent event."""
    return f"data: {encode(payload)}\n\n"


def named_event(payload: Json) -> str:
    """A server-sent event that is named after its payload's `type`."""
    return f"event: {payload['type']}\n{event(payload)}"


def _nests(value: object) -> bool:
    return isinstance(value, dict | list | Iterator)


def _pieces(value: object, is_in_iterator: bool = False) -> Iterator[str]:
    """An iterator's items may be large, as choices are. Those of an iterator inside them are small, as scores are."""
    if isinstance(value, dict) and any(map(_nests, value.values())):
        for place, (key, item) in enumerate(value.items()):
            yield f"{',' if place else '{'}{encode(key)}:"
            yield from _pieces(item, is_in_iterator)
        yield "}"
    elif isinstance(value, list) and len(value) > _ITEMS_AT_ONCE and not _nests(value[0]):
        for start in range(0, len(value), _ITEMS_AT_ONCE):
            yield ("," if start else "[") + encode(value[start : start + _ITEMS_AT_ONCE])[1:-1]
        yield "]"
    elif isinstance(value, Iterator):
        yield "["
        for place, item in enumerate(value):
            yield "," if place else ""
            yield from [encode(item)] if is_in_iterator else _pieces(item, is_in_iterator=True)
        yield "]"
    elif isinstance(value, list) and any(map(_nests, value)):
        for place, item in enumerate(value):
            yield "," if place else "["
            yield from _pieces(item, is_in_iterator)
        yield "]"
    else:
        yield encode(value)


def _blocks(value: object) -> Iterator[str]:
    block = ""
    for piece in _pieces(value):
        block += piece
        if len(block) >= _BLOCK_CHARACTERS:
            yield block
            block = ""
    yield block


async def client_left(receive: Receive) -> None:
    """Returns when the client has closed its connection."""
    while (await receive())["type"] != "http.disconnect":
        pass


class _LongResponse(Response):
    def __init__(self, blocks: Iterator[str], status: int, headers: dict[str, str] | None) -> None:
        self.status_code = status
        self.media_type = "application/json"
        self.init_headers(headers)
        self._blocks = blocks

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await send({"type": "http.response.start", "status": self.status_code, "headers": self.raw_headers})
        leaving = asyncio.create_task(client_left(receive))
        try:
            for block in self._blocks:
                await send({"type": "http.response.body", "body": block.encode(), "more_body": True})
                await asyncio.sleep(0)  # the other clients' turn
                if leaving.done():
                    return
            await send({"type": "http.response.body"})
        finally:
            leaving.cancel()


def json_response(content: object, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    """A long reply is encoded block by block as the client reads it, so it is never in memory whole."""
    blocks = _blocks(content)
    first = next(blocks)
    if len(first) < _BLOCK_CHARACTERS:
        return Response(first, status, headers, "application/json")
    return _LongResponse(chain([first], blocks), status, headers)
