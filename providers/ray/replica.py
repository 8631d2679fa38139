"""What Ray Serve runs in each replica: the reference provider, unchanged."""

import asyncio
import logging
from collections.abc import AsyncIterator, Sequence
from typing import Any

from ray import serve
from ray.exceptions import ActorDiedError
from ray.serve._private import replica as serve_replica
from ray.util import get_node_ip_address

from llama_wizard.addresses import is_loopback
from llama_wizard.errors import UserError
from llama_wizard.generation import Chunk, Request
from llama_wizard.providers.protocol import ProviderInfo
from llama_wizard.providers.reference.config import ReferenceConfig

logger = logging.getLogger(__name__)

Event = Chunk | Exception
LOADING = None  # the note that each start of a replica sends first


def is_last(event: Event) -> bool:
    return isinstance(event, Exception) or event.finish_reason is not None


def _portable(event: Event) -> Event:
    """Another library's exception may not survive pickling on its way to the server."""
    if isinstance(event, Chunk | UserError):
        return event
    logger.error("A request failed.", exc_info=event)
    return RuntimeError(f"{type(event).__name__} in a replica")


def _stay_on_loopback() -> None:
    """Once the constructor returns, Serve opens a port on every interface, even where the cluster is private."""
    address = get_node_ip_address()
    if is_loopback(address):
        add_port, host = serve_replica.add_port_to_grpc_server, f"[{address}]" if ":" in address else address
        serve_replica.add_port_to_grpc_server = lambda server, _: add_port(server, f"{host}:0")


class Replica:
    """`notes` is a queue that belongs to the server. It takes warnings and the cause of a failed start."""

    def __init__(self, config: dict[str, Any], notes: Any) -> None:
        notes.put(LOADING)
        self._notes = notes
        try:
            from llama_wizard.providers.reference.provider import ReferenceProvider

            _stay_on_loopback()
            self._provider = ReferenceProvider(ReferenceConfig.model_validate(config), self)
        except Exception as error:
            notes.put(error if isinstance(error, UserError) else UserError(f"A replica failed to start: {error!r}"))
            raise

    def warn(self, message: str) -> None:
        self._notes.put(message)

    def progress(self, task: str, done: int, total: int | None) -> None:
        pass

    async def check_health(self) -> None:
        """Serve replaces a replica that raises here."""
        try:
            await self._notes.actor.qsize.remote()
        except ActorDiedError:  # the server was killed, and nobody else would free the cluster's GPUs
            await asyncio.to_thread(serve.delete, serve.get_replica_context().app_name, _blocking=False)
        if fault := self._provider.fault():
            raise RuntimeError(fault)

    async def info(self) -> ProviderInfo:
        return self._provider.info

    async def tokenize(self, request: Request, add_special_tokens: bool) -> list[int]:
        return await asyncio.to_thread(self._provider.tokenize, request, add_special_tokens)

    async def detokenize(self, tokens: Sequence[int]) -> str:
        return await asyncio.to_thread(self._provider.detokenize, tokens)

    async def generate(self, request: Request) -> AsyncIterator[list[Event]]:
        """Yields events in batches, since each message costs a call between processes."""
        loop, events = asyncio.get_running_loop(), asyncio.Queue[Event]()

        def sink(event: Event) -> None:
            loop.call_soon_threadsafe(events.put_nowait, event)

        # A long prompt takes a while to tokenize, and a cancel meanwhile must still reach the engine.
        submitted = asyncio.ensure_future(asyncio.to_thread(self._provider.submit, request, sink))
        try:
            await asyncio.shield(submitted)
            while True:
                batch = [await events.get(), *(events.get_nowait() for _ in range(events.qsize()))]
                yield [_portable(event) for event in batch]
                if is_last(batch[-1]):
                    return
        except UserError as error:
            yield [error]
        finally:
            submitted.add_done_callback(lambda done: done.exception() or done.result()())
