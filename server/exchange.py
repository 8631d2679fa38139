"""Sends one HTTP request's answers to its client, and stops generating when the client leaves."""

import asyncio
from contextlib import suppress

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from llama_wizard.generation import Chunk, Usage
from llama_wizard.providers.protocol import Tokenizing
from llama_wizard.server.dispatch import Dispatcher, Ticket
from llama_wizard.server.failures import ApiError, as_api_error, json_response
from llama_wizard.server.openai.writers import Writer, event
from llama_wizard.server.order import Order, join_chunks

_STREAM_HEADERS = (
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # nginx would otherwise hold the events back
)


class Exchange(Response):
    """A response that generates as it is sent."""

    def __init__(self, dispatcher: Dispatcher, order: Order, writer: Writer) -> None:
        super().__init__()
        self._dispatcher, self._order, self._writer = dispatcher, order, writer
        self._usages: dict[int, Usage] = {}
        self._has_begun = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._send = send
        ticket = self._dispatcher.admit(self._order.requests, self._order.stream)
        answering = asyncio.create_task(self._answer(ticket, scope["path"]))
        leaving = asyncio.create_task(_disconnection(receive))
        try:
            await asyncio.wait((answering, leaving), return_when=asyncio.FIRST_COMPLETED)
        except asyncio.CancelledError:  # the time to drain is over
            answering.cancel()
            with suppress(TimeoutError, asyncio.CancelledError):
                async with asyncio.timeout(1):
                    await self._fail(ApiError(503, "The server stopped before the answer was complete."), scope["path"])
        finally:
            answering.cancel()
            leaving.cancel()
            self._dispatcher.close(ticket, "cancelled")

    async def _answer(self, ticket: Ticket, path: str) -> None:
        try:
            # Off the event loop, since a long prompt takes a while to tokenize.
            await asyncio.to_thread(self._dispatcher.submit, ticket, asyncio.get_running_loop())
            await (self._stream(ticket) if self._order.stream else self._gather(ticket))
        except Exception as error:
            self._dispatcher.close(ticket, "error")
            await self._fail(as_api_error(error), path)

    async def _collect(self, ticket: Ticket, chunks: dict[int, list[Chunk]]) -> Exception | None:
        """Waits for events, and adds their chunks to those of each choice, up to an error if there is one."""
        for number, arrival in await ticket.take():
            if isinstance(arrival, Exception):
                return arrival
            for index, chunk in self._order.choices(number, arrival):
                chunks.setdefault(index, []).append(chunk)
                if chunk.usage:
                    self._usages[index] = chunk.usage
        return None

    async def _gather(self, ticket: Ticket) -> None:
        chunks: dict[int, list[Chunk]] = {}
        while ticket.unfinished or ticket.events:
            if error := await self._collect(ticket, chunks):
                raise error
        answers = self._order.best([join_chunks(chunks[index]) for index in sorted(chunks)])

        def write() -> Response:
            return json_response(self._writer.whole(answers, self._order.usage(self._usages)))

        # Scores can come to megabytes.
        await self._respond(await asyncio.to_thread(write) if answers[0].scores else write())

    async def _stream(self, ticket: Ticket) -> None:
        # Without the tokenizer a provider learns late that a request is bad, so its status waits for the first event.
        if isinstance(self._dispatcher.provider, Tokenizing):
            await self._write("")
        while ticket.unfinished or ticket.events:
            chunks: dict[int, list[Chunk]] = {}
            error = await self._collect(ticket, chunks)
            pieces = [self._writer.piece(index, join_chunks(gathered)) for index, gathered in chunks.items()]
            if pieces:
                await self._write("".join(map(event, pieces)))
            if error:
                raise error
        summary = self._writer.summary(self._order.usage(self._usages))
        await self._write((event(summary) if summary else "") + self._writer.last_event, is_last=True)

    async def _fail(self, error: ApiError, path: str) -> None:
        if not self._has_begun:
            await self._respond(error.response(path))
        elif self._order.stream:  # the status has been sent, so the error travels as an event
            await self._write(event(error.body(path)) + self._writer.last_event, is_last=True)

    async def _respond(self, response: Response) -> None:
        self._has_begun = True
        await self._send(
            {"type": "http.response.start", "status": response.status_code, "headers": response.raw_headers}
        )
        await self._send({"type": "http.response.body", "body": response.body})

    async def _write(self, events: str, is_last: bool = False) -> None:
        if not self._has_begun:
            self._has_begun = True
            await self._send({"type": "http.response.start", "status": 200, "headers": list(_STREAM_HEADERS)})
        if events or is_last:
            await self._send({"type": "http.response.body", "body": events.encode(), "more_body": not is_last})


async def _disconnection(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
