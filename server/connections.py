"""Uvicorn, with limits on how many connections there are and how long a client may keep one waiting."""

import asyncio
import socket
import time
from collections.abc import Iterator
from typing import Any

import h11
import uvicorn
from starlette.types import ASGIApp
from uvicorn.protocols.http.h11_impl import H11Protocol

from llama_wizard.server import descriptors

REQUEST_SECONDS = 30  # for a request to arrive
SLOWEST_UPLOAD = 16 * 2**10  # bytes a second. A body that keeps up this rate is never cut off.
UNREAD_SECONDS = 300  # for a client to read any part of its answer
IDLE_SECONDS = 75  # longer than clients and proxies keep a connection, so that they never reuse one as it closes
_ACCEPTED_AT_ONCE = 8
_BACKLOG = 2048
_TICKS_A_SECOND = 10  # uvicorn's


def _connections(candidates: set[Any]) -> Iterator["_Connection"]:
    return (each for each in list(candidates) if isinstance(each, _Connection))


class _Connection(H11Protocol):
    """Based on h11, because httptools, which uvicorn prefers when it is installed, sets no limit on headers."""

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._idle_since = time.monotonic()
        self._request_due: float | None = None
        self._unsent = 0
        self._last_read = self._idle_since
        self._is_dropped = False
        if len(self.connections) > descriptors.most_connections():
            spare = [each for each in _connections(self.connections) if each._is_spare]
            min(spare, key=lambda each: each._idle_since)._drop()

    def data_received(self, data: bytes) -> None:
        if self._request_due is not None:
            earned = len(data) / SLOWEST_UPLOAD
            self._request_due = min(self._request_due + earned, time.monotonic() + REQUEST_SECONDS)
        super().data_received(data)

    def on_response_complete(self) -> None:
        self._idle_since = time.monotonic()
        self._request_due = None
        super().on_response_complete()

    @property
    def _awaits_request(self) -> bool:
        return self.conn.their_state in (h11.IDLE, h11.SEND_BODY)

    @property
    def _is_spare(self) -> bool:
        """Whether it can be closed to make room, since no answer is being generated for it."""
        return not self._is_dropped and (self._awaits_request or not self.cycle or self.cycle.response_complete)

    def _drop(self) -> None:
        self._is_dropped = True
        self.transport.abort()

    def drop_if_late(self, now: float) -> None:
        if not self._awaits_request or self.timeout_keep_alive_task:  # uvicorn times the pause between two requests
            self._request_due = None
        elif self._request_due is None:
            self._request_due = now + REQUEST_SECONDS
        elif now > self._request_due:
            self._drop()

        unsent = self.transport.get_write_buffer_size()
        if not unsent or unsent != self._unsent:
            self._unsent = unsent
            self._last_read = now
        elif now - self._last_read > UNREAD_SECONDS:
            self._drop()


class HttpServer(uvicorn.Server):
    """Serves an application on the sockets that `run` is given."""

    def __init__(self, app: ASGIApp, drain_seconds: int) -> None:
        config = uvicorn.Config(
            app,
            log_config=None,
            log_level="error",  # its warnings are about malformed requests, with which a client could flood the log
            access_log=False,
            lifespan="off",
            loop="asyncio",
            http=_Connection,
            ws="none",
            backlog=_ACCEPTED_AT_ONCE,
            timeout_keep_alive=IDLE_SECONDS,
            timeout_graceful_shutdown=drain_seconds,
        )
        config.load()  # its last imports, which a busy disk makes slower than a client's patience
        super().__init__(config)

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        # asyncio takes one number both for the kernel's queue and for how many connections it accepts before we
        # see any. The second must be small, or a burst would use up the descriptors before we could make room.
        for listener in sockets or ():
            listener.listen(_BACKLOG)

    async def on_tick(self, counter: int) -> bool:
        if counter % _TICKS_A_SECOND == 0:
            now = time.monotonic()
            for connection in _connections(self.server_state.connections):
                connection.drop_if_late(now)
        return await super().on_tick(counter)
