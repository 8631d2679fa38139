"""Sends one HTTP request's answers to its client, and stops generating when the client leaves."""

import asyncio
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

from starlette.responses import Response
from starlette.types import Message, Receive, Scope, Send

from llama_wizard.generation import Chunk, Json, Request, Usage
from llama_wizard.providers.protocol import Tokenizing
from llama_wizard.server import threads
from llama_wizard.server.budget import account_of
from llama_wizard.server.dispatch import Dispatcher, Ticket
from llama_wizard.server.encoding import client_left, json_response
from llama_wizard.server.failures import ApiError, as_api_error, error_response
from llama_wizard.server.order import Choices, Order
from llama_wizard.server.reading import threads_for
from llama_wizard.server.request_log import entry_of

HEARTBEAT_SECONDS = 15
_SCORES_AN_EVENT = 128
_CHARACTERS_A_WRITE = 2**16


class Writer:
    """Puts answers in the shapes of one API. Each method but `whole` gives the next text of a stream."""

    stream_type = "text/event-stream; charset=utf-8"
    first_token_at: float | None = None  # by `time.perf_counter`; the exchange sets it

    def whole(self, answers: list[Chunk], usage: Usage) -> Json:
        """The reply to a request that is not streamed."""
        raise NotImplementedError

    def opening(self) -> str:
        return ""

    def heartbeat(self) -> str:
        """Tells the client to keep waiting, as it must while a long prompt is read or a long call is written."""
        return ""

    def events(self, index: int, chunk: Chunk) -> str:
        """For the next piece of choice `index`."""
        raise NotImplementedError

    def closing(self, usage: Usage) -> str:
        return ""

    def failure(self, error: ApiError) -> str:
        """Ends a stream whose status has been sent already."""
        raise NotImplementedError


def _in_slices(chunk: Chunk) -> Iterator[Chunk]:
    """An echoed prompt's scores can come to megabytes, which are too many for one event."""
    if len(chunk.scores) <= _SCORES_AN_EVENT:
        yield chunk
        return
    *early, last = range(0, len(chunk.scores), _SCORES_AN_EVENT)
    for start in early:
        yield Chunk("", chunk.scores[start : start + _SCORES_AN_EVENT])
    yield replace(chunk, scores=chunk.scores[last:])


class Exchange(Response):
    """A response that generates as it is sent."""

    def __init__(self, dispatcher: Dispatcher, order: Order, writer: Writer) -> None:
        super().__init__()
        self._dispatcher = dispatcher
        self._order = order
        self._writer = writer
        self._choices = Choices(order)
        self._has_begun = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._scope = scope
        self._receive = receive
        self._to_client = send
        entry = entry_of(scope)
        entry.model = self._dispatcher.provider.info.model
        ticket = self._dispatcher.admit(self._order, account_of(scope))
        answering = asyncio.create_task(self._answer(ticket))
        leaving = asyncio.create_task(client_left(receive))
        try:
            await asyncio.wait((answering, leaving), return_when=asyncio.FIRST_COMPLETED)
        except asyncio.CancelledError:  # the server is stopping, and the time to finish is over
            answering.cancel()
            with suppress(TimeoutError, asyncio.CancelledError):
                async with asyncio.timeout(1):
                    await self._fail(ApiError(503, "The server stopped before the answer was complete."))
        finally:
            entry.usage = self._choices.usage if self._choices.has_usage else None
            if ticket.unfinished and not entry.cause:
                entry.cause = "The client left."
            answering.cancel()
            leaving.cancel()
            self._dispatcher.close(ticket, "cancelled")

    def _count_tokens(self, request: Request) -> int:
        """Without the tokenizer a text counts as empty, and only the memory budget limits its scores."""
        provider = self._dispatcher.provider
        if isinstance(provider, Tokenizing):
            return len(provider.tokenize(request))
        return 0 if isinstance(request.prompt, str) else len(request.prompt)

    async def _answer(self, ticket: Ticket) -> None:
        loop = asyncio.get_running_loop()

        def submit() -> None:
            self._order.check_prompt_scores(self._count_tokens)
            self._dispatcher.submit(ticket, loop)

        try:
            await threads.run_on(threads.COSTLY if self._order.is_costly else threads_for(self._scope), submit)
            await (self._stream(ticket) if self._order.stream else self._gather(ticket))
        except Exception as error:
            self._dispatcher.close(ticket, "error")
            await self._fail(as_api_error(error))

    def _sort(self, events: list[tuple[int, Chunk | Exception]]) -> Exception | None:
        """Adds the chunks to their choices, up to an error if there is one."""
        for request, event in events:
            if isinstance(event, Exception):
                return event
            self._choices.add(request, event)
        return None

    async def _gather(self, ticket: Ticket) -> None:
        while ticket.unfinished or ticket.events:
            events, _ = await ticket.take()
            if error := self._sort(events):
                raise error
        self._writer.first_token_at = ticket.first_token_at
        answers = self._order.best(list(self._choices.take().values()))
        await self._respond(json_response(self._writer.whole(answers, self._choices.usage)))

    async def _stream(self, ticket: Ticket) -> None:
        # Without the tokenizer a provider learns late that a request is bad, so its status waits for the first event.
        if isinstance(self._dispatcher.provider, Tokenizing):
            await self._begin()
        while ticket.unfinished or ticket.events:
            try:
                async with asyncio.timeout(HEARTBEAT_SECONDS if self._has_begun else None):
                    events, size = await ticket.take()
            except TimeoutError:
                await self._write(self._writer.heartbeat())
                continue
            self._writer.first_token_at = ticket.first_token_at
            error = self._sort(events)
            await self._write_pieces(self._choices.take())
            ticket.account.release(size)
            if error:
                raise error
        await self._write(self._writer.closing(self._choices.usage), is_last=True)

    async def _write_pieces(self, pieces: dict[int, Chunk]) -> None:
        if pieces:
            await self._begin()
        text = ""
        for index, chunk in pieces.items():
            for part in _in_slices(chunk):
                text += self._writer.events(index, part)
                if len(text) >= _CHARACTERS_A_WRITE:
                    await self._write(text)
                    await asyncio.sleep(0)  # the other clients' turn
                    text = ""
        await self._write(text)

    async def _fail(self, error: ApiError) -> None:
        if not self._has_begun:
            await self._respond(error_response(error, self._scope))
        elif self._order.stream:
            entry_of(self._scope).cause = error.cause
            await self._write(self._writer.failure(error), is_last=True)

    async def _send(self, message: Message) -> None:
        self._has_begun = True
        await self._to_client(message)

    async def _respond(self, response: Response) -> None:
        await response(self._scope, self._receive, self._send)

    async def _begin(self) -> None:
        if self._has_begun:
            return
        headers = [
            (b"content-type", self._writer.stream_type.encode()),
            (b"cache-control", b"no-cache"),
            (b"x-accel-buffering", b"no"),  # nginx would otherwise hold the events back
        ]
        await self._send({"type": "http.response.start", "status": 200, "headers": headers})
        await self._write(self._writer.opening())

    async def _write(self, text: str, is_last: bool = False) -> None:
        if text or is_last:
            await self._send({"type": "http.response.body", "body": text.encode(), "more_body": not is_last})
