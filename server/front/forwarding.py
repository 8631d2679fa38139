"""Passes one request to a model's process, and its answer back as it arrives."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import closing
from urllib.parse import quote

import h11
from starlette.types import Scope, Send

from llama_wizard.server.encoding import encode, event, named_event
from llama_wizard.server.failures import ApiError, error_body
from llama_wizard.server.front.host import ModelProcess
from llama_wizard.server.request_log import entry_of

_READ_BYTES = 2**16
_PASSED_BACK = (b"content-type", b"content-length", b"cache-control", b"retry-after", b"x-accel-buffering")


class UnreachableError(Exception):
    """The process took no part of the request, so it may be sent again."""


def _last_event(error: ApiError, path: str, content_type: bytes) -> bytes | None:
    """The error that ends a stream which has broken off. None for a reply that is no stream."""
    body = error_body(error, path)
    if content_type.startswith(b"application/x-ndjson"):
        return f"{encode(body)}\n".encode()
    if not content_type.startswith(b"text/event-stream"):
        return None
    if path.endswith("/responses"):
        body |= {"type": "error", "code": "server_error", "message": error.message, "param": None}
    return (named_event(body) if "type" in body else event(body)).encode()


def _request(connection: h11.Connection, scope: Scope, body: bytes, key: str) -> bytes:
    """No header of the client's is passed on, so the process never sees the front's key."""
    headers = [
        ("host", "127.0.0.1"),
        ("authorization", f"Bearer {key}"),
        ("content-type", "application/json"),
        ("content-length", str(len(body))),
        ("connection", "close"),
    ]
    head = h11.Request(method=scope["method"], target=quote(scope["path"]), headers=headers)
    return b"".join(connection.send(part) or b"" for part in (head, h11.Data(body), h11.EndOfMessage()))


async def _reply(
    connection: h11.Connection, reader: asyncio.StreamReader
) -> AsyncIterator[h11.Response | tuple[bytes, bool]]:
    """The head, then each piece of the body and whether more follows. What arrives together is one piece."""
    piece = b""
    while True:
        match connection.next_event():
            case h11.Response() as head:
                yield head
            case h11.Data(data=data):
                piece += data
            case h11.EndOfMessage():
                yield piece, False
                return
            case h11.NEED_DATA:
                if piece:
                    yield piece, True
                    piece = b""
                connection.receive_data(await reader.read(_READ_BYTES))
            case _:
                raise ConnectionResetError


async def forward(
    process: ModelProcess, scope: Scope, body: bytes, send: Send, on_failure: Callable[[], Awaitable[None]]
) -> None:
    """Cancelling the call closes the connection, which stops the answer.

    `on_failure` ends before the client hears of a failure, so that a retry never meets the process that failed.
    """
    try:
        reader, writer = await asyncio.open_connection("127.0.0.1", process.port)
    except ConnectionError:
        raise UnreachableError from None
    connection = h11.Connection(h11.CLIENT)
    entry = entry_of(scope)
    head = None
    with closing(writer):
        try:
            writer.write(_request(connection, scope, body, process.key))
            entry.is_logged_elsewhere = process.is_this_release
            async for part in _reply(connection, reader):
                if isinstance(part, h11.Response):
                    head = part
                    if head.status_code >= 500:
                        await on_failure()
                    headers = [header for header in head.headers if header[0] in _PASSED_BACK]
                    await send({"type": "http.response.start", "status": head.status_code, "headers": headers})
                else:
                    await send({"type": "http.response.body", "body": part[0], "more_body": part[1]})
        except (OSError, h11.RemoteProtocolError):
            error = ApiError(502, "The model's process ended before it had answered. The next request loads it again.")
            entry.is_logged_elsewhere = False
            entry.cause = error.cause
            await on_failure()
            if head is None:
                raise error from None
            if ending := _last_event(error, scope["path"], dict(head.headers).get(b"content-type", b"")):
                await send({"type": "http.response.body", "body": ending})
