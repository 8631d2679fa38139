"""Carries one HTTP request's answers from the provider's thread to the client."""

import asyncio
import json
from collections import defaultdict
from collections.abc import AsyncIterator, Callable

from starlette.responses import JSONResponse, Response, StreamingResponse
from starlette.types import Receive, Scope, Send

from llama_wizard.generation import Chunk, Request
from llama_wizard.providers.protocol import Provider, Sink
from llama_wizard.server.failures import as_api_error
from llama_wizard.server.requests import GenerationBody
from llama_wizard.server.responses import ChatWriter, CompletionWriter, join_chunks, usage_json


class Exchange(Response):
    """A response that generates as it is sent, and stops generating when the client leaves."""

    def __init__(
        self,
        provider: Provider,
        body: GenerationBody,
        requests: list[Request],
        writer: ChatWriter | CompletionWriter,
    ) -> None:
        super().__init__()
        self._provider, self._options, self._requests, self._writer = provider, body, requests, writer
        self._events: asyncio.Queue[tuple[int, Chunk | Exception]] = asyncio.Queue()
        self._cancels: list[Callable[[], None]] = []

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            # Off the event loop, since a long prompt takes a while to tokenize.
            await asyncio.to_thread(self._submit, asyncio.get_running_loop())
            answering = asyncio.create_task(self._answer(scope, send))
            leaving = asyncio.create_task(_disconnection(receive))
            try:
                await asyncio.wait((answering, leaving), return_when=asyncio.FIRST_COMPLETED)
                if answering.done():
                    answering.result()
            finally:
                answering.cancel()
                leaving.cancel()
        finally:
            for cancel in self._cancels:
                cancel()

    def _submit(self, loop: asyncio.AbstractEventLoop) -> None:
        def sink_for(index: int) -> Sink:
            def sink(event: Chunk | Exception) -> None:
                loop.call_soon_threadsafe(self._events.put_nowait, (index, event))

            return sink

        for index, request in enumerate(self._requests):
            self._cancels.append(self._provider.submit(request, sink_for(index)))

    async def _chunks(self) -> AsyncIterator[tuple[int, Chunk]]:
        unfinished = len(self._requests)
        while unfinished:
            index, event = await self._events.get()
            if isinstance(event, Exception):
                raise event
            unfinished -= event.finish_reason is not None
            yield index, event

    async def _answer(self, scope: Scope, send: Send) -> None:
        if self._options.stream:
            events = StreamingResponse(self._stream(), 200, {"cache-control": "no-cache"}, "text/event-stream")
            await events.stream_response(send)
            return
        pieces = defaultdict(list)
        async for index, chunk in self._chunks():
            pieces[index].append(chunk)
        answers = [join_chunks(pieces[index]) for index in sorted(pieces)]
        choices = [self._writer.choice(index, answer) for index, answer in enumerate(answers)]
        usage = usage_json(answer.usage for answer in answers)
        response = JSONResponse({**self._writer.envelope, "choices": choices, "usage": usage})
        await send({"type": "http.response.start", "status": 200, "headers": response.raw_headers})
        await send({"type": "http.response.body", "body": response.body})

    async def _stream(self) -> AsyncIterator[str]:
        usages = []
        try:
            async for index, chunk in self._chunks():
                usages.append(chunk.usage)
                yield _event({**self._writer.envelope, "choices": [self._writer.choice(index, chunk)]})
            if self._options.stream_options.include_usage:
                yield _event({**self._writer.envelope, "choices": [], "usage": usage_json(usages)})
        except Exception as error:  # the status has been sent, so the error travels as an event
            yield _event(as_api_error(error).body())
        yield "data: [DONE]\n\n"


def _event(payload: object) -> str:
    return f"data: {json.dumps(payload)}\n\n"


async def _disconnection(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
