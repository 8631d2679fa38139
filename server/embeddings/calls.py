"""Makes a provider's blocking calls for the routes: within the queue's limit, and only while the client waits."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from starlette.requests import Request

from llama_wizard.errors import BusyError
from llama_wizard.providers.embeddings import Cancellation, Embeddings, Encoding, Relevance, wrong_task
from llama_wizard.providers.protocol import Provider
from llama_wizard.server import threads
from llama_wizard.server.encoding import client_left
from llama_wizard.server.failures import ApiError
from llama_wizard.server.request_log import entry_of

_AT_ONCE = 4  # each holds its request's tokens and vectors

ResultT = TypeVar("ResultT", Embeddings, Relevance)


class Calls:
    """The queue in front of a provider that embeds or reranks."""

    def __init__(self, provider: Provider, max_queue: int) -> None:
        self._provider = provider
        self._places = max_queue + _AT_ONCE
        self._threads = ThreadPoolExecutor(_AT_ONCE, "llama-wizard-embeddings")

    def encoder(self, action: str) -> Encoding:
        if not isinstance(self._provider, Encoding):
            raise wrong_task(self._provider.info, action)
        return self._provider

    async def make(self, request: Request, call: Callable[[Cancellation], ResultT]) -> ResultT:
        entry_of(request.scope).model = self._provider.info.model
        if not self._places:
            raise BusyError("The queue is full (max_queue).", "Try again shortly.")
        self._places -= 1
        cancellation = Cancellation()
        working = asyncio.create_task(threads.run_on(self._threads, lambda: call(cancellation)))
        leaving = asyncio.create_task(client_left(request.receive))
        try:
            await asyncio.wait((working, leaving), return_when=asyncio.FIRST_COMPLETED)
            if not working.done():
                raise ApiError(400, "The client left.")
            return working.result()
        except asyncio.CancelledError:  # the server is stopping, and the time to finish is over
            raise ApiError(503, "The server stopped before the answer was complete.") from None
        finally:
            self._places += 1
            cancellation.cancel()
            working.cancel()
            leaving.cancel()
