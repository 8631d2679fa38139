"""Admits answers up to the queue's limit, and brings their chunks from the provider's thread to the event loop."""

import asyncio
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

from llama_wizard.errors import BusyError, OptionError
from llama_wizard.generation import Chunk, Request
from llama_wizard.providers.protocol import Provider, Sink
from llama_wizard.server.budget import Account, size_of
from llama_wizard.server.failures import ApiError
from llama_wizard.server.metrics import Metrics
from llama_wizard.server.order import Order

Event = Chunk | Exception

# A write for every token of a full batch would take the processor from the engine. So the more answers run,
# the longer each stream's tokens gather between writes. Its first token and its end never wait.
_PAUSE_PER_ANSWER = 0.005
_LONGEST_PAUSE = 0.1


@dataclass
class _Progress:
    first_token_at: float | None = None
    tokens: int = 0


@dataclass(eq=False)
class Ticket:
    """One HTTP request's answers. Their events wait here, so a slow reader holds up nobody."""

    order: Order
    account: Account
    unfinished: dict[int, _Progress]
    started: float = field(default_factory=time.perf_counter)
    events: list[tuple[int, Event]] = field(default_factory=list)
    events_size: int = 0  # what `events` were charged to the account
    arrived: asyncio.Event = field(default_factory=asyncio.Event)
    cancels: list[Callable[[], None]] = field(default_factory=list)
    is_closed: bool = False
    first_token_at: float | None = None
    _taken_at: float = 0.0
    _timer: asyncio.TimerHandle | None = None

    def announce(self, pause: float) -> None:
        """Wakes the reader, once this long has passed since it last took events."""
        if (remaining := self._taken_at + pause - time.perf_counter()) <= 0:
            self.arrived.set()
        elif not self._timer:
            self._timer = asyncio.get_running_loop().call_later(remaining, self.arrived.set)

    async def take(self) -> tuple[list[tuple[int, Event]], int]:
        """Waits for events, and returns them with their size."""
        await self.arrived.wait()
        self.arrived.clear()
        if self._timer:
            self._timer.cancel()
        self._timer = None
        self._taken_at = time.perf_counter()
        taken = self.events, self.events_size
        self.events = []
        self.events_size = 0
        return taken


class Dispatcher:
    """The queue in front of a provider. Only `submit` may be called off the event loop."""

    def __init__(self, provider: Provider, max_queue: int) -> None:
        self.provider = provider
        self.metrics = Metrics(provider, lambda: self._under_way)
        self._capacity = max_queue + (provider.info.max_batch_size or 1)
        self._under_way = 0
        self._inbox: deque[tuple[Ticket, int, Event]] = deque()
        self._is_waking = False

    def admit(self, order: Order, account: Account) -> Ticket:
        requests = order.requests
        if len(requests) > self._capacity:
            problem = f"The request has {len(requests)} answers, and this server holds {self._capacity} at once."
            raise OptionError("n", problem, "Split the request, or raise max_queue.")
        if self._under_way + len(requests) > self._capacity:
            self.metrics.answers.labels("refused").inc(len(requests))
            raise BusyError("The queue is full (max_queue).", "Try again shortly.")
        self._under_way += len(requests)
        return Ticket(order, account, {index: _Progress() for index in range(len(requests))})

    def submit(self, ticket: Ticket, loop: asyncio.AbstractEventLoop) -> None:
        for index, request in enumerate(ticket.order.requests):
            submit = partial(self._submit_one, partial(self._post, loop, ticket, index))
            cancel = ticket.order.attempt(submit, request)
            ticket.cancels.append(cancel)
            if ticket.is_closed:  # `close` ran meanwhile, perhaps before this answer was in `cancels`
                cancel()
                return

    def _submit_one(self, sink: Sink, request: Request) -> Callable[[], None]:
        return self.provider.submit(request, sink)

    def close(self, ticket: Ticket, outcome: str) -> None:
        """Cancels what is unfinished."""
        ticket.is_closed = True
        while ticket.cancels:  # each refers back to the ticket, which would leave both to the garbage collector
            ticket.cancels.pop()()
        for index in list(ticket.unfinished):
            self._finish(ticket, index, outcome)

    def _post(self, loop: asyncio.AbstractEventLoop, ticket: Ticket, index: int, event: Event) -> None:
        """Waking the loop takes a system call, so the chunks of one step share one."""
        self._inbox.append((ticket, index, event))
        if not self._is_waking:
            self._is_waking = True
            loop.call_soon_threadsafe(self._sort_inbox)

    def _sort_inbox(self) -> None:
        self._is_waking = False
        running = min(self._under_way, self.provider.info.max_batch_size or self._under_way)
        pause = min(running * _PAUSE_PER_ANSWER, _LONGEST_PAUSE)
        while self._inbox:
            ticket, index, event = self._inbox.popleft()
            if index not in ticket.unfinished:
                continue
            if isinstance(event, Chunk):
                try:
                    ticket.account.charge(size := size_of(event))
                    ticket.events_size += size
                except ApiError as refusal:
                    event = refusal
            ticket.events.append((index, event))
            if isinstance(event, Exception) or event.finish_reason:
                ticket.announce(0)
            elif ticket.order.stream:
                ticket.announce(pause)
            if isinstance(event, Exception):
                self.close(ticket, "error")
            else:
                self._record(ticket, index, event)

    def _record(self, ticket: Ticket, index: int, chunk: Chunk) -> None:
        metrics = self.metrics
        progress = ticket.unfinished[index]
        now = time.perf_counter()
        # Not every provider counts tokens as they come, so the usage makes up the difference.
        count = max(chunk.usage.completion_tokens - progress.tokens, 0) if chunk.usage else chunk.token_count
        metrics.generated_tokens.inc(count)
        progress.tokens += count
        if progress.first_token_at is None:
            progress.first_token_at = now
            ticket.first_token_at = ticket.first_token_at or now
            metrics.first_token.observe(now - ticket.started)
        elif chunk.finish_reason and progress.tokens > 1 and now > progress.first_token_at:
            metrics.token_rate.observe((progress.tokens - 1) / (now - progress.first_token_at))
        if chunk.usage:
            metrics.prompt_tokens.inc(chunk.usage.prompt_tokens)
            metrics.cached_tokens.inc(chunk.usage.cached_tokens)
        if chunk.finish_reason:
            self._finish(ticket, index, chunk.finish_reason)

    def _finish(self, ticket: Ticket, index: int, outcome: str) -> None:
        del ticket.unfinished[index]
        self._under_way -= 1
        self.metrics.answers.labels(outcome).inc()
